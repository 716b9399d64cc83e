// Two thresholds on the old exponent divide a block's units into three bands. A unit's rank is its place in its band.
import { lowBits } from '../bits'
import { BANDS, pinned } from '../memory'
import { bitsOfLanes32, storeLanes, wordsOf } from '../units'

/** For each band: a bitmap, and a u32 for each of its words that counts the band's units before that word. */
const BITMAP_BYTES: usize = 32 * 1024 + 64
const RANKS: usize = BANDS + 3 * BITMAP_BYTES

/** Where the nth set bit of a byte is, at byte * 8 + n. */
const NTH_BIT = memory.data(2048)
for (let byte: usize = 0; byte < 256; byte++) {
  for (let rest = byte, n: usize = 0; rest !== 0; rest &= rest - 1) store<u8>(NTH_BIT + byte * 8 + n++, ctz(rest))
}

function wordOf(band: usize, word: usize): u64 {
  return load<u64>(band * BITMAP_BYTES + word * 8, BANDS)
}

export function ranksBefore(band: usize, word: usize): u32 {
  return load<u32>(band * BITMAP_BYTES + word * 4, RANKS)
}

/** S is the signed integer of the unit's width. Masked exponents leave the sign bit clear. */
function markAtLeast<S>(block: usize, words: usize, shift: u32, mask: u32, low: u32, high: u32): void {
  const field = pinned(v128.splat<S>((u64(mask) << u64(shift)) as S))
  const belowLow = pinned(v128.splat<S>(((u64(min(low, mask + 1)) << u64(shift)) - 1) as S))
  const belowHigh = pinned(v128.splat<S>(((u64(min(high, mask + 1)) << u64(shift)) - 1) as S))
  let to = BANDS + BITMAP_BYTES
  for (let at = block, end = block + words * 64 * sizeof<S>(); at < end; at += 64) {
    const a = v128.and(v128.load(at), field)
    const b = v128.and(v128.load(at, 16), field)
    const c = v128.and(v128.load(at, 32), field)
    const d = v128.and(v128.load(at, 48), field)
    storeLanes<S>(
      to,
      v128.gt<S>(a, belowLow),
      v128.gt<S>(b, belowLow),
      v128.gt<S>(c, belowLow),
      v128.gt<S>(d, belowLow),
    )
    storeLanes<S>(
      to + BITMAP_BYTES,
      v128.gt<S>(a, belowHigh),
      v128.gt<S>(b, belowHigh),
      v128.gt<S>(c, belowHigh),
      v128.gt<S>(d, belowHigh),
    )
    to += 8 / sizeof<S>()
  }
}

/** Band 0 has the exponents below `low`, band 1 the others below `high`, and band 2 the rest. */
export function findBands<T>(block: usize, units: usize, shift: u32, mask: u32, low: u32, high: u32): void {
  const words = wordsOf(units)
  if (high === 0) {
    memory.fill(BANDS + BITMAP_BYTES, 0xff, words * 8)
    memory.fill(BANDS + 2 * BITMAP_BYTES, 0xff, words * 8)
  } else if (sizeof<T>() === 1) markAtLeast<i8>(block, words, shift, mask, low, high)
  else if (sizeof<T>() === 2) markAtLeast<i16>(block, words, shift, mask, low, high)
  else if (sizeof<T>() === 4) markAtLeast<i32>(block, words, shift, mask, low, high)
  else markAtLeast<i64>(block, words, shift, mask, low, high)

  const last = words - 1
  const present = u64.MAX_VALUE >> u64(words * 64 - units)
  store<u64>(last * 8, wordOf(1, last) & present, BANDS + BITMAP_BYTES)
  store<u64>(last * 8, wordOf(2, last) & present, BANDS + 2 * BITMAP_BYTES)
  let fromLow: u32 = 0
  let fromHigh: u32 = 0
  for (let word: usize = 0; word < words; word++) {
    const atLeastLow = wordOf(1, word)
    const atLeastHigh = wordOf(2, word)
    store<u64>(word * 8, ~atLeastLow, BANDS)
    store<u64>(word * 8, atLeastLow ^ atLeastHigh, BANDS + BITMAP_BYTES)
    fromLow += u32(popcnt(atLeastLow))
    fromHigh += u32(popcnt(atLeastHigh))
    store<u32>(word * 4, u32(word + 1) * 64 - fromLow, RANKS + 4)
    store<u32>(word * 4, fromLow - fromHigh, RANKS + 4 + BITMAP_BYTES)
    store<u32>(word * 4, fromHigh, RANKS + 4 + 2 * BITMAP_BYTES)
  }
  // The padding is in band 0's bitmap, but not in its count. `wordOfRank` reads past the counts.
  store<u32>(words * 4, u32(units) - fromLow, RANKS)
  for (let band: usize = 0; band < 3; band++) memory.fill(RANKS + band * BITMAP_BYTES + words * 4 + 4, 0x7f, 64)
}

export function rankOf(band: usize, index: u32): u32 {
  return ranksBefore(band, index >> 6) + u32(popcnt(lowBits(wordOf(band, index >> 6), index & 63)))
}

/** The word that holds a rank, which must exist and lie in `from` or later. */
export function wordOfRank(band: usize, from: usize, rank: u32): usize {
  const wanted = i32x4.splat(rank)
  // Sixteen words at a time: a branch for each would be mispredicted once for every change.
  let word = from
  let past = 0
  for (; past === 0; word += 16) {
    const at = band * BITMAP_BYTES + word * 4
    const a = i32x4.gt_s(v128.load(at, RANKS + 4), wanted)
    const b = i32x4.gt_s(v128.load(at, RANKS + 20), wanted)
    const c = i32x4.gt_s(v128.load(at, RANKS + 36), wanted)
    const d = i32x4.gt_s(v128.load(at, RANKS + 52), wanted)
    past = bitsOfLanes32(a, b, c, d)
  }
  return word - 16 + usize(ctz(past))
}

/** The bit of `word` that stands for a rank. */
export function bitOfRank(band: usize, word: usize, rank: u32): u64 {
  const bits = wordOf(band, word)
  const n = u64(rank - ranksBefore(band, word))
  const ones: u64 = 0x0101010101010101
  let counts = bits - ((bits >> 1) & (ones * 0x55))
  counts = (counts & (ones * 0x33)) + ((counts >> 2) & (ones * 0x33))
  // Each byte of `sums` counts the set bits up to and including that byte.
  const sums = ((counts + (counts >> 4)) & (ones * 0x0f)) * ones
  const skipped = popcnt((((n * ones) | (ones * 0x80)) - sums) & (ones * 0x80)) * 8
  const rest = n - (((sums << 8) >> skipped) & 0xff)
  return u64(1) << (skipped + u64(load<u8>(NTH_BIT + usize(((bits >> skipped) & 0xff) * 8 + rest))))
}
