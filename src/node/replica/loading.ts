// From pieces to a holder.
import { hasCode, quote, WeightSyncError } from '../../errors.js'
import { alteredError } from '../../history/content/checks.js'
import type { PieceReader } from '../../history/content/payload.js'
import { followPath } from '../../history/content/replay.js'
import { nameOf } from '../../history/records/model-records.js'
import { endOf, type Path, type WholeRoute } from '../../history/records/route.js'
import { sumBlock } from '../../weights/codecs/checksum.js'
import { lacksMemory } from '../../weights/memory/ledger.js'
import { eachBlock, type Pacing } from '../../weights/pacing.js'
import type { Coding } from '../../weights/patch/jobs.js'
import type { Block } from '../../weights/tensors/layout.js'
import type { Holder, Loaded, Lock, Staged } from './holder.js'

/** Whether somebody has written to it, or the disk has lost it. */
export function isAltered({ source }: Loaded, block: Block): Promise<boolean> {
  return source.readBlock(block).then(
    (bytes) => sumBlock(bytes) !== source.blockSums[block.index],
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

/** Nothing, if there is no room for that but the holder could take the version in the live one's place. */
export function stagedIfRoom(holder: Holder, staging: Promise<Staged>): Promise<Staged | undefined> {
  return staging.catch((error: unknown) =>
    lacksMemory(error) && holder.mayOverwrite ? undefined : Promise.reject(error),
  )
}

/** Proves that a path from the live version gives its end, and prepares that as `stagedIfRoom` does. */
export async function stagePath(
  holder: Holder,
  path: Path,
  read: PieceReader,
  coding: Coding,
): Promise<Staged | undefined> {
  const live = holder.live as Loaded
  const stage = async (): Promise<Staged> => {
    const staging = await holder.stageDelta(`Applying ${nameOf(path.to)}`, { canOverwrite: true })
    try {
      await staging.prepare(await followPath(live, path, read, coding, staging.put))
      return staging
    } catch (error) {
      staging.discard()
      throw error
    }
  }
  const staged = await stagedIfRoom(holder, stage())
  if (!staged) await followPath(live, path, read, coding)
  return staged
}

/** Makes live the end of a stored way: a path from the live version, or a route from a whole copy. */
export async function makeLive(
  holder: Holder,
  way: Path | WholeRoute,
  read: PieceReader,
  coding: Coding,
  lock: Lock,
): Promise<number> {
  const version = 'to' in way ? way.to : endOf(way)
  const purpose = `Loading ${nameOf(version)}`
  const staged = await ('to' in way
    ? stagePath(holder, way, read, coding)
    : stagedIfRoom(holder, holder.stageRoute(way, read, purpose)))
  return staged ? staged.commit(version, lock).finally(staged.discard) : holder.overwrite(way, read, lock, purpose)
}
