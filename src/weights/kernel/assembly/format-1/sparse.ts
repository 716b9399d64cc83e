// The sparse format of docs/codecs.md.

import { bitsAt, lowBits, peek, zerosAt } from '../bits'
import { CHANGED, CODED, INDICES, NEW_VALUES, RESULT, WORK } from '../memory'
import { exponentOf, listChanges, setUnit, unitAt, widthOf, wordsOf } from '../units'
import { bitOfRank, findBands, ranksBefore, wordOfRank } from './bands'

/** How many gaps share a Rice parameter. */
const GROUP: usize = 64
const COUNT_ORDER: u32 = 6

/** The order of a size's code. Halving a float doubles the size of the step that moves it equally far. */
function orderOf(pivot: u32, exponent: u32, width: u32): u32 {
  return u32(min(max(i32(pivot - exponent), 0), i32(width - 1)))
}

/** Bit positions. Damage sets `position` past `end`, where it stays. */
let position: usize = 0
let end: usize = 0

/** Reads a number of at most `maxBits` bits. */
function readNumber(order: u32, maxBits: u32): u64 {
  const zeros = zerosAt(position, end)
  if (order + zeros > maxBits || position > end) {
    position = end + 1
    return 0
  }
  const leading = u32(zeros > 0)
  const count = order + zeros - leading
  const value = bitsAt(position + zeros + 1, count) | (u64(leading) << u64(count))
  position += zeros + 1 + count
  return value
}

/** Sets the bits of one band's changes in CHANGED. */
function readBand(band: usize, units: usize): bool {
  const size = ranksBefore(band, wordsOf(units))
  const count = usize(readNumber(COUNT_ORDER, 19))
  let at = position
  let shift: u32 = 0
  let rank: u32 = 0
  let word: usize = 0
  for (let i: usize = 0; i < count; i++) {
    if (i % GROUP === 0) {
      shift = u32(lowBits(peek(at), 5))
      at += 5
    }
    const zeros = zerosAt(at, end)
    const gap = (u64(zeros) << u64(shift)) | lowBits(peek(at + zeros + 1), shift)
    at += zeros + 1 + shift
    if (at > end || gap >= u64(size - rank)) return false
    rank += u32(gap)
    word = inline.always(wordOfRank(band, word, rank))
    store<u64>(word * 8, load<u64>(word * 8, CHANGED) | inline.always(bitOfRank(band, word, rank)), CHANGED)
    rank++
  }
  position = at
  return at <= end
}

/** Patches RESULT from CODED, and fills INDICES and NEW_VALUES. Returns how many units changed, or 0 for damage. */
export function decodeSparse<T>(units: usize, length: usize, shift: u32, mask: u32): usize {
  const low = u32(load<u8>(CODED))
  const high = u32(load<u8>(CODED, 1))
  if (low > high) return 0
  position = (CODED + 2) * 8
  end = (CODED + length) * 8
  findBands<T>(RESULT, units, shift, mask, low, high)
  memory.fill(CHANGED, 0, wordsOf(units) * 8)
  for (let band: usize = 0; band < 3; band++) if (!readBand(band, units)) return 0
  const changed = listChanges(units)

  const limit = u32(bitsAt(position, 9))
  const pivot = u32(bitsAt(position + 9, 9))
  const signs = position + 18
  position = signs + changed
  // Every unit moves by one first, and those with a size move on from there.
  let sized: usize = 0
  for (let i: usize = 0; i < changed; i++) {
    const before = unitAt<T>(RESULT, load<u32>(i * 4, INDICES))
    setUnit<T>(NEW_VALUES, i, before + 1 - (peek(signs + i) & 1) * 2)
    store<u32>(sized * 4, i, WORK)
    sized += usize(exponentOf(before, shift, mask) < limit)
  }
  for (let n: usize = 0; n < sized; n++) {
    const i = load<u32>(n * 4, WORK)
    const exponent = exponentOf(unitAt<T>(RESULT, load<u32>(i * 4, INDICES)), shift, mask)
    const size = readNumber(orderOf(pivot, exponent, widthOf<T>()), widthOf<T>() - 1)
    setUnit<T>(NEW_VALUES, i, unitAt<T>(NEW_VALUES, i) + size * (1 - (peek(signs + i) & 1) * 2))
  }
  for (let i: usize = 0; i < changed; i++) setUnit<T>(RESULT, load<u32>(i * 4, INDICES), unitAt<T>(NEW_VALUES, i))
  return (position + 7) >> 3 === CODED + length ? changed : 0
}
