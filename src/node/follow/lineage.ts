// Fetches and checks the records behind a head that a member has announced.
import { toWeightSyncError, WeightSyncError } from '../../errors.js'
import {
  describe,
  parentOf,
  type SnapshotRecord,
  type VersionRecord,
  type VersionRef,
} from '../../history/records/model-records.js'
import { idOf } from '../../history/records/record.js'
import type { ModelHistory } from '../../history/store/model-history.js'
import { MAX_VERSIONS } from '../mesh/messages.js'
import type { Network } from '../network.js'

/** A joiner takes no more of the past than this. */
export const HORIZON = 4096
const MEMBERS_ASKED = 3

/** The first answer that passes `ask`'s checks, from a few of these members in turn. */
async function fromAny<T>(
  network: Network,
  model: string,
  peers: string[],
  ask: (peer: string) => Promise<T | undefined>,
): Promise<T | undefined> {
  let failure: WeightSyncError | undefined
  for (const peer of peers.slice(0, MEMBERS_ASKED)) {
    try {
      const answer = await ask(peer)
      if (answer !== undefined) return answer
    } catch (error) {
      network.core.signal.throwIfAborted()
      network.blame(peer, model, error)
      failure ??= toWeightSyncError(error)
    }
  }
  if (failure) throw failure
  return undefined
}

/**
 * The target and its ancestors, oldest first, back to where they meet this node's branch. With `all` they go on past
 * that point, for a node whose own log is in doubt.
 */
export async function fetchLineage(
  network: Network,
  history: ModelHistory,
  target: VersionRef,
  options: { suppliers: string[]; given?: VersionRecord; all: boolean },
): Promise<VersionRecord[]> {
  const { model, branch } = history
  const { authority } = network.core
  const checked = async (versions: VersionRecord[], from: VersionRef): Promise<VersionRecord[] | undefined> => {
    let expected: VersionRef | undefined = from
    for (const version of versions) {
      await authority.checkVersion(version)
      if (idOf(version) !== expected?.id || version.seq !== expected.seq || version.model !== model) {
        throw new WeightSyncError('bad_record', `The records behind ${describe(model, from)} do not link up.`)
      }
      expected = parentOf(version)
    }
    return versions.length > 0 ? versions : undefined
  }

  const lineage: VersionRecord[] = []
  const atHand = options.given ?? (await history.record(target))
  let batch = (await checked(atHand ? [atHand] : [], target)) ?? []
  let count = Math.max(1, target.seq - (branch.head?.seq ?? 0))
  for (let next: VersionRef | undefined = target; next && lineage.length < HORIZON; ) {
    const from: VersionRef = next
    if (batch.length === 0) {
      const request = { model, from, count: Math.min(MAX_VERSIONS, count) }
      const ask = async (peer: string): Promise<VersionRecord[] | undefined> =>
        checked((await network.exchange.request(peer, 'versions', request)).body.versions, from)
      const local = options.all ? await history.record(from) : undefined
      batch = local ? [local] : ((await fromAny(network, model, options.suppliers, ask)) ?? [])
      count *= 2
    }
    const version = batch.shift()
    if (!version) break
    lineage.push(version)
    next = parentOf(version)
    if (next && !options.all && (await branch.includes(next))) break
  }
  if (lineage.length > 0) return lineage.reverse()
  throw new WeightSyncError('unavailable', `No member that is online has the record of ${describe(model, target)}.`)
}

/** The newest snapshots of these members that a writer signed. */
export async function fetchSnapshots(network: Network, model: string, suppliers: string[]): Promise<SnapshotRecord[]> {
  const { authority } = network.core
  const ask = async (peer: string): Promise<SnapshotRecord[]> => {
    const { snapshots } = (await network.exchange.request(peer, 'snapshots', { model })).body
    for (const snapshot of snapshots) await authority.authenticate(snapshot)
    return snapshots.filter((snapshot) => snapshot.model === model && authority.isWriter(snapshot))
  }
  const asking = suppliers
    .slice(0, MEMBERS_ASKED)
    .map((peer) => fromAny(network, model, [peer], ask).catch(() => undefined))
  return (await Promise.all(asking)).flatMap((snapshots) => snapshots ?? [])
}
