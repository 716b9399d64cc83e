// The dense format of docs/codecs.md.
import { bitLength, bitsAt, finishWriting, lowBits, peek, startWriting, writeLong } from './bits'
import { BASE, CODED, CODED_DENSE, EXTRA_BITS, NEXT, PLANES, pinned, RESULT, WORK } from './memory'
import { decodePlane, encodePlane } from './plane'
import { exponentOf, setUnit, stepOf, unitAt, widthOf } from './units'

/** One byte a unit, after the plane of symbols. */
const EXTRA_COUNTS: usize = PLANES + 256 * 1024 + 320

const SAMPLES: usize = 512
/** Two tables of a u32 for each symbol. */
const SAMPLE_COUNTS = memory.data(2 * 65 * 4, 16)

function zigzagAt<T>(index: usize): u64 {
  const step = stepOf<T>(unitAt<T>(BASE, index), unitAt<T>(NEXT, index))
  return u64((step << 1) ^ (step >> 63))
}

function symbolOf<T>(zigzag: u64, exponent: u32): u32 {
  return (((bitLength(zigzag) - 1 + exponent) & (widthOf<T>() - 1)) + 1) & -u32(zigzag !== 0)
}

/** Counts a symbol, and returns how often it came before. */
function tally(table: usize, symbol: u32): u32 {
  const before = load<u32>(table + symbol * 4)
  store<u32>(table + symbol * 4, before + 1)
  return before
}

/** An optimizer moves small and large weights equally far, but decay and scaling move them in proportion. */
function exponentsHelp<T>(units: usize, shift: u32, mask: u32): bool {
  memory.fill(SAMPLE_COUNTS, 0, 2 * 65 * 4)
  let lead: i32 = 0
  for (let index: usize = 0, stride = (units / SAMPLES) | 1; index < units; index += stride) {
    const zigzag = zigzagAt<T>(index)
    lead += tally(SAMPLE_COUNTS, symbolOf<T>(zigzag, exponentOf(unitAt<T>(BASE, index), shift, mask)))
    lead -= tally(SAMPLE_COUNTS + 65 * 4, symbolOf<T>(zigzag, 0))
  }
  return lead > 0
}

/** Fills PLANES with symbols and EXTRA_BITS with the rest, and returns where those end. */
function splitWideSteps(units: usize, shift: u32, mask: u32): usize {
  startWriting(EXTRA_BITS)
  for (let index: usize = 0; index < units; index++) {
    const zigzag = zigzagAt<u64>(index)
    store<u8>(index, symbolOf<u64>(zigzag, exponentOf(unitAt<u64>(BASE, index), shift, mask)), PLANES)
    const extra = bitLength(zigzag >> 1)
    writeLong(lowBits(zigzag, extra), extra)
  }
  return finishWriting()
}

/** Four units, each in a lane of 32 bits. */
function lanesAt<T>(at: usize): v128 {
  if (sizeof<T>() === 4) return v128.load(at)
  return sizeof<T>() === 2 ? v128.load_ext<u16>(at) : i32x4.extend_low_i16x8_u(v128.load_ext<u8>(at))
}

/** The same for units of at most 32 bits, four at a time. The blocks' padding adds no bits. */
function splitSteps<T>(units: usize, shift: u32, mask: u32): usize {
  const spare = 32 - widthOf<T>()
  const zeros = i32x4.splat(0)
  const ones = pinned(i32x4.splat(1))
  const masks = pinned(i32x4.splat(mask))
  const wrap = pinned(i32x4.splat(widthOf<T>() - 1))
  const bias = pinned(i32x4.splat(126))
  const floatExponent = pinned(i32x4.splat(0x7f800000))
  for (let index: usize = 0; index < units; index += 4) {
    const before = lanesAt<T>(BASE + index * sizeof<T>())
    const raised = i32x4.shl(i32x4.sub(lanesAt<T>(NEXT + index * sizeof<T>()), before), spare)
    const negative = i32x4.shr_s(raised, 31)
    // Half the zigzag value has as many bits as there are extra ones. Converting it to a float counts them, and
    // clearing every bit that follows a one keeps the conversion from rounding up.
    const half = v128.xor(i32x4.shr_s(raised, spare), negative)
    const top = v128.and(f32x4.convert_i32x4_s(v128.andnot(half, i32x4.shr_u(half, 1))), floatExponent)
    const extra = i32x4.max_s(i32x4.sub(i32x4.shr_u(top, 23), bias), zeros)
    const unmoved = i32x4.eq(raised, zeros)
    const exponent = v128.and(i32x4.shr_u(before, shift), masks)
    const symbols = v128.andnot(i32x4.add(v128.and(i32x4.add(extra, exponent), wrap), ones), unmoved)
    const narrow = i16x8.narrow_i32x4_s(symbols, extra)
    const bytes = i8x16.narrow_i16x8_u(narrow, narrow)
    store<u32>(index, i32x4.extract_lane(bytes, 0), PLANES)
    store<u32>(index, i32x4.extract_lane(bytes, 1), EXTRA_COUNTS)
    v128.store(index * 4, i32x4.sub(i32x4.shl(half, 1), negative), WORK)
  }

  let output = EXTRA_BITS
  let bits: u64 = 0
  let count: u64 = 0
  for (let index: usize = 0; index < units; index++) {
    const extra = u32(load<u8>(index, EXTRA_COUNTS))
    bits |= lowBits(load<u32>(index * 4, WORK), extra) << count
    count += extra
    store<u64>(output, bits)
    output += usize(count >> 3)
    bits >>= count & 56
    count &= 7
  }
  return output + usize(count > 0)
}

/** Codes BASE and NEXT into CODED_DENSE, and returns the length. */
export function encodeDense<T>(units: usize, shift: u32, mask: u32): usize {
  const scaled = exponentsHelp<T>(units, shift, mask)
  store<u8>(CODED_DENSE, scaled)
  const used = scaled ? mask : 0
  const extraEnd = sizeof<T>() === 8 ? splitWideSteps(units, shift, used) : splitSteps<T>(units, shift, used)
  const extraBytes = extraEnd - EXTRA_BITS
  const planeEnd = encodePlane(PLANES, units, CODED_DENSE + 1)
  memory.copy(planeEnd, EXTRA_BITS, extraBytes)
  return planeEnd + extraBytes - CODED_DENSE
}

/** Adds the steps in CODED, times `sign`, to RESULT. Returns false for damage. */
export function decodeDense<T>(units: usize, length: usize, shift: u32, dtypeMask: u32, sign: i64): bool {
  const planeEnd = decodePlane(CODED + 1, CODED + length, PLANES, units)
  if (planeEnd === 0 || load<u8>(CODED) > 1) return false
  const mask = load<u8>(CODED) === 1 ? dtypeMask : 0
  let position = planeEnd * 8
  for (let index: usize = 0; index < units; index++) {
    const before = unitAt<T>(RESULT, index)
    const symbol = u32(load<u8>(index, PLANES))
    if (symbol > widthOf<T>()) return false
    const moved = u32(symbol !== 0)
    const extra = (symbol - 1 - exponentOf(before, shift, mask)) & (widthOf<T>() - 1) & -moved
    const low = sizeof<T>() === 8 ? bitsAt(position, extra) : lowBits(peek(position), extra)
    const zigzag = low | (u64(moved) << u64(extra))
    position += extra
    setUnit<T>(RESULT, index, before + sign * ((zigzag >> 1) ^ -(zigzag & 1)))
  }
  return (position + 7) >> 3 === CODED + length
}
