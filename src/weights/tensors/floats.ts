import { DTYPES, type DType, type TypedArray } from './dtypes.js'

/** The floats whose elements fill whole bytes. */
export type FloatDType = 'F64' | 'F32' | 'F16' | 'BF16' | ByteFloat
type ByteFloat = Extract<DType, `F8_${string}`>
type NarrowFloat = Exclude<FloatDType, 'F64' | 'F32'>

export function isFloat(dtype: DType): dtype is FloatDType {
  return DTYPES[dtype].kind === 'float' && DTYPES[dtype].bits >= 8
}

interface NarrowFormat {
  mantissaBits: number
  bias: number
  /** The code of the greatest finite value. Above it, short of the sign bit, lie `infinity` and NaNs. */
  largest: number
  nan: number
  infinity?: number
}

const FORMATS: Record<NarrowFloat, NarrowFormat> = {
  F16: { mantissaBits: 10, bias: 15, largest: 0x7bff, nan: 0x7e00, infinity: 0x7c00 },
  BF16: { mantissaBits: 7, bias: 127, largest: 0x7f7f, nan: 0x7fc0, infinity: 0x7f80 },
  F8_E5M2: { mantissaBits: 2, bias: 15, largest: 0x7b, nan: 0x7f, infinity: 0x7c },
  F8_E4M3: { mantissaBits: 3, bias: 7, largest: 0x7e, nan: 0x7f },
  F8_E5M2FNUZ: { mantissaBits: 2, bias: 16, largest: 0x7f, nan: 0x80 },
  F8_E4M3FNUZ: { mantissaBits: 3, bias: 8, largest: 0x7f, nan: 0x80 },
  F8_E8M0: { mantissaBits: 0, bias: 127, largest: 0xfe, nan: 0xff },
}

const f32 = new Float32Array(1)
const f32Bits = new Uint32Array(f32.buffer)
const f64 = new Float64Array(1)
const f64Words = new Uint32Array(f64.buffer)

/** Built from its bits, because the language does not promise that `**` is exact. */
export function powerOfTwo(exponent: number): number {
  f64Words[0] = 0
  f64Words[1] = (exponent + 1023) << 20
  return f64[0]
}

/** The bytes as the dtype's own array: a view if they are aligned, and otherwise a copy. */
export function elementsOf(dtype: DType, bytes: Uint8Array): TypedArray {
  const { array } = DTYPES[dtype]
  const aligned = bytes.byteOffset % array.BYTES_PER_ELEMENT === 0 ? bytes : new Uint8Array(bytes)
  return new array(aligned.buffer, aligned.byteOffset, aligned.length / array.BYTES_PER_ELEMENT)
}

function decodeNarrow(dtype: NarrowFloat, code: number): number {
  const { mantissaBits, bias, largest, nan, infinity } = FORMATS[dtype]
  if (code === nan) return Number.NaN
  if (dtype === 'F8_E8M0') return powerOfTwo(code - bias)
  const signBit = 1 << (DTYPES[dtype].bits - 1)
  const sign = code & signBit ? -1 : 1
  const magnitude = code & (signBit - 1)
  if (magnitude > largest) return magnitude === infinity ? sign * Number.POSITIVE_INFINITY : Number.NaN
  const exponent = Math.max(1, magnitude >> mantissaBits)
  return sign * (magnitude - ((exponent - 1) << mantissaBits)) * powerOfTwo(exponent - bias - mantissaBits)
}

const tables = new Map<NarrowFloat, Uint32Array>()

/** For each code, the bits of the same value in f32. The NaNs of 16-bit floats keep their sign and payload. */
export function f32BitsTable(dtype: NarrowFloat): Uint32Array {
  const known = tables.get(dtype)
  if (known) return known
  const table = new Uint32Array(1 << DTYPES[dtype].bits).map((_, code) => {
    if (dtype === 'BF16') return code << 16
    f32[0] = decodeNarrow(dtype, code)
    if (!Number.isNaN(f32[0])) return f32Bits[0]
    return dtype === 'F16' ? ((code & 0x8000) << 16) | 0x7f80_0000 | ((code & 0x3ff) << 13) : 0x7fc0_0000
  })
  tables.set(dtype, table)
  return table
}

/** Fills the start of `out`. `bytes` may be unaligned. */
export function readFloats(dtype: FloatDType, bytes: Uint8Array, out: Float64Array): void {
  const elements = elementsOf(dtype, bytes) as Float64Array | Float32Array | Uint16Array | Uint8Array
  if (dtype === 'F64' || dtype === 'F32') {
    out.set(elements)
    return
  }
  const table = new Float32Array(f32BitsTable(dtype).buffer)
  for (let i = 0; i < elements.length; i++) out[i] = table[elements[i]]
}

export function largestFinite(dtype: FloatDType): number {
  if (dtype === 'F64') return Number.MAX_VALUE
  return dtype === 'F32' ? 3.4028234663852886e38 : decodeNarrow(dtype, FORMATS[dtype].largest)
}

/** Adding this to a smaller positive number, and taking it away again, rounds to a whole number, ties to even. */
const ROUNDER = 0x10_0000_0000_0000

/** F8_E8M0 has only powers of two: no zero and no sign. Its mantissa is always 1, which is odd, so ties go up. */
function roundToPower(value: number): number {
  const { bias, largest, nan } = FORMATS.F8_E8M0
  if (!(value >= 0)) return nan
  f64[0] = Math.abs(value)
  const code = ((f64Words[1] + 0x8_0000) >>> 20) - 1023 + bias
  return code > largest ? nan : Math.max(0, code)
}

/**
 * A function from a number to the code of the nearest value, ties to even, in one rounding. What is too large becomes
 * infinity, or NaN in a dtype that has none.
 */
export function narrowRounder(dtype: NarrowFloat): (value: number) => number {
  if (dtype === 'F8_E8M0') return roundToPower
  const { mantissaBits, bias, largest, nan, infinity = nan } = FORMATS[dtype]
  const signBit = 1 << (DTYPES[dtype].bits - 1)
  return (value) => {
    if (Number.isNaN(value)) return nan
    f64[0] = value
    const high = f64Words[1]
    const sign = high >>> 31 ? signBit : 0
    const exponent = Math.max(1 - bias, ((high >>> 20) & 0x7ff) - 1023)
    if (exponent > 128) return sign | infinity
    const steps = Math.abs(value) * powerOfTwo(mantissaBits - exponent) + ROUNDER - ROUNDER
    // Steps count the implicit bit, so rounding up past a power of two carries into the exponent.
    const magnitude = ((exponent + bias - 1) << mantissaBits) + steps
    if (magnitude > largest) return sign | infinity
    return magnitude === 0 && nan === signBit ? 0 : sign | magnitude
  }
}

/**
 * Returns a function that rounds a number once and stores it as an element of `bytes`, which must be aligned. NaN is
 * stored as one fixed pattern, since processors differ in the ones that they make.
 */
export function floatWriter(dtype: FloatDType, bytes: Uint8Array): (index: number, value: number) => void {
  if (dtype === 'F64' || dtype === 'F32') {
    const floats = elementsOf(dtype, bytes) as Float64Array | Float32Array
    const words = elementsOf('U32', bytes) as Uint32Array
    const nan = dtype === 'F64' ? [0, 0x7ff8_0000] : [0x7fc0_0000]
    return (index, value) => {
      if (Number.isNaN(value)) words.set(nan, index * nan.length)
      else floats[index] = value
    }
  }
  const codes = elementsOf(dtype, bytes) as Uint16Array | Uint8Array
  const round = narrowRounder(dtype)
  return (index, value) => {
    codes[index] = round(value)
  }
}
