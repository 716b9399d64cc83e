import fc from 'fast-check'
import { expect, test } from 'vitest'
import { compressPiece, decompressPiece } from '../../src/weights/codecs/link-codec.js'
import { damages, hex, misaligned, noise, outcome, randomOf, trainingStep } from './codec-samples.js'
import { readPiece } from './reference/planes.js'

/** Bytes with a long tail of rare values, which pushes codes to their greatest length. */
function skewed(length: number, seed: number, spread: number): Uint8Array {
  const random = randomOf(seed)
  return new Uint8Array(length).map((_, i) => (i % 4 === 1 ? random() * 256 : seed - Math.log2(1 - random()) * spread))
}

const compress = (piece: Uint8Array) => compressPiece(piece) as Uint8Array

test('bf16 weights shrink to under 70%, at any alignment', () => {
  const [weights] = trainingStep('BF16', 300_000, 0)
  for (const piece of [weights, weights.subarray(1)]) {
    const bytes = compress(misaligned(piece))
    expect(bytes.length).toBeLessThan(piece.length * 0.7)
    expect(hex(decompressPiece(misaligned(bytes), piece.length))).toBe(hex(piece))
  }
})

test.each([1001, 1002, 1003, 262_143, 262_144, 262_145, 524_290])('the reference reads a piece of %i bytes', (size) => {
  const piece = skewed(size, size, 1)
  const bytes = compress(piece)
  compress(new Uint8Array(size))
  expect(hex(readPiece(bytes, size))).toBe(hex(piece))
  expect(hex(decompressPiece(bytes, size))).toBe(hex(piece))
})

test('an incompressible segment among others survives', () => {
  const piece = new Uint8Array(2 * 1024 * 1024)
  piece.set(noise(300_000, 1))
  expect(Buffer.compare(decompressPiece(compress(piece), piece.length), piece)).toBe(0)
})

test.each([0, 1, 10, 100_000])('%i bytes of noise are left alone', (size) => {
  expect(compressPiece(noise(size, 1))).toBeUndefined()
})

test('the kernel and the reference agree on damaged pieces', () => {
  const sizes = fc.integer({ min: 1500, max: 4000 })
  fc.assert(
    fc.property(sizes, fc.nat(), fc.nat(2), damages, (size, seed, spread, damage) => {
      const bytes = damage(compress(skewed(size, seed, spread)))
      expect(outcome(() => decompressPiece(bytes, size))).toBe(outcome(() => readPiece(bytes, size)))
    }),
    { seed: 1, numRuns: 600 },
  )
})

test.each([-1, 0.5, 2 ** 40, 300_000])('a piece that is said to have %d bytes is refused', (size) => {
  expect(outcome(() => decompressPiece(compress(new Uint8Array(1000)), size))).toBe('malformed')
})

test('the format is frozen', () => {
  const piece = new Uint8Array(256).map((_, i) => (i % 4 === 3 ? [0, 1, 0, 2][(i >> 2) % 4] : i % 4))
  const planes = ['0100', '0101', '0102', `02022102${'03000000'.repeat(4)}${'b22ccb'.repeat(4)}`]
  expect(hex(decompressPiece(Buffer.from(`0126000000${planes.join('')}`, 'hex'), 256))).toBe(hex(piece))
})
