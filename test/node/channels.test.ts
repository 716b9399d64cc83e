import { readdirSync } from 'node:fs'
import { join } from 'node:path'
import { expect, onTestFinished, test } from 'vitest'
import { createHostedNode } from '../../src/node/create-node.js'
import { readTensors } from '../../src/weights/tensors/tensors.js'
import {
  bitsOf,
  changedUnits,
  joinNode,
  liveBits,
  nextEvent,
  nudge,
  randomModel,
  scratchDir,
  startNode,
} from '../support/nodes.js'

const MIB = 2 ** 20

/** `bits[seq]` is what each version holds. */
async function trained(steps, { elements = 5000, share = 0.01, ...options } = {}) {
  const owner = await startNode({ name: 'trainer', ...options })
  const weights = randomModel(elements)
  const bits = [undefined]
  const step = (more = {}) => {
    bits.push(bitsOf(nudge(weights, bits.length, share)))
    return owner.model('m').publish(weights, more)
  }
  while (bits.length <= steps) await step()
  return { owner, model: owner.model('m'), step, bits, weights }
}

const statusOf = (node) => node.status().models.m
const served = (node, seq) => nextEvent(node, 'version', ({ version }) => version.seq === seq)

test('a node on a channel serves only what is promoted, forwards and backwards, and has fetched it ahead', async () => {
  const { owner, model, step, bits } = await trained(1)
  const stable = await joinNode(owner, 'reader', { channel: 'stable', name: 'gpu-1' })
  const events = []
  stable.addEventListener('version', ({ detail }) => events.push([detail.version.seq, detail.forked]))
  await model.promote('stable', { waitFor: ['gpu-1'] })
  while (bits.length <= 5) expect((await step({ wait: true })).acks).toEqual([])
  expect(statusOf(stable)).toMatchObject({ seq: 1, lag: 0, ready: true, channels: { stable: { seq: 1 } } })
  for (const seq of [2, 4, 5, 3]) {
    const promoted = await model.promote('stable', { at: seq, wait: true })
    expect(promoted).toMatchObject({ seq, channel: 'stable', acks: [{ peer: stable.peer, applied: true }] })
    expect(await liveBits(stable.model('m'))).toEqual(bits[seq])
  }
  expect(events).toEqual([
    [1, false],
    [2, false],
    [4, false],
    [5, false],
    [3, true],
  ])
  expect(owner.status().peers).toMatchObject([{ name: 'gpu-1', channel: 'stable', models: { m: { seq: 3, lag: 0 } } }])
  expect((await stable.model('m').log())[2]).toMatchObject({
    seq: 3,
    channels: ['stable'],
    promotions: [{ channel: 'stable', by: owner.peer }],
  })
})

test('a late joiner gets a version that snapshots have long passed, and keeps it across a restart with nobody online', async () => {
  const { owner, model, step, bits } = await trained(2, { elements: 100_000, share: 1, dir: scratchDir() })
  await model.promote('stable')
  while (bits.length <= 12) await step()
  await owner.gc({ target: 0 })
  const options = { channel: 'stable', dir: scratchDir() }
  const late = await joinNode(owner, 'reader', options)
  await model.promote('stable', { at: 2, waitFor: 1 })
  expect(await liveBits(late.model('m'))).toEqual(bits[2])
  await late.gc({ target: 0 })
  await Promise.all([owner.stop(), late.stop()])
  const again = await startNode(options)
  expect(await liveBits(again.model('m'))).toEqual(bits[2])
  expect(statusOf(again)).toMatchObject({ seq: 2, head: { seq: 12 }, lag: 0 })
})

test('a promotion reaches a model on disk, and tells a client only what differs', async () => {
  const { owner, model, step, weights } = await trained(1, { elements: 700_000, share: 0.001 })
  const options = { join: await owner.invite(), channel: 'stable', dir: scratchDir(), maxMemory: MIB, isDaemon: true }
  const node = await createHostedNode(options)
  onTestFinished(() => node.stop())
  const first = await model.promote('stable', { waitFor: 1 })
  node.model('m').attach().holds(first)
  for (const _ of [2, 3]) await step()
  const third = bitsOf(weights)
  await step()
  const switched = served(node, 3)
  await model.promote('stable', { at: 3 })
  await switched
  const opened = await node.model('m').open()
  expect([statusOf(node).held, String(bitsOf(await readTensors(opened.source))) === String(third)]).toEqual([
    'disk',
    true,
  ])
  expect(await changedUnits(opened, first.id)).toBeLessThanOrEqual(2 * 700 + 10)
})

test('a channel that names nothing is said to, and a cleared one leaves its nodes where they are', async () => {
  const { owner, model, step } = await trained(1)
  const node = await joinNode(owner, 'reader', { channel: 'stable' })
  await step({ wait: true })
  if (!statusOf(node)?.problem) await nextEvent(node, 'problem')
  await expect(node.model('m').read(() => {})).rejects.toThrow(/channel "stable" of "m" names no version/)
  expect(node.status().ready).toBe(false)
  await model.promote('stable', { wait: true })
  const noticed = nextEvent(node, 'problem')
  await model.clearChannel('stable')
  await noticed
  expect(statusOf(node)).toMatchObject({ seq: 2, ready: true, channels: {} })
})

test('what cannot be promoted is refused with the reason', async () => {
  const { owner, model } = await trained(8, { elements: 100_000, share: 1 })
  const reader = await joinNode(owner)
  await owner.gc({ target: 0 })
  await expect(reader.model('m').promote('stable')).rejects.toMatchObject({ code: 'forbidden' })
  await expect(model.promote('a b')).rejects.toMatchObject({ code: 'bad_argument' })
  await expect(model.promote('stable', { at: 99 })).rejects.toMatchObject({ code: 'not_found' })
  await expect(model.promote('stable', { at: 1 })).rejects.toMatchObject({ code: 'gone' })
  await expect(model.promote('stable', { waitFor: ['gpu 9'] })).rejects.toMatchObject({ code: 'bad_argument' })
  expect(model.channels()).toEqual([])
})

test('a held node stays across a restart, can publish, and goes to the head when it resumes', async () => {
  const { owner, step, bits, weights } = await trained(1)
  const dir = scratchDir()
  const first = await joinNode(owner, 'writer', { dir })
  await first.model('m').waitFor(1)
  expect(await first.model('m').hold()).toMatchObject({ seq: 1 })
  await expect(step({ wait: true })).rejects.toThrow(/It is held at version 1/)
  await expect.poll(() => statusOf(first).head?.seq, { timeout: 30_000 }).toBe(2)
  await first.stop()
  const node = await startNode({ dir })
  const { seq } = await node.model('m').publish(nudge(weights, 9), { waitFor: 1 })
  expect(statusOf(node)).toMatchObject({ seq: 1, head: { seq }, onHold: true, lag: 0, ready: true })
  expect(await liveBits(node.model('m'))).toEqual(bits[1])
  expect([await node.model('m').resume(), await node.model('m').resume()]).toEqual([true, false])
  await node.model('m').waitFor(seq)
  await node.model('m').waitFor(await step())
  expect(await liveBits(node.model('m'))).toEqual(bits.at(-1))
  expect(node.status().memory.used).toBe(20_000)
})

test('a deleted model leaves only what is pinned, is not brought back by a member that returns, and can start anew', async () => {
  const dirs = [scratchDir(), scratchDir()]
  const { owner, model, step, bits, weights } = await trained(2, { dir: dirs[0] })
  const away = await joinNode(owner, 'writer', { dir: dirs[1] })
  const pinning = await joinNode(owner, 'reader')
  await step({ waitFor: 2 })
  await model.promote('stable')
  await pinning.model('m').pin(3, 'keep')
  await away.stop()
  const deleted = nextEvent(pinning, 'deleted')
  expect(await model.delete()).toMatchObject({ last: { seq: 3 }, pins: [] })
  await deleted
  expect([readdirSync(join(dirs[0], 'pieces')), owner.status().models, model.channels()]).toEqual([[], {}, []])
  expect(owner.status().memory.used).toBe(0)
  const lease = await pinning.model('m').checkout(3)
  expect(bitsOf(lease.tensors)).toEqual(bits[3])
  lease.release()

  const back = await startNode({ dir: dirs[1] })
  if (back.model('m').version) await nextEvent(back, 'deleted')
  expect(model.version).toBeUndefined()
  const anew = await model.publish(weights, { expect: 0, waitFor: 2 })
  expect([anew.seq, await liveBits(back.model('m'))]).toEqual([4, bitsOf(weights)])
  await pinning.model('m').unpin('keep')
  await expect(pinning.model('m').checkout(3)).rejects.toMatchObject({ code: 'not_found' })
})
