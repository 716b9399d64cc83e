import fc from 'fast-check'
import { describe, expect, test } from 'vitest'
import {
  canBeUndone,
  decodeBlock,
  encodeBlock,
  hasNonFinite,
  RAW,
  UNCHANGED,
} from '../../src/weights/codecs/block-codec.js'
import { sumBlock } from '../../src/weights/codecs/checksum.js'
import { compressPiece } from '../../src/weights/codecs/link-codec.js'
import { DTYPES, type DType, unitBytes } from '../../src/weights/tensors/dtypes.js'
import { BLOCK_BYTES } from '../../src/weights/tensors/layout.js'
import { damages, hex, misaligned, noise, outcome, randomOf, trainingStep } from './codec-samples.js'
import {
  DENSE,
  packUnits,
  readBlock,
  SPARSE,
  STEPS,
  unitsOf,
  writeDense,
  writeSparse,
  XOR,
} from './reference/blocks.js'

const ALL_DTYPES = Object.keys(DTYPES) as DType[]

/** Random bits, NaN payloads among them, of which `share` move by up to `reach` bits or flip their sign. */
function sample(dtype: DType, count: number, share: number, reach: number, seed: number) {
  const random = randomOf(seed + 1)
  const width = unitBytes(dtype) * 8
  const base = noise(count * unitBytes(dtype), seed)
  const steps = unitsOf(dtype, noise(base.length, seed + 2))
  const units = unitsOf(dtype, base).map((unit, i) => {
    if (random() >= share) return unit
    return unit + (reach > 0 && random() < 0.02 ? 1n << BigInt(width - 1) : BigInt.asIntN(reach, steps[i]) || 1n)
  })
  return { dtype, base, next: packUnits(dtype, units) }
}

const samples = fc
  .tuple(
    fc.constantFrom(...ALL_DTYPES),
    fc.oneof(fc.constantFrom(0, 1, 7, 8, 63, 64, 65, 511, 512, 513), fc.integer({ min: 100, max: 1500 })),
    fc.constantFrom(0, 0.003, 0.05, 0.125, 0.3, 0.75, 1),
    fc.constantFrom(0, 1, 3, 7, 20, 60, 64),
    fc.nat(),
  )
  .map((parts) => sample(...parts))

/** With bytes of its own. */
function encode(dtype: DType, base: Uint8Array, next: Uint8Array) {
  const encoded = encodeBlock(dtype, base, next)
  return { ...encoded, bytes: encoded.bytes.slice() }
}

function checkRoundTrip({ dtype, base, next }: ReturnType<typeof sample>) {
  const shared = misaligned(base)
  const encoded = encode(dtype, shared, misaligned(next))
  const [before, after] = [unitsOf(dtype, base), unitsOf(dtype, next)]
  const values = after.filter((unit, i) => unit !== before[i])
  expect(encoded).toMatchObject({ changed: values.length, baseSum: sumBlock(base) })
  expect(BigInt.asUintN(64, encoded.baseSum + encoded.added)).toBe(sumBlock(next))
  expect(encoded.bytes.length).toBeLessThanOrEqual(base.length)
  expect(hex(decodeBlock(dtype, shared, { ...encoded, bytes: misaligned(encoded.bytes) }))).toBe(hex(next))
  expect(hex(shared)).toBe(hex(base))
  expect(hex(readBlock(dtype, base, encoded.codec, encoded.bytes))).toBe(hex(next))
  if (values.length > 0 && base.length < BLOCK_BYTES / 4) expect(canBeUndone(encoded)).toBe(true)
  if (canBeUndone(encoded)) expect(hex(decodeBlock(dtype, next, { ...encoded, isBack: true }))).toBe(hex(base))
  expect(encoded.nonFinite).toBe(hasNonFinite(dtype, packUnits(dtype, values)))
  return encoded
}

describe('the kernel and the reference', () => {
  test('both read what the kernel writes', () => {
    const codecs = new Set()
    fc.assert(
      fc.property(samples, (block) => void codecs.add(checkRoundTrip(block).codec)),
      { seed: 1, numRuns: 500 },
    )
    expect(codecs).toEqual(new Set([UNCHANGED, STEPS, DENSE, XOR]))
  })

  test.each([
    ['F8_E4M3', 0.7, 3],
    ['F16', 0.0001, 64],
    ['BF16', 1, 3],
    ['F32', 0.3, 64],
    ['F64', 1, 60],
  ] as const)('both read a full block of %s with %d changed', (dtype, share, reach) => {
    checkRoundTrip(sample(dtype, BLOCK_BYTES / unitBytes(dtype), share, reach, 1))
  })

  test('both read a run of changes followed by one far away', () => {
    const base = new Uint8Array(BLOCK_BYTES / 4)
    const next = base.slice().fill(1, 0, 63).fill(1, -1)
    expect(checkRoundTrip({ dtype: 'U8', base, next }).codec).toBe(STEPS)
  })

  test('the kernel reads what the reference writes, with any parameters', () => {
    const parameters = fc.tuple(fc.nat(255), fc.nat(255), fc.oneof(fc.nat(4), fc.nat(31)), fc.nat(511))
    fc.assert(
      fc.property(samples, parameters, ({ dtype, base, next }, [a, b, shift, pivot]) => {
        const sparse = writeSparse(dtype, base, next, { low: Math.min(a, b), high: Math.max(a, b), shift, pivot })
        const dense = writeDense(dtype, base, next, a % 2)
        const read = (codec: number, bytes: Uint8Array) => outcome(() => decodeBlock(dtype, base, { codec, bytes }))
        const changed = hex(base) !== hex(next)
        expect(read(SPARSE, sparse)).toBe(changed && sparse.length <= base.length ? hex(next) : 'malformed')
        expect(read(DENSE, dense)).toBe(dense.length <= base.length ? hex(next) : 'malformed')
      }),
      { seed: 2, numRuns: 300 },
    )
  })

  test('both judge damaged blocks alike', () => {
    fc.assert(
      fc.property(samples, damages, ({ dtype, base, next }, damage) => {
        const bytes = damage(encode(dtype, base, next).bytes)
        for (const codec of [UNCHANGED, RAW, SPARSE, DENSE, STEPS, XOR]) {
          expect(outcome(() => decodeBlock(dtype, base, { codec, bytes }))).toBe(
            outcome(() => readBlock(dtype, base, codec, bytes)),
          )
        }
      }),
      { seed: 3, numRuns: 800 },
    )
  })
})

test.each([
  ['BF16', 1e-6, STEPS, 1.5],
  ['BF16', 2e-5, STEPS, 1.1],
  ['F32', 2e-5, DENSE, 1.8],
] as const)('a %s step of %d stays small', (dtype, rate, codec, bytesPerChange) => {
  const encoded = encodeBlock(dtype, ...trainingStep(dtype, BLOCK_BYTES / unitBytes(dtype), rate))
  expect(encoded.codec).toBe(codec)
  expect(encoded.bytes.length / encoded.changed).toBeLessThan(bytesPerChange)
})

test('the examples in docs/codecs.md are frozen', () => {
  const base = packUnits('BF16', Array(8).fill(0x3f80n))
  const read = (codec: number, bytes: string) =>
    unitsOf('BF16', decodeBlock('BF16', base, { codec, bytes: Buffer.from(bytes, 'hex') })).map(
      (unit) => unit - 0x3f80n,
    )
  expect(read(SPARSE, '000081400130000002')).toEqual([0n, 0n, 1n, -1n, 0n, 0n, 0n, 0n])
  expect(read(STEPS, '0200006ce1c0')).toEqual([0n, 0n, 1n, -5n, 0n, 0n, 0n, 0n])
  expect(read(DENSE, '000102f0')).toEqual([1n, 1n, 1n, 1n, -2n, -2n, -2n, -2n])
})

test('dense steps on either side of every power of two are exact', () => {
  const edges = [...Array(32).keys()].flatMap((bit) => [-1n, 0n, 1n].map((near) => (1n << BigInt(bit)) + near))
  const next = packUnits('U32', [...edges, ...edges.map((edge) => -edge), ...Array(500).fill(1n)])
  expect(checkRoundTrip({ dtype: 'U32', base: new Uint8Array(next.length), next }).codec).toBe(DENSE)
})

test('zero to minus zero, and one NaN to another, are changes', () => {
  const base = packUnits('F32', [0n, 0x7fc00001n, ...Array(30).fill(0n)])
  const next = packUnits('F32', [0x80000000n, 0x7fc00002n, ...Array(30).fill(0n)])
  expect(checkRoundTrip({ dtype: 'F32', base, next })).toMatchObject({ changed: 2, movement: 0, nonFinite: true })
})

test('a result survives other calls, and can be the next base', () => {
  const [base, next] = trainingStep('BF16', 5000, 1e-4)
  const result = decodeBlock('BF16', base, encode('BF16', base, next))
  const back = encode('BF16', result, base)
  compressPiece(base)
  expect(sumBlock(result)).toBe(sumBlock(next))
  expect(hex(decodeBlock('BF16', result, back))).toBe(hex(base))
})

test('unknown codecs and impossible blocks are refused by name', () => {
  const coded = (code: string) => expect.objectContaining({ code })
  const block = new Uint8Array(8)
  expect(() => decodeBlock('U8', block, { codec: 7, bytes: block })).toThrow(coded('unsupported_version'))
  expect(() => encodeBlock('U8', block, block.subarray(1))).toThrow(coded('bad_argument'))
  expect(() => encodeBlock('F32', block.subarray(1), block.subarray(1))).toThrow(coded('bad_argument'))
  expect(() => decodeBlock('U8', new Uint8Array(BLOCK_BYTES + 1), { codec: STEPS, bytes: block })).toThrow(
    coded('bad_argument'),
  )
})

test.each([
  ['F16', 0x3c00n, 0xc000n, 0x7c00n, 9],
  ['F16', 0n, 1n, 0xfe00n, 2 ** -48],
  ['BF16', 0x3f80n, 0xc000n, 0x7f80n, 9],
  ['F32', 0x3f800000n, 0xc0000000n, 0x7f800000n, 9],
  ['F64', 0x3ffn << 52n, 0xc00n << 52n, 0x7ffn << 52n, 9],
  ['I32', 1n, 5n, 7n, 0],
] as const)('movement in %s counts only finite differences', (dtype, from, to, infinite, square) => {
  for (const still of [0, 100]) {
    const rest = Array(still).fill(from)
    const base = packUnits(dtype, [...rest, from, from, infinite, from, from])
    expect(encodeBlock(dtype, base, packUnits(dtype, [...rest, to, infinite, to, to, to])).movement).toBe(3 * square)
  }
})

describe('hasNonFinite', () => {
  const BAD_BYTES: Partial<Record<DType, number[]>> = {
    F8_E5M2: [0x7c, 0x7d, 0x7e, 0x7f, 0xfc, 0xfd, 0xfe, 0xff],
    F8_E4M3: [0x7f, 0xff],
    F8_E8M0: [0xff],
    F8_E4M3FNUZ: [0x80],
    F8_E5M2FNUZ: [0x80],
  }

  test.each(ALL_DTYPES.filter((dtype) => unitBytes(dtype) === 1))('knows each value of %s', (dtype) => {
    const bad = [...Array(256).keys()].filter((byte) => hasNonFinite(dtype, Uint8Array.of(byte)))
    expect(bad).toEqual(BAD_BYTES[dtype] ?? [])
  })

  test.each([
    ['F16', 0x7c00n],
    ['BF16', 0xff80n],
    ['F32', 0x7f800000n],
    ['C64', 0x7f800000n],
    ['C64', 0xff800000n << 32n],
    ['F64', 0x7ffn << 52n],
  ] as const)('finds the edge of %s, even past a block', (dtype, infinity) => {
    const endingIn = (unit: bigint) => Buffer.concat([new Uint8Array(BLOCK_BYTES + 24), packUnits(dtype, [unit])])
    const lowest = infinity & 0xffffffffn || dtype === 'F64' ? 1n : 1n << 32n
    expect(hasNonFinite(dtype, endingIn(infinity))).toBe(true)
    expect(hasNonFinite(dtype, endingIn(infinity + lowest))).toBe(true)
    expect(hasNonFinite(dtype, endingIn(infinity - lowest))).toBe(false)
  })
})
