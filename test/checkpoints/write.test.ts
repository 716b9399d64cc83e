import { readdirSync, readFileSync, symlinkSync } from 'node:fs'
import { join } from 'node:path'
import fc from 'fast-check'
import { expect, test } from 'vitest'
import { encodeSafetensorsHeader, parseSafetensorsHeader } from '../../src/checkpoints/safetensors-header.js'
import { loadWeights, saveWeights } from '../../src/checkpoints/weights-file.js'
import { writeCheckpoint } from '../../src/checkpoints/write.js'
import { DTYPES, unitBytes } from '../../src/weights/tensors/dtypes.js'
import { Layout } from '../../src/weights/tensors/layout.js'
import { allocate, assemble, bytesOf, sourceOfTensors } from '../../src/weights/tensors/tensors.js'
import { f32, fixture, put, scratch, sha256 } from './samples.js'

const name = fc.oneof(fc.nat(20).map(String), fc.constantFrom('__proto__', 'a":{\\'), fc.string({ unit: 'grapheme' }))
const layouts = fc
  .uniqueArray(
    fc.record({
      name,
      dtype: fc.constantFrom(...Object.keys(DTYPES)),
      shape: fc.array(fc.nat(3), { maxLength: 2 }),
      tied: fc.boolean(),
    }),
    { selector: (spec) => spec.name, minLength: 1, maxLength: 6 },
  )
  .map((given) => {
    const specs = given.map((spec) => (DTYPES[spec.dtype].bits < 8 ? { ...spec, shape: [4] } : spec))
    const owner = specs[specs.length >> 1]
    return new Layout(
      specs.map((spec) => (spec.tied && spec !== owner ? { ...owner, name: spec.name, tiedTo: owner.name } : spec)),
    )
  })
const summary = (tensors) => [...tensors].map(([key, { data, ...rest }]) => [key, rest, sha256(data)])

test.each([
  ['a.safetensors', {}],
  ['a.spfc', { spfcVersion: 2 as const }],
  ['qwen2.5-0.5b', { maxShardBytes: 16 }],
])('%s keeps order, ties, bytes, step and epoch', async (target, options) => {
  const path = join(scratch(), 'new', target)
  const property = fc.asyncProperty(layouts, async (layout) => {
    let next = 0
    const tensors = assemble(layout, (owner) => allocate(owner))
    for (const { data } of tensors.values()) bytesOf(data).set(bytesOf(data).map(() => next++))
    const facts = { step: 2n ** 64n - 1n, epoch: 2.5, model: 'm' }
    await saveWeights(path, tensors, { ...facts, ...options, metadata: { note: 'é' } })
    const loaded = await loadWeights(path)
    expect(summary(loaded.tensors)).toEqual(summary(tensors))
    expect(loaded).toMatchObject(facts)
    expect(loaded.metadata).toEqual({ note: 'é', epoch: '2.5' })
  })
  await fc.assert(property, { seed: 4, numRuns: 20 })
})

test('a stream leaves tied bytes out, and a file has every name, aligned', () => {
  const property = fc.property(layouts, (layout) => {
    const stream = parseSafetensorsHeader(encodeSafetensorsHeader(layout.tensors, { omitTied: true }).bytes.subarray(8))
    expect([stream.layout.tensors, stream.dataBytes]).toEqual([layout.tensors, layout.bytes])
    const { bytes, offsets } = encodeSafetensorsHeader(layout.tensors)
    for (const spec of layout.tensors) expect((bytes.length + offsets.get(spec.name)) % unitBytes(spec.dtype)).toBe(0)
  })
  fc.assert(property, { seed: 4 })
})

test.each(['a.safetensors', 'a.spfc', 'a/'])('%s reads each block once, in order, ties and all', async (target) => {
  const big = { dtype: 'F32' as const, shape: [70_000], data: Float32Array.from({ length: 70_000 }, (_, i) => i) }
  const source = sourceOfTensors({ head: { ...big, tiedTo: 'embed' }, bias: f32(1), embed: big })
  const reads = []
  const read = (key, offset, length) => {
    reads.push([key, offset])
    return source.read(key, offset, length)
  }
  const path = join(scratch(), target)
  await writeCheckpoint(path, { layout: source.layout, read }, { maxShardBytes: 1000 })
  expect(reads).toEqual(
    [...source.layout[target.endsWith('.spfc') ? 'blocks' : 'spans']].map(({ tensor, offset }) => [
      tensor.name,
      offset,
    ]),
  )
  const loaded = [...(await loadWeights(path)).tensors.values()]
  expect(loaded.map(({ data }) => sha256(data))).toEqual([big, f32(1), big].map(({ data }) => sha256(data)))
})

test('a tied copy that another program changed is read as it now is', async () => {
  const path = join(scratch(), 'a.safetensors')
  await saveWeights(path, { embed: f32(1), head: { ...f32(1), tiedTo: 'embed' } })
  put(path, '', Buffer.concat([readFileSync(path).subarray(0, -4), bytesOf(f32(2).data)]))
  expect(Object.fromEntries((await loadWeights(path)).tensors)).toEqual({ embed: f32(1), head: f32(2) })
})

test.each(['three-tensors', 'special-values', 'scalar-and-empty', 'unicode-id-large-step'])(
  'SPFC 1 writes %s back byte for byte',
  async (file) => {
    const [original, path] = [fixture(`spfc-v1/${file}.spfc`), join(scratch(), 'a.spfc')]
    const { tensors, ...facts } = await loadWeights(original)
    expect((await saveWeights(path, tensors, facts)).notes[0]).toMatch(/names.*lost/)
    expect(readFileSync(path)).toEqual(readFileSync(original))
  },
)

test('a refused or aborted write leaves what was there', async () => {
  const folder = scratch()
  const path = put(folder, 'a.spfc', 'old')
  const inexact = { w: { dtype: 'F64' as const, shape: [1], data: Float64Array.of(0.1) } }
  await expect(saveWeights(path, inexact)).rejects.toMatchObject({ code: 'lossy_write' })
  await expect(saveWeights(join(folder, 'a.pt'), inexact)).rejects.toThrow(/must end in .safetensors/)
  await expect(saveWeights(path, { w: f32(1) }, { step: -1 })).rejects.toMatchObject({ code: 'bad_argument' })
  const stop = new AbortController()
  const options = { signal: stop.signal, onProgress: () => stop.abort() }
  await expect(saveWeights(folder, { a: f32(1), b: f32(2) }, options)).rejects.toMatchObject({ code: 'aborted' })
  expect([readdirSync(folder), readFileSync(path, 'utf8')]).toEqual([['a.spfc'], 'old'])
})

test('a folder loses its stale weights and keeps everything else', async () => {
  const folder = scratch('checkpoints/sharded')
  const tensors = { a: f32(1), b: f32(2), c: f32(3) }
  const files = new Map([['1_Pooling/config.json', Uint8Array.of(1)]])
  await saveWeights(folder, tensors, { files })
  expect(readdirSync(folder).sort()).toEqual(['1_Pooling', 'config.json', 'model.safetensors'])
  await saveWeights(folder, tensors, { maxShardBytes: 8 })
  expect(readdirSync(folder)).not.toContain('model.safetensors')
  const loaded = await loadWeights(folder)
  expect(Object.fromEntries(loaded.tensors)).toEqual(tensors)
  expect(loaded.files.get('1_Pooling/config.json')).toEqual(Uint8Array.of(1))
})

test('companions are never written outside the folder', async () => {
  const [folder, outside] = [scratch(), scratch()]
  symlinkSync(outside, join(folder, 'sub'))
  const save = (file) => saveWeights(folder, { a: f32(1) }, { files: new Map([[file, Uint8Array.of(1)]]) })
  await expect(save('sub/a.json')).rejects.toMatchObject({ code: 'bad_folder' })
  await expect(save('../a.json')).rejects.toMatchObject({ code: 'bad_argument' })
  expect(readdirSync(outside)).toEqual([])
})

test('loadWeights casts floats and reports progress', async () => {
  const path = join(scratch(), 'a.safetensors')
  await saveWeights(path, { w: f32(1, -2) })
  const seen = []
  const { tensors } = await loadWeights(path, { dtype: 'bf16', onProgress: (progress) => seen.push(progress) })
  expect(tensors.get('w')).toEqual({ dtype: 'BF16', shape: [2], data: Uint16Array.of(0x3f80, 0xc000) })
  expect(seen).toEqual([{ phase: 'read', done: 4, total: 4 }])
})
