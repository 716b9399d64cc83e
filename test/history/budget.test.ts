import { readdirSync } from 'node:fs'
import { join } from 'node:path'
import { expect, onTestFinished, test } from 'vitest'
import { MAX_RETAINED_VERSIONS } from '../../src/history/store/store.js'
import { verifyFiles, verifyFolder } from '../../src/history/verify/verify-folder.js'
import { f32, joinNode, nextEvent, scratchDir, startNode } from '../support/nodes.js'
import {
  dense,
  digest,
  digestAt,
  filesIn,
  liveDigest,
  MODEL_BYTES,
  publishAll,
  snapshotted,
  sparse,
} from './samples.js'
import { nodeOn, readerOf, SimulatedDisk } from './simulated-disk.js'

const piecesIn = (dir) => readdirSync(join(dir, 'pieces'))

test('dense versions in a row stay within a tight budget at every moment, with a pin, and a node can join', async () => {
  const maxDisk = 6 * MODEL_BYTES
  const disk = new SimulatedDisk()
  let peak = 0
  disk.after = () => {
    peak = Math.max(peak, disk.used)
  }
  const node = await nodeOn(disk, { maxDisk, listen: undefined })
  onTestFinished(() => node.stop())
  const model = node.model('m')
  await publishAll(model, 1, dense)
  await model.pin(1, 'first')
  await publishAll(model, 19, dense)
  expect(peak).toBeLessThanOrEqual(maxDisk)
  expect(node.status()).toMatchObject({ problems: [], disk: { budget: maxDisk } })
  expect(await digestAt(model, 1)).toBe(digest(dense(1)))
  const joiner = await joinNode(node)
  await joiner.model('m').waitFor(20)
  expect(await liveDigest(joiner.model('m'))).toBe(digest(dense(20)))
})

test('a follower stays within a tight budget', async () => {
  const owner = await startNode()
  const follower = await joinNode(owner, 'reader', { dir: scratchDir(), maxDisk: 5 * MODEL_BYTES })
  for (let seq = 1; seq <= 12; seq++) await follower.model('m').waitFor(await owner.model('m').publish(dense(seq)))
  expect(follower.status().disk.used).toBeLessThanOrEqual(5 * MODEL_BYTES)
})

test('old records give way when they are what fills the budget', async () => {
  const disk = new SimulatedDisk()
  const node = await nodeOn(disk, { maxDisk: 880_000 })
  onTestFinished(() => node.stop())
  const model = node.model('m')
  await publishAll(model, 201, () => sparse(1))
  await node.gc({ target: 0 })
  await node.model('big').publish(dense(1))
  await node.model('big 2').publish(dense(2))
  await node.model('big 3').publish(dense(3))
  expect(node.status().disk.used).toBeLessThanOrEqual(880_000)
  expect((await model.log({ limit: 500 })).length).toBeLessThan(201)
  expect((await verifyFiles(readerOf(disk), 'm')).problems).toEqual([])
})

test('the number of retained versions is bounded, however small they are', async () => {
  const model = (await startNode()).model('m')
  await model.publish({ x: f32([0]) })
  await model.pin(1, 'first')
  await publishAll(model, MAX_RETAINED_VERSIONS + 10, () => ({ x: f32([1]) }))
  const retained = (await model.log({ limit: 2000 })).filter((version) => version.retained).map(({ seq }) => seq)
  expect(retained.length).toBeLessThanOrEqual(MAX_RETAINED_VERSIONS)
  expect(retained).toEqual(expect.arrayContaining([1, MAX_RETAINED_VERSIONS, MAX_RETAINED_VERSIONS + 11]))
})

test('a loop of publishes into a store in memory lets the event loop turn', async () => {
  const model = (await startNode()).model('m')
  let turns = 0
  for (let count = 0; count < 100; count++) {
    setImmediate(() => turns++)
    await model.publish({ x: f32([1]) })
    expect(turns).toBe(count + 1)
  }
})

test('pieces that models or versions share are stored and counted once', async () => {
  const node = await startNode({ dir: scratchDir() })
  await node.model('a').publish(dense(1))
  const { used, budget } = node.status().disk
  await node.model('b').publish(dense(1))
  expect([used > MODEL_BYTES, budget]).toEqual([true, 2 ** 30])
  expect(node.status().disk.used - used).toBeLessThan(MODEL_BYTES / 10)
})

test('a dry run shows the plan that gc then carries out', async () => {
  const options = { dir: scratchDir(), listen: [] }
  const first = await startNode(options)
  await publishAll(first.model('m'), 6, dense)
  await snapshotted(options.dir, 5)
  await first.stop()
  const node = await startNode(options)
  const [before, files] = [node.status().disk.used, [...filesIn(options.dir).keys()]]
  const target = before - MODEL_BYTES
  const plan = await node.gc({ dryRun: true, target })
  expect([...filesIn(options.dir).keys()]).toEqual(files)
  expect(await node.gc({ target })).toEqual(plan)
  expect(plan.freed).toBeGreaterThanOrEqual(MODEL_BYTES)
  expect(node.status().disk.used).toBeLessThanOrEqual(target)
  expect((await verifyFolder(options.dir, 'm')).problems).toEqual([])
})

test('a publish or a transfer that cannot fit is refused with the shortfall, before any piece is written', async () => {
  const owner = await startNode()
  const dir = scratchDir()
  const writer = await joinNode(owner, 'writer', { dir, maxDisk: MODEL_BYTES })
  const error = await writer
    .model('own')
    .publish(dense(1))
    .catch((cause) => cause)
  expect(error).toMatchObject({ code: 'over_budget', retryable: true })
  expect(error.details.shortfall).toBeGreaterThan(0)

  const ack = nextEvent(writer, 'ack')
  await owner.model('m').publish(dense(1))
  expect(await ack).toMatchObject({ code: 'over_budget', error: expect.stringMatching(/needs [\d.]+ KiB more/) })
  expect([writer.status().disk.reserved, piecesIn(dir)]).toEqual([0, []])
})

test('an aborted publish returns its reservation, its memory and its pieces', async () => {
  const dir = scratchDir()
  const node = await startNode({ dir })
  const abort = new AbortController()
  let reserved = 0
  const onProgress = ({ done }) => {
    reserved ||= node.status().disk.reserved
    if (done > 2 * 2 ** 20) abort.abort(new Error('Enough.'))
  }
  const big = { x: f32(Float32Array.from({ length: 2 ** 20 }, (_, i) => i)) }
  await expect(node.model('m').publish(big, { signal: abort.signal, onProgress })).rejects.toThrow('Enough.')
  expect(reserved).toBeGreaterThan(4 * 2 ** 20)
  expect(node.status()).toMatchObject({ disk: { reserved: 0 }, memory: { used: 0 } })
  expect(piecesIn(dir)).toEqual([])
})
