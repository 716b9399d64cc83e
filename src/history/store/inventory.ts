import { type PieceRef, payloadOf, type SnapshotRecord } from '../records/model-records.js'
import { idOf } from '../records/record.js'
import type { WholeRoute } from '../records/route.js'
import { keyOfState } from './carry-box.js'
import type { ModelHistory } from './model-history.js'
import type { Item, StoredVersion } from './retention.js'

/** What peers may be counting on. */
export interface Demand {
  wasServedLately: (hash: string) => boolean
  /** Whether a joiner would accept it. */
  isVouched: (snapshot: SnapshotRecord) => boolean
}

type Kind = 'payload' | 'snapshot' | 'contribution' | 'state'

const keyOf = (kind: Kind, id: string): string => `${kind}/${id}`

export function idsOfKind(items: readonly Item[], kind: Kind): string[] {
  return items.filter(({ key }) => key.startsWith(`${kind}/`)).map(({ key }) => key.slice(kind.length + 1))
}

function keysOf(route: WholeRoute | undefined): string[] {
  if (!route) return []
  return [
    keyOf(route.snapshot ? 'snapshot' : 'payload', idOf(route.base)),
    ...route.deltas.map((delta) => keyOf('payload', idOf(delta))),
  ]
}

/** One model's part of what retention plans over. */
export function inventoryOf(
  history: ModelHistory,
  demand: Demand,
): { versions: StoredVersion[]; contributions: Item[] } {
  const { model } = history
  const needed = new Set(
    [...history.protectedIds()].flatMap((id) => [
      ...keysOf(history.route(id)),
      ...keysOf(history.route(id, { intact: true })),
    ]),
  )
  const joinersRoute = history.head && history.route(idOf(history.head), { usesSnapshot: demand.isVouched })
  const forJoiners = new Set(keysOf(joinersRoute))
  const item = (key: string, what: Item['what'], seq: number, all: PieceRef[], own = all): Item => ({
    key,
    what,
    model,
    seq,
    hashes: history.expand(all).map(({ hash }) => hash),
    needed: needed.has(key),
    wanted: forJoiners.has(key) || history.expand(own).some(({ hash }) => demand.wasServedLately(hash)),
  })

  const versions = [...history.retained]
    .sort(([, a], [, b]) => a.version.seq - b.version.seq)
    .map(([id, { version, payload, difference, snapshot }]): StoredVersion => {
      const { seq, parent, delta } = version
      const pieces = difference ? [...version.pieces, ...difference.pieces] : version.pieces
      const own =
        payload && item(keyOf('payload', id), delta ? 'delta' : 'snapshot', seq, payloadOf(version, pieces), pieces)
      const copied = snapshot?.record.pieces
      const copy = copied && item(keyOf('snapshot', id), 'snapshot', seq, payloadOf(version, copied), copied)
      // A whole version with a snapshot too has no use for its own pieces, just as a delta into one has little.
      const parts = delta || copy ? { delta: own, snapshot: copy } : { snapshot: own }
      return { id, parent, age: (history.head?.seq ?? 0) - seq, ...parts }
    })
  const contributions = history.contributions
    .all()
    .filter(({ outgoing, queuedAt }) => !outgoing && queuedAt === null)
    .map(({ record, mergedInto }) =>
      item(keyOf('contribution', idOf(record)), 'contribution', mergedInto ?? 0, record.pieces),
    )
  const { carried } = history.contributions
  const states = carried
    .states()
    .filter(({ seq }) => seq < Math.min(carried.neededFrom, history.head?.seq ?? 0))
    .map((state) => item(keyOf('state', keyOfState(state)), 'contribution', state.seq, state.pieces))
  return { versions, contributions: [...contributions, ...states] }
}
