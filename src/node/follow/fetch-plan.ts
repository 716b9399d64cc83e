// Which pieces lead to a version, and at what cost, as pure functions.
import {
  type PieceRef,
  payloadOf,
  type SnapshotRecord,
  sizeOf,
  type VersionRecord,
} from '../../history/records/model-records.js'
import { idOf } from '../../history/records/record.js'
import { piecesOf, type Route, routesBack, type Waypoint } from '../../history/records/route.js'

/** One pass over a model that is at hand, as a share of fetching it. */
const PASS_COST = { usual: 1 / 50, sparing: 1 / 1000 }

export interface Situation {
  /** Without a gap, oldest first, up to the version that is wanted. */
  lineage: readonly VersionRecord[]
  /** The id of the version that deltas can follow here. */
  live: string | undefined
  /** Those that may be trusted. */
  snapshots: readonly SnapshotRecord[]
  /** What the store lacks of these. */
  missing(pieces: readonly PieceRef[]): PieceRef[]
  /** The hashes of pieces that nobody could supply, and the ids of records whose pieces give other weights. */
  gone: ReadonlySet<string>
  /** A whole copy would have to overwrite the live version while readers wait, so any deltas are better. */
  isShortOfMemory?: boolean
  /** Whoever gives a seed would rather wait for passes over the model than fetch it. */
  sparesTraffic?: boolean
  /** What is fetched to make a whole version's pieces from its base, in place of fetching them. */
  costByBase?(version: VersionRecord): number
}

/** Deltas onto the live weights, or a rebuild from a whole copy. */
export type FetchPlan = Route & {
  pieces: PieceRef[]
  cost: number
  /** The cost counts on the whole copy being made from its base first. */
  isByBase: boolean
}

/** Every way to the version, best first. */
export function fetchPlans(situation: Situation): FetchPlan[] {
  const { lineage, live, snapshots, missing, gone, isShortOfMemory, sparesTraffic, costByBase } = situation
  const { modelBytes } = lineage[lineage.length - 1]
  const pass = modelBytes * (sparesTraffic ? PASS_COST.sparing : PASS_COST.usual)
  const canBeHad = (version: VersionRecord, record: VersionRecord | SnapshotRecord): boolean =>
    !gone.has(idOf(record)) &&
    payloadOf(version, record.pieces).every((piece) => !gone.has(piece.hash) || missing([piece]).length === 0)
  const waypoints = lineage.toReversed().map(
    (version): Waypoint => ({
      version,
      snapshots: snapshots.filter((snapshot) => snapshot.version.id === idOf(version) && canBeHad(version, snapshot)),
      hasPayload: canBeHad(version, version),
    }),
  )
  // The layout and the files are the same from version to version, as a rule, and so do not sway the choice.
  const costOf = ({ pieces }: { pieces: PieceRef[] }): number => sizeOf(missing(pieces)) + pass
  const plans = [...routesBack(waypoints, live)].map((route): FetchPlan => {
    const whole = route.snapshot ?? route.base
    const fetched = whole ? costOf(whole) : 0
    const made = route.base && !route.snapshot && costByBase ? costByBase(route.base) + pass : Infinity
    const cost = route.deltas.reduce((sum, delta) => sum + costOf(delta), Math.min(fetched, made))
    return { ...route, pieces: piecesOf(route), cost, isByBase: made < fetched }
  })
  const penalty = ({ base }: FetchPlan): number => Number(isShortOfMemory === true && base !== undefined)
  return plans.sort((a, b) => penalty(a) - penalty(b) || a.cost - b.cost)
}

/** The plan as far as its first so many deltas. */
export function cutShort(plan: FetchPlan, deltas: number): FetchPlan {
  const route = { ...plan, deltas: plan.deltas.slice(0, deltas) }
  return { ...route, pieces: piecesOf(route) }
}

/** The least of a plan that still makes progress, for a store that has no room for all of it at once. */
export function firstStep(plan: FetchPlan, improves: (version: VersionRecord) => boolean = () => true): FetchPlan {
  return cutShort(plan, plan.base && improves(plan.base) ? 0 : plan.deltas.findIndex(improves) + 1)
}
