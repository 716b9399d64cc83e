import { readdirSync, readFileSync, rmSync, statSync, symlinkSync, utimesSync } from 'node:fs'
import { join } from 'node:path'
import fc from 'fast-check'
import { describe, expect, test } from 'vitest'
import { openCheckpoint } from '../../src/checkpoints/open.js'
import { surveyFolder } from '../../src/checkpoints/tree/survey.js'
import { loadWeights, saveWeights } from '../../src/checkpoints/weights-file.js'
import { f32, fixture, put, refusalOf, scratch } from './samples.js'

const filesIn = (folder) =>
  readdirSync(folder, { recursive: true })
    .filter((name) => statSync(join(folder, name)).isFile())
    .sort()

function folderOf(names) {
  const folder = scratch()
  for (const name of names.split(' ')) put(folder, name, 'some bytes')
  return folder
}

async function sorted(names, options = {}) {
  const { main, others, bytes, companions, left } = await surveyFolder(folderOf(names), options)
  const lists = {
    others: others.map(({ source }) => source),
    bytes,
    companions,
    left: left.all.map(({ path }) => path),
  }
  const told = Object.entries(lists).filter(([, list]) => list.length > 0)
  return { main: main?.source, ...Object.fromEntries(told.map(([key, list]) => [key, list.sort().join(' ')])) }
}

describe('what each file of a folder travels as', () => {
  test.each([
    [
      'model.safetensors pytorch_model.bin tf_model.h5 flax_model.msgpack rust_model.ot model_q4.onnx onnx/model.onnx',
      {
        main: 'model.safetensors',
        left: 'flax_model.msgpack model_q4.onnx onnx/ pytorch_model.bin rust_model.ot tf_model.h5',
      },
    ],
    [
      'model.safetensors consolidated.safetensors original/consolidated.00.pth',
      { main: 'model.safetensors', left: 'consolidated.safetensors original/' },
    ],
    [
      'model.safetensors optimizer.pt scheduler.pt rng_state_0.pth training_args.bin train.log runs/a .git/x a.pem a.jsonl',
      {
        main: 'model.safetensors',
        left: '.git/ a.jsonl a.pem optimizer.pt rng_state_0.pth runs/ scheduler.pt train.log training_args.bin',
      },
    ],
    [
      'model.safetensors best.pt step_5.safetensors checkpoint-5/model.safetensors',
      { main: 'model.safetensors', left: 'best.pt checkpoint-5/ step_5.safetensors' },
    ],
    [
      'model.safetensors model.fp16.safetensors model_head.pkl vocoder.onnx vocab scheduler/scheduler_config.json',
      {
        main: 'model.safetensors',
        others: 'model.fp16.safetensors',
        bytes: 'model_head.pkl vocoder.onnx',
        companions: 'scheduler/scheduler_config.json vocab',
      },
    ],
    ['pytorch_model.bin 2_Dense/pytorch_model.bin', { main: 'pytorch_model.bin', others: '2_Dense/pytorch_model.bin' }],
    ['encoder.safetensors decoder.safetensors', { others: 'decoder.safetensors encoder.safetensors' }],
    ['lora_rank_16.safetensors', { main: 'lora_rank_16.safetensors' }],
    ['best.pt best.onnx', { main: 'best.pt', left: 'best.onnx' }],
    ['model.gguf head.pt', { bytes: 'head.pt model.gguf' }],
    ['a-00001-of-00002.gguf a-00002-of-00002.gguf', { bytes: 'a-00001-of-00002.gguf a-00002-of-00002.gguf' }],
    ['llama-Q4_0.gguf llama-Q8_0.gguf', { bytes: 'llama-Q4_0.gguf llama-Q8_0.gguf' }],
    [
      'config.json onnx/model.onnx onnx/model.onnx_data',
      { bytes: 'onnx/model.onnx onnx/model.onnx_data', companions: 'config.json' },
    ],
  ])('%s', async (names, expected) => {
    expect(await sorted(names)).toEqual(expected)
  })

  test('includes add to that, and excludes win', async () => {
    const names = 'model.safetensors config.json optimizer.pt onnx/a.onnx onnx/b.onnx runs/a.txt runs/b.log'
    expect(
      await sorted(names, { include: ['optimizer.pt', 'onnx/', 'runs/*.txt'], exclude: ['b.onnx', '*.json'] }),
    ).toEqual({
      main: 'model.safetensors',
      bytes: 'onnx/a.onnx',
      companions: 'optimizer.pt runs/a.txt',
      left: 'config.json onnx/b.onnx runs/b.log',
    })
  })

  test.each([
    ['step_1.safetensors step_2.safetensors', /several checkpoints/],
    ['best.pt last.pt', /several checkpoints/],
    ['consolidated.00.pth consolidated.01.pth', /one rank's share/],
    ['actor/model_world_size_2_rank_0.pt', /one rank's share/],
    ['unet/model-00001-of-00002.safetensors', /no index/],
    ['config.json checkpoint-5/model.safetensors', /no weights/],
  ])('%s is refused', async (names, cause) => {
    expect((await refusalOf(folderOf(names))).message).toMatch(cause)
  })
})

test.each(['lora-adapter', 'diffusers-pipeline', 'sentence-dense', 'extra-heads'])(
  '%s is loaded and saved as the same tree',
  async (name) => {
    const [source, copy] = [fixture(`folders/${name}`), scratch()]
    const { tensors, files, notes } = await loadWeights(source)
    await saveWeights(copy, tensors, { files })
    expect([filesIn(copy), notes]).toEqual([filesIn(source), []])
    expect((await loadWeights(copy)).tensors).toEqual(tensors)
  },
)

test('a pipeline that lacks a part is refused, unless that part is excluded', async () => {
  const folder = scratch('folders/diffusers-pipeline')
  await saveWeights(join(folder, 'extra/a.safetensors'), { w: f32(1) })
  rmSync(join(folder, 'unet/diffusion_pytorch_model.safetensors'))
  expect((await refusalOf(folder)).message).toContain('needs "unet/"')
  expect([...(await loadWeights(folder, { exclude: ['unet'] })).tensors.keys()]).toEqual(['extra/a.safetensors::w'])
  put(folder, 'model_index.json', '')
  expect((await refusalOf(folder)).message).toContain('not valid JSON')
})

test('a newer copy of the weights that is passed over gets a note', async () => {
  const folder = scratch('folders/tied')
  put(folder, 'pytorch_model.bin', readFileSync(fixture('checkpoints/plain.pt')))
  utimesSync(join(folder, 'model.safetensors'), 1, 1)
  expect((await loadWeights(folder)).notes.join()).toMatch(/"pytorch_model.bin" is newer/)
})

test('a link that leads outside is not sent as bytes, and a pointer is not taken for weights', async () => {
  const folder = scratch('folders/tied')
  for (const name of ['head.pt', 'other.gguf']) symlinkSync(put(scratch(), 'private', 'text'), join(folder, name))
  const { tensors, notes } = await loadWeights(folder)
  expect([...tensors.keys()].filter((name) => name.includes('::'))).toEqual([])
  expect(notes.join()).toMatch(/outside the folder/)
  put(folder, 'vocoder.onnx', 'version https://git-lfs.github.com/spec/v1\n')
  expect((await refusalOf(folder)).message).toMatch(/vocoder.onnx.*Git LFS/)
})

test('a lone file of another format in a folder travels as bytes', async () => {
  const { tensors, format } = await loadWeights(folderOf('model.bin config.json'))
  expect([format, ...tensors.keys()]).toEqual(['bytes', 'model.bin::'])
})

test.each(['../a.safetensors::w', '/a.safetensors::w', '.git/a.safetensors::w', 'Model.safetensors::w'])(
  'the tensor %s is not written to a folder',
  async (name) => {
    const parent = scratch()
    await expect(saveWeights(join(parent, 'out/'), { w: f32(1), [name]: f32(1) })).rejects.toThrow(
      /cannot have the file/,
    )
    expect(readdirSync(parent)).toEqual([])
  },
)

test('any file comes back byte for byte, from a tensor of any size that holds it', async () => {
  const folder = scratch()
  const size = fc.oneof(fc.integer({ min: 1, max: 20 }), fc.integer({ min: 2 ** 18 - 2100, max: 2 ** 18 + 20 }))
  const property = fc.asyncProperty(size, fc.integer({ min: -50, max: 6000 }), async (length, more) => {
    const bytes = Buffer.alloc(length, 'weights')
    const head = [{ name: 'a.gguf::', dtype: 'U8' as const, shape: [length + more] }]
    const checkpoint = await openCheckpoint(put(folder, 'a.gguf', bytes), { head, include: ['a.gguf'] })
    const data = (await checkpoint.read('a.gguf::', 0, checkpoint.layout.bytes)).slice()
    await checkpoint.close()
    await saveWeights(join(folder, 'b.gguf'), { 'a.gguf::': { dtype: 'U8', shape: [data.length], data } })
    expect(readFileSync(join(folder, 'b.gguf')).equals(bytes)).toBe(true)
    if (more >= 8 && more < 4096) expect(data.length).toBe(length + more)
  })
  await fc.assert(property, { seed: 1, numRuns: 40 })
})

test('a cast spares narrow floats, their scales and chosen tensors, and the config agrees', async () => {
  const path = fixture('folders/mixed-dtypes.safetensors')
  const { tensors: before } = await loadWeights(path)
  const changed = async (keepDtype) =>
    [...(await loadWeights(path, { dtype: 'bf16', keepDtype })).tensors].flatMap(([name, { dtype }]) =>
      dtype === before.get(name).dtype ? [] : name,
    )
  const cast = ['gate.bias', 'proj.weight']
  expect(await changed([])).toEqual(cast)
  expect(await changed(['*bias'])).toEqual(cast.filter((name) => !name.endsWith('bias')))
  await expect(changed(['router'])).rejects.toThrow(/No tensor matches "router"/)

  const { files } = await loadWeights(fixture('folders/tied'), { dtype: 'f16' })
  const original = readFileSync(fixture('folders/tied/config.json'), 'utf8')
  expect(Buffer.from(files.get('config.json')).toString()).toBe(original.replace('"float32"', '"float16"'))
})

test('an index of 207,360 tensors is read', async () => {
  const folder = scratch()
  const names = Array.from({ length: 207_360 }, (_, at) => `e.${at}`)
  const entry = (name, at) => `"${name}":{"dtype":"U8","shape":[],"data_offsets":[${at},${at + 1}]}`
  const header = Buffer.from(`{${names.map(entry)}}`)
  const length = Buffer.from(BigUint64Array.of(BigInt(header.length)).buffer)
  put(folder, 'model-00001-of-00001.safetensors', Buffer.concat([length, header, Buffer.alloc(names.length)]))
  put(
    folder,
    'model.safetensors.index.json',
    `{"weight_map":{${names.map((name) => `"${name}":"model-00001-of-00001.safetensors"`)}}}`,
  )
  const checkpoint = await openCheckpoint(folder)
  await checkpoint.close()
  expect(checkpoint.layout.tensors).toHaveLength(207_360)
}, 120_000)
