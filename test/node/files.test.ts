import { existsSync, mkdirSync, readFileSync, rmSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { expect, test } from 'vitest'
import { createNode, loadWeights } from '../../src/index.js'
import { bitsOf, joinNode, nextEvent, nudge, randomModel, scratchDir, startNode } from '../support/nodes.js'

/** A protobuf with an IR version, a graph whose name has so many bytes, and an operator set. */
const onnx = (fill, size) =>
  Buffer.from([0x08, 0x08, 0x3a, size + 2, 0x12, size, ...Array(size).fill(fill), 0x42, 0x02, 0x10, 0x11])

async function publishFile(model, name, bytes, options = {}) {
  const folder = scratchDir()
  writeFileSync(join(folder, name), bytes)
  writeFileSync(join(folder, 'labels.txt'), 'cat')
  const { tensors, files } = await loadWeights(folder)
  return model.publish(tensors, { files, wait: true, ...options })
}

test("a lease gives a copy of each file by its path, as of the lease's version", async () => {
  const owner = await startNode()
  const [source, model] = [owner.model('m'), (await joinNode(owner)).model('m')]
  await publishFile(source, 'model.onnx', onnx(1, 100))
  const first = await model.checkout()
  await publishFile(source, 'model.onnx', onnx(2, 110))
  const second = await model.checkout()
  ;(await first.file('model.onnx')).fill(0)
  expect(Buffer.from(await first.file('model.onnx'))).toEqual(onnx(1, 100))
  expect(Buffer.from(await second.file('model.onnx'))).toEqual(onnx(2, 110))
  expect(Buffer.from(await second.file('labels.txt')).toString()).toBe('cat')
  await expect(second.file('model.safetensors')).rejects.toMatchObject({
    code: 'not_found',
    message: expect.stringMatching(/It has "model.onnx", "labels.txt". Safetensors are in `tensors`/),
  })
  first.release()
  await expect(first.file('model.onnx')).rejects.toMatchObject({ code: 'released' })
})

test('a node with a mirror acks what is written there, mends it at a restart, and drops a deleted model', async () => {
  const owner = await startNode()
  const options = { dir: scratchDir(), mirror: join(scratchDir(), 'models') }
  const agent = await joinNode(owner, 'reader', options)
  const [source, weights, link] = [owner.model('org/m'), randomModel(), join(options.mirror, 'org%2Fm')]
  const waiting = agent.mirrored('org/m')
  await source.publish(weights, { wait: true })
  const [first, before] = [await waiting, bitsOf(weights)]
  expect(first).toMatchObject({ version: { seq: 1 }, path: link })
  await source.publish(nudge(weights, 1), { wait: true })
  const stored = async (path) => new Map(bitsOf((await loadWeights(path)).tensors))
  expect([await stored(first.folder), await stored(link)]).toEqual([new Map(before), new Map(bitsOf(weights))])

  await agent.model('org/m').waitFor(await source.publish(nudge(weights, 2)))
  expect((await agent.mirrored('org/m')).version.seq).toBe(3)
  const never = agent.mirrored('other').catch(({ code }) => code)
  await agent.stop()
  expect(await never).toBe('stopped')
  rmSync(join(link, 'model.safetensors'))
  const again = await startNode(options)
  expect(await stored((await again.mirrored('org/m')).folder)).toEqual(new Map(bitsOf(weights)))
  await source.delete()
  await expect.poll(() => existsSync(link), { timeout: 30_000 }).toBe(false)
})

test('a mirror that cannot be written is no ack, and says why', async () => {
  const [owner, mirror] = [await startNode(), scratchDir()]
  mkdirSync(join(mirror, 'm'))
  writeFileSync(join(mirror, 'm', 'mine'), 'kept')
  const agent = await joinNode(owner, 'reader', { mirror })
  const problem = nextEvent(agent, 'problem', ({ code }) => code === 'bad_folder')
  const publishing = owner.model('m').publish(randomModel(), { wait: true })
  await problem
  await expect(agent.mirrored('m')).rejects.toThrow(/is in the way/)
  expect(agent.status().models.m).toMatchObject({ ready: false, clients: { serving: null } })
  expect(readFileSync(join(mirror, 'm', 'mine'), 'utf8')).toBe('kept')
  rmSync(join(mirror, 'm'), { recursive: true })
  expect((await agent.mirrored('m')).version.seq).toBe(1)
  expect((await publishing).acks).toHaveLength(1)

  await expect(owner.mirrored('m')).rejects.toThrow(/has no mirror/)
  await expect(createNode({ mirror: true })).rejects.toThrow(/path of a folder/)
  await expect(createNode({ mirror: join(mirror, 'm', 'model.safetensors', 'x') })).rejects.toThrow(/model.safetensors/)
})
