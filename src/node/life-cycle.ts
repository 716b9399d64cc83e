// The order in which a node starts and stops.

import { isDeepStrictEqual } from 'node:util'
import { peerIdFromPrivateKey } from '@libp2p/peer-id'
import { WeightSyncError } from '../errors.js'
import type { Membership } from '../history/folder/data-folder.js'
import type { RosterRecord } from '../history/records/member-records.js'
import { lastCopy } from './archive/last-copy.js'
import type { Assembled } from './assemble.js'
import type { Host } from './host.js'
import { type Invitation, type JoinOptions, keepTrying, resolveMembership } from './members/joining.js'
import { askForMesh } from './mesh/greeting.js'
import { briefly, withSignals } from './runtime/waiting.js'

/** Followers make the same snapshots, but joiners accept those only with a writer's signature. */
const LAST_SNAPSHOT_MS = 2000
const FIRST_LOOK_MS = 5000

export interface Joining {
  membership: Membership
  /** The node has yet to be admitted. */
  first: boolean
  /** From its ticket. */
  roster?: RosterRecord
}

export async function findMesh(
  { env, transport, folder: { files }, privateKey }: Host,
  invitation: Invitation | undefined,
  options: JoinOptions,
): Promise<Joining> {
  if (privateKey.type !== 'Ed25519' && privateKey.type !== 'secp256k1') {
    throw new WeightSyncError(
      'bad_argument',
      `A ${privateKey.type} key cannot be checked from its peer id alone. Use an Ed25519 key.`,
    )
  }
  const peer = peerIdFromPrivateKey(privateKey).toString()
  const found = await resolveMembership(
    { peer, files, askForMesh: (address, signal) => askForMesh(env, transport, address, signal) },
    invitation,
    options,
  )
  if (options.ephemeral && found.membership.mesh === peer) {
    throw new WeightSyncError(
      'bad_argument',
      "--ephemeral (ephemeral) is for a node that joins, and this one would be its mesh's owner, who is never forgotten. Give a ticket and a new folder, or leave it out.",
    )
  }
  return { ...found, roster: invitation && 'roster' in invitation ? invitation.roster : undefined }
}

export async function start(
  host: Host,
  node: Assembled,
  { membership, first, roster }: Joining,
  options: JoinOptions,
): Promise<void> {
  const { files } = host.folder
  const stored = await files.readSealed('membership')
  if (!stored && !first) await files.writeSealed('members', [])
  await node.rules.load(options.via.length > 0)
  await node.models.load()
  options.signal?.throwIfAborted()
  for (const path of files.repaired) {
    const message = `One of the two copies in the file ${path} was damaged, and has been repaired.`
    node.problems.report(new WeightSyncError('damaged', message))
  }
  // Stored before anything is fetched, so that a folder with weights always says whose they are. If it is unchanged
  // nothing is written, so that a node can start on a full disk.
  if (!isDeepStrictEqual(stored, membership)) await files.writeSealed('membership', membership)
  if (roster) await node.noticeboard.post(roster)
  await host.transport.listen(node.listener)
  await node.presence.report()
  node.archive?.start()
  if (first) await joinFirst(host, node, options)
  else node.neighbours.start()
}

/** A node that finds nobody starts all the same. One that is turned away, or finds only another mesh, does not. */
async function lookFirst({ clock, changes, neighbours }: Assembled, options: JoinOptions): Promise<void> {
  neighbours.start()
  const deadline = { clock, ms: Math.min(FIRST_LOOK_MS, options.joinTimeout ?? Infinity), error: Error }
  const settled = (signal: AbortSignal): Promise<true> => changes.until(() => neighbours.settled || undefined, signal)
  await withSignals([options.signal], settled, deadline).catch(() => options.signal?.throwIfAborted())
  const { shutOut, search } = neighbours
  const refusal = shutOut ?? (search.alone?.code === 'wrong_mesh' ? search.alone : null)
  if (refusal) throw new WeightSyncError(refusal.code, refusal.message)
}

/** After a failure the folder is free for another ticket, unless some member has admitted the node meanwhile. */
async function joinFirst({ folder: { files } }: Host, node: Assembled, options: JoinOptions): Promise<void> {
  const { tasks, noticeboard, neighbours, via, archive } = node
  try {
    if (via.length > 0 || archive || neighbours.contacts.length === 0) return await lookFirst(node, options)
    await keepTrying(
      neighbours.contacts.map((peer) => () => neighbours.connect(peer)),
      options,
    )
    neighbours.start()
  } catch (error) {
    await tasks.stop()
    if (noticeboard.others().length === 0)
      for (const path of ['rules', 'members', 'membership']) await files.remove(path)
    throw error
  }
}

/** `copyMs` is how long a writer may go on copying to its archive. */
export async function stop(host: Host, node: Assembled, copyMs: number): Promise<void> {
  const { archive, decisionCopier, models } = node
  const errands = [decisionCopier, ...models.followed().map(({ copier }) => copier)].flatMap(
    (each) => each?.errand ?? [],
  )
  try {
    if (archive && copyMs > 0 && !host.folder.lost?.aborted) await lastCopy(host.env, archive, errands, copyMs)
  } finally {
    await leave(host, node)
  }
}

async function leave(host: Host, node: Assembled): Promise<void> {
  const { tasks, store, snapshotQueue, identity, rules, links, presence, neighbours } = node
  try {
    if (identity.role === 'writer' && links.size > 0 && snapshotQueue.size > 0)
      await briefly(host.env, LAST_SNAPSHOT_MS, snapshotQueue.idle())
    // Saying goodbye is a courtesy, and nothing must keep a node from stopping.
    await presence
      .report(true)
      .then(() => neighbours.leave())
      .catch(() => {})
    await tasks.stop()
    await store.idle()
    await node.working.close()
    if (!host.folder.lost?.aborted) await rules.saveLast()
    await host.transport.close()
  } finally {
    await host.close()
  }
}
