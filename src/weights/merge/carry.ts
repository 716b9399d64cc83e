// What a merge carries to the next one: the outer optimiser's momentum, and what rounding left over.
import type { DType } from '../tensors/dtypes.js'
import { f32BitsTable, largestFinite, narrowRounder } from '../tensors/floats.js'
import { clamp } from './tally.js'

export interface OuterStep {
  lr: number
  momentum: number
}

/** One block's part. The arrays have an entry for each averaged number, and are updated in place. */
export interface Carry {
  outer?: OuterStep & { velocity: Float32Array | undefined }
  /** With `indices`, the arrays have only those of the block's numbers. */
  rounding?: { dtype: NarrowDType; remainder: Float32Array; block: number; indices?: Uint32Array }
}

export type NarrowDType = 'BF16' | 'F16'

/** The dtypes in which a step of training is commonly less than the gap between two values. */
export const isNarrow = (dtype: DType): dtype is NarrowDType => dtype === 'BF16' || dtype === 'F16'

const LARGEST_F32 = largestFinite('F32')

/** Between 0 and 1, evenly spread, and the same for an element in every round. */
function thresholdOf(block: number, index: number): number {
  let mixed = Math.imul(block + 1, 0x9e37_79b1) ^ index
  mixed = Math.imul(mixed ^ (mixed >>> 16), 0x85eb_ca6b)
  mixed = Math.imul(mixed ^ (mixed >>> 13), 0xc2b2_ae35)
  return (((mixed ^ (mixed >>> 16)) >>> 0) + 0.5) / 0x1_0000_0000
}

/**
 * Gives one of the two values on either side of a number. Rounding to the nearer would hold the whole model still
 * until its steps added up to half a gap. With thresholds spread over the gap, the right share moves at once.
 */
function spreadRounder(dtype: NarrowDType, block: number): (index: number, value: number) => number {
  const nearest = narrowRounder(dtype)
  const values = new Float32Array(f32BitsTable(dtype).buffer)
  return (index, value) => {
    const size = Math.abs(value)
    const code = nearest(size)
    if (values[code] === size) return value
    const below = values[code] < size ? code : code - 1
    const share = (size - values[below]) / (values[below + 1] - values[below])
    return Math.sign(value) * values[share > thresholdOf(block, index) ? below + 1 : below]
  }
}

/**
 * A function from an element's finite value at the head, and the round's finite result for it if it has one, to its
 * new value. That is nothing if the element keeps its bits.
 */
export function settler(
  { outer, rounding }: Carry,
  largest: number,
): (index: number, head: number, result: number | undefined) => number | undefined {
  const round = rounding && spreadRounder(rounding.dtype, rounding.block)
  return (index, head, result) => {
    let value = result
    if (outer && (result !== undefined || outer.velocity?.[index])) {
      const { lr, momentum, velocity } = outer
      const step = clamp((result ?? head) - head, -Number.MAX_VALUE, Number.MAX_VALUE)
      if (velocity) velocity[index] = clamp(momentum * velocity[index] + step, -LARGEST_F32, LARGEST_F32)
      value = clamp(head + lr * (step + momentum * (velocity?.[index] ?? 0)), -largest, largest)
    }
    if (value === undefined || !rounding || !round) return value
    const { remainder } = rounding
    const exact = clamp(remainder[index] === 0 ? value : value + remainder[index], -largest, largest)
    const rounded = round(rounding.indices?.[index] ?? index, exact)
    remainder[index] = exact - rounded
    return rounded
  }
}
