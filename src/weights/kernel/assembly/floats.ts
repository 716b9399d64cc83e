// What a change means as numbers. Arrays are padded with zeros to whole vectors.
import { pinned } from './memory'

/**
 * Whether a unit of `after` differs from `before` and is not finite. L is the lane of one number, which is not
 * finite when its bits under `mask` equal `pattern`.
 */
export function anyNonFinite<T, L>(before: usize, after: usize, bytes: usize, mask: u64, pattern: u64): bool {
  const masks = pinned(v128.splat<L>(mask as L))
  const patterns = pinned(v128.splat<L>(pattern as L))
  let found = i64x2.splat(0)
  for (let at: usize = 0; at < bytes; at += 16) {
    const value = v128.load(after + at)
    const same = v128.eq<T>(value, v128.load(before + at))
    found = v128.or(found, v128.andnot(v128.eq<L>(v128.and(value, masks), patterns), same))
  }
  return v128.any_true(found)
}

function fromBf16(at: usize): v128 {
  return i32x4.shl(v128.load_ext<u16>(at), 16)
}

function fromF16(at: usize): v128 {
  const bits = i32x4.shr_s(fromBf16(at), 3)
  // Scaling by 2^112 moves the exponent's bias from 15 to 127, and is right for subnormals too.
  const value = f32x4.mul(v128.and(bits, i32x4.splat(0x8fffffff)), i32x4.splat(0x77800000))
  const exponent = i32x4.splat(0x0f800000)
  return v128.or(value, i32x4.eq(v128.and(bits, exponent), exponent))
}

/** The squares of the finite lanes of four f32, added in pairs as f64. */
function squares(steps: v128): v128 {
  const finite = v128.and(steps, f32x4.eq(f32x4.sub(steps, steps), i32x4.splat(0)))
  const low = f64x2.promote_low_f32x4(finite)
  const high = f64x2.promote_low_f32x4(v128.shuffle<u64>(finite, finite, 1, 0))
  return f64x2.add(f64x2.mul(low, low), f64x2.mul(high, high))
}

function total(sums: v128): f64 {
  return f64x2.extract_lane(sums, 0) + f64x2.extract_lane(sums, 1)
}

// A movement is the sum of the squares of the finite differences.

export function movementF16(before: usize, after: usize, bytes: usize): f64 {
  let sums = f64x2.splat(0)
  for (let at: usize = 0; at < bytes; at += 8) {
    sums = f64x2.add(sums, squares(f32x4.sub(fromF16(after + at), fromF16(before + at))))
  }
  return total(sums)
}

export function movementBF16(before: usize, after: usize, bytes: usize): f64 {
  let sums = f64x2.splat(0)
  for (let at: usize = 0; at < bytes; at += 8) {
    sums = f64x2.add(sums, squares(f32x4.sub(fromBf16(after + at), fromBf16(before + at))))
  }
  return total(sums)
}

export function movementF32(before: usize, after: usize, bytes: usize): f64 {
  let sums = f64x2.splat(0)
  for (let at: usize = 0; at < bytes; at += 16) {
    sums = f64x2.add(sums, squares(f32x4.sub(v128.load(after + at), v128.load(before + at))))
  }
  return total(sums)
}

export function movementF64(before: usize, after: usize, bytes: usize): f64 {
  let sum: f64 = 0
  for (let at: usize = 0; at < bytes; at += 8) {
    const step = load<f64>(after + at) - load<f64>(before + at)
    if (step - step === 0) sum += step * step
  }
  return min(sum, f64.MAX_VALUE)
}
