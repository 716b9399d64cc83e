import { type DType, unitBytes } from '../../../src/weights/tensors/dtypes.js'
import { BitReader, BitWriter, bitLength, need } from './bits.js'
import { readPlane } from './planes.js'

export const SPARSE = 2
export const DENSE = 3
export const STEPS = 5
export const XOR = 6

const EXPONENTS: Partial<Record<DType, [bigint, bigint]>> = {
  F8_E5M2: [2n, 31n],
  F8_E5M2FNUZ: [2n, 31n],
  F8_E4M3: [3n, 15n],
  F8_E4M3FNUZ: [3n, 15n],
  F16: [10n, 31n],
  BF16: [7n, 255n],
  F32: [23n, 255n],
  F64: [52n, 255n],
}

export function unitsOf(dtype: DType, bytes: Uint8Array): bigint[] {
  const unit = unitBytes(dtype)
  return Array.from({ length: bytes.length / unit }, (_, i) =>
    bytes.subarray(i * unit, (i + 1) * unit).reduceRight((value, byte) => (value << 8n) | BigInt(byte), 0n),
  )
}

export function packUnits(dtype: DType, units: bigint[]): Uint8Array {
  const unit = unitBytes(dtype)
  return new Uint8Array(units.length * unit).map((_, at) =>
    Number((units[Math.floor(at / unit)] >> BigInt((at % unit) * 8)) & 255n),
  )
}

function parse(dtype: DType, base: Uint8Array) {
  const [shift, mask] = EXPONENTS[dtype] ?? [0n, 0n]
  const units = unitsOf(dtype, base)
  return { units, exponents: units.map((unit) => Number((unit >> shift) & mask)), width: unitBytes(dtype) * 8 }
}

function stepsTo(dtype: DType, units: bigint[], next: Uint8Array): bigint[] {
  return unitsOf(dtype, next).map((unit, i) => BigInt.asIntN(unitBytes(dtype) * 8, unit - units[i]))
}

function bandsOf(exponents: number[], low: number, high: number): number[][] {
  const bands: number[][] = [[], [], []]
  for (const [index, exponent] of exponents.entries()) bands[exponent < low ? 0 : exponent < high ? 1 : 2].push(index)
  return bands
}

const orderOf = (pivot: number, exponent: number, width: number) => Math.min(Math.max(pivot - exponent, 0), width - 1)

function readSparse(dtype: DType, base: Uint8Array, reader: BitReader): bigint[] {
  const { units, exponents, width } = parse(dtype, base)
  const [low, high] = [reader.bits(8), reader.bits(8)]
  need(low <= high)
  const changes: number[] = []
  for (const band of bandsOf(exponents, low, high)) {
    const count = Number(reader.number(6, 19))
    for (let i = 0, shift = 0, rank = -1; i < count; i++) {
      if (i % 64 === 0) shift = reader.bits(5)
      rank += 1 + reader.unary() * 2 ** shift + reader.bits(shift)
      need(rank < band.length)
      changes.push(band[rank])
    }
  }
  need(changes.length > 0)
  changes.sort((a, b) => a - b)
  const [limit, pivot] = [reader.bits(9), reader.bits(9)]
  const signs = changes.map(() => (reader.bit() ? -1n : 1n))
  for (const [i, index] of changes.entries()) {
    const size = exponents[index] < limit ? reader.number(orderOf(pivot, exponents[index], width), width - 1) : 0n
    units[index] += signs[i] * (size + 1n)
  }
  return units
}

function readDense(dtype: DType, base: Uint8Array, reader: BitReader): bigint[] {
  const { units, exponents, width } = parse(dtype, base)
  const scaled = reader.bits(8)
  need(scaled <= 1)
  const symbols = readPlane(reader, units.length)
  return units.map((unit, i) => {
    need(symbols[i] <= width)
    if (symbols[i] === 0) return unit
    const extra = (symbols[i] - 1 - scaled * exponents[i]) & (width - 1)
    const zigzag = (1n << BigInt(extra)) + reader.big(extra)
    return unit + (zigzag % 2n === 0n ? zigzag / 2n : -(zigzag + 1n) / 2n)
  })
}

function readList(reader: BitReader, count: number, limit: number): number[] {
  const list: number[] = []
  for (let i = 0, shift = 0; i < count; i++) {
    if (i % 64 === 0) shift = reader.bits(5)
    list.push((list.at(-1) ?? -1) + 1 + reader.unary() * 2 ** shift + reader.bits(shift))
    need(list[i] < limit)
  }
  return list
}

function readSteps(dtype: DType, base: Uint8Array, reader: BitReader): bigint[] {
  const { units, width } = parse(dtype, base)
  const count = reader.bits(19)
  need(count > 0)
  const changes = readList(reader, count, units.length)
  const steps = changes.map(() => (reader.bit() ? -1n : 1n))
  const large = readList(reader, reader.bits(bitLength(BigInt(count))), count)
  const order = large.length > 0 ? reader.bits(6) : 0
  for (const at of large) steps[at] *= reader.number(order, width - 1) + 2n
  for (const [at, index] of changes.entries()) units[index] += steps[at]
  return units
}

export function readBlock(dtype: DType, base: Uint8Array, codec: number, bytes: Uint8Array): Uint8Array {
  if (codec <= 1) {
    need(bytes.length === codec * base.length)
    return codec === 0 ? base : bytes
  }
  if (codec === XOR) {
    need(bytes.length === base.length && base.length > 0)
    return base.map((byte, at) => byte ^ bytes[at])
  }
  need(bytes.length <= base.length)
  const reader = new BitReader(bytes)
  const units = { [SPARSE]: readSparse, [DENSE]: readDense, [STEPS]: readSteps }[codec as 2](dtype, base, reader)
  reader.end()
  return packUnits(dtype, units)
}

/** Takes its parameters from the caller, so that tests reach those that the product's encoder never picks. */
export function writeSparse(
  dtype: DType,
  base: Uint8Array,
  next: Uint8Array,
  { low, high, shift, pivot }: Record<'low' | 'high' | 'shift' | 'pivot', number>,
): Uint8Array {
  const { units, exponents, width } = parse(dtype, base)
  const steps = stepsTo(dtype, units, next)
  const writer = new BitWriter()
  writer.bits(low + high * 256, 16)
  for (const band of bandsOf(exponents, low, high)) {
    const ranks = [...band.keys()].filter((rank) => steps[band[rank]] !== 0n)
    writer.number(BigInt(ranks.length), 6)
    for (const [i, rank] of ranks.entries()) {
      if (i % 64 === 0) writer.bits(shift, 5)
      const gap = rank - (ranks[i - 1] ?? -1) - 1
      writer.unary(gap >> shift)
      writer.bits(gap, shift)
    }
  }
  const changes = [...steps.keys()].filter((index) => steps[index] !== 0n)
  const sizeAt = (index: number) => (steps[index] < 0n ? -steps[index] : steps[index]) - 1n
  const limit = changes.reduce((most, index) => (sizeAt(index) > 0n ? Math.max(most, exponents[index] + 1) : most), 0)
  writer.bits(limit + pivot * 512, 18)
  for (const index of changes) writer.bits(steps[index] < 0n ? 1 : 0, 1)
  for (const index of changes) {
    if (exponents[index] < limit) writer.number(sizeAt(index), orderOf(pivot, exponents[index], width))
  }
  return writer.finish()
}

/** With a stored plane. */
export function writeDense(dtype: DType, base: Uint8Array, next: Uint8Array, scaled: number): Uint8Array {
  const { units, exponents, width } = parse(dtype, base)
  const zigzags = stepsTo(dtype, units, next).map((step) => (step < 0n ? -2n * step - 1n : 2n * step))
  const writer = new BitWriter()
  writer.bits(scaled, 16)
  for (const [i, zigzag] of zigzags.entries()) {
    writer.bits(zigzag === 0n ? 0 : ((bitLength(zigzag) - 1 + scaled * exponents[i]) % width) + 1, 8)
  }
  for (const zigzag of zigzags) writer.bits(zigzag, bitLength(zigzag) - 1)
  return writer.finish()
}
