import { readdirSync, rmSync, statSync } from 'node:fs'
import { join } from 'node:path'
import { expect, onTestFinished, test } from 'vitest'
import { FileSeed } from '../../src/daemon/setup/seeds.js'
import { verifyFolder } from '../../src/history/verify/verify-folder.js'
import { createHostedNode } from '../../src/node/create-node.js'
import { saveModel } from '../support/daemon.js'
import { bitsOf, f32, joinNode, liveBits, nudge, randomModel, scratchDir, startNode } from '../support/nodes.js'

const ELEMENTS = 300_000
const COPY = 4 * ELEMENTS
const tuned = (tensors, seed = 2, share = 0.01) => nudge(structuredClone(tensors), seed, share)
const received = (node) => node.status().traffic.received

/** Its `lines` are what a daemon would log of the seed. */
async function joinSeeded(owner, model, tensors) {
  const path = await saveModel(join(scratchDir(), 'seed.safetensors'), tensors)
  const lines = []
  const seed = new FileSeed(model, path, (_level, event, message, fields) => lines.push({ event, message, ...fields }))
  const node = await createHostedNode({ join: await owner.invite(), models: [model], seeds: new Map([[model, seed]]) })
  onTestFinished(() => node.stop())
  await node.model(model).waitFor(owner.model(model).version)
  expect(await liveBits(node.model(model))).toEqual(await liveBits(owner.model(model)))
  return { node, outcome: lines.find(({ event }) => event === 'seed') }
}

test('a fine-tune may reorder, grow, add and cast tensors, and only its own weights go live', async () => {
  const owner = await startNode()
  const [holder, other] = [await joinNode(owner), await joinNode(owner, 'reader', { models: ['chat'] })]
  const base = randomModel(ELEMENTS)
  await owner.model('org@llama').publish(base, { waitFor: [holder.peer] })
  await owner.model('org@llama').pin(1, 'v1')
  await owner.model('org@llama').publish(tuned(base, 9), { waitFor: [holder.peer] })
  const { weight, bias } = Object.fromEntries(tuned(base))
  const chat = new Map([
    ['head', f32([1, 2, 3])],
    ['bias', bias],
    ['weight', f32([...weight.data, 0.25, 0.5])],
  ])
  const seen = []
  holder.model('chat').addEventListener('version', ({ detail }) => seen.push(detail.version.checksum))
  const waitFor = [holder.peer, other.peer]
  const published = await owner.model('chat').publish(chat, { base: 'org@llama@v1', dtype: 'bf16', waitFor })
  expect(published.base).toMatchObject({ model: 'org@llama', seq: 1 })
  const fetched = (node) => published.acks.find(({ peer }) => peer === node.peer).bytes_received
  expect(fetched(holder)).toBe(published.base.bytes)
  expect(fetched(holder)).toBeLessThan(0.05 * published.modelBytes)
  expect(fetched(other)).toBeGreaterThan(0.5 * published.modelBytes)
  expect(seen).toEqual([published.checksum])
  for (const node of [holder, other])
    expect(await liveBits(node.model('chat'))).toEqual(await liveBits(owner.model('chat')))
})

test('a base that is unknown or reclaimed stops a first version, and no later one', async () => {
  const owner = await startNode()
  const base = randomModel()
  const [llama, chat] = [owner.model('llama'), owner.model('chat')]
  const { id } = await llama.publish(base)
  for (const name of ['lama', 'lama@1', 'llama@7', 'llama@no-pin', 'llama@', '@1'])
    await expect(chat.publish(base, { base: name }), name).rejects.toMatchObject({ code: 'not_found' })
  await expect(chat.publish(base, { base: 1 })).rejects.toMatchObject({ code: 'bad_argument' })
  for (const name of ['llama', 'llama@head', `llama@${id.slice(0, 12)}`])
    expect((await owner.model(`of ${name}`).publish(base, { base: name })).base.id).toBe(id)
  expect((await owner.model('unlike').publish(randomModel(1000, 5), { base: 'llama' })).base).toBeUndefined()

  await chat.publish(tuned(base), { base: 'llama@1' })
  await llama.publish(randomModel(500), { newLayout: true })
  await owner.gc({ target: 0 })
  await expect(owner.model('late').publish(base, { base: 'llama@1' })).rejects.toMatchObject({ code: 'gone' })
  const step = await chat.publish(tuned(base, 3), { base: 'llama@1' })
  expect(step.bytes).toBeLessThan(0.1 * step.modelBytes)
  expect(await chat.publish(randomModel(700), { base: 'llama@1', newLayout: true })).toMatchObject({ seq: 3 })
  expect(owner.status().memory.used - owner.status().disk.used).toBe(4 * (4 * 1000 + 500 + 700))
})

test('a follower keeps the difference through a restart and gc, and serves it to one that joins with nothing', async () => {
  const dir = scratchDir()
  const owner = await startNode()
  const first = await joinNode(owner, 'reader', { dir })
  const base = randomModel(ELEMENTS)
  await owner.model('llama').publish(base)
  await owner.model('chat').publish(tuned(base), { base: 'llama', waitFor: 1 })
  await first.stop()
  const follower = await startNode({ dir })
  expect(await follower.gc({ target: 0 })).toMatchObject({ freed: 0 })
  expect(await verifyFolder(dir, 'chat')).toMatchObject({ ok: true })
  await owner.model('chat').publish(tuned(base, 3), { waitFor: 1 })
  const ticket = await owner.invite()
  await owner.stop()

  const joiner = await startNode({ join: ticket })
  await joiner.model('chat').waitFor(2)
  expect(await liveBits(joiner.model('chat'))).toEqual(bitsOf(tuned(base, 3)))
  expect(received(joiner)).toBeLessThan(1.1 * COPY)
})

test("two models that are each other's base do not wait for each other", async () => {
  const owner = await startNode()
  const weights = randomModel()
  const grown = new Map([...weights, ['head', f32([1])]])
  await owner.model('a').publish(weights)
  await owner.model('b').publish(weights, { base: 'a' })
  await owner.model('a').publish(grown, { base: 'b', newLayout: true })
  await owner.model('b').publish(grown, { base: 'a', newLayout: true })
  const joiner = await joinNode(owner)
  for (const name of ['a', 'b']) {
    await joiner.model(name).waitFor(2)
    expect(await liveBits(joiner.model(name))).toEqual(bitsOf(grown))
  }
})

test('the difference is reclaimed with its version', async () => {
  const dir = scratchDir()
  const owner = await startNode({ dir })
  await owner.model('llama').publish(randomModel())
  await owner.model('chat').publish(tuned(randomModel()), { base: 'llama' })
  await owner.model('chat').publish(randomModel(500), { newLayout: true })
  await owner.gc({ target: 0 })
  // The layout and the weights of two heads.
  expect(readdirSync(join(dir, 'pieces'))).toHaveLength(4)
})

test('where nobody has the difference, the whole copy is fetched', async () => {
  const dir = scratchDir()
  const owner = await startNode({ dir })
  const base = randomModel()
  await owner.model('llama').publish(base)
  const before = readdirSync(join(dir, 'pieces'))
  await owner.model('chat').publish(tuned(base), { base: 'llama' })
  await owner.stop()
  for (const name of readdirSync(join(dir, 'pieces')))
    if (!before.includes(name) && statSync(join(dir, 'pieces', name)).size < 1000) rmSync(join(dir, 'pieces', name))
  const joiner = await joinNode(await startNode({ dir }))
  await joiner.model('chat').waitFor(1)
  expect(await liveBits(joiner.model('chat'))).toEqual(bitsOf(tuned(base)))
  expect(joiner.status().problems).toMatchObject([{ code: 'gone', model: 'chat' }])
})

test('a seed that is version 1 or a snapshot leaves only deltas to fetch, unless those have gone', async () => {
  const owner = await startNode()
  const model = owner.model('m')
  const steps = [randomModel(20_000)]
  await model.publish(steps[0])
  for (let step = 1; step <= 102; step++) await model.publish(steps[steps.push(tuned(steps.at(-1), step, 0.0002)) - 1])
  await expect.poll(async () => (await owner.gc({ target: 0, dryRun: true })).freed).toBeGreaterThan(0)

  const fromFirst = await joinSeeded(owner, 'm', new Map([...steps[0]].reverse()))
  expect(fromFirst.outcome).toMatchObject({ seq: 1, bytes: fromFirst.outcome.copyBytes })
  await fromFirst.node.stop()
  const fromSnapshot = await joinSeeded(owner, 'm', steps[100])
  expect(fromSnapshot.outcome).toMatchObject({ seq: 101, bytes: fromSnapshot.outcome.copyBytes })
  await fromSnapshot.node.stop()
  await owner.gc({ target: 0 })
  expect((await joinSeeded(owner, 'm', steps[0])).outcome).toMatchObject({ seq: 101, bytes: 0 })
})

test('a seed gives its frozen layers, cast as they were published, and a wrong one gives nothing', async () => {
  const owner = await startNode()
  const seed = randomModel(2 * 2 ** 20)
  const trained = new Map([...seed, ['bias', f32(Array(10).fill(1))]])
  await owner.model('m').publish(trained, { dtype: 'bf16' })
  const { node, outcome } = await joinSeeded(owner, 'm', seed)
  expect(outcome.bytes / outcome.copyBytes).toBeCloseTo(0.75, 1)
  expect(received(node)).toBeLessThan(0.3 * outcome.copyBytes)
  const wrong = await joinSeeded(
    owner,
    'm',
    new Map([['weight', { dtype: 'I32', shape: [1], data: Int32Array.of(1) }]]),
  )
  expect(wrong.outcome).toMatchObject({ bytes: 0, message: expect.stringContaining('gave nothing') })
})

test('a seed that is the base but for one tensor still gives the rest', async () => {
  const owner = await startNode()
  const base = randomModel(2 ** 20)
  await owner.model('llama').publish(base)
  await owner.model('chat').publish(tuned(base), { base: 'llama' })
  const { outcome } = await joinSeeded(owner, 'chat', new Map([['weight', base.get('weight')]]))
  expect(outcome.bytes / outcome.copyBytes).toBeCloseTo(0.75, 1)
})
