import { existsSync, readdirSync, readFileSync, rmSync } from 'node:fs'
import { join } from 'node:path'
import { expect, onTestFinished, test } from 'vitest'
import { loadWeights, saveWeights } from '../../src/index.js'
import { f32, fixture, put, scratch } from '../checkpoints/samples.js'
import { nodeOn, SimulatedDisk } from '../history/simulated-disk.js'
import { cli, LOOPBACK, saveModel, smallModel, spawnCli, startDaemon } from '../support/daemon.js'

async function mirroring() {
  const mirror = scratch()
  const daemon = await startDaemon({ flags: [...LOOPBACK, '--mirror', mirror] })
  let seq = 0
  async function publish(...args) {
    const version = await daemon.json('publish', 'm', ...args)
    await daemon.line({ event: 'mirror', seq: ++seq })
    return version
  }
  return { ...daemon, publish, at: (name) => join(mirror, 'm', name) }
}

test('a dry run lists what would go and what would not, with no daemon', async () => {
  const folder = scratch('folders/extra-heads')
  put(folder, 'optimizer.pt', 'x')
  const { json } = await cli('publish', 'm', folder, '--dry-run', '--exclude', 'generation_*', '--json')
  expect(json.files.map(({ path }) => path)).toEqual([
    'config.json',
    'model.safetensors',
    'sparse_linear.pt',
    'value_head.safetensors',
  ])
  expect(json.leftOut).toEqual([
    { path: 'generation_config.json', reason: 'excluded' },
    { path: 'optimizer.pt', reason: 'training state' },
  ])
})

test('files join a model freely, a lone file keeps the others, and only a new layout drops weights', async () => {
  const { publish, run, at } = await mirroring()
  const folder = scratch('folders/extra-heads')
  await publish(join(folder, 'model.safetensors'))
  await publish(folder)
  put(folder, 'sparse_linear.pt', Buffer.alloc(50_000, 'grown'))
  await publish(folder)
  expect((await publish(join(folder, 'model.safetensors'))).missing).toContain('sparse_linear.pt::')
  expect(readFileSync(at('sparse_linear.pt'))).toEqual(readFileSync(join(folder, 'sparse_linear.pt')))

  for (const name of ['sparse_linear.pt', 'value_head.safetensors']) rmSync(join(folder, name))
  expect((await run('publish', 'm', folder)).stderr).toMatch(/missing "value_head.safetensors::.*--new-layout/)
  await publish(folder, '--new-layout')
  expect(existsSync(at('value_head.safetensors'))).toBe(false)
  expect((await run('publish', 'm', put(scratch(), 'other.gguf', 'GGUF'.repeat(9)))).stderr).toMatch(/do not fit/)
})

test('a file that travels byte for byte is attested, and is never merged', async () => {
  const { publish, run, json, at } = await mirroring()
  const folder = scratch('folders/extra-heads')
  await publish(folder)
  put(folder, 'sparse_linear.pt', Buffer.concat([readFileSync(join(folder, 'sparse_linear.pt')), Buffer.of(1)]))
  expect((await run('contribute', 'm', folder, '--base', '1')).stderr).toMatch(/sparse_linear.pt.*cannot be merged/)
  await publish(folder)
  const attestation = join(scratch(), 'a.json')
  const { mesh } = await json('verify', 'm', '--attest', attestation)
  expect(await json('verify', at(''), '--against', attestation, '--mesh', mesh)).toMatchObject({ ok: true })
  expect(await json('contribute', 'm', folder, '--base', '2', '--exclude', '*.pt')).toHaveProperty('id')
})

test("an adapter keeps its name when its next version is a lone file, and a header's metadata may be large", async () => {
  const { publish, at } = await mirroring()
  await publish(fixture('folders/lora-adapter'))
  const { tensors } = await loadWeights(fixture('folders/lora-adapter'))
  const [path, metadata] = [join(scratch(), 'lora.safetensors'), { tags: 'é'.repeat(100_000), rank: '4' }]
  await saveWeights(path, tensors, { metadata })
  expect(await publish(path)).toMatchObject({ metadata: { rank: '4' }, files: ['adapter_config.json'] })
  expect((await loadWeights(at('adapter_model.safetensors'))).metadata).toEqual(metadata)
  await saveWeights(path, tensors)
  await publish(path)
  expect((await loadWeights(at('adapter_model.safetensors'))).metadata).toEqual({})
})

test('a cast rewrites the config that is kept, and a tensor that it now spares needs no new flag', async () => {
  const { publish, at } = await mirroring()
  await publish(fixture('folders/tied'))
  const weights = fixture('folders/tied/model.safetensors')
  await publish(weights, '--dtype', 'bf16', '--new-layout')
  expect(JSON.parse(readFileSync(at('config.json'), 'utf8')).dtype).toBe('bfloat16')
  await publish(weights, '--dtype', 'bf16', '--keep-dtype', '*norm*')
  for (const [name, { dtype }] of (await loadWeights(at(''))).tensors)
    expect(dtype).toBe(/norm/.test(name) ? 'F32' : 'BF16')
})

test('SPFC 1 for a model whose order is not that of its numbers gets a warning', async () => {
  const { publish, run, json, ready } = await mirroring()
  const layers = (names) => new Map(names.map((name) => [name, f32(1)]))
  const names = Array.from({ length: 12 }, (_, at) => `layers.${at}.w`)
  await publish(await saveModel(join(scratch(), 'a.safetensors'), layers(names.toSorted())))
  const nameless = await saveModel(join(scratch(), 'm.spfc'), layers(names))
  expect((await run('publish', 'm', nameless)).stderr).toMatch(/warning: .*"layers.11.w" comes before "layers.2.w"/)
  const pusher = scratch()
  await json('allow', (await cli('id', '--dir', pusher)).stdout.trim(), '--role', 'writer')
  expect((await cli('push', ready.addresses[0], nameless, '--dir', pusher)).code).toBe(0)
  expect((await json('status')).problems[0].message).toContain('wrong places')

  await json('publish', 'plain', await saveModel(join(scratch(), 'b.safetensors'), smallModel()))
  expect((await run('publish', 'plain', await saveModel(join(scratch(), 'b.spfc'), smallModel(1)))).stderr).toBe('')
})

test("a ticket and a node's key stay behind, and a watch takes a folder once its config is clean", async () => {
  const { json, line, at, dir } = await mirroring()
  const folder = scratch('folders/tied')
  const { ticket } = await json('invite', '--role', 'writer')
  const config = readFileSync(join(folder, 'config.json'), 'utf8')
  put(folder, 'notes.txt', ticket)
  put(folder, 'backup', readFileSync(join(dir, 'key')))
  put(folder, 'config.json', JSON.stringify({ ticket }))
  const watch = spawnCli(['publish', 'm', folder, '--watch', '--settle', '50ms', '--dir', dir])
  await watch.said(/"config.json" seems to hold a ticket/)
  expect((await cli('inspect', folder)).code).toBe(0)
  put(folder, 'config.json', config)
  await line({ event: 'mirror', seq: 1 })
  expect(readdirSync(at('')).sort()).toEqual(['config.json', 'generation_config.json', 'model.safetensors'])
  await watch.said(/Left out "backup".*private key.*Left out "notes.txt".*ticket/s)
  await watch.stop()
  put(folder, 'config.json', JSON.stringify({ ticket }))
  expect(await json('contribute', 'm', folder, '--base', '1')).toHaveProperty('id')
})

test("a program's files are checked as a folder's are, and a secret goes only by its path", async () => {
  const folder = scratch('folders/tied')
  const secret = Buffer.from(`export HF_TOKEN=hf_${'aB3'.repeat(12)}`)
  put(folder, 'env.sh', secret)
  const { publish, at } = await mirroring()
  await publish(folder, '--include', 'env.sh')
  expect(readFileSync(at('env.sh'))).toEqual(secret)

  const node = await nodeOn(new SimulatedDisk())
  onTestFinished(() => node.stop())
  const model = node.model('m')
  const { tensors, files } = await loadWeights(folder, { include: ['env.sh'] })
  const given = (name, bytes) => model.publish(tensors, { files: new Map([[name, bytes]]) })
  await expect(given('env.sh', secret)).rejects.toThrow(/"env.sh" seems to hold an access token/)
  await expect(given('config.json', Buffer.from('{"a": '))).rejects.toThrow(/cut short/)
  expect((await model.publish(tensors, { files })).files).toContain('env.sh')
  expect((await given('env.sh', secret)).files).toEqual(['env.sh'])
})
