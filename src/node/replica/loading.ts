// From pieces to a holder.

import { hasCode, quote, WeightSyncError } from '../../errors.js'
import { alteredError, checkUnaltered, type PieceReader } from '../../history/content/payload.js'
import { decodeDelta } from '../../history/content/replay.js'
import { nameOf, type VersionRecord } from '../../history/records/model-records.js'
import type { Route } from '../../history/records/route.js'
import { hashBlock } from '../../weights/codecs/xxh3.js'
import { lacksMemory } from '../../weights/memory/ledger.js'
import { eachBlock, type Pacing } from '../../weights/pacing.js'
import type { Coding } from '../../weights/patch/jobs.js'
import type { ChangeVisitor } from '../../weights/patch/span-codec.js'
import type { Block } from '../../weights/tensors/layout.js'
import type { Holder, Loaded, Lock, Staged, Staging, Switch } from './holder.js'

/** Whether somebody has written to it, or the disk has lost it. */
export function isAltered({ source }: Loaded, block: Block): Promise<boolean> {
  return source.readBlock(block).then(
    (bytes) => hashBlock(bytes) !== source.hashes[block.index],
    (error: unknown) => hasCode(error, 'damaged'),
  )
}

export function alteredIn({ place }: Loaded, tensor: string): WeightSyncError {
  if (place === 'memory') return alteredError(tensor)
  const message = `The working copy of tensor ${quote(tensor)} on disk is damaged, and is made again from the store.`
  return new WeightSyncError('damaged', `${message} If this goes on, check the disk.`)
}

/** The first tensor that somebody has written to. */
export async function findAltered(loaded: Loaded, pacing: Pacing): Promise<string | undefined> {
  let altered: string | undefined
  await eachBlock(loaded.source.layout, pacing, async (block) => {
    if (altered === undefined && (await isAltered(loaded, block))) altered = block.tensor.name
  })
  return altered
}

/** For changes that were decoded with `rehash`. */
export function stagingOn({ source }: Loaded, staging: Staging | undefined): ChangeVisitor {
  return (run, hashes, change) => {
    // A patch is checked by the version's checksum.
    if (change === 'unchanged') checkUnaltered(source, run, hashes)
    return staging?.put(run, hashes, change)
  }
}

/** Proves that the delta turns `parent` into its version, and hands the result to `staging` if there is one. */
export function checkDelta(
  parent: Loaded,
  version: VersionRecord,
  read: PieceReader,
  coding: Coding,
  staging?: Staging,
): Promise<void> {
  return decodeDelta(parent, version, read, { ...coding, rehash: true }, stagingOn(parent, staging))
}

/** Prepares a version beside its parent, which is live. */
export async function stageDelta(
  holder: Holder,
  version: VersionRecord,
  read: PieceReader,
  coding: Coding,
): Promise<Staged> {
  const staging = await holder.stageDelta(`Applying ${nameOf(version)}`, { canOverwrite: true })
  try {
    await checkDelta(holder.live as Loaded, version, read, coding, staging)
    await staging.prepare()
    return staging
  } catch (error) {
    staging.discard()
    throw error
  }
}

/** Nothing, if there is no room for that but the holder could take the version in the live one's place. */
export function stagedIfRoom(holder: Holder, staging: Promise<Staged>): Promise<Staged | undefined> {
  return staging.catch((error: unknown) =>
    lacksMemory(error) && holder.mayOverwrite ? undefined : Promise.reject(error),
  )
}

/** Makes live the end of a stored route: one delta onto the live version, or any route from a whole copy. */
export async function makeLive(
  holder: Holder,
  version: VersionRecord,
  route: Route,
  read: PieceReader,
  coding: Coding,
  lock: Lock,
): Promise<Switch> {
  const purpose = `Loading ${nameOf(version)}`
  const staging = route.base ? holder.stageRoute(route, read, purpose) : stageDelta(holder, version, read, coding)
  const staged = await stagedIfRoom(holder, staging)
  return staged ? staged.commit(version, lock).finally(staged.discard) : holder.overwrite(route, read, lock, purpose)
}
