// Sparse contributions cost their changes: the units that they touch are taken out of a block, and merged as a short one.
import { type Coded, countOfSteps, listSteps, STEPS } from '../codecs/block-codec.js'
import { getKernel } from '../kernel/kernel.js'
import { copyOf } from '../memory/buffers.js'
import { gather, scatter } from '../patch/patch.js'
import { type DType, unitBytes } from '../tensors/dtypes.js'
import { bytesOf } from '../tensors/tensors.js'
import { type MergedBlock, type MergeRule, mergeBlock, type Vote } from './block.js'
import type { Carry } from './carry.js'

/** Past this share of a block, picking costs more than it saves. */
const MOST = 1 / 2

/** The units that any of a block's changes touch, ascending. Nothing, unless all list theirs and those are few. */
export function touchedBy(dtype: DType, length: number, changes: readonly Coded[]): Uint32Array | undefined {
  const unit = unitBytes(dtype)
  const most = changes.reduce((sum, { codec, bytes }) => sum + (codec === STEPS ? countOfSteps(bytes) : Infinity), 0)
  if (most > (length / unit) * MOST) return undefined
  const all = new Uint32Array(most)
  let end = 0
  for (const change of changes) {
    const count = listSteps(unit, length, change)
    all.set(getKernel().indices.subarray(0, count), end)
    end += count
  }
  return changes.length === 1 ? all : all.sort().filter((index, at) => index !== all[at - 1])
}

/** A new array. */
export function pickUnits(bytes: Uint8Array, unit: number, indices: Uint32Array): Uint8Array {
  const values = new Uint8Array(indices.length * unit)
  gather(bytes.byteOffset % unit === 0 ? bytes : copyOf(bytes), unit, { indices, values })
  return values
}

/** Gives the bits that `mergeBlock` would, for votes that touch only these units, and a carry with no momentum. */
export function mergeUnits(
  indices: Uint32Array,
  dtype: DType,
  base: Uint8Array,
  votes: Iterable<Vote>,
  rule: MergeRule,
  carry: Carry,
): MergedBlock {
  const unit = unitBytes(dtype)
  const pick = (bytes: Uint8Array): Uint8Array => pickUnits(bytes, unit, indices)
  function* picked(): Iterable<Vote> {
    for (const vote of votes) yield { ...vote, values: pick(vote.values), base: vote.base && pick(vote.base) }
  }
  const remainders = carry.rounding && bytesOf(carry.rounding.remainder)
  const left = remainders && pickUnits(remainders, 4, indices)
  const rounding = carry.rounding && left && { ...carry.rounding, remainder: new Float32Array(left.buffer), indices }
  const merged = mergeBlock(dtype, pick(base), picked(), rule, { ...carry, rounding })
  if (remainders && left) scatter(remainders, 4, { indices, values: left })
  const bytes = copyOf(base)
  scatter(bytes, unit, { indices, values: merged.bytes })
  return { ...merged, bytes }
}
