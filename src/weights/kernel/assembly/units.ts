// Units of 1, 2, 4 or 8 bytes. The type parameter T is the unsigned integer of that width.
import { BASE, CHANGED, INDICES, NEW_VALUES, NEXT, OLD_VALUES } from './memory'

export function widthOf<T>(): u32 {
  return u32(sizeof<T>()) * 8
}

export function unitAt<T>(array: usize, index: usize): u64 {
  return u64(load<T>(array + index * sizeof<T>()))
}

export function setUnit<T>(array: usize, index: usize, value: u64): void {
  store<T>(array + index * sizeof<T>(), value as T)
}

export function exponentOf(unit: u64, shift: u32, mask: u32): u32 {
  return u32(unit >> u64(shift)) & mask
}

/** New minus old, wrapped to a signed integer of the unit's width. */
export function stepOf<T>(before: u64, after: u64): i64 {
  const spare = i64(64 - widthOf<T>())
  return (i64(after - before) << spare) >> spare
}

/** The bitmap words of 64 units that cover a block. */
export function wordsOf(units: usize): usize {
  return (units + 63) >> 6
}

/** One bit for each lane of four comparisons of 32-bit lanes. */
export function bitsOfLanes32(a: v128, b: v128, c: v128, d: v128): i32 {
  return i8x16.bitmask(i8x16.narrow_i16x8_s(i16x8.narrow_i32x4_s(a, b), i16x8.narrow_i32x4_s(c, d)))
}

/** Stores one bit for each lane of four comparisons: 8 / sizeof<T>() bytes. */
export function storeLanes<T>(to: usize, a: v128, b: v128, c: v128, d: v128): void {
  if (sizeof<T>() === 1) {
    store<u32>(to, i8x16.bitmask(a) | (i8x16.bitmask(b) << 16))
    store<u32>(to, i8x16.bitmask(c) | (i8x16.bitmask(d) << 16), 4)
  } else if (sizeof<T>() === 2) {
    store<u16>(to, i8x16.bitmask(i8x16.narrow_i16x8_s(a, b)))
    store<u16>(to, i8x16.bitmask(i8x16.narrow_i16x8_s(c, d)), 2)
  } else if (sizeof<T>() === 4) {
    store<u16>(to, bitsOfLanes32(a, b, c, d))
  } else {
    store<u8>(to, i64x2.bitmask(a) | (i64x2.bitmask(b) << 2) | (i64x2.bitmask(c) << 4) | (i64x2.bitmask(d) << 6))
  }
}

/** Fills CHANGED from BASE and NEXT, and counts the changes. */
export function compare<T>(units: usize): usize {
  const bytes = wordsOf(units) * 64 * sizeof<T>()
  for (let at: usize = 0; at < bytes; at += 64) {
    storeLanes<T>(
      CHANGED + at / (8 * sizeof<T>()),
      v128.eq<T>(v128.load(at, BASE), v128.load(at, NEXT)),
      v128.eq<T>(v128.load(at, BASE + 16), v128.load(at, NEXT + 16)),
      v128.eq<T>(v128.load(at, BASE + 32), v128.load(at, NEXT + 32)),
      v128.eq<T>(v128.load(at, BASE + 48), v128.load(at, NEXT + 48)),
    )
  }
  let changed: usize = 0
  for (let at: usize = 0, end = wordsOf(units) * 8; at < end; at += 8) {
    const word = ~load<u64>(at, CHANGED)
    store<u64>(at, word, CHANGED)
    changed += usize(popcnt(word))
  }
  return changed
}

/** Fills INDICES from CHANGED, and counts them. */
export function listChanges(units: usize): usize {
  let end: usize = 0
  for (let first: usize = 0; first < units; first += 64) {
    let word = load<u64>(first >> 3, CHANGED)
    let to = end
    end += usize(popcnt(word)) * 4
    // Writing indices that are not needed costs less than a mispredicted branch for each that is.
    do {
      store<u32>(to, first + usize(ctz(word)), INDICES)
      word &= word - 1
      store<u32>(to, first + usize(ctz(word)), INDICES + 4)
      word &= word - 1
      store<u32>(to, first + usize(ctz(word)), INDICES + 8)
      word &= word - 1
      to += 12
    } while (word !== 0)
  }
  return end >> 2
}

/** Fills INDICES, OLD_VALUES and NEW_VALUES after `compare`, and pads the values with a vector of zeros. */
export function gather<T>(units: usize): void {
  const changed = listChanges(units)
  for (let i: usize = 0; i < changed; i++) {
    const index = load<u32>(i * 4, INDICES)
    setUnit<T>(OLD_VALUES, i, unitAt<T>(BASE, index))
    setUnit<T>(NEW_VALUES, i, unitAt<T>(NEXT, index))
  }
  padValues(changed * sizeof<T>())
}

/** Fills OLD_VALUES from BASE, for the listed indices. */
export function pickFromBase<T>(count: usize): void {
  for (let i: usize = 0; i < count; i++) setUnit<T>(OLD_VALUES, i, unitAt<T>(BASE, load<u32>(i * 4, INDICES)))
}

function padValues(bytes: usize): void {
  v128.store(OLD_VALUES + bytes, i64x2.splat(0))
  v128.store(NEW_VALUES + bytes, i64x2.splat(0))
}

/** Leaves in the three lists what `gather` would have put there: only real changes, padded. Counts those. */
export function dropUnchanged<T>(listed: usize): usize {
  let count: usize = 0
  for (let i: usize = 0; i < listed; i++) {
    const before = unitAt<T>(OLD_VALUES, i)
    const after = unitAt<T>(NEW_VALUES, i)
    store<u32>(count * 4, load<u32>(i * 4, INDICES), INDICES)
    setUnit<T>(OLD_VALUES, count, before)
    setUnit<T>(NEW_VALUES, count, after)
    count += usize(before !== after)
  }
  padValues(count * sizeof<T>())
  return count
}

export function xorInto(target: usize, source: usize, bytes: usize): void {
  for (let at: usize = 0; at < bytes; at += 16)
    v128.store(target + at, v128.xor(v128.load(target + at), v128.load(source + at)))
}
