// From a run's new bytes, or its patch, to the coded changes of its blocks.
import {
  type ChangeFacts,
  type EncodedBlock,
  encodeBlock,
  encodeListed,
  FEW,
  UNCHANGED,
} from '../codecs/block-codec.js'
import { getKernel } from '../kernel/kernel.js'
import { copyInto, copyOf } from '../memory/buffers.js'
import { type DType, unitBytes } from '../tensors/dtypes.js'
import { BLOCK_BYTES, blocksIn, SPAN_BYTES } from '../tensors/layout.js'
import { Listing } from './listing.js'
import { checkIndices, countBelow, type ListPatch, pickOlds, scatter, shift } from './patch.js'

export interface EncodedRun extends ChangeFacts {
  /** For each block that changes: its place in the run, its codec, and where its bytes end in the output. */
  coded: number[]
  /** What each block's sum gains. */
  added: BigUint64Array
}

export interface ComparedSpan extends EncodedRun {
  baseSums: BigUint64Array
  /** Where in the output its changes are listed, if they are few. */
  listedAt: number | undefined
}

const emptyRun = (base: Uint8Array): EncodedRun => ({
  ...{ changed: 0, movement: 0, nonFinite: false },
  ...{ coded: [], added: new BigUint64Array(blocksIn(base)) },
})

const endOf = ({ coded }: EncodedRun): number => coded.at(-1) ?? 0

function append(run: EncodedRun, block: number, encoded: EncodedBlock, output: Uint8Array): void {
  if (encoded.codec === UNCHANGED) return
  const start = endOf(run)
  copyInto(output.subarray(start, start + encoded.bytes.length), encoded.bytes)
  run.coded.push(block, encoded.codec, start + encoded.bytes.length)
  run.added[block] = encoded.added
  run.changed += encoded.changed
  run.movement += encoded.movement
  run.nonFinite ||= encoded.nonFinite
}

/** Where a span's changes wait until it is known how many there are. */
let waiting: Uint8Array | undefined

/** `output` is as long as the span. */
export function compareSpan(dtype: DType, base: Uint8Array, next: Uint8Array, output: Uint8Array): ComparedSpan {
  const width = unitBytes(dtype)
  const span = { ...emptyRun(base), baseSums: new BigUint64Array(blocksIn(base)) }
  waiting ??= new Uint8Array(SPAN_BYTES)
  const most = Math.floor((base.length / width) * FEW)
  let listing: Listing | undefined = new Listing(waiting, most, width)
  for (let block = 0, offset = 0; offset < base.length; block++, offset += BLOCK_BYTES) {
    const before = base.subarray(offset, offset + BLOCK_BYTES)
    const encoded = encodeBlock(dtype, before, next.subarray(offset, offset + BLOCK_BYTES))
    span.baseSums[block] = encoded.baseSum
    append(span, block, encoded, output)
    if (span.changed > most || encoded.changed * width > before.length / 2) listing = undefined
    listing?.take(encoded.changed, offset / width)
  }
  const listedAt = Listing.aligned(endOf(span))
  if (!listing || listedAt + Listing.bytes(span.changed, width) > output.length) return { ...span, listedAt: undefined }
  listing.copyTo(output.subarray(listedAt))
  return { ...span, listedAt }
}

/** The most that so many changes of a run come to. */
export const codedBytes = (length: number, count: number, width: number): number =>
  Math.min(length, count * (2 * width + 6) + 16 * Math.min(count, blocksIn({ length })))

/** It reads of `base` in proportion to the changes. */
export function encodePatch(dtype: DType, base: Uint8Array, patch: ListPatch, output: Uint8Array): EncodedRun {
  const { indices, origin = 0, values } = patch
  const width = unitBytes(dtype)
  checkIndices(patch, base.length / width)
  const kernel = getKernel()
  const [run, listed, blockUnits] = [emptyRun(base), kernel.indices, BLOCK_BYTES / width]
  for (let from = 0, count = 0; from < indices.length; from += count) {
    const block = Math.floor((indices[from] - origin) / blockUnits)
    const first = block * blockUnits
    count = countBelow(indices, origin + first + blockUnits) - from
    shift(listed, 0, indices.subarray(from, from + count), 0 - origin - first)
    const news = values.subarray(from * width, (from + count) * width)
    const before = base.subarray(first * width, first * width + BLOCK_BYTES)
    pickOlds(before, width, count)
    kernel.load(kernel.at.NEW_VALUES, news)
    let encoded = news.length <= before.length * FEW && encodeListed(dtype, kernel.run.keepChanges(width, count))
    if (!encoded || encoded.bytes.length >= before.length) {
      const next = copyOf(before)
      scatter(next, width, { indices: indices.subarray(from, from + count), origin: origin + first, values: news })
      encoded = encodeBlock(dtype, before, next)
    }
    append(run, block, encoded, output)
  }
  return run
}
