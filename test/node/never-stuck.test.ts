// Whatever budgets, bursts and absences a node meets, it converges if any route fits, and else says what would make room.
import { expect, onTestFinished, test } from 'vitest'
import { dense, digest, liveDigest, MODEL_BYTES, publishAll } from '../history/samples.js'
import { nodeOn, SimulatedDisk } from '../history/simulated-disk.js'
import {
  bitsOf,
  f32,
  joinNode,
  liveBits,
  nextEvent,
  nudge,
  randomModel,
  scratchDir,
  startNode,
} from '../support/nodes.js'

const MIB = 2 ** 20
const SOON = { timeout: 60_000 }

async function startOn(disk, options = {}) {
  const node = await nodeOn(disk, options)
  onTestFinished(() => node.stop())
  return node
}

test('a writer whose disk fails a read just after it has stored a head builds on that head', async () => {
  const owner = await startNode()
  const weights = randomModel(100)
  const disk = new SimulatedDisk()
  await owner.model('m').publish(weights)
  const first = await startOn(disk, { join: await owner.invite({ role: 'writer' }) })
  await first.model('m').waitFor(1)
  await first.stop()
  for (let seq = 2; seq <= 300; seq++) await owner.model('m').publish(nudge(weights, seq))

  let failures = 0
  const read = disk.read.bind(disk)
  disk.after = (operation, path) => {
    if (operation === 'rename' && path.endsWith('/head')) failures = 1
  }
  disk.read = (path) =>
    path.includes('/log/') && failures-- > 0
      ? Promise.reject(Object.assign(new Error('EIO'), { code: 'EIO', syscall: 'read' }))
      : read(path)
  const second = (await startOn(disk)).model('m')
  await expect.poll(async () => (await second.log({ limit: 1 }))[0].seq, SOON).toBe(300)
  disk.read = read
  await second.publish(nudge(weights, 301), { waitFor: [owner.peer], timeout: SOON.timeout })
  expect(await liveBits(owner.model('m'))).toEqual(bitsOf(weights))
})

test('a follower with memory for 1.75 models catches up after 60 steps', async () => {
  const owner = await startNode()
  const weights = randomModel(MIB / 4)
  const options = { dir: scratchDir(), maxMemory: 1.75 * MIB }
  await owner.model('m').publish(weights)
  const follower = await joinNode(owner, 'reader', options)
  await follower.model('m').waitFor(1)
  await follower.stop()
  for (let seq = 2; seq <= 61; seq++) await owner.model('m').publish(nudge(weights, seq, 0.03))
  const back = await startNode(options)
  await back.model('m').waitFor(61)
  expect(await liveDigest(back.model('m'))).toBe(digest(weights))
})

test('a follower with memory for little more than one model takes a new layout', async () => {
  const owner = await startNode()
  const follower = await joinNode(owner, 'reader', { dir: scratchDir(), maxMemory: 1.1 * MIB })
  await owner.model('m').publish(randomModel(MIB / 4), { wait: true })
  await owner.model('m').publish(randomModel(MIB / 4 - 1, 2), { wait: true, newLayout: true })
  expect(await liveDigest(follower.model('m'))).toBe(digest(randomModel(MIB / 4 - 1, 2)))
})

test('six dense publishes at once leave room for the next', async () => {
  const model = (await startNode({ dir: scratchDir(), maxDisk: 6 * MODEL_BYTES })).model('m')
  await model.publish(dense(1))
  await Promise.all([2, 3, 4, 5, 6, 7].map((seed) => model.publish(dense(seed))))
  await publishAll(model, 3, dense)
  expect(await liveDigest(model)).toBe(digest(dense(10)))
})

test('a node joins beside a follower with a tight disk, after two clients have published and the writer has left', async () => {
  const owner = await startNode()
  const follower = await joinNode(owner, 'reader', { dir: scratchDir(), maxDisk: 5 * MODEL_BYTES })
  const model = owner.model('m')
  for (const seed of [1, 2]) await model.publish(dense(seed), { wait: true })
  // The first of each two is marked for a snapshot, and the second is waiting by then.
  for (let seed = 3; seed < 18; seed += 2)
    await Promise.all([seed, seed + 1].map((each) => model.publish(dense(each), { wait: true })))
  await follower.model('m').waitFor(18)
  const ticket = await owner.invite()
  const weights = await liveDigest(model)
  await owner.stop()
  const joiner = await startNode({ join: ticket })
  await joiner.model('m').waitFor(18)
  expect(await liveDigest(joiner.model('m'))).toBe(weights)
})

test('a follower with too little memory for a new layout keeps the old one readable, says so, and does not download it', async () => {
  const owner = await startNode()
  const follower = await joinNode(owner, 'reader', { dir: scratchDir(), maxMemory: MIB })
  await owner.model('m').publish(randomModel(), { waitFor: 1 })
  const refused = nextEvent(follower, 'problem', ({ code }) => code === 'over_budget')
  const [weights, later] = [
    randomModel(MIB),
    nextEvent(follower, 'problem', ({ message }) => /version 3/.test(message)),
  ]
  await owner.model('m').publish(weights, { newLayout: true })
  expect((await refused).message).toMatch(/3\.0 MiB more.*raise --max-memory/)
  await owner.model('m').publish(nudge(weights, 1))
  await later
  expect(follower.status().traffic.received).toBeLessThan(MIB)
  expect(await liveBits(follower.model('m'))).toEqual(bitsOf(randomModel()))
})

test('a joiner keeps large records within its disk budget', async () => {
  const owner = await startNode()
  const weights = randomModel(100)
  for (let seq = 1; seq <= 300; seq++)
    await owner.model('m').publish(nudge(weights, seq), { metadata: { notes: 'x'.repeat(60_000) } })
  const disk = new SimulatedDisk()
  const joiner = await startOn(disk, { join: await owner.invite(), maxDisk: 4 * MIB })
  await joiner.model('m').waitFor(300)
  expect(disk.used).toBeLessThanOrEqual(4 * MIB)
  expect(await liveBits(joiner.model('m'))).toEqual(bitsOf(weights))
})

test('asking for absent models takes no room from real ones, and one past the limit is refused', async () => {
  const node = await startNode()
  const tiny = { w: f32([1]) }
  for (let index = 0; index < 5000; index++) await expect(node.model(`absent ${index}`).log()).resolves.toEqual([])
  for (let index = 0; index < 1024; index++) await node.model(`real ${index}`).publish(tiny)
  await expect(node.model('one more').publish(tiny)).rejects.toMatchObject({ code: 'too_large' })
  expect(await node.model('real 0').publish(tiny)).toMatchObject({ seq: 2 })
  expect(Object.keys(node.status().models)).toHaveLength(1024)
})

test('a learner is told when the merge of its contribution loses to another branch', async () => {
  const [writerDir, learnerDir] = [scratchDir(), scratchDir()]
  const owner = await startNode()
  const writer = await joinNode(owner, 'writer', { dir: writerDir })
  const learner = await joinNode(owner, 'learner', { dir: learnerDir })
  await owner.model('m').publish(randomModel(), { waitFor: 2 })
  await expect.poll(() => learner.status().peers.length, SOON).toBe(2)
  const listen = [writer.addresses[0].replace(/\/p2p\/.*/, '')]
  await writer.stop()
  expect(await learner.model('m').contribute(nudge(randomModel(), 1), { base: 1, wait: true })).toMatchObject({
    status: 'merged',
  })
  await Promise.all([owner.stop(), learner.stop()])

  const rival = await startNode({ dir: writerDir, listen })
  for (const seed of [2, 3]) await rival.model('m').publish(randomModel(1000, seed))
  const back = await startNode({ dir: learnerDir })
  await expect.poll(() => back.status().problems.map(({ code }) => code), SOON).toContain('stale_base')
})
