// The plane format of docs/codecs.md: a run of bytes that is stored, constant or Huffman-coded.
import { peek } from './bits'
import { assignCodes, CODES, COUNTS, chooseLengths, countSymbols, LENGTHS, MAX_CODE_BITS } from './huffman'

const STORED: u8 = 0
const CONSTANT: u8 = 1
const HUFFMAN: u8 = 2

const SAMPLE_BYTES: usize = 2048
const SAMPLE = memory.data(i32(SAMPLE_BYTES), 16)
/** By the next bits of a stream: symbol * 256 + code length, as a u16. */
const LOOKUP = memory.data(2 << MAX_CODE_BITS, 16)

/** Mantissas are noise, and a sample shows that sooner than a full count. */
function looksRandom(from: usize, length: usize): bool {
  if (length < 4 * SAMPLE_BYTES) return false
  const stride = length / (SAMPLE_BYTES / 8)
  for (let i: usize = 0; i < SAMPLE_BYTES / 8; i++) store<u64>(SAMPLE + i * 8, load<u64>(from + i * stride))
  countSymbols(SAMPLE, SAMPLE_BYTES)
  // Uniform bytes make about 2,048 + 16,384 here.
  let collisions: u32 = 0
  for (let at = COUNTS; at < COUNTS + 1024; at += 4) collisions += load<u32>(at) * load<u32>(at)
  return collisions < 21000
}

function codeAt(at: usize): u64 {
  return load<u16>(usize(load<u8>(at)) * 2, CODES)
}

function lengthAt(at: usize): u64 {
  return load<u8>(load<u8>(at), LENGTHS)
}

function writeStream(from: usize, end: usize, to: usize): usize {
  let output = to
  let bits: u64 = 0
  let count: u64 = 0
  let at = from
  for (; at + 4 <= end; at += 4) {
    const first = lengthAt(at)
    const third = lengthAt(at + 2)
    const half = first + lengthAt(at + 1)
    const codes = codeAt(at) | (codeAt(at + 1) << first) | ((codeAt(at + 2) | (codeAt(at + 3) << third)) << half)
    bits |= codes << count
    count += half + third + lengthAt(at + 3)
    store<u64>(output, bits)
    output += usize(count >> 3)
    bits >>= count & 56
    count &= 7
  }
  for (; at < end; at++) {
    bits |= codeAt(at) << count
    count += lengthAt(at)
  }
  store<u64>(output, bits)
  return output + usize((count + 7) >> 3)
}

function writeHuffman(from: usize, length: usize, to: usize, pairs: usize): usize {
  assignCodes()
  store<u8>(to, HUFFMAN)
  store<u8>(to, pairs, 1)
  for (let i: usize = 0; i < pairs; i++) {
    store<u8>(to + 2 + i, load<u8>(LENGTHS + i * 2) | (load<u8>(LENGTHS + i * 2, 1) << 4))
  }
  const sizes = to + 2 + pairs
  const quarter = length >> 2
  let output = sizes + 16
  for (let stream: usize = 0; stream < 4; stream++) {
    const start = from + stream * quarter
    const end = writeStream(start, stream === 3 ? from + length : start + quarter, output)
    store<u32>(sizes + stream * 4, end - output)
    output = end
  }
  return output
}

/** Returns the address after the coded plane. */
export function encodePlane(from: usize, length: usize, to: usize): usize {
  if (length > 0 && !looksRandom(from, length)) {
    countSymbols(from, length)
    const bits = chooseLengths(length)
    if (bits === 0) {
      store<u8>(to, CONSTANT)
      store<u8>(to, load<u8>(from), 1)
      return to + 2
    }
    let pairs: usize = 128
    while (load<u16>(LENGTHS + pairs * 2 - 2) === 0) pairs--
    // Saving less than a thirty-second is not worth the decoder's time.
    if ((bits >> 3) + pairs + 21 < length - (length >> 5)) return writeHuffman(from, length, to, pairs)
  }
  store<u8>(to, STORED)
  memory.copy(to + 1, from, length)
  return to + 1 + length
}

function readCode(from: usize, pairs: usize): bool {
  memory.fill(LENGTHS, 0, 256)
  for (let i: usize = 0; i < pairs; i++) {
    store<u8>(LENGTHS + i * 2, load<u8>(from + i) & 15)
    store<u8>(LENGTHS + i * 2, load<u8>(from + i) >> 4, 1)
  }
  if (!assignCodes()) return false
  for (let symbol: u32 = 0; symbol < 256; symbol++) {
    const length = u32(load<u8>(LENGTHS + symbol))
    if (length === 0) continue
    for (let bits = u32(load<u16>(CODES + symbol * 2)); bits < 1 << MAX_CODE_BITS; bits += 1 << length) {
      store<u16>(LOOKUP + bits * 2, (symbol << 8) | length)
    }
  }
  return true
}

/** Decodes one symbol, and returns the bits after it. A shift takes only the low six bits of the entry. */
function readSymbol(bits: u64, to: usize): u64 {
  const entry = load<u16>((usize(bits) & ((1 << MAX_CODE_BITS) - 1)) * 2, LOOKUP)
  store<u8>(to, entry >> 8)
  return bits >> u64(entry)
}

/** A marker above the bits that can be consumed: its distance from the top then counts those that were. */
function marked(position: usize): u64 {
  return peek(position) | (u64(1) << 63)
}

/** Decodes the rest of a stream, and tells whether it ends in the byte before `streamEnd`. */
function finishStream(position: usize, from: usize, end: usize, streamEnd: usize): bool {
  let at = position
  for (let to = from; to < end; to++) at += usize(clz(readSymbol(marked(at), to)))
  return (at + 7) >> 3 === streamEnd
}

function readHuffman(from: usize, end: usize, to: usize, length: usize): usize {
  const pairs = usize(load<u8>(from))
  if (pairs > 128 || !readCode(from + 1, pairs)) return 0
  const sizes = from + 1 + pairs
  for (let i: usize = 0; i < 16; i += 4) if (load<usize>(sizes + i) > end - from) return 0
  const end0 = sizes + 16 + load<u32>(sizes)
  const end1 = end0 + load<u32>(sizes, 4)
  const end2 = end1 + load<u32>(sizes, 8)
  const end3 = end2 + load<u32>(sizes, 12)
  if (end3 > end) return 0

  // The four streams advance together, which hides the wait for each lookup.
  const quarter = length >> 2
  let at0 = (sizes + 16) * 8
  let at1 = end0 * 8
  let at2 = end1 * 8
  let at3 = end2 * 8
  let output = to
  while (output + 5 <= to + quarter) {
    let bits0 = marked(at0)
    let bits1 = marked(at1)
    let bits2 = marked(at2)
    let bits3 = marked(at3)
    for (const stop = output + 5; output < stop; output++) {
      bits0 = readSymbol(bits0, output)
      bits1 = readSymbol(bits1, output + quarter)
      bits2 = readSymbol(bits2, output + 2 * quarter)
      bits3 = readSymbol(bits3, output + 3 * quarter)
    }
    at0 += usize(clz(bits0))
    at1 += usize(clz(bits1))
    at2 += usize(clz(bits2))
    at3 += usize(clz(bits3))
  }
  const whole =
    finishStream(at0, output, to + quarter, end0) &&
    finishStream(at1, output + quarter, to + 2 * quarter, end1) &&
    finishStream(at2, output + 2 * quarter, to + 3 * quarter, end2) &&
    finishStream(at3, output + 3 * quarter, to + length, end3)
  return whole ? end3 : 0
}

/** Returns the address after the coded plane, which is at most `end`, or 0 for damage. */
export function decodePlane(from: usize, end: usize, to: usize, length: usize): usize {
  if (from >= end) return 0
  const mode = load<u8>(from)
  if (mode === HUFFMAN) return readHuffman(from + 1, end, to, length)
  const after = from + 1 + (mode === STORED ? length : 1)
  if (mode > HUFFMAN || after > end) return 0
  if (mode === STORED) memory.copy(to, from + 1, length)
  else memory.fill(to, load<u8>(from, 1), length)
  return after
}
