// A merge as a stream of blocks, for the writer that makes it and for whoever checks it.
import { quote, WeightSyncError } from '../../errors.js'
import type { Entry } from '../../framing/entries.js'
import { decodeBlock, hasNonFinite } from '../../weights/block-codec.js'
import { type DType, unitBytes } from '../../weights/dtypes.js'
import { blockMovement, excludedOwners, type MergeStrategy, mergeBlock, type Vote } from '../../weights/merge.js'
import type { TensorSource } from '../../weights/source.js'
import { blockOf, type Weights } from '../../weights/weights.js'
import type { ContributionRecord } from '../records/model-records.js'
import { idOf, sortBy } from '../records/record.js'
import { checkChecksum, EntryCursor, eachBlock, type Pass, type PieceReader } from './payload.js'

/** A contribution, with the weights that it started from. They have the head's layout. */
export interface Based {
  record: ContributionRecord
  base: Weights
}

export interface MergeSource extends TensorSource {
  /** Complete once every block has been read. */
  totals(): { mergedElements: number; norm: number }
}

/** Must be read once, block by block in order. It holds one piece of each contribution, and no more. */
export function mergeSource(
  head: Weights,
  contributions: readonly Based[],
  rule: { strategy: MergeStrategy; trim: number; exclude: readonly string[] },
  read: PieceReader,
): MergeSource {
  const voters = sortBy(contributions, ({ record }) => idOf(record)).map((based) => ({
    ...based,
    cursor: new EntryCursor(based.record.pieces, read, false),
  }))
  const excluded = excludedOwners(head.layout, rule.exclude)
  let next = 0
  let mergedElements = 0
  let sumSquares = 0
  return {
    layout: head.layout,
    totals: () => ({ mergedElements, norm: Math.min(Number.MAX_VALUE, Math.sqrt(sumSquares)) }),
    async read() {
      const block = head.layout.blocks[next++]
      const { name, dtype } = block.tensor
      const current = blockOf(head, block)
      const entries: (Entry | undefined)[] = []
      for (const { cursor } of voters) entries.push(await cursor.take(block.index))
      if (excluded.has(name) || entries.every((entry) => !entry)) return current
      function* votes(): Iterable<Vote> {
        for (const [index, { record, base }] of voters.entries()) {
          const entry = entries[index]
          const from = blockOf(base, block)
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

/** Whether a unit that differs from the base is NaN or infinite. A base may hold a mask of -inf, which is no fault. */
function touchedNonFinite(dtype: DType, base: Uint8Array, values: Uint8Array): boolean {
  if (!hasNonFinite(dtype, values)) return false
  const width = unitBytes(dtype)
  return hasNonFinite(
    dtype,
    new Uint8Array(values).map((byte, at) => {
      const start = at - (at % width)
      return Buffer.compare(base.subarray(start, start + width), values.subarray(start, start + width)) === 0 ? 0 : byte
    }),
  )
}

/** Decodes a contribution whole, and gives the L2 norm of its movement. Throws if it could not be merged. */
export async function measureContribution({ record, base }: Based, read: PieceReader, pass: Pass): Promise<number> {
  const cursor = new EntryCursor(record.pieces, read)
  const hashes = base.hashes.slice()
  let sumSquares = 0
  await eachBlock(base.layout, pass, async (block) => {
    const entry = await cursor.take(block.index)
    if (!entry) return
    const { name, dtype } = block.tensor
    const from = blockOf(base, block)
    const { result, hash } = decodeBlock(dtype, from, entry.codec, entry.bytes)
    const values = new Uint8Array(result)
    hashes[block.index] = hash
    if (touchedNonFinite(dtype, from, values))
      throw new WeightSyncError('non_finite', `Tensor ${quote(name)} holds NaN or infinity.`)
    sumSquares += blockMovement(dtype, from, values)
  })
  await cursor.finish()
  checkChecksum(hashes, record.checksum, 'the contribution')
  return Math.sqrt(sumSquares)
}
