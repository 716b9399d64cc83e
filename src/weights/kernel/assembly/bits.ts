// Bit streams, least significant bit first. A position is a byte address times 8, plus a bit.

/** The next 57 bits or more. */
export function peek(position: usize): u64 {
  return load<u64>(position >> 3) >> u64(position & 7)
}

/** `count` is below 64. */
export function lowBits(value: u64, count: u32): u64 {
  return value & ((u64(1) << u64(count)) - 1)
}

export function bitLength(value: u64): u32 {
  return 64 - u32(clz(value))
}

/** `count` is below 64. */
export function bitsAt(position: usize, count: u32): u64 {
  if (count <= 56) return lowBits(peek(position), count)
  return lowBits(lowBits(peek(position), 32) | (peek(position + 32) << 32), count)
}

let output: usize = 0
let pending: u64 = 0
let pendingCount: u32 = 0

export function startWriting(at: usize): void {
  output = at
  pending = 0
  pendingCount = 0
}

/** `count` is at most 56, and `value` has no higher bits. Overwrites up to 8 bytes past the stream's end. */
export function write(value: u64, count: u32): void {
  const bits = pending | (value << u64(pendingCount))
  const total = pendingCount + count
  store<u64>(output, bits)
  output += total >> 3
  pending = bits >> u64(total & 56)
  pendingCount = total & 7
}

export function writeLong(value: u64, count: u32): void {
  write(lowBits(value, 32), min(count, 32))
  if (count > 32) write(value >> 32, count - 32)
}

/** Writes `zeros` zero bits, a one bit, and `count` bits of `value`. */
export function writePrefixed(zeros: u32, value: u64, count: u32): void {
  if (zeros + count < 56) write(((value << 1) | 1) << u64(zeros), zeros + 1 + count)
  else writeLongPrefixed(zeros, value, count)
}

function writeLongPrefixed(zeros: u32, value: u64, count: u32): void {
  for (let i: u32 = 0; i < zeros; i++) write(0, 1)
  write(1, 1)
  writeLong(value, count)
}

/** Returns the address after the last byte. */
export function finishWriting(): usize {
  return output + usize(pendingCount > 0)
}

/** Counts the zero bits from `position` on. May stop counting once they reach past `end`. */
export function zerosAt(position: usize, end: usize): u32 {
  const zeros = u32(ctz(peek(position)))
  return zeros < 56 ? zeros : manyZerosAt(position, end)
}

function manyZerosAt(position: usize, end: usize): u32 {
  let at = position
  while (at < end && (peek(at) & 1) === 0) at++
  return u32(at - position)
}
