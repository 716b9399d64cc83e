import { cpSync, existsSync, readdirSync, readFileSync, renameSync, rmSync, truncateSync, utimesSync } from 'node:fs'
import { join } from 'node:path'
import { describe, expect, onTestFinished, test } from 'vitest'
import { openCheckpoint } from '../../../src/checkpoints/open.js'
import { encodeSafetensorsHeader } from '../../../src/checkpoints/safetensors-header.js'
import { loadWeights, saveWeights } from '../../../src/checkpoints/weights-file.js'
import { f32, fixture, put, refusalOf, scratch } from '../samples.js'

const saved = (name) => fixture(`distributed/${name}`)
const { tensors: expected } = await loadWeights(saved('expected.safetensors'))
const shard = (rank, file, of = 2) =>
  `shard-${String(rank).padStart(5, '0')}-model-0000${file}-of-0000${of}.safetensors`

const remove =
  (...names) =>
  (folder) => {
    for (const name of names) rmSync(join(folder, name))
  }
const cut = (name, size) => (folder) => truncateSync(join(folder, name), size)
const copy = (from, to) => (folder) => cpSync(join(folder, from), join(folder, to))
const replace = (name, from, to) => (folder) => {
  const text = readFileSync(join(folder, name), 'latin1')
  expect(text).toContain(from)
  put(folder, name, Buffer.from(text.replaceAll(from, to), 'latin1'))
}

/** Subfolders, and the fixture to copy into each. */
function folderOf(parts) {
  const folder = scratch()
  for (const [path, name] of Object.entries(parts)) cpSync(saved(name), join(folder, path), { recursive: true })
  return folder
}

test.each([
  ['fsdp', 'distributed', 40, /^Left out what was saved beside the weights: "optimizer", "step", "epoch"\.$/],
  ['tp-app', 'distributed', undefined, /under "app.model".*beside the weights: "app.optim"\.$/],
  ['fsdp-tp-flat', 'distributed', 50, /^Left out .*"optimizer", "train_state", "dataloader"\.$/],
  ['no-collectives', 'distributed', undefined, /^Several ranks saved the same part of .*"model.count".*rank's\.$/],
  ['distcp-safetensors', 'distributed', 60, /^Left out .*"step"\.$/],
  ['safetensors-fsdp', 'distributed-safetensors', undefined, /^Read the shards of 4 ranks/],
  ['safetensors-nested', 'distributed-safetensors', undefined, /^Left out .*"optimizer"\. Read the shards/],
  ['consolidated/sharded', 'distributed-safetensors', undefined, /^Read the shards/],
  ['safetensors-whole', 'safetensors', undefined, /^$/],
])('%s gives the weights that PyTorch gathers', async (name, format, step, notes) => {
  const loaded = await loadWeights(saved(name))
  expect(loaded.tensors).toEqual(expected)
  expect([loaded.format, loaded.step]).toEqual([format, step])
  expect(loaded.metadata).toEqual(name === 'fsdp' ? { epoch: '2' } : {})
  expect(loaded.notes.join(' ')).toMatch(notes)
})

test('a consolidated folder takes from its shards only the scalar that PyTorch lost', async () => {
  const { tensors, format, files, notes } = await loadWeights(saved('consolidated'))
  expect(tensors).toEqual(expected)
  expect([format, files.size]).toEqual(['safetensors', 0])
  expect(notes.join()).toMatch(/^Left out "sharded\/shard-00001.*ranks' shards/)
})

test("the native form keeps the state dict's order", async () => {
  const names = ['gain', 'count', 'transposed', 'embed.weight', 'up.weight', 'down.weight', 'head.weight']
  expect([...(await loadWeights(saved('tp-app'))).tensors.keys()]).toEqual(names)
})

test('other weights are named, and a key chooses them', async () => {
  const path = saved('model-and-ema')
  const [model, ema] = [await loadWeights(path), await loadWeights(path, { key: 'ema' })]
  expect(model.notes[0]).toBe('"ema" is there too; choose it with --key ema.')
  expect(model.tensors.get('up.weight')).toEqual(expected.get('up.weight'))
  expect(ema.tensors.get('up.weight').data).toEqual(expected.get('up.weight').data.map((bits) => bits ^ 0x8000))
  expect((await refusalOf(path, { key: 'emma' })).message).toMatch(/"emma"; choose among .*"ema"/)
  expect([...(await loadWeights(saved('safetensors-fsdp'), { key: 'up' })).tensors.keys()]).toEqual(['weight'])
})

describe('within a folder', () => {
  test("a Trainer's checkpoint gives its model, its config and its step", async () => {
    const folder = folderOf({ pytorch_model_fsdp_0: 'tp-app', optimizer_0: 'fsdp' })
    put(folder, 'config.json', '{}')
    put(folder, 'trainer_state.json', '{"global_step": 9}')
    const { tensors, files, step, notes } = await loadWeights(folder)
    expect([tensors, [...files.keys()], step]).toEqual([expected, ['config.json'], 9])
    expect(notes.at(-1)).toBe('Left out "optimizer_0/", "trainer_state.json": training state.')
  })

  test.each([
    [{ model: 'no-collectives', optim: 'fsdp' }, 'train/rank0.pt'],
    [{ sharded: 'safetensors-fsdp' }, 'rng_state.pth'],
    [{ '.': 'fsdp' }, 'meta.pt'],
    [{ '.': 'safetensors-fsdp', consolidated: 'safetensors-whole' }, 'scheduler.pt'],
  ])('%j is read once, without %s', async (parts, state) => {
    const folder = folderOf(parts)
    put(folder, state, readFileSync(fixture('checkpoints/plain.pt')))
    const { tensors, files, notes } = await loadWeights(folder)
    expect([tensors, files.size]).toEqual([expected, 0])
    expect(notes.join()).toContain(state)
  })

  test.each(['.', 'pytorch_model_fsdp_0'])('whole weights come before a checkpoint in %s', async (path) => {
    const folder = folderOf({ [path]: 'no-collectives' })
    await saveWeights(join(folder, 'converted.safetensors'), { w: f32(1) })
    const { tensors, files } = await loadWeights(folder)
    expect([[...tensors.keys()], [...files.keys()]]).toEqual([['w'], ['weightsync-tree.json']])
  })

  test('of several, the user chooses', async () => {
    const folder = folderOf({ actor: 'fsdp', critic: 'tp-app' })
    expect((await refusalOf(folder)).message).toMatch(/several distributed checkpoints \("actor\/", "critic\/"\)/)
    expect((await loadWeights(folder, { exclude: ['critic/'] })).step).toBe(40)
    expect((await refusalOf(folder, { exclude: ['critic/', '__1_*'] })).message).toMatch(/all the shards, or none/)
  })
})

test.each([
  ['a save in progress', 'fsdp', remove('.metadata'), /without the hidden file \.metadata.*let its writer finish/],
  ['a save that is ending', 'fsdp', copy('.metadata', '.metadata.tmp'), /save is not finished/],
  ['a missing file', 'fsdp', remove('__3_0.distcp'), /"__3_0.distcp" is missing/],
  ['no data', 'model-and-ema', remove('__0_0.distcp'), /no \.distcp file/],
  ['a cut file', 'fsdp', cut('__1_0.distcp', 3000), /__1_0.distcp": the file is cut short/],
  ['cut metadata', 'fsdp', cut('.metadata', 1000), /\.metadata": the file is cut short/],
  ['another pickle', 'fsdp', (folder) => put(folder, '.metadata', Buffer.from('80044e2e', 'hex')), /not the metadata/],
  [
    "another save's file",
    'fsdp',
    (folder) => cpSync(saved('no-collectives/__0_0.distcp'), join(folder, '__0_0.distcp')),
    /__0_0.distcp": (what it has at byte \d+ is not the shard|the file is cut short)/,
  ],
  [
    'a changed value',
    'model-and-ema',
    replace('__0_0.distcp', Buffer.from(expected.get('up.weight').data.buffer).toString('latin1', 0, 4), 'abcd'),
    /__0_0.distcp": .*fails its CRC/,
  ],
  ['a path upwards', 'fsdp', replace('.metadata', '__1_0.distcp', '../_0.distcp'), /not inside its folder/],
  ['an absolute path', 'fsdp', replace('.metadata', '__1_0.distcp', '/_1_0.distcp'), /not inside its folder/],
  ['compression', 'zstd', () => {}, /extension "stream.zstd\/1".*dcp_to_torch/],
  ['a rank that is still saving', 'no-collectives', remove('__3.metadata'), /without __3\.metadata/],
  ['a lost rank', 'no-collectives', remove('__3.metadata', '__3_0.distcp'), /no shard holds element \[\d, \d\] of/],
  ['a lost rank', 'safetensors-fsdp', remove(shard(2, 1), shard(2, 2)), /without shard-00002-model-\*/],
  ['a lost file', 'safetensors-fsdp', remove(shard(4, 2)), /"shard-00004-model-00002-of-00002.safetensors" is missing/],
  [
    'a file that no rank has',
    'safetensors-fsdp',
    remove(...[1, 2, 3, 4].map((rank) => shard(rank, 2))),
    /\*-model-00002/,
  ],
  ['a file that is being written', 'safetensors-fsdp', cut(shard(3, 1), 0), /shard-00003.*cut short/],
  ['files of two saves', 'safetensors-fsdp', copy(shard(1, 1), shard(1, 1, 1)), /shards of two saves/],
  ['a leftover rank', 'safetensors-nested', copy(shard(1, 1, 1), shard(5, 1, 1)), /shard-00005.* overlap at element/],
  ['no offsets', 'safetensors-fsdp', replace(shard(2, 1), 'saved_offsets', 'other_offsets'), /does not say where/],
  ['a consolidation in progress', 'consolidated', remove('model.safetensors.index.json'), /no index; let its writer/],
  [
    'ranks that wrote over one another',
    'safetensors-whole',
    replace('model-00001-of-00001.safetensors', '[0, 0]', '[2, 0]'),
    /one rank's part.*save_distributed=True/,
  ],
  [
    'ranks of which the first wrote last',
    'safetensors-whole',
    replace('model.safetensors.index.json', '"total_size": ', '"total_size": 1'),
    /one rank's part.*save_distributed=True/,
  ],
])('%s in %s is refused', async (_, name, spoil, cause) => {
  const folder = scratch(`distributed/${name}`)
  spoil(folder)
  expect((await refusalOf(folder)).message).toMatch(cause)
})

test.each(['__0_0.distcp', '.metadata'])('%s alone is refused', async (name) => {
  expect((await refusalOf(saved(`fsdp/${name}`))).message).toMatch(/give its folder/)
})

describe('a hundred ranks, with a column each', () => {
  async function opened() {
    const folder = scratch()
    for (let rank = 0; rank < 100; rank++) {
      const metadata = { DCP_SHARDING_INFO: JSON.stringify({ w: { saved_offsets: [0, rank] } }) }
      const { bytes } = encodeSafetensorsHeader([{ name: 'w', dtype: 'U8', shape: [2, 1] }], { metadata })
      put(folder, shard(rank + 1, 1, 1), Buffer.concat([bytes, Buffer.of(rank, 100 + rank)]))
    }
    const checkpoint = await openCheckpoint(folder)
    onTestFinished(checkpoint.close)
    return { folder, checkpoint }
  }

  test.runIf(existsSync('/proc/self/fd'))('are read with few files open', async () => {
    const openFiles = () => readdirSync('/proc/self/fd').length
    const before = openFiles()
    const { checkpoint } = await opened()
    expect([...(await checkpoint.read('w', 0, 200))]).toEqual([...Array(200).keys()])
    expect(openFiles() - before).toBeLessThanOrEqual(32)
    await checkpoint.close()
    expect(openFiles()).toBeLessThanOrEqual(before)
  })

  test('a file that is replaced while it is closed is not mixed in', async () => {
    const { folder, checkpoint } = await opened()
    const path = join(folder, shard(1, 1, 1))
    const replacement = put(folder, 'new', readFileSync(path))
    utimesSync(replacement, 1, 1)
    renameSync(replacement, path)
    await expect(checkpoint.read('w', 0, 200)).rejects.toMatchObject({ code: 'busy' })
  })
})
