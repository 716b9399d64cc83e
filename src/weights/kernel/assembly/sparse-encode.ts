// The sparse format of docs/codecs.md. The choice of its parameters is this encoder's own.
import { findBands, rankOf } from './bands'
import { bitLength, finishWriting, lowBits, startWriting, write, writePrefixed } from './bits'
import { BASE, CODED, INDICES, NEW_VALUES, OLD_VALUES, WORK } from './memory'
import { COUNT_ORDER, GROUP, orderOf } from './sparse-decode'
import { exponentOf, stepOf, unitAt, widthOf } from './units'

/** Below this many changes, bands save too few bytes to be worth a pass over the base. */
const FEWEST_FOR_BANDS: usize = 16
const SAMPLES: usize = 256
const MAX_PIVOT: u32 = 511

const EXPONENT_COUNTS = memory.data(256 * 4, 16)
/** For each band: the address of its next gap, and the rank after its last change. */
const CURSORS = memory.data(3 * 8, 8)
/** Pairs of bytes: an exponent, and the bit length of a step's size. */
const SAMPLE = memory.data(i32(SAMPLES) * 2)

/** The magnitude less one. */
function sizeOf(step: i64): u64 {
  return u64((step ^ (step >> 63)) + ~(step >> 63))
}

function stepAt<T>(i: usize): i64 {
  return stepOf<T>(unitAt<T>(OLD_VALUES, i), unitAt<T>(NEW_VALUES, i))
}

function writeNumber(value: u64, order: u32): void {
  const zeros = bitLength(value >> u64(order))
  const count = order + zeros - u32(zeros > 0)
  writePrefixed(zeros, lowBits(value, count), count)
}

function changesBelow(threshold: u32): u32 {
  let sum: u32 = 0
  for (let exponent: u32 = 0; exponent < threshold; exponent++) sum += load<u32>(EXPONENT_COUNTS + exponent * 4)
  return sum
}

/** The threshold that has nearest to `wanted` changes below it. */
function thresholdFor(wanted: usize): u32 {
  let sum: usize = 0
  for (let exponent: u32 = 0; exponent < 255; exponent++) {
    const count = load<u32>(EXPONENT_COUNTS + exponent * 4)
    if (sum + (count >> 1) >= wanted) return exponent
    sum += count
  }
  return 255
}

function sampleCost(samples: usize, pivot: u32, width: u32): u32 {
  let bits: u32 = 0
  for (let i: usize = 0; i < samples; i++) {
    const order = orderOf(pivot, load<u8>(SAMPLE + i * 2), width)
    bits += order + u32(max(0, 2 * (i32(load<u8>(SAMPLE + i * 2, 1)) - i32(order)) - 1))
  }
  return bits
}

function choosePivot<T>(changed: usize, shift: u32, mask: u32, limit: u32): u32 {
  let samples: usize = 0
  let sum: u32 = 0
  for (let i: usize = 0, stride = changed / SAMPLES + 1; i < changed; i += stride) {
    const exponent = exponentOf(unitAt<T>(OLD_VALUES, i), shift, mask)
    const length = bitLength(sizeOf(stepAt<T>(i)))
    store<u16>(SAMPLE + samples * 2, exponent | (length << 8))
    samples += usize(exponent < limit)
    sum += select<u32>(exponent + length, 0, exponent < limit)
  }
  if (samples === 0) return 0
  // The greatest pivot stores sizes in full, which suits values that were replaced rather than moved.
  let best = MAX_PIVOT
  let least = sampleCost(samples, best, widthOf<T>())
  const mean = sum / u32(samples)
  for (let pivot = max(mean, 2) - 2; pivot <= mean + 1; pivot++) {
    const cost = sampleCost(samples, pivot, widthOf<T>())
    if (cost < least) {
      least = cost
      best = pivot
    }
  }
  return best
}

function writeGaps(from: usize, end: usize): void {
  writeNumber(u64((end - from) >> 2), COUNT_ORDER)
  for (let group = from; group < end; group += GROUP * 4) {
    const groupEnd = min(end, group + GROUP * 4)
    let sum: u32 = 0
    for (let at = group; at < groupEnd; at += 4) sum += load<u32>(at)
    // For geometric gaps, one more low bit starts to pay where their mean passes a power of two.
    const count = u32(groupEnd - group) >> 2
    const shift = bitLength(u64(((sum + (count >> 1)) / count) >> 1))
    write(shift, 5)
    for (let at = group; at < groupEnd; at += 4) {
      const gap = load<u32>(at)
      const zeros = gap >> shift
      // The usual case, spelled out so that it is inlined.
      if (zeros < 32) write(((lowBits(gap, shift) << 1) | 1) << u64(zeros), zeros + 1 + shift)
      else writePrefixed(zeros, lowBits(gap, shift), shift)
    }
  }
}

function writePositions<T>(units: usize, changed: usize, shift: u32, mask: u32): void {
  const banded = mask !== 0 && changed >= FEWEST_FOR_BANDS
  const low = banded ? thresholdFor((changed * 36) / 100) : 0
  const high = banded ? thresholdFor((changed * 66) / 100) : 0
  write(low | (high << 8), 16)
  findBands<T>(BASE, units, shift, mask, low, high)

  const middle = WORK + changesBelow(low) * 4
  const upper = WORK + changesBelow(high) * 4
  store<u64>(CURSORS, u64(WORK))
  store<u64>(CURSORS, u64(middle), 8)
  store<u64>(CURSORS, u64(upper), 16)
  for (let i: usize = 0; i < changed; i++) {
    const exponent = exponentOf(unitAt<T>(OLD_VALUES, i), shift, mask)
    const band = usize(exponent >= low) + usize(exponent >= high)
    const rank = rankOf(band, load<u32>(i * 4, INDICES))
    const cursor = CURSORS + band * 8
    const to = load<u32>(cursor)
    store<u32>(to, rank - load<u32>(cursor, 4))
    store<u32>(cursor, to + 4)
    store<u32>(cursor, rank + 1, 4)
  }
  writeGaps(WORK, middle)
  writeGaps(middle, upper)
  writeGaps(upper, WORK + changed * 4)
}

/** Codes what `gather` listed into CODED, and returns the length. */
export function encodeSparse<T>(units: usize, changed: usize, shift: u32, mask: u32): usize {
  memory.fill(EXPONENT_COUNTS, 0, 256 * 4)
  let limit: u32 = 0
  for (let i: usize = 0; i < changed; i++) {
    const exponent = exponentOf(unitAt<T>(OLD_VALUES, i), shift, mask)
    store<u32>(EXPONENT_COUNTS + exponent * 4, load<u32>(EXPONENT_COUNTS + exponent * 4) + 1)
    limit = max(limit, (exponent + 1) * u32(sizeOf(stepAt<T>(i)) !== 0))
  }
  const pivot = choosePivot<T>(changed, shift, mask, limit)

  startWriting(CODED)
  writePositions<T>(units, changed, shift, mask)
  write(limit | (pivot << 9), 18)
  // Signs, then sizes: two loops without a branch that depends on the data. WORK is free again.
  let sized: usize = 0
  for (let first: usize = 0; first < changed; first += 32) {
    const count = min<usize>(32, changed - first)
    let signs: u64 = 0
    for (let i = first; i < first + count; i++) {
      signs |= (u64(stepAt<T>(i)) >> 63) << u64(i - first)
      store<u32>(sized * 4, i, WORK)
      sized += usize(exponentOf(unitAt<T>(OLD_VALUES, i), shift, mask) < limit)
    }
    write(signs, u32(count))
  }
  for (let n: usize = 0; n < sized; n++) {
    const i = load<u32>(n * 4, WORK)
    const exponent = exponentOf(unitAt<T>(OLD_VALUES, i), shift, mask)
    writeNumber(sizeOf(stepAt<T>(i)), orderOf(pivot, exponent, widthOf<T>()))
  }
  return finishWriting() - CODED
}
