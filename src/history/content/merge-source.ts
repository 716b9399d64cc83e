// A merge as a stream of blocks, for the writer that makes it and for whoever checks it.
import { quote, WeightSyncError } from '../../errors.js'
import type { Entry } from '../../framing/entries.js'
import { addsNonFinite, decodeBlock } from '../../weights/block-codec.js'
import { blockMovement, excludedOwners, type MergeStrategy, mergeBlock, type Vote } from '../../weights/merge.js'
import type { Pacing } from '../../weights/pacing.js'
import type { BlockSource, VersionSource } from '../../weights/source.js'
import type { ContributionRecord } from '../records/model-records.js'
import { idOf, sortBy } from '../records/record.js'
import { PatchedSource } from './delta.js'
import { checkChecksum, EntryCursor, type PieceReader } from './payload.js'

/** A contribution, with the weights that it started from. They have the head's layout. */
export interface BasedContribution {
  record: ContributionRecord
  base: VersionSource
}

export interface MergeSource extends BlockSource {
  /** Complete once every block has been read. */
  totals(): { mergedElements: number; norm: number }
}

/** It keeps one piece of each contribution, and no more. */
export function mergeSource(
  head: VersionSource,
  contributions: readonly BasedContribution[],
  rule: { strategy: MergeStrategy; trim: number; exclude: readonly string[] },
  read: PieceReader,
): MergeSource {
  const voters = sortBy(contributions, ({ record }) => idOf(record)).map((based) => ({
    ...based,
    cursor: new EntryCursor(based.record.pieces, read, false),
  }))
  const excluded = excludedOwners(head.layout, rule.exclude)
  let mergedElements = 0
  let sumSquares = 0
  return {
    layout: head.layout,
    totals: () => ({ mergedElements, norm: Math.min(Number.MAX_VALUE, Math.sqrt(sumSquares)) }),
    async readBlock(block) {
      const { name, dtype } = block.tensor
      const current = await head.readBlock(block)
      const entries: (Entry | undefined)[] = []
      for (const { cursor } of voters) entries.push(await cursor.take(block.index))
      if (excluded.has(name) || entries.every((entry) => !entry)) return current
      const starts = new Map([[head, current]])
      for (const { base } of voters) if (!starts.has(base)) starts.set(base, await base.readBlock(block))
      // Votes are decoded one at a time into the same memory, so that it does not grow with their number.
      function* votes(): Iterable<Vote> {
        for (const [index, { record, base }] of voters.entries()) {
          const entry = entries[index]
          const from = starts.get(base) as Uint8Array
          const values = entry ? decodeBlock(dtype, from, entry.codec, entry.bytes).result : from
          yield { values, weight: record.samples, base: base === head ? undefined : from }
        }
      }
      const merged = mergeBlock(dtype, current, votes(), rule)
      mergedElements += merged.mergedElements
      sumSquares += merged.sumSquares
      return merged.bytes
    },
  }
}

/** Decodes a contribution whole, and gives the L2 norm of its movement. Throws if it could not be merged. */
export async function measureContribution(
  { record, base }: BasedContribution,
  read: PieceReader,
  pacing: Pacing,
): Promise<number> {
  const patched = new PatchedSource(base, new EntryCursor(record.pieces, read))
  let sumSquares = 0
  await patched.each(pacing, ({ tensor: { name, dtype } }, { before, bytes, change }) => {
    if (change === 'unchanged') return
    const values = new Uint8Array(bytes)
    if (addsNonFinite(dtype, before, values))
      throw new WeightSyncError('non_finite', `Tensor ${quote(name)} holds NaN or infinity.`)
    sumSquares += blockMovement(dtype, before, values)
  })
  checkChecksum(patched.hashes, record.checksum, 'the contribution')
  return Math.sqrt(sumSquares)
}
