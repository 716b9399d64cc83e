import { describe, expect, test } from 'vitest'
import { decodeMeanOfTopK, decodeTopK, encodeMeanOfTopK, takeTopK } from '../../src/weights/codecs/top-k.js'
import { decodeWide, encodeWide } from '../../src/weights/codecs/wide.js'
import { mergeBlock } from '../../src/weights/merge/merge.js'
import { bytesOf } from '../../src/weights/tensors/tensors.js'
import { seeded } from '../support/nodes.js'

function noise(length, seed, scale = 1) {
  const random = seeded(seed)
  return Float32Array.from({ length }, () => (random() - 0.5) * scale)
}

describe('steps', () => {
  test.each([1, 7, 4095, 4096, 4097, 20_000])('are the largest of each chunk of %i, and the rest stays', (length) => {
    const given = noise(length, length)
    const owed = given.slice()
    const steps = decodeTopK(takeTopK(owed, 0.03), length)
    expect(given.every((value, at) => owed[at] === Math.fround(value - steps[at]))).toBe(true)
    for (let start = 0; start < length; start += 4096) {
      const sizes = [...given.subarray(start, start + 4096)].map(Math.abs)
      const taken = sizes.filter((_, at) => steps[start + at] !== 0)
      const descending = (a, b) => b - a
      expect(taken.sort(descending)).toEqual(sizes.sort(descending).slice(0, Math.ceil(0.03 * sizes.length)))
    }
  })

  test('take under nine bits each, skip zeros, and break ties by place', () => {
    expect((8 * takeTopK(noise(65_536, 1), 0.03).length) / (16 * 123)).toBeLessThan(9)
    expect(takeTopK(new Float32Array(100), 0.5)).toBeUndefined()
    expect([...decodeTopK(takeTopK(Float32Array.of(0, 2, -2, 2), 0.5), 4)]).toEqual([0, 2, -2, 0])
    expect([...decodeTopK(takeTopK(Float32Array.of(0, 2, 0, -8), 1), 4)]).toEqual([0, 2, 0, -8])
  })

  test.each(['contributor-mean', 'fedavg'])('of several learners decode to what %s makes of them', (strategy) => {
    const base = bytesOf(noise(9000, 1))
    const layers = [3, 640, 0.7].map((weight, at) => ({ weight, steps: takeTopK(noise(9000, at + 2, 0.01), 0.1) }))
    const votes = layers.map(({ weight, steps }) => ({ weight, values: base, steps: decodeTopK(steps, 9000) }))
    const decoded = decodeMeanOfTopK('F32', base, encodeMeanOfTopK(layers, strategy === 'fedavg'))
    expect(Buffer.compare(decoded, mergeBlock('F32', base, votes, { strategy, trim: 0 }).bytes)).toBe(0)
  })
})

test('wide values come back bit for bit, across parts', () => {
  const [base, next] = [noise(131_072, 1), noise(131_072, 1)]
  expect(encodeWide(base, next)).toBeUndefined()
  next.set([-0, Number.NaN, 1e-40], 70_000)
  expect(Buffer.compare(bytesOf(decodeWide(base, encodeWide(base, next))), bytesOf(next))).toBe(0)
})

test('damaged bytes give a named error or a result of the right length', () => {
  const random = seeded(5)
  const base = noise(300, 1)
  const steps = takeTopK(noise(300, 2), 0.1)
  const decoders = [
    [steps, (bytes) => decodeTopK(bytes, 300).filter(Number.isFinite).length],
    [
      encodeMeanOfTopK([{ weight: 1, steps }], false),
      (bytes) => decodeMeanOfTopK('F32', bytesOf(base), bytes).length / 4,
    ],
    [encodeWide(base, base.with(7, 1)), (bytes) => decodeWide(base, bytes).length],
  ]
  for (let trial = 0; trial < 3000; trial++) {
    const [sound, decode] = decoders[trial % 3]
    const bytes = Uint8Array.from(sound.subarray(0, random() < 0.3 ? Math.floor(random() * sound.length) : undefined))
    bytes[Math.floor(random() * bytes.length)] = random() * 256
    let outcome
    try {
      outcome = decode(bytes)
    } catch (error) {
      outcome = error.code
    }
    expect([300, 'malformed', 'unsupported_version']).toContain(outcome)
  }
})
