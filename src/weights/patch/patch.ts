// Reading and writing the units that a patch names.
import { WeightSyncError } from '../../errors.js'
import { getKernel } from '../kernel/kernel.js'
import { copyInto } from '../memory/buffers.js'
import { unitBytes } from '../tensors/dtypes.js'
import type { Block } from '../tensors/layout.js'
import type { Patch } from '../tensors/source.js'

/** A patch that lists its units. */
export type ListPatch = Patch & { indices: Uint32Array }

/** Integers, never floats, so that NaN payloads survive. */
type Units = { [index: number]: number | bigint }

/** `bytes` are aligned to the width. */
function unitsOf({ buffer, byteOffset, length }: Uint8Array, width: number): Units {
  const Type = width === 1 ? Uint8Array : width === 2 ? Uint16Array : width === 4 ? Int32Array : BigInt64Array
  return new Type(buffer as ArrayBuffer, byteOffset, length / width)
}

export const patchBytes = ({ indices, values }: Patch): number => (indices?.byteLength ?? 0) + values.length

// These three loops are apart and bare, so that they are compiled early, and many of their cache misses overlap.

function pick(to: Units, from: Units, indices: Uint32Array, count: number, first: number): void {
  let i = 0
  // Loads with no store between them take two thirds of the time.
  for (; i + 4 <= count; i += 4) {
    const a = from[first + indices[i]]
    const b = from[first + indices[i + 1]]
    const c = from[first + indices[i + 2]]
    to[i + 3] = from[first + indices[i + 3]]
    to[i] = a
    to[i + 1] = b
    to[i + 2] = c
  }
  for (; i < count; i++) to[i] = from[first + indices[i]]
}

function place(to: Units, from: Units, indices: Uint32Array, count: number, first: number): void {
  for (let i = 0; i < count; i++) to[first + indices[i]] = from[i]
}

export function shift(to: Uint32Array, at: number, from: Uint32Array, by: number): void {
  for (let i = 0, count = from.length; i < count; i++) to[at + i] = from[i] + by
}

export function scatter(target: Uint8Array, width: number, { indices, origin = 0, values }: ListPatch): void {
  place(unitsOf(target, width), unitsOf(values, width), indices, indices.length, 0 - origin)
}

/** Fills the patch's values from `source`. */
export function gather(source: Uint8Array, width: number, { indices, origin = 0, values }: ListPatch): void {
  pick(unitsOf(values, width), unitsOf(source, width), indices, indices.length, 0 - origin)
}

/** Copying so many bytes in order takes as long as one load that misses the cache. */
const BYTES_PER_MISS = 300

/** Gives the kernel a block's values at the indices that it has listed. */
export function pickOlds(block: Uint8Array, width: number, count: number): void {
  const kernel = getKernel()
  if (count * BYTES_PER_MISS > block.length) {
    kernel.load(kernel.at.BASE, block)
    kernel.run.pickOlds(width, count)
  } else {
    const values = kernel.view(kernel.at.OLD_VALUES, count * width)
    gather(block, width, { indices: kernel.indices.subarray(0, count), values })
  }
}

/** How many of the indices are below `limit`. */
export function countBelow(indices: Uint32Array, limit: number): number {
  let [low, high] = [0, indices.length]
  while (low < high) {
    const middle = (low + high) >>> 1
    if (indices[middle] < limit) low = middle + 1
    else high = middle
  }
  return low
}

/** For indices from outside, before anything else is done with them. */
export function checkIndices({ indices, origin = 0 }: ListPatch, units: number): void {
  for (let i = 0, least = origin; i < indices.length; least = indices[i++] + 1) {
    if (indices[i] >= least && indices[i] < origin + units) continue
    const message = `A patch has the index ${indices[i]}. Make its indices ascend, and stay within the run that it covers.`
    throw new WeightSyncError('malformed', message)
  }
}

/** What a run's patch says of a part of that run. Parts that follow one another share out all of its indices. */
export function slicePatch(run: Block, patch: Patch, { offset, length }: Pick<Block, 'offset' | 'length'>): Patch {
  const { indices, values } = patch
  const start = offset - run.offset
  if (!indices) return { values: values.subarray(start, start + length) }
  const width = unitBytes(run.tensor.dtype)
  const origin = (patch.origin ?? 0) + start / width
  const from = start === 0 ? 0 : countBelow(indices, origin)
  const to = start + length === run.length ? indices.length : countBelow(indices, origin + length / width)
  return { indices: indices.subarray(from, to), origin, values: values.subarray(from * width, to * width) }
}

/** Writes as much of a run's patch as falls within `target`, which has the tensor's bytes from `offset` on. */
export function applyPatch(target: Uint8Array, offset: number, run: Block, patch: Patch): void {
  const start = Math.max(offset, run.offset)
  const length = Math.min(offset + target.length, run.offset + run.length) - start
  if (length <= 0) return
  const part = slicePatch(run, patch, { offset: start, length })
  const bytes = target.subarray(start - offset, start - offset + length)
  if (part.indices) scatter(bytes, unitBytes(run.tensor.dtype), part as ListPatch)
  else copyInto(bytes, part.values)
}
