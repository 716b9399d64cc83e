import { cpSync, readdirSync, readFileSync, rmSync, utimesSync } from 'node:fs'
import { basename, join } from 'node:path'
import fc from 'fast-check'
import { expect, test } from 'vitest'
import { openCheckpoint } from '../../src/checkpoints/open.js'
import { encodeSafetensorsHeader } from '../../src/checkpoints/safetensors-header.js'
import { loadWeights, saveWeights } from '../../src/checkpoints/weights-file.js'
import { f32, fixture, put, py, refusalOf, scratch, torchZip } from './samples.js'

const bytesOf = (name) => readFileSync(fixture(name))
const outcome = (path, options = {}) =>
  openCheckpoint(path, { bytes: true, ...options }).then(
    (checkpoint) => checkpoint.close().then(() => 'whole'),
    (error) => `${error.code}: ${error.message}`,
  )

function folderOf(...names) {
  const folder = scratch()
  for (const name of names) put(folder, name, bytesOf(`formats/${name}`))
  return folder
}

test.each([
  ...'a.gguf big-endian.gguf a.onnx a.h5 latest.h5 a.npy a.npz a.joblib a.pkl a.msgpack a.nemo tokenizer.model'
    .split(' ')
    .map((name) => `formats/${name}`),
  'checkpoints/plain.pt',
  'checkpoints/legacy.pth',
  'folders/tied/config.json',
])('%s is refused when it is cut, and never fails without a name', async (name) => {
  const [folder, bytes] = [scratch('folders/tied'), bytesOf(name)]
  const tried = (held) => put(folder, basename(name), held) && outcome(folder, { include: [basename(name)] })
  expect(await tried(bytes)).toBe('whole')
  // What follows is padding, a last newline, or the settings of a tokenizer's normaliser.
  const end = { 'a.nemo': 9215, 'config.json': bytes.length - 2, 'tokenizer.model': 120 }[basename(name)]
  const cuts = fc.integer({ min: name.endsWith('nemo') ? 512 : 16, max: end ?? bytes.length - 1 })
  for (const length of [0, bytes.length >> 1, ...fc.sample(cuts, { seed: 1, numRuns: 20 })])
    expect(await tried(bytes.subarray(0, length)), `${length}`).toMatch(/^truncated: .*cut short/)
  for (const [at, byte] of fc.sample(fc.tuple(fc.nat(120), fc.nat(255)), { seed: 1, numRuns: 30 }))
    expect(await tried(Buffer.from(bytes).fill(byte, at, at + 1))).toMatch(/^(whole|truncated|bad_checkpoint)/)
})

test('the parts of a split GGUF file, and the data of an ONNX file, go together or not at all', async () => {
  const [first, second] = [1, 2].map((part) => `split-0000${part}-of-00002.gguf`)
  const [split, outer] = [folderOf(first, second), folderOf('outer.onnx', 'outer.onnx_data')]
  expect([await outcome(split), await outcome(outer)]).toEqual(['whole', 'whole'])
  const renamed = put(scratch(), 'a.gguf', bytesOf(`formats/${first}`))
  for (const path of [folderOf(first), folderOf(second), join(split, first), renamed])
    expect(await outcome(path)).toMatch(/only a part.*tells of 2 files/)
  for (const path of [folderOf('outer.onnx'), join(outer, 'outer.onnx')])
    expect(await outcome(path)).toMatch(/only a part.*"outer.onnx_data"/)
  put(outer, 'outer.onnx_data', 'half')
  expect(await outcome(outer)).toMatch(/"outer.onnx_data" is cut short/)
})

test('JSON as people write it passes, and what stands in for a config does not', async () => {
  const folder = scratch('folders/tied')
  put(folder, 'empty.json', '')
  put(folder, 'lines.json', '{"a": "{\\""}\n{"a": NaN}\n')
  put(folder, 'trainer_state.json', '{"loss": [NaN, -Infinity], "note": "NaN \\" NaN", "global_step": 7}')
  expect((await loadWeights(folder)).step).toBe(7)
  for (const text of [
    ' \n',
    '\0\0\0',
    '<html>',
    '{"model_type": "a"}"}',
    'version https://git-lfs.github.com/spec/v1\n',
  ]) {
    put(folder, 'config.json', text)
    expect(await outcome(folder)).toMatch(/config.json": (the file is (cut short|damaged)|it is a)/)
  }
})

test("one shard or one rank's share is taken only on purpose", async () => {
  const share = torchZip(py.dict({ 'tok_embeddings.weight': py.tensor([2, 2], [2, 1]) }))
  const [pair, alone, ranks] = [scratch(), scratch(), scratch()]
  for (const rank of [0, 1]) {
    put(pair, `consolidated.0${rank}.pth`, share)
    put(ranks, `mp_rank_0${rank}/model.pt`, share)
  }
  put(alone, 'consolidated.00.pth', share)
  const parts = [
    join(pair, 'consolidated.00.pth'),
    put(scratch(), 'consolidated.01.pth', share),
    join(ranks, 'mp_rank_00'),
    fixture('checkpoints/sharded/model-00001-of-00002.safetensors'),
    fixture('distributed/safetensors-nested/shard-00001-model-00001-of-00001.safetensors'),
  ]
  for (const path of parts) {
    expect(await outcome(path)).toMatch(/only a part of a model.*--partial/)
    expect([await outcome(path, { partial: true }), await outcome(path, { isLocal: true })]).toEqual(['whole', 'whole'])
  }
  for (const path of [alone, join(alone, 'consolidated.00.pth')])
    for (const [params, expected] of [
      ['{"dim": 4, "vocab_size": -1}', /by params.json, dim is 4/],
      ['{"dim": 2, "vocab_size": 4}', /by params.json, vocab_size is 4/],
      ['{"dim": 2, "vocab_size": -1}', /^whole/],
    ] as const) {
      put(alone, 'params.json', params)
      expect(await outcome(path)).toMatch(expected)
    }
})

test.each(['vocab_size', 'hidden_size', 'intermediate_size', 'num_hidden_layers'])(
  'weights below their %s are refused',
  async (key) => {
    const folder = scratch('folders/tied')
    const config = JSON.parse(String(bytesOf('folders/tied/config.json')))
    put(folder, 'config.json', JSON.stringify({ ...config, [key]: 2 * config[key] }))
    expect(await outcome(folder)).toMatch(/only a part of a model: by config.json/)
    expect(await outcome(folder, { include: ['config.json'] })).toBe('whole')
  },
)

test('a config shows that the last rank is missing, whatever the tensors are called', async () => {
  const folder = scratch()
  const [, last] = [0, 1].map((rank) => {
    const metadata = { DCP_SHARDING_INFO: JSON.stringify({ w: { saved_offsets: [4 * rank, 0] } }) }
    const { bytes } = encodeSafetensorsHeader([{ name: 'w', dtype: 'F32', shape: [4, 4] }], { metadata })
    return put(
      folder,
      `shard-0000${rank + 1}-model-00001-of-00001.safetensors`,
      Buffer.concat([bytes, Buffer.alloc(64)]),
    )
  })
  put(folder, 'config.json', '{"vocab_size": 8, "hidden_size": 4}')
  expect(await outcome(folder)).toBe('whole')
  rmSync(last)
  expect(await outcome(folder)).toMatch(/only a part of a model: by config.json/)
})

// In the order of the names: .metadata comes before its shards, and an index after them.
test.each([
  ['distributed/fsdp', 'a save that broke off', [0, 1, 0, 0, 0], /mixes two saves.*"__0_0.distcp"/],
  ['distributed/fsdp', 'a save that lacks one rank', [0, 1, 1, 0, 1], /mixes two saves/],
  ['distributed/fsdp', 'a slow download', [0, 1, 2, 3, 4], /^whole/],
  ['distributed/fsdp', 'a download in any order', [2, 4, 0, 3, 1], /^whole/],
  ['distributed/fsdp', 'a download of all at once', [0, 3, 3, 3, 3], /^whole/],
  ['distributed/fsdp', 'metadata that was copied later', [1, 0, 0, 0, 0], /^whole/],
  ['distributed/safetensors-nested', 'a save that lacks one rank', [1, 1, 1, 0], /mixes two saves/],
  ['checkpoints/sharded', 'a save that broke off', [0, 1, 0, 0], /mixes two saves/],
  ['checkpoints/sharded', 'a download that was resumed', [0, 0, 24, 0], /^whole/],
  ['checkpoints/sharded', 'a slow download', [0, 1, 2, 3], /^whole/],
])('%s with the times of %s', async (name, _, hours, expected) => {
  const folder = scratch(name)
  for (const [at, file] of readdirSync(folder).sort().entries()) utimesSync(join(folder, file), 1, 3600 * hours[at] + 1)
  expect(await outcome(folder)).toMatch(expected)
  const copy = scratch()
  cpSync(folder, copy, { recursive: true, preserveTimestamps: true })
  put(copy, '.git/HEAD', '')
  expect(await outcome(copy)).toBe('whole')
})

test('a cast keeps an infinity, and makes none', async () => {
  const path = join(scratch(), 'm.safetensors')
  await saveWeights(path, { mask: f32(-Infinity, 65_504), w: f32(Number.NaN, 100_000) })
  expect((await refusalOf(path, { dtype: 'f16' })).message).toMatch(/"w" holds 100000, which is infinity in F16/)
  const { tensors } = await loadWeights(path, { dtype: 'f16', keepDtype: ['w'] })
  expect([...tensors.get('mask').data]).toEqual([0xfc00, 0x7bff])
})
