// Which pieces lead to a version at the least cost, as a pure function.

import {
  type PieceRef,
  payloadOf,
  type SnapshotRecord,
  type VersionRecord,
} from '../../history/records/model-records.js'
import { idOf } from '../../history/records/record.js'
import { piecesOf, type Route } from '../../history/store/model-history.js'

/** One pass over a model that is at hand, as a share of fetching it. */
const PASS_COST = 1 / 50

export interface Situation {
  /** Without a gap, oldest first, up to the version that is wanted. */
  lineage: readonly VersionRecord[]
  /** The id of the live version. */
  live: string | undefined
  /** Those that may be trusted. */
  snapshots: readonly SnapshotRecord[]
  has(hash: string): boolean
  /** Pieces that nobody could supply. */
  gone: ReadonlySet<string>
}

/** Deltas onto the live weights, or a rebuild from a whole copy. */
export type FetchPlan = ({ base: undefined; snapshot?: undefined; deltas: VersionRecord[] } | Route) & {
  pieces: PieceRef[]
  cost: number
}

/** The least of a plan that still makes progress, for a store that has no room for all of it at once. */
export function firstStep(plan: FetchPlan): FetchPlan {
  if (plan.base) return { ...plan, deltas: [], pieces: piecesOf({ ...plan, deltas: [] }) }
  return { ...plan, deltas: plan.deltas.slice(0, 1), pieces: payloadOf(plan.deltas[0]) }
}

export function planFetch({ lineage, live, snapshots, has, gone }: Situation): FetchPlan | undefined {
  const { modelBytes } = lineage[lineage.length - 1]
  const costOf = (pieces: PieceRef[]): number =>
    pieces.reduce(
      (sum, { hash, size }) => sum + (has(hash) ? 0 : gone.has(hash) ? Infinity : size),
      modelBytes * PASS_COST,
    )
  let best: { cost: number; from: number; whole: boolean; snapshot?: SnapshotRecord } | undefined
  const consider = (option: NonNullable<typeof best>): void => {
    if (option.cost < (best?.cost ?? Infinity)) best = option
  }
  // The layout and the files are the same from version to version, as a rule, and so do not sway the choice.
  let deltasCost = 0
  for (let index = lineage.length - 1; index >= 0 && deltasCost < (best?.cost ?? Infinity); index--) {
    const version = lineage[index]
    const lacksExtras = costOf(payloadOf(version, [])) === Infinity
    if (lacksExtras) break
    for (const snapshot of snapshots.filter((candidate) => candidate.version.id === idOf(version))) {
      consider({ cost: deltasCost + costOf(snapshot.pieces), from: index, whole: true, snapshot })
    }
    if (!version.delta) {
      consider({ cost: deltasCost + costOf(version.pieces), from: index, whole: true })
      break
    }
    deltasCost += costOf(version.pieces)
    if (version.parent === live) consider({ cost: deltasCost, from: index, whole: false })
  }
  if (!best) return undefined
  const { cost, from, whole, snapshot } = best
  if (!whole) {
    const deltas = lineage.slice(from)
    return { base: undefined, deltas, cost, pieces: deltas.flatMap((delta) => payloadOf(delta)) }
  }
  const route = { base: lineage[from], snapshot, deltas: lineage.slice(from + 1) }
  return { ...route, cost, pieces: piecesOf(route) }
}
