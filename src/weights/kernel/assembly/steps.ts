// The steps format of docs/codecs.md. It never looks at a block, only at the lists of its changes.
import { bitLength, bitsAt, finishWriting, lowBits, peek, startWriting, write, writePrefixed, zerosAt } from './bits'
import { CHANGED, CODED, INDICES, NEW_VALUES, OLD_VALUES, PLANES, RESULT, WORK } from './memory'
import { listChanges, setUnit, stepOf, unitAt, widthOf, wordsOf } from './units'

/** How many gaps share a Rice parameter. */
const GROUP: usize = 64
const COUNT_BITS: u32 = 19

/** Writes ascending u32 as the gaps between them. */
function writeList(list: usize, count: usize): void {
  let next: u32 = 0
  for (let group: usize = 0; group < count; group += GROUP) {
    const size = u32(min(GROUP, count - group))
    const end = list + (group + size) * 4
    // For geometric gaps, one more low bit starts to pay where their mean passes a power of two.
    const shift = bitLength(u64(((load<u32>(end - 4) + 1 - next - (size >> 1)) / size) >> 1))
    write(shift, 5)
    for (let at = list + group * 4; at < end; at += 4) {
      const gap = load<u32>(at) - next
      const zeros = gap >> shift
      next += gap + 1
      // The usual case, spelled out so that it is inlined.
      if (zeros < 32) inline.always(write(((lowBits(gap, shift) << 1) | 1) << u64(zeros), zeros + 1 + shift))
      else writePrefixed(zeros, lowBits(gap, shift), shift)
    }
  }
}

/** Returns the position after the list, or one past `end` if it is damaged or has a number from `limit` up. */
function readList(from: usize, end: usize, list: usize, count: usize, limit: usize): usize {
  let position = from
  let next: u64 = 0
  let shift: u32 = 0
  for (let i: usize = 0; i < count; i++) {
    if (i % GROUP === 0) {
      shift = u32(lowBits(peek(position), 5))
      position += 5
    }
    const bits = peek(position)
    let zeros = u32(ctz(bits))
    let low = bits >> u64(zeros + 1)
    if (zeros + shift >= 56) {
      zeros = zerosAt(position, end)
      low = peek(position + zeros + 1)
    }
    next += (u64(zeros) << u64(shift)) | lowBits(low, shift)
    position += zeros + 1 + shift
    if (position > end || next >= u64(limit)) return end + 1
    store<u32>(list + i * 4, u32(next++))
  }
  return position
}

function stepAt<T>(i: usize): i64 {
  return stepOf<T>(unitAt<T>(OLD_VALUES, i), unitAt<T>(NEW_VALUES, i))
}

/** Of a step of more than one: its magnitude less two. */
function sizeAt<T>(i: usize): u64 {
  return u64(abs(stepAt<T>(i))) - 2
}

/** Codes the listed changes into CODED, and returns the length. */
export function encodeSteps<T>(count: usize): usize {
  startWriting(CODED)
  write(u64(count), COUNT_BITS)
  writeList(INDICES, count)
  let large: usize = 0
  for (let first: usize = 0; first < count; first += 32) {
    const size = min<usize>(32, count - first)
    let signs: u64 = 0
    for (let i = first; i < first + size; i++) {
      const step = stepAt<T>(i)
      signs |= (u64(step) >> 63) << u64(i - first)
      store<u32>(large * 4, i, WORK)
      large += usize(u64(step + 1) > 2)
    }
    write(signs, u32(size))
  }
  write(u64(large), bitLength(u64(count)))
  if (large === 0) return finishWriting() - CODED
  writeList(WORK, large)
  let lengths: u32 = 0
  for (let n: usize = 0; n < large; n++) lengths += bitLength(sizeAt<T>(load<u32>(n * 4, WORK)))
  const order = max<u32>((lengths + u32(large >> 2)) / u32(large), 1) - 1
  write(order, 6)
  for (let n: usize = 0; n < large; n++) {
    const size = sizeAt<T>(load<u32>(n * 4, WORK))
    const zeros = bitLength(size >> u64(order))
    const bits = order + zeros - u32(zeros > 0)
    writePrefixed(zeros, lowBits(size, bits), bits)
  }
  return finishWriting() - CODED
}

/** Fills INDICES from CODED, and NEW_VALUES with the steps times `sign`. Counts them: none means damage. */
export function decodeSteps<T>(units: usize, length: usize, sign: i64): usize {
  const end = (CODED + length) * 8
  const count = usize(bitsAt(CODED * 8, COUNT_BITS))
  if (count > units) return 0
  const signs = readList(CODED * 8 + COUNT_BITS, end, INDICES, count, units)
  if (signs > end) return 0
  for (let i: usize = 0; i < count; i++) setUnit<T>(NEW_VALUES, i, sign * (1 - (peek(signs + i) & 1) * 2))
  const large = usize(bitsAt(signs + count, bitLength(u64(count))))
  let position = signs + count + bitLength(u64(count))
  if (large > count) return 0
  if (large > 0) {
    position = readList(position, end, WORK, large, count)
    const order = u32(bitsAt(position, 6))
    position += 6
    for (let n: usize = 0; n < large; n++) {
      const zeros = zerosAt(position, end)
      if (order + zeros >= widthOf<T>() || position > end) return 0
      const bits = order + zeros - u32(zeros > 0)
      const size = bitsAt(position + zeros + 1, bits) | (u64(zeros > 0) << u64(bits))
      const i = load<u32>(n * 4, WORK)
      setUnit<T>(NEW_VALUES, i, unitAt<T>(NEW_VALUES, i) * (size + 2))
      position += zeros + 1 + bits
    }
  }
  return (position + 7) >> 3 === CODED + length ? count : 0
}

/** Adds the decoded steps to RESULT. */
export function applySteps<T>(count: usize): void {
  for (let i: usize = 0; i < count; i++) {
    const index = load<u32>(i * 4, INDICES)
    setUnit<T>(RESULT, index, unitAt<T>(RESULT, index) + unitAt<T>(NEW_VALUES, i))
  }
}

/** Adds the decoded steps to those of earlier deltas, which PLANES has for the units that CHANGED marks. */
export function tallySteps<T>(units: usize, count: usize, isFirst: bool): void {
  if (isFirst) memory.fill(CHANGED, 0, wordsOf(units) * 8)
  for (let i: usize = 0; i < count; i++) {
    const index = load<u32>(i * 4, INDICES)
    const marks = load<u8>(index >> 3, CHANGED)
    const before = unitAt<T>(PLANES, index) & -u64((marks >> u8(index & 7)) & 1)
    setUnit<T>(PLANES, index, before + unitAt<T>(NEW_VALUES, i))
    store<u8>(index >> 3, marks | (1 << u8(index & 7)), CHANGED)
  }
}

/** Lists the tally as `decodeSteps` would, without the steps that came to nothing. */
export function listTally<T>(units: usize): usize {
  let count: usize = 0
  for (let i: usize = 0, marked = listChanges(units); i < marked; i++) {
    const index = load<u32>(i * 4, INDICES)
    store<u32>(count * 4, index, INDICES)
    setUnit<T>(NEW_VALUES, count, unitAt<T>(PLANES, index))
    count += usize(unitAt<T>(PLANES, index) !== 0)
  }
  return count
}

/** Turns the steps into new values, once OLD_VALUES has the old ones. */
export function takeSteps<T>(count: usize): void {
  for (let i: usize = 0; i < count; i++) setUnit<T>(NEW_VALUES, i, unitAt<T>(NEW_VALUES, i) + unitAt<T>(OLD_VALUES, i))
}
