import { type FloatDType, powerOfTwo } from '../tensors/floats.js'

/** One vote on a block, as numbers: the head's value wherever `touched` is 0. */
export interface Ballot {
  values: Float64Array
  touched: Uint8Array
  weight: number
}

/** Combines ballots, using only the basic operations of IEEE 754, which give the same bits everywhere. */
export interface Tally {
  /** Keeps nothing that the ballot holds. */
  add(ballot: Ballot): void
  /** Only for an element that some ballot touched. */
  result(index: number): number
}

export function clamp(value: number, low: number, high: number): number {
  if (value < low) return low
  if (value > high) return high
  return value
}

/**
 * The mean of two values in the given shares, which sum to 1. Rounding could take it just past them, and so past the
 * largest f64.
 */
function blend(a: number, shareOfA: number, b: number, shareOfB: number): number {
  const mean = a * shareOfA + b * shareOfB
  return a < b ? clamp(mean, a, b) : clamp(mean, b, a)
}

const HUGE = powerOfTwo(600)
const LARGE = powerOfTwo(300)

/** Dividing a weight by this is exact, and leaves it where products and sums neither overflow nor vanish. */
function unitOf(weight: number): number {
  if (weight > LARGE) return HUGE
  return weight < 1 / LARGE ? 1 / HUGE : 1
}

/**
 * The weighted mean of those who touched an element or, with `everyone`, of all. It is the sum of weight × value over
 * the sum of weights, both held in the unit of the element's greatest weight. F64 values could overflow such a sum,
 * and a lone one would not survive the division, so for them `totals` holds the mean so far.
 */
export function meanTally(dtype: FloatDType, everyone: boolean, take: () => Float64Array): Tally {
  const running = dtype === 'F64'
  // -0 is the sum's true identity: starting from +0 would turn a lone -0 into +0.
  const totals = take().fill(-0)
  const weights = take().fill(0)
  const units = take().fill(1 / HUGE)
  return {
    add({ values, touched, weight }) {
      const unit = unitOf(weight)
      const inOwnUnit = weight / unit
      for (let i = 0; i < values.length; i++) {
        if (!everyone && touched[i] === 0) continue
        if (unit > units[i]) {
          if (weights[i] !== 0) {
            weights[i] *= units[i] / unit
            if (!running) totals[i] *= units[i] / unit
          }
          units[i] = unit
        }
        const added = unit === units[i] ? inOwnUnit : inOwnUnit * (unit / units[i])
        const before = weights[i]
        const after = before + added
        weights[i] = after
        if (!running) totals[i] += added * values[i]
        else totals[i] = before === 0 ? values[i] : blend(totals[i], before / after, values[i], added / after)
      }
    },
    result: (index) => (running ? totals[index] : totals[index] / weights[index]),
  }
}

const INSERTION_SORT_LIMIT = 32

/** Ascending, with NaN last. The built-in sort costs more to call than a few values cost to order. */
function sort(values: Float64Array): void {
  if (values.length > INSERTION_SORT_LIMIT) {
    values.sort()
    return
  }
  for (let next = 1; next < values.length; next++) {
    const value = values[next]
    let at = next
    for (; at > 0 && (values[at - 1] > value || Number.isNaN(values[at - 1])); at--) values[at] = values[at - 1]
    values[at] = value
  }
}

/** The plain mean of what is left after dropping `cut(votes)` values from each end. It holds every ballot's values. */
export function orderTally(cut: (votes: number) => number, take: () => Float64Array): Tally {
  const rows: Float64Array[] = []
  let column = new Float64Array(0)
  let dropped = 0
  return {
    add({ values }) {
      const row = take()
      row.set(values)
      rows.push(row)
      column = new Float64Array(rows.length)
      dropped = cut(rows.length)
    },
    result(index) {
      for (let row = 0; row < rows.length; row++) column[row] = rows[row][index]
      sort(column)
      const end = rows.length - dropped
      const kept = end - dropped
      let sum = -0
      for (let at = dropped; at < end; at++) sum += column[at]
      let mean = sum / kept
      if (!Number.isFinite(sum)) {
        mean = 0
        for (let at = dropped; at < end; at++) mean += column[at] / kept
      }
      return clamp(mean, column[dropped], column[end - 1])
    },
  }
}
