import { expect, onTestFinished, test } from 'vitest'
import { verifyFiles } from '../../src/history/verify/verify-folder.js'
import { nextEvent, startNode } from '../support/nodes.js'
import { dense, digest, liveDigest, MODEL_BYTES, publishAll, snapshotted, sparse } from './samples.js'
import { KILL, nodeOn, noSpace, POWER_LOSS, readerOf, SimulatedDisk } from './simulated-disk.js'

const FULL = { code: 'disk_full', retryable: true }

async function start(disk, options = {}) {
  const node = await nodeOn(disk, options)
  onTestFinished(() => node.stop())
  return node
}

test.each(['once', 'from then on'])(
  'a publish whose nth write, sync or rename fails %s leaves the head intact',
  async (how) => {
    let failing = 1
    for (; ; failing++) {
      const disk = new SimulatedDisk()
      const node = await start(disk)
      const model = node.model('m')
      await publishAll(model, 2)
      let count = 0
      disk.before = (operation, path) => {
        if (!/^(pieces|models)/.test(path)) return
        if (operation !== 'remove' && (how === 'once' ? ++count === failing : ++count >= failing)) throw noSpace()
      }
      const error = await model.publish(sparse(99)).catch((cause) => cause)
      if (count < failing) break
      expect(error).toMatchObject(FULL)
      expect(await liveDigest(model)).toBe(digest(sparse(2)))
      expect(node.status().disk.reserved).toBe(0)
      for (const luck of [KILL, POWER_LOSS]) {
        const found = await verifyFiles(readerOf(new SimulatedDisk(disk.image(luck))), 'm')
        expect(found.problems, `operation ${failing}`).toEqual([])
        if (how === 'once') expect(found.version.seq).toBe(2)
      }
      disk.before = () => {}
      const { seq, id } = await model.publish(sparse(3))
      expect(await verifyFiles(readerOf(disk), 'm')).toMatchObject({ problems: [], version: { seq: 3, id } })
      expect((await model.log()).map((version) => version.seq)).toEqual([seq, 2, 1])
      await node.stop()
    }
    expect(failing).toBeGreaterThan(9)
  },
)

test('on a full disk, the next attempt reclaims spare versions', async () => {
  const disk = new SimulatedDisk()
  const node = await start(disk)
  await publishAll(node.model('m'), 6, dense)
  await snapshotted(disk, 5)
  disk.capacity = disk.used
  await expect(node.model('m').publish(dense(7))).rejects.toMatchObject(FULL)
  await node.model('m').publish(dense(7))
  await node.stop()
  expect(await verifyFiles(readerOf(disk), 'm')).toMatchObject({ problems: [], version: { seq: 7 } })
})

test('gc works on a disk with no room to rewrite its lists, and leaves them right', async () => {
  const disk = new SimulatedDisk()
  const node = await start(disk)
  await publishAll(node.model('m'), 6, dense)
  await snapshotted(disk, 5)
  disk.capacity = disk.used
  expect((await node.gc({ target: 0 })).freed).toBeGreaterThan(2 * MODEL_BYTES)
  await node.stop()
  expect(await verifyFiles(readerOf(disk), 'm')).toMatchObject({ problems: [], version: { seq: 6 } })
})

test('a follower with a full disk says so, keeps its head, and catches up once there is room', async () => {
  const owner = await startNode()
  const disk = new SimulatedDisk()
  const follower = await start(disk, { join: await owner.invite() })
  await follower.model('m').waitFor(await owner.model('m').publish(dense(1)))
  disk.capacity = disk.used + 10_000
  const refusal = nextEvent(follower, 'ack', ({ applied }) => !applied)
  await owner.model('m').publish(dense(2))
  expect(await refusal).toMatchObject({ ...FULL, version: { seq: 2 } })
  expect(await liveDigest(follower.model('m'))).toBe(digest(dense(1)))
  disk.capacity = Infinity
  await follower.model('m').waitFor(2)
  expect(await liveDigest(follower.model('m'))).toBe(digest(dense(2)))
})
