// XXH3-64 with seed 0 and the default secret, as the xxHash specification defines it.
import { pinned } from '../memory'

// biome-ignore format: a table
const SECRET = memory.data<u8>([
  0xb8, 0xfe, 0x6c, 0x39, 0x23, 0xa4, 0x4b, 0xbe, 0x7c, 0x01, 0x81, 0x2c, 0xf7, 0x21, 0xad, 0x1c,
  0xde, 0xd4, 0x6d, 0xe9, 0x83, 0x90, 0x97, 0xdb, 0x72, 0x40, 0xa4, 0xa4, 0xb7, 0xb3, 0x67, 0x1f,
  0xcb, 0x79, 0xe6, 0x4e, 0xcc, 0xc0, 0xe5, 0x78, 0x82, 0x5a, 0xd0, 0x7d, 0xcc, 0xff, 0x72, 0x21,
  0xb8, 0x08, 0x46, 0x74, 0xf7, 0x43, 0x24, 0x8e, 0xe0, 0x35, 0x90, 0xe6, 0x81, 0x3a, 0x26, 0x4c,
  0x3c, 0x28, 0x52, 0xbb, 0x91, 0xc3, 0x00, 0xcb, 0x88, 0xd0, 0x65, 0x8b, 0x1b, 0x53, 0x2e, 0xa3,
  0x71, 0x64, 0x48, 0x97, 0xa2, 0x0d, 0xf9, 0x4e, 0x38, 0x19, 0xef, 0x46, 0xa9, 0xde, 0xac, 0xd8,
  0xa8, 0xfa, 0x76, 0x3f, 0xe3, 0x9c, 0x34, 0x3f, 0xf9, 0xdc, 0xbb, 0xc7, 0xc7, 0x0b, 0x4f, 0x1d,
  0x8a, 0x51, 0xe0, 0x4b, 0xcd, 0xb4, 0x59, 0x31, 0xc8, 0x9f, 0x7e, 0xc9, 0xd9, 0x78, 0x73, 0x64,
  0xea, 0xc5, 0xac, 0x83, 0x34, 0xd3, 0xeb, 0xc3, 0xc5, 0x81, 0xa0, 0xff, 0xfa, 0x13, 0x63, 0xeb,
  0x17, 0x0d, 0xdd, 0x51, 0xb7, 0xf0, 0xda, 0x49, 0xd3, 0x16, 0x55, 0x26, 0x29, 0xd4, 0x68, 0x9e,
  0x2b, 0x16, 0xbe, 0x58, 0x7d, 0x47, 0xa1, 0xfc, 0x8f, 0xf8, 0xb8, 0xd1, 0x7a, 0xd0, 0x31, 0xce,
  0x45, 0xcb, 0x3a, 0x8f, 0x95, 0x16, 0x04, 0x28, 0xaf, 0xd7, 0xfb, 0xca, 0xbb, 0x4b, 0x40, 0x7e,
], 16)

const P32_1: u64 = 0x9e3779b1
const P32_2: u64 = 0x85ebca77
const P32_3: u64 = 0xc2b2ae3d
const P64_1: u64 = 0x9e3779b185ebca87
const P64_2: u64 = 0xc2b2ae3d27d4eb4f
const P64_3: u64 = 0x165667b19e3779f9
const P64_4: u64 = 0x85ebca77c2b2ae63
const P64_5: u64 = 0x27d4eb2f165667c5
const MIX_1: u64 = 0x165667919e3779f9
const MIX_2: u64 = 0x9fb21c651e98df25

const ACCUMULATORS = memory.data(64, 16)

function key(offset: usize): u64 {
  return load<u64>(SECRET + offset)
}

/** The two halves of the 128-bit product, XORed. */
function fold(a: u64, b: u64): u64 {
  const low = (a & 0xffffffff) * (b & 0xffffffff)
  const middle = (a >> 32) * (b & 0xffffffff)
  const cross = (low >> 32) + (middle & 0xffffffff) + (a & 0xffffffff) * (b >> 32)
  return (a * b) ^ ((middle >> 32) + (cross >> 32) + (a >> 32) * (b >> 32))
}

function avalanche(value: u64): u64 {
  const mixed = (value ^ (value >> 37)) * MIX_1
  return mixed ^ (mixed >> 32)
}

function avalanche64(value: u64): u64 {
  let mixed = (value ^ (value >> 33)) * P64_2
  mixed = (mixed ^ (mixed >> 29)) * P64_3
  return mixed ^ (mixed >> 32)
}

function mix16(at: usize, offset: usize): u64 {
  return fold(load<u64>(at) ^ key(offset), load<u64>(at, 8) ^ key(offset + 8))
}

function hashUpTo16(at: usize, length: usize): u64 {
  if (length === 0) return avalanche64(key(56) ^ key(64))
  if (length <= 3) {
    const bytes = (u32(load<u8>(at)) << 16) | (u32(load<u8>(at + (length >> 1))) << 24) | u32(load<u8>(at + length - 1))
    return avalanche64(u64((bytes | (u32(length) << 8)) ^ load<u32>(SECRET) ^ load<u32>(SECRET, 4)))
  }
  if (length <= 8) {
    let value = (u64(load<u32>(at + length - 4)) + (u64(load<u32>(at)) << 32)) ^ key(8) ^ key(16)
    value = (value ^ rotl<u64>(value, 49) ^ rotl<u64>(value, 24)) * MIX_2
    value = (value ^ ((value >> 35) + u64(length))) * MIX_2
    return value ^ (value >> 28)
  }
  const low = load<u64>(at) ^ key(24) ^ key(32)
  const high = load<u64>(at + length - 8) ^ key(40) ^ key(48)
  return avalanche(u64(length) + bswap<u64>(low) + high + fold(low, high))
}

function hashUpTo240(at: usize, length: usize): u64 {
  let sum = u64(length) * P64_1
  if (length <= 128) {
    for (let i: usize = 0; i * 32 < length; i++) {
      sum += mix16(at + i * 16, i * 32) + mix16(at + length - (i + 1) * 16, i * 32 + 16)
    }
    return avalanche(sum)
  }
  for (let i: usize = 0; i < 128; i += 16) sum += mix16(at + i, i)
  sum = avalanche(sum)
  for (let i: usize = 128; i + 16 <= length; i += 16) sum += mix16(at + i, i - 125)
  return avalanche(sum + mix16(at + length - 16, 119))
}

function lowHalves(a: v128, b: v128): v128 {
  return v128.shuffle<u32>(a, b, 0, 2, 4, 6)
}

function highHalves(a: v128, b: v128): v128 {
  return v128.shuffle<u32>(a, b, 1, 3, 5, 7)
}

function swapLanes(value: v128): v128 {
  return v128.shuffle<u64>(value, value, 1, 0)
}

/** Adds stripes of 64 bytes to the accumulators. The secret moves on by 8 bytes a stripe. */
function accumulate(from: usize, stripes: usize, firstKey: usize): void {
  let sum0 = v128.load(ACCUMULATORS)
  let sum1 = v128.load(ACCUMULATORS, 16)
  let sum2 = v128.load(ACCUMULATORS, 32)
  let sum3 = v128.load(ACCUMULATORS, 48)
  // The input itself is added to the neighbouring lane. Sums commute, so it changes lanes once, at the end.
  let input0 = i64x2.splat(0)
  let input1 = input0
  let input2 = input0
  let input3 = input0
  for (let at = from, secret = firstKey, end = from + stripes * 64; at < end; at += 64) {
    const data0 = v128.load(at)
    const data1 = v128.load(at, 16)
    const keyed0 = v128.xor(data0, v128.load(secret))
    const keyed1 = v128.xor(data1, v128.load(secret, 16))
    input0 = i64x2.add(input0, data0)
    input1 = i64x2.add(input1, data1)
    sum0 = i64x2.add(sum0, i64x2.extmul_low_i32x4_u(lowHalves(keyed0, keyed1), highHalves(keyed0, keyed1)))
    sum1 = i64x2.add(sum1, i64x2.extmul_high_i32x4_u(lowHalves(keyed0, keyed1), highHalves(keyed0, keyed1)))
    const data2 = v128.load(at, 32)
    const data3 = v128.load(at, 48)
    const keyed2 = v128.xor(data2, v128.load(secret, 32))
    const keyed3 = v128.xor(data3, v128.load(secret, 48))
    input2 = i64x2.add(input2, data2)
    input3 = i64x2.add(input3, data3)
    sum2 = i64x2.add(sum2, i64x2.extmul_low_i32x4_u(lowHalves(keyed2, keyed3), highHalves(keyed2, keyed3)))
    sum3 = i64x2.add(sum3, i64x2.extmul_high_i32x4_u(lowHalves(keyed2, keyed3), highHalves(keyed2, keyed3)))
    secret += 8
  }
  v128.store(ACCUMULATORS, i64x2.add(sum0, swapLanes(input0)))
  v128.store(ACCUMULATORS, i64x2.add(sum1, swapLanes(input1)), 16)
  v128.store(ACCUMULATORS, i64x2.add(sum2, swapLanes(input2)), 32)
  v128.store(ACCUMULATORS, i64x2.add(sum3, swapLanes(input3)), 48)
}

function scramble(prime: v128): void {
  for (let lane: usize = 0; lane < 64; lane += 16) {
    const value = v128.load(lane, ACCUMULATORS)
    const mixed = v128.xor(v128.xor(value, i64x2.shr_u(value, 47)), v128.load(lane, SECRET + 128))
    v128.store(lane, i64x2.mul(mixed, prime), ACCUMULATORS)
  }
}

export function xxh3(at: usize, length: usize): u64 {
  if (length <= 16) return hashUpTo16(at, length)
  if (length <= 240) return hashUpTo240(at, length)

  v128.store(ACCUMULATORS, i64x2(P32_3, P64_1))
  v128.store(ACCUMULATORS, i64x2(P64_2, P64_3), 16)
  v128.store(ACCUMULATORS, i64x2(P64_4, P32_2), 32)
  v128.store(ACCUMULATORS, i64x2(P64_5, P32_1), 48)
  const prime = pinned(i64x2.splat(P32_1))
  let done: usize = 0
  for (; done + 1024 < length; done += 1024) {
    accumulate(at + done, 16, SECRET)
    scramble(prime)
  }
  accumulate(at + done, (length - 1 - done) >> 6, SECRET)
  accumulate(at + length - 64, 1, SECRET + 121)

  let sum = u64(length) * P64_1
  for (let lane: usize = 0; lane < 64; lane += 16) sum += mix16(ACCUMULATORS + lane, 11 + lane)
  return avalanche(sum)
}
