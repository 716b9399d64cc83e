import { rmSync } from 'node:fs'
import { join } from 'node:path'
import { expect, test } from 'vitest'
import { joinDaemon, loadModel, saveModel, scratch, startDaemon } from '../support/daemon.js'
import { bitsOf, seeded } from '../support/nodes.js'

/** 8 MiB of bf16, with values as small as trained weights have. */
function baseModel() {
  const random = seeded(1)
  const tensor = () => {
    const words = new Uint32Array(Float32Array.from({ length: 2 ** 20 }, () => (random() - 0.5) / 10).buffer)
    return { dtype: 'BF16', shape: [1024, 1024], data: Uint16Array.from(words, (word) => word >>> 16) }
  }
  return new Map(['embed', 'layers.0', 'layers.1', 'head'].map((name) => [name, tensor()]))
}

/** 2% of the elements move by up to 8 representable values. */
function tuned(tensors, seed) {
  const random = seeded(seed)
  const move = (value) => (random() < 0.02 ? value + (random() < 0.5 ? -1 : 1) * Math.ceil(8 * random()) : value)
  return new Map([...tensors].map(([name, tensor]) => [name, { ...tensor, data: tensor.data.map(move) }]))
}

test('a fine-tune with --base, and a join with --seed, each fetch under 5% of a copy', async () => {
  const folder = scratch()
  const base = baseModel()
  const [chat, next] = [tuned(base, 2), tuned(base, 3)]
  const [basePath, chatPath, nextPath] = await Promise.all(
    Object.entries({ base, chat, next }).map(([name, tensors]) =>
      saveModel(join(folder, `${name}=0.safetensors`), tensors),
    ),
  )
  const owner = await startDaemon()
  const holder = await joinDaemon(owner)
  const { modelBytes } = await owner.json('publish', 'llama', basePath, '--wait-for', '1')
  const received = async (daemon) => (await daemon.json('status')).traffic.received
  const exported = async (daemon, model) => {
    await daemon.json('export', model, join(folder, 'out.safetensors'))
    return bitsOf(await loadModel(join(folder, 'out.safetensors'))).sort()
  }

  const preview = await owner.json('publish', 'chat', chatPath, '--base', 'llama@1', '--dry-run')
  expect(preview.base).toMatchObject({ model: 'llama', seq: 1, sharedTensors: 4 })
  const before = await received(holder)
  const published = await owner.run('publish', 'chat', chatPath, '--base', 'llama@1', '--wait-for', '1')
  expect(published.stdout).toMatch(/Those who hold version 1 \(\w+\) of "llama" fetch/)
  expect((await received(holder)) - before).toBeLessThan(0.05 * modelBytes)
  expect(await exported(holder, 'chat')).toEqual(bitsOf(chat).sort())

  // The seed is the base of one model, which this node does not follow, and then version 1 of another.
  await owner.json('publish', 'run', basePath)
  await owner.json('publish', 'run', nextPath)
  const { ticket } = await owner.json('invite')
  const seeds = { WEIGHTSYNC_SEED: `chat=${basePath},run=${basePath}` }
  const flags = ['--no-listen', '--join', ticket, '--model', 'chat', '--model', 'run']
  const joiner = await startDaemon({ flags, env: seeds })
  // What happens before the node is ready is logged on stderr.
  const logged = (event, model) =>
    Promise.any([joiner.line({ event, model }), joiner.said(new RegExp(`"event":"${event}","model":"${model}"`))])
  await Promise.all([logged('version', 'chat'), logged('version', 'run')])
  expect(await received(joiner)).toBeLessThan(2 * 0.05 * modelBytes)
  expect(await exported(joiner, 'chat')).toEqual(bitsOf(chat).sort())
  expect(await exported(joiner, 'run')).toEqual(bitsOf(next).sort())

  const { stdout, stderr } = await joiner.stop()
  expect(stdout + stderr).toMatch(/gave 8.0 MiB of the 8.0 MiB of version 1 \(\w+\), as its base \\"llama/)
  expect(stdout + stderr).toMatch(/run\\" gave 8.0 MiB of the 8.0 MiB/)
  rmSync(basePath)
  const restarted = await startDaemon({ dir: joiner.dir, flags: [] })
  const again = await restarted.stop()
  expect(again.stderr).toContain(`--seed run=${basePath}`)
  expect(again.stdout + again.stderr).not.toContain('"event":"seed')
})

test('a seed that is not there is named at the start', async () => {
  const path = join(scratch(), 'nothing')
  const daemon = await startDaemon({ flags: ['--no-listen', '--seed', `m=${path}`] })
  await daemon.said(/seed of \\"m\\" cannot be used.*no such file or folder/)
})
