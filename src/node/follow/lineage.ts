import { WeightSyncError } from '../../errors.js'
import {
  describe,
  parentOf,
  snapshotDueAt,
  type VersionRecord,
  type VersionRef,
} from '../../history/records/model-records.js'
import type { ModelHistory } from '../../history/store/model-history.js'
import { lineBytes } from '../../history/store/version-log.js'
import type { MemoryPool } from '../../weights/memory/ledger.js'
import type { RecordClient } from './record-client.js'

/** A node takes no more of the past than this, unless it takes more to reach the last two snapshots. */
const HORIZON = { versions: 4096, bytes: 16 * 2 ** 20 }

export interface Lineage {
  /** Without a gap, oldest first, up to the target. */
  records: VersionRecord[]
  /** Gives back the memory that they count against. */
  release(): void
}

export interface LineageRequest {
  target: VersionRef
  suppliers: string[]
  /** The target's record, if it came with an announcement. Not yet checked. */
  given?: VersionRecord
  /** Goes on past this node's own branch, for a node whose log is in doubt or too short. */
  all: boolean
}

/** The target and its ancestors, back to where they meet this node's branch. */
export async function fetchLineage(
  { records: client, pool }: { records: RecordClient; pool: MemoryPool },
  history: ModelHistory,
  { target, suppliers, given, all }: LineageRequest,
): Promise<Lineage> {
  const { model, branch } = history
  const records: VersionRecord[] = []
  const releases: (() => void)[] = []
  const release = (): void => {
    for (const giveBack of releases) giveBack()
  }
  const atHand = given ?? (await history.record(target))
  let batch = atHand ? [atHand] : []
  await client.check(model, target, batch)
  let count = Math.max(1, target.seq - (branch.head?.seq ?? 0))
  let [bytes, marks] = [0, 0]
  try {
    for (let next: VersionRef | undefined = target; next && records.length < HORIZON.versions; ) {
      if (batch.length === 0) {
        const local = all ? await history.record(next) : undefined
        batch = local ? [local] : await client.versions(model, next, count, suppliers)
        count *= 2
      }
      const version = batch.shift()
      if (!version) break
      const size = lineBytes(version)
      bytes += size
      if (marks >= 2 && (bytes > HORIZON.bytes || size > pool.free)) break
      releases.push(pool.take(size, `Fetching the records behind ${describe(model, target)}`))
      records.push(version)
      if (snapshotDueAt(version) === version.seq) marks++
      next = parentOf(version)
      if (next && !all && (await branch.includes(next))) break
    }
    if (records.length > 0) return { records: records.reverse(), release }
    throw new WeightSyncError('unavailable', `No member that is online has the record of ${describe(model, target)}.`)
  } catch (error) {
    release()
    throw error
  }
}
