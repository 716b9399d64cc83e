import { quote, WeightSyncError } from '../../errors.js'
import { type DType, unitBytes } from '../tensors/dtypes.js'
import { type FloatDType, floatWriter, isFloat, largestFinite, readFloats } from '../tensors/floats.js'
import { BLOCK_BYTES } from '../tensors/layout.js'
import { type Carry, settler } from './carry.js'
import { clamp, meanTally, orderTally, type Tally } from './tally.js'

export const MERGE_STRATEGIES = ['contributor-mean', 'fedavg', 'median', 'trimmed-mean'] as const

export type MergeStrategy = (typeof MERGE_STRATEGIES)[number]

export interface MergeRule {
  strategy: MergeStrategy
  /** The share that `trimmed-mean` drops from each end: at least 0, and below 0.5. */
  trim: number
}

/** One contribution's part of a block. Its arrays may be unaligned, and need last only until the next is pulled. */
export interface Vote {
  values: Uint8Array
  /** One that is not positive leaves the vote out. */
  weight: number
  /** What a stale vote started from. Its difference from that is applied to the head. */
  base?: Uint8Array
  /** A stale vote for a buffer gives its values as they are: its difference could make a variance negative. */
  isAbsolute?: boolean
  /** In place of `values`, for floats: the values before they were rounded, or how far each is from the base's. */
  wide?: Float32Array
  steps?: Float32Array
}

type CountedVote = Vote & { base: Uint8Array }

export interface MergedBlock {
  /** A new array. */
  bytes: Uint8Array
  /** How many elements some vote touched. */
  mergedElements: number
  /** The `blockMovement` from the head to the result. */
  sumSquares: number
}

export function checkMergeRule({ strategy, trim }: MergeRule): void {
  if (!MERGE_STRATEGIES.includes(strategy)) {
    throw new WeightSyncError(
      'bad_argument',
      `${quote(String(strategy))} is not a merge strategy. Use one of ${MERGE_STRATEGIES.join(', ')}.`,
    )
  }
  if (typeof trim !== 'number' || !(trim >= 0 && trim < 0.5)) {
    throw new WeightSyncError('bad_argument', `The trim is ${quote(String(trim))}. Use at least 0 and less than 0.5.`)
  }
}

/** Complex numbers are averaged as their two parts. F8_E8M0 is not: it scales packed values, which are chosen whole. */
export function averagedAs(dtype: DType): FloatDType | undefined {
  if (dtype === 'C64') return 'F32'
  return isFloat(dtype) && dtype !== 'F8_E8M0' ? dtype : undefined
}

const MAX_SPARE_ARRAYS = 32
const spare: Float64Array[] = []

/** Lends arrays, with stale contents, for one call. Calls nest, since pulling a vote may measure its movement. */
function withScratch<T>(length: number, use: (take: () => Float64Array) => T): T {
  const lent: Float64Array[] = []
  const result = use(() => {
    const reused = spare.pop()
    const array = reused && reused.length >= length ? reused : new Float64Array(length)
    lent.push(array)
    return array.subarray(0, length)
  })
  if (length <= BLOCK_BYTES) spare.push(...lent.slice(0, MAX_SPARE_ARRAYS - spare.length))
  return result
}

function checkLength(bytes: Uint8Array, head: Uint8Array): void {
  if (bytes.length === head.length) return
  throw new WeightSyncError('shape_mismatch', `A vote has ${bytes.length} bytes for a block of ${head.length}.`)
}

function* countedVotes(votes: Iterable<Vote>, head: Uint8Array): Iterable<CountedVote> {
  for (const vote of votes) {
    const { values, weight, base = head } = vote
    if (!(weight > 0)) continue
    if (!Number.isFinite(weight)) throw new WeightSyncError('bad_samples', 'A sample count must be a finite number.')
    checkLength(values, head)
    checkLength(base, head)
    yield { ...vote, base }
  }
}

function unitDiffers(a: Uint8Array, b: Uint8Array, index: number, unit: number): boolean {
  for (let at = index * unit, end = at + unit; at < end; at++) if (a[at] !== b[at]) return true
  return false
}

/** The heaviest vote that touched a unit gives it its value, stale or not, and the earliest wins a tie. */
function chooseBlock(unit: number, head: Uint8Array, votes: Iterable<CountedVote>): MergedBlock {
  return withScratch(head.length / unit, (take) => {
    const bytes = new Uint8Array(head)
    const heaviest = take().fill(0)
    let mergedElements = 0
    for (const { values, weight, base } of votes) {
      if (Buffer.compare(values, base) === 0) continue
      for (let i = 0; i < heaviest.length; i++) {
        if (weight <= heaviest[i] || !unitDiffers(values, base, i, unit)) continue
        if (heaviest[i] === 0) mergedElements++
        heaviest[i] = weight
        for (let at = i * unit; at < (i + 1) * unit; at++) bytes[at] = values[at]
      }
    }
    return { bytes, mergedElements, sumSquares: 0 }
  })
}

/** A stale vote's value at the head. There is no difference to carry from a base that was NaN or infinite. */
function rebase(head: number, value: number, base: number): number {
  if (!Number.isFinite(base)) return value
  const moved = head + (value - base)
  if (Number.isFinite(moved) || !Number.isFinite(head) || !Number.isFinite(value)) return moved
  return clamp((head / 2 + (value / 2 - base / 2)) * 2, -Number.MAX_VALUE, Number.MAX_VALUE)
}

function tallyFor(dtype: FloatDType, { strategy, trim }: MergeRule, take: () => Float64Array): Tally {
  if (strategy === 'median') return orderTally((votes) => (votes - 1) >> 1, take)
  if (strategy === 'trimmed-mean') return orderTally((votes) => Math.floor(trim * votes), take)
  return meanTally(dtype, strategy === 'fedavg', take)
}

function averageBlock(
  dtype: FloatDType,
  head: Uint8Array,
  votes: Iterable<CountedVote>,
  rule: MergeRule,
  carry: Carry,
): { bytes: Uint8Array; merged: Uint8Array } {
  const unit = unitBytes(dtype)
  const count = head.length / unit
  return withScratch(count, (take) => {
    const [heads, bases, values] = [take(), take(), take()]
    const touched = new Uint8Array(take().buffer, 0, count)
    const merged = new Uint8Array(count)
    const tally = tallyFor(dtype, rule, take)
    readFloats(dtype, head, heads)

    for (const vote of votes) {
      const { wide, steps } = vote
      if (rule.strategy === 'contributor-mean' && !wide && !steps && Buffer.compare(vote.values, vote.base) === 0)
        continue
      const stale = vote.base !== head
      if (stale) readFloats(dtype, vote.base, bases)
      const starts = stale ? bases : heads
      if (wide) values.set(wide)
      else if (!steps) readFloats(dtype, vote.values, values)
      for (let i = 0; steps && i < count; i++) {
        touched[i] = steps[i] !== 0 && Number.isFinite(heads[i]) ? 1 : 0
        merged[i] |= touched[i]
        values[i] = heads[i] + steps[i]
      }
      for (let i = 0; !steps && i < count; i++) {
        const value = values[i]
        let differs = value !== starts[i]
        // Numbers tell whether bits differ, except among zeros and among NaNs.
        if (value === 0 || Number.isNaN(value))
          differs = wide ? !Object.is(value, starts[i]) : unitDiffers(vote.values, vote.base, i, unit)
        touched[i] = differs ? 1 : 0
        merged[i] |= touched[i]
        if (stale && !(differs && vote.isAbsolute)) values[i] = differs ? rebase(heads[i], value, starts[i]) : heads[i]
      }
      tally.add({ values, touched, weight: vote.weight })
    }

    const bytes = new Uint8Array(head)
    const write = floatWriter(dtype, bytes)
    const largest = largestFinite(dtype)
    const settle = carry.outer || carry.rounding ? settler(carry, largest) : undefined
    for (let i = 0; i < count; i++) {
      let value = merged[i] === 0 ? undefined : tally.result(i)
      if (settle && Number.isFinite(heads[i]) && Number.isFinite(value ?? 0)) value = settle(i, heads[i], value)
      if (value === undefined) continue
      write(i, Number.isFinite(value) ? clamp(value, -largest, largest) : value)
    }
    return { bytes, merged }
  })
}

/**
 * Merges votes, in the order given, into the head's block `base`. An element that nobody touched keeps its bits,
 * unless `carry` has momentum for it, and finite votes give finite results. The mean strategies hold one vote at a
 * time; the others hold each as f64.
 */
export function mergeBlock(
  dtype: DType,
  base: Uint8Array,
  votes: Iterable<Vote>,
  rule: MergeRule,
  carry: Carry = {},
): MergedBlock {
  checkMergeRule(rule)
  const float = averagedAs(dtype)
  if (!float) return chooseBlock(unitBytes(dtype), base, countedVotes(votes, base))
  const { bytes, merged } = averageBlock(float, base, countedVotes(votes, base), rule, carry)
  const parts = unitBytes(dtype) / unitBytes(float)
  let mergedElements = 0
  for (let i = 0; i < merged.length; i += parts) mergedElements += merged[i] | merged[i + parts - 1]
  return { bytes, mergedElements, sumSquares: blockMovement(dtype, base, bytes) }
}

/**
 * The sum of squared differences, or 0 for a dtype that is not averaged. It stops at the largest f64, which is also
 * what a change to or from NaN or infinity counts as, so it always exceeds a limit and can always be recorded.
 */
export function blockMovement(dtype: DType, base: Uint8Array, values: Uint8Array): number {
  checkLength(values, base)
  const float = averagedAs(dtype)
  if (!float || Buffer.compare(base, values) === 0) return 0
  const unit = unitBytes(float)
  return withScratch(base.length / unit, (take) => {
    const [before, after] = [take(), take()]
    readFloats(float, base, before)
    readFloats(float, values, after)
    let sum = 0
    for (let i = 0; i < before.length; i++) {
      const step = after[i] - before[i]
      if (Number.isFinite(step)) sum += step * step
      else if (unitDiffers(base, values, i, unit)) return Number.MAX_VALUE
    }
    return Math.min(sum, Number.MAX_VALUE)
  })
}
