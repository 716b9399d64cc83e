// The pieces of a whole copy, as they are read.
import { WeightSyncError } from '../../errors.js'
import { RAW } from '../../weights/codecs/block-codec.js'
import { eachBlock } from '../../weights/pacing.js'
import type { Coding } from '../../weights/patch/jobs.js'
import { sumAndPlace } from '../../weights/patch/whole-jobs.js'
import type { Block, Layout } from '../../weights/tensors/layout.js'
import type { BlockSource } from '../../weights/tensors/source.js'
import type { Entries } from './payload.js'

/** While one piece fills arrays, so many more are read and hashed. */
export const FILL_AHEAD = 3

export type WholeCopy = BlockSource & Pick<Entries, 'finish'>

/** Its blocks are not checked against any sum. */
export function wholeCopy(layout: Layout, entries: Entries, what: string): WholeCopy {
  const readBlock = async ({ index, length }: Block): Promise<Uint8Array> => {
    const entry = await entries.take(index)
    if (entry?.codec === RAW && entry.bytes.length === length) return entry.bytes
    throw new WeightSyncError('malformed', `The whole copy of ${what} lacks the raw bytes of block ${index}.`)
  }
  return { layout, readBlock, finish: () => entries.finish() }
}

/** Copies every block to its place, and shows it to `see`, in order. */
export async function fillFrom(
  copy: WholeCopy,
  placeOf: (block: Block) => Uint8Array,
  coding: Coding,
  see: (block: Block, bytes: Uint8Array, sum: bigint) => void,
): Promise<void> {
  await coding.workers.run(copy.layout.bytes, (jobs) =>
    eachBlock(copy.layout, coding, async (block) =>
      sumAndPlace(jobs, await copy.readBlock(block), placeOf(block), ([sum], bytes) => see(block, bytes, sum)),
    ),
  )
  await copy.finish()
}
