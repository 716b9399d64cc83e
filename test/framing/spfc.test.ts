import { readdirSync, readFileSync } from 'node:fs'
import fc from 'fast-check'
import { expect, test } from 'vitest'
import { parsePayload } from '../../src/framing/payload.js'
import { openSpfc } from '../../src/framing/spfc-read.js'
import { streamSpfc } from '../../src/framing/spfc-write.js'
import {
  applyDelta,
  computeDelta,
  decodeCheckpoint,
  decodeDelta,
  encodeCheckpoint,
  encodeDelta,
} from '../../src/spfc.js'
import { readTensors, sourceOfTensors } from '../../src/weights/tensors/tensors.js'

const codeOf = (run) => {
  try {
    run()
  } catch (error) {
    return error.code ?? error
  }
}
const f32 = (...values) => ({ dtype: 'F32', shape: [values.length], data: Float32Array.from(values) })
const model = (last = 3) => {
  const w = f32(1, -0, last)
  return { head: { ...w, tiedTo: 'w' }, w, n: { dtype: 'I64', shape: [], data: BigInt64Array.of(7n) }, e: f32() }
}
const checkpoint = encodeCheckpoint({ model: 'm', step: 1, tensors: model(), metadata: { a: 'b' } })
const v1 = encodeCheckpoint({ model: 'm', tensors: model() }, { format: 1 })
const delta = encodeDelta({ model: 'm', base: model(), tensors: model(4) })

test.each(readdirSync('test/fixtures/spfc-v1'))('SPFC 1 is rewritten byte for byte: %s', (name) => {
  const bytes = readFileSync(`test/fixtures/spfc-v1/${name}`)
  expect(Buffer.from(encodeCheckpoint(decodeCheckpoint(bytes), { format: 1 }))).toEqual(bytes)
})

test('SPFC 2 keeps ties, scalars, 64-bit steps and odd text', () => {
  const labels = { model: '\ufeff模型', step: 2n ** 64n - 1n, metadata: JSON.parse('{"__proto__":"x"}') }
  const decoded = decodeCheckpoint(encodeCheckpoint({ ...labels, tensors: model() }))
  expect(decoded).toEqual({ ...labels, format: 2, tensors: new Map(Object.entries(model())) })
  expect(decoded.tensors.get('head').data).toBe(decoded.tensors.get('w').data)
  expect(decodeCheckpoint(checkpoint).step).toBe(1)
})

test('truncation at any byte, and trailing bytes, are named', () => {
  for (const bytes of [v1, checkpoint, delta]) {
    for (let end = 0; end < bytes.length; end++)
      expect(codeOf(() => parsePayload(bytes.subarray(0, end)))).toBe('truncated')
    expect(codeOf(() => parsePayload(Uint8Array.of(...bytes, 0)))).toBe('malformed')
  }
})

test('any damaged byte of SPFC 2 gets a named error', () => {
  const named = ['bad_magic', 'unsupported_version', 'truncated', 'malformed', 'too_large', 'checksum_mismatch']
  fc.assert(
    fc.property(fc.constantFrom(checkpoint, delta), fc.nat(), fc.integer({ min: 1, max: 255 }), (good, at, mask) => {
      const bytes = good.slice()
      bytes[at % bytes.length] ^= mask
      expect(named).toContain(codeOf(() => (good === delta ? decodeDelta(bytes, model()) : parsePayload(bytes))))
    }),
    { seed: 1, numRuns: 1000 },
  )
})

test.each([{}, { e: f32() }])('a file with no values to read has its checksum checked: %#', async (tensors) => {
  const bytes = encodeCheckpoint({ model: 'm', tensors })
  const open = () => openSpfc(bytes.length, async (at, length) => bytes.subarray(at, at + length))
  expect((await open()).model).toBe('m')
  bytes[bytes.length - 1] ^= 1
  await expect(open()).rejects.toMatchObject({ code: 'checksum_mismatch' })
})

test('a false count in SPFC 1 is refused', () => {
  for (const at of [8, 23, 27]) expect(codeOf(() => parsePayload(v1.slice().fill(255, at, at + 4)))).toBe('truncated')
})

test('a delta matches by name, and needs its base', () => {
  const reversed = Object.fromEntries(Object.entries(model(4)).reverse())
  expect(encodeDelta({ model: 'm', base: model(), tensors: reversed })).toEqual(delta)
  expect(decodeDelta(delta, model()).tensors).toEqual(new Map(Object.entries(model(4))))
  expect(codeOf(() => decodeDelta(delta, model(5)))).toBe('wrong_base')
  const untied = { ...model(), head: f32(9, 9, 9) }
  expect(codeOf(() => encodeDelta({ model: 'm', base: model(), tensors: untied }))).toBe('layout_mismatch')
})

test.each([
  ['F64', Float64Array.of(0.1)],
  ['I32', Int32Array.of(2 ** 24 + 1)],
  ['I64', BigInt64Array.of(2n ** 60n + 1n)],
])('SPFC 1 refuses an inexact %s', (dtype, data) => {
  const tensors = { t: { dtype, shape: [1], data } }
  expect(codeOf(() => encodeCheckpoint({ model: 'm', tensors }, { format: 1 }))).toBe('lossy_write')
})

test.each([1, 2])('format %i streams out and in, across blocks', async (format) => {
  const data = Float32Array.from({ length: 140_000 }, (_, i) => i)
  const source = sourceOfTensors({ 0: { dtype: 'F32', shape: [data.length], data }, 1: f32(5) })
  const chunks = []
  for await (const chunk of streamSpfc({ model: 'm' }, source, format)) chunks.push(Buffer.from(chunk))
  const file = Buffer.concat(chunks)
  const opened = await openSpfc(file.length, async (at, length) => file.subarray(at, at + length))
  expect(Buffer.compare(await opened.source.read('0', 4, 559_992), await source.read('0', 4, 559_992))).toBe(0)
  expect((await readTensors(parsePayload(file).source)).get('1')).toEqual(f32(5))
})

test('numeric deltas obey the threshold, and change nothing when one is wrong', () => {
  const old = { a: f32(1, -0), b: f32(1, -Infinity) }
  const deltas = computeDelta(old, { a: f32(1.25, -0), b: f32(3, -Infinity) }, 0.25)
  expect(deltas).toEqual([{ index: 1, shape: [2], data: Float32Array.of(2, 0) }])
  expect(codeOf(() => applyDelta(old, [...deltas, { ...deltas[0], index: 2 }]))).toBe('layout_mismatch')
  expect(codeOf(() => applyDelta(old, [...deltas, { ...deltas[0], shape: [1, 2] }]))).toBe('shape_mismatch')
  applyDelta(old, deltas)
  expect(old).toEqual({ a: f32(1, -0), b: f32(3, -Infinity) })
})
