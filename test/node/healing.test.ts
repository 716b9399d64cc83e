import { expect, onTestFinished, test } from 'vitest'
import { Files } from '../../src/history/folder/files.js'
import { memoryVolume } from '../../src/history/folder/volume.js'
import { createHostedNode } from '../../src/node/create-node.js'
import { bitsOf, joinNode, liveBits, nextEvent, nudge, randomModel, scratchDir, startNode } from '../support/nodes.js'

const SOON = { timeout: 60_000 }
const portOf = (node) => [node.addresses[0].replace(/\/p2p\/.*/, '')]
const online = (node) => node.status().peers.filter((member) => member.online).length

test('two writers converge after a partition, and the loser is told and keeps its version', async () => {
  const [dirA, dirB] = [scratchDir(), scratchDir()]
  const a = await startNode({ dir: dirA })
  const b = await joinNode(a, 'writer', { dir: dirB })
  await a.model('m').publish(randomModel(1000, 1), { wait: true })
  await b.stop()
  await a.model('m').publish(randomModel(1000, 2))
  const winner = await a.model('m').publish(randomModel(1000, 3))
  const listen = portOf(a)
  await a.stop()
  const again = await startNode({ dir: dirB })
  const lost = await again.model('m').publish(randomModel(1000, 4))
  const told = Promise.all([nextEvent(again.model('m'), 'superseded'), nextEvent(again.model('m'), 'version')])
  const back = await startNode({ dir: dirA, listen })
  expect(await told).toMatchObject([{ lost: [{ id: lost.id }] }, { forked: true, version: { id: winner.id } }])
  expect(await liveBits(again.model('m'))).toEqual(await liveBits(back.model('m')))
  expect(bitsOf((await again.model('m').checkout(lost.id.slice(0, 16))).tensors)).toEqual(bitsOf(randomModel(1000, 4)))
  expect(bitsOf((await again.model('m').checkout(2)).tensors)).toEqual(bitsOf(randomModel(1000, 2)))
})

test('writers that publish at once end on one head', async () => {
  const owner = await startNode()
  const writers = [owner, await joinNode(owner, 'writer'), await joinNode(owner, 'writer')].map((node) =>
    node.model('m'),
  )
  await writers[0].publish(randomModel(), { wait: true })
  for (let round = 0; round < 10; round++)
    await Promise.all(writers.map((model, index) => model.publish(randomModel(1000, 10 * round + index))))
  await expect.poll(() => new Set(writers.map(({ version }) => version.id)).size, SOON).toBe(1)
  expect(await liveBits(writers[1])).toEqual(await liveBits(writers[2]))
})

test('the mesh forms again after a full restart, with the founder gone', async () => {
  const owner = await startNode()
  const dirs = [scratchDir(), scratchDir()]
  const first = await joinNode(owner, 'writer', { dir: dirs[0] })
  const second = await joinNode(owner, 'reader', { dir: dirs[1] })
  await expect.poll(() => online(first), SOON).toBe(2)
  const listen = portOf(first)
  await Promise.all([owner.stop(), first.stop(), second.stop()])
  const reader = await startNode({ dir: dirs[1] })
  await (await startNode({ dir: dirs[0], listen })).model('m').publish(randomModel())
  expect((await reader.model('m').waitFor(1)).author).toBe(first.peer)
})

test('members that only dial out work through a hub that follows none of their models', async () => {
  const hub = await startNode({ models: ['other'] })
  const writer = await joinNode(hub, 'writer', { listen: [] })
  const learner = await joinNode(hub, 'learner', { listen: [] })
  await expect.poll(() => online(writer), SOON).toBe(2)
  const tensors = randomModel(700_000)
  const base = await writer.model('m').publish(tensors, { wait: true })
  expect(base.acks.map(({ peer }) => peer)).toEqual([learner.peer])
  const { version } = await learner.model('m').contribute(nudge(tensors, 1), { base, wait: true })
  expect(version.seq).toBe(2)
  expect(await liveBits(writer.model('m'))).toEqual(bitsOf(tensors))
  expect(hub.status()).toMatchObject({ models: {}, disk: { used: expect.toSatisfy((used) => used < 100_000) } })
})

test('a source that sends a bad piece is dropped for another, and named', async () => {
  // A store in memory trusts its own bytes, so this one serves what has rotted.
  const volume = memoryVolume()
  const owner = await startNode({ maxUploadRate: 8e6 })
  const faulty = await createHostedNode({ join: await owner.invite() }, async () => ({
    files: new Files(volume),
    close: async () => {},
  }))
  onTestFinished(() => faulty.stop())
  const tensors = randomModel(2_000_000)
  await owner.model('m').publish(tensors, { wait: true })
  for (const path of (await volume.list('pieces')).keys()) (await volume.read(path))[20] ^= 1
  const late = await joinNode(owner)
  await late.model('m').waitFor(1)
  expect(await liveBits(late.model('m'))).toEqual(bitsOf(tensors))
  expect(late.status().peers.find(({ peer }) => peer === faulty.peer).lastError).toMatchObject({ code: 'bad_hash' })
})

test('a transfer whose source goes away is finished from another', async () => {
  const owner = await startNode({ maxUploadRate: 4e6 })
  const holder = await joinNode(owner, 'reader', { maxUploadRate: 4e6 })
  const tensors = randomModel(1_500_000)
  await owner.model('m').publish(tensors, { wait: true })
  const late = (await joinNode(owner)).model('m')
  await nextEvent(late, 'progress')
  await holder.stop()
  await late.waitFor(1)
  expect(await liveBits(late)).toEqual(bitsOf(tensors))
})

test('a follower slower than the publisher keeps moving, though old versions are reclaimed', async () => {
  const owner = await startNode({ maxUploadRate: 2e6, maxDisk: 6 * 400_000 })
  const slow = (await joinNode(owner)).model('m')
  const applied = []
  slow.addEventListener('version', ({ detail }) => applied.push(detail.version.seq))
  const tensors = randomModel(100_000)
  let seq = 0
  while (applied.length < 3) {
    await owner.model('m').publish(nudge(tensors, ++seq, 1))
    await new Promise(setImmediate)
  }
  await slow.waitFor(seq)
  expect(applied.length).toBeLessThan(seq)
  expect(await liveBits(slow)).toEqual(bitsOf(tensors))
})
