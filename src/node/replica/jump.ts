// From one version's weights to those of any other with the same layout, by only what differs.
import { checkChecksum } from '../../history/content/payload.js'
import type { CheckedSource } from '../../history/content/replay.js'
import { writeDelta } from '../../history/content/write-payload.js'
import { nameOf, type VersionRecord } from '../../history/records/model-records.js'
import type { Coding } from '../../weights/patch/jobs.js'
import type { BlockSource } from '../../weights/tensors/source.js'
import type { Holder, Loaded, Staged } from './holder.js'

const NOWHERE = { add: async ({ length }: Uint8Array, hash = '') => ({ hash, size: length }) }

/** Prepares `version`, whose weights `source` gives, beside the holder's live one. */
export async function stageJump(
  holder: Holder,
  version: VersionRecord,
  source: BlockSource & Partial<Pick<CheckedSource, 'finish'>>,
  coding: Coding,
): Promise<Staged> {
  const staging = await holder.stageDelta(`Loading ${nameOf(version)}`, { canOverwrite: true, isJump: true })
  try {
    await writeDelta((holder.live as Loaded).source, source, NOWHERE, coding, { change: staging.put })
    await source.finish?.()
    checkChecksum(staging.hashes, version.checksum, nameOf(version))
    await staging.prepare()
    return staging
  } catch (error) {
    staging.discard()
    throw error
  }
}
