import { createHash } from 'node:crypto'
import { expect, onTestFinished, test } from 'vitest'
import { replay, storedPieces } from '../../src/history/content/replay.js'
import { Files } from '../../src/history/folder/files.js'
import { idOf } from '../../src/history/records/record.js'
import { Store } from '../../src/history/store/store.js'
import { verifyFiles } from '../../src/history/verify/verify-folder.js'
import { realCoding } from '../../src/weights/patch/jobs.js'
import { tensorsOf } from '../../src/weights/patch/weights.js'
import { seeded, startNode } from '../support/nodes.js'
import { dense, digest, liveDigest, MODEL_BYTES, publishAll, snapshotted, sparse } from './samples.js'
import { KILL, nodeOn, POWER_LOSS, readerOf, SimulatedDisk } from './simulated-disk.js'

const BUDGET = 7 * MODEL_BYTES
const VERSIONS = 7
const expected = Array.from({ length: VERSIONS + 2 }, (_, seq) => digest(dense(seq)))

/** After every change to the disk, notes what a crash could leave and what had been promised by then. */
function recordCrashes(disk, promised) {
  const crashes = new Map()
  const operations = new Set()
  const random = seeded(3)
  disk.after = (operation, path) => {
    operations.add(`${operation} ${path.replace(/^models\/[^/]+\/|\/[0-9a-f]+(\.tmp\d+)?$|\.tmp\d+$/g, '')}`)
    for (const luck of [POWER_LOSS, KILL, random]) {
      const image = disk.image(luck)
      // States that differ only in temporary files are one.
      const key = createHash('sha256').update(JSON.stringify(promised))
      for (const [name, bytes] of image) {
        if (bytes && !/\.tmp\d+$/.test(name))
          key.update(name).update(name.startsWith('pieces') ? `${bytes.length}` : bytes)
      }
      crashes.set(key.digest('hex'), { image, ...promised, label: `after ${operation} of ${path}` })
    }
  }
  return { crashes, operations }
}

async function expectWhole({ image, acked, pinned, label }) {
  const disk = new SimulatedDisk(image)
  const store = await Store.open(new Files(disk))
  const history = store.history('m')
  expect(history.head?.seq ?? 0, label).toBeGreaterThanOrEqual(acked)
  expect([...(await disk.list('pieces')).keys(), ...(await disk.list('models')).keys()].join()).not.toContain('.tmp')
  if (pinned) expect(history.pins.get('first')?.seq, label).toBe(1)
  if (!history.head) return
  const weights = await replay(history.route(idOf(history.head)), storedPieces(store.pieces), realCoding())
  expect(digest(tensorsOf(weights)), label).toBe(expected[history.head.seq])
  expect((await verifyFiles(readerOf(disk), 'm')).problems, label).toEqual([])
}

const SNAPSHOTS_AND_RECLAIMING = ['rename snapshots', 'remove snapshots', 'remove pieces', 'append log', 'rename head']

test('a power loss at any step of publishing, pinning, snapshotting or reclaiming loses nothing that was acked', async () => {
  const disk = new SimulatedDisk()
  const promised = { acked: 0, pinned: false }
  const { crashes, operations } = recordCrashes(disk, promised)
  const node = await nodeOn(disk, { maxDisk: BUDGET })
  onTestFinished(() => node.stop())
  node.addEventListener('version', ({ detail }) => {
    promised.acked = detail.version.seq
    disk.after('ack', 'a version')
  })
  await publishAll(node.model('m'), 1, dense)
  await node.model('m').pin(1, 'first')
  promised.pinned = true
  await publishAll(node.model('m'), VERSIONS - 1, dense)
  await node.gc({ target: 0 })
  await node.stop()

  expect([...operations]).toEqual(expect.arrayContaining(SNAPSHOTS_AND_RECLAIMING))
  expect(crashes.size).toBeGreaterThan(50)
  for (const crash of crashes.values()) {
    await expectWhole(crash)
    const restarted = await nodeOn(new SimulatedDisk(crash.image), { maxDisk: BUDGET })
    try {
      if (crash.acked > 0) expect(restarted.peer).toBe(node.peer)
      const [next] = await publishAll(restarted.model('m'), 1, dense)
      expect(next.seq, crash.label).toBeGreaterThan(crash.acked)
      expect(restarted.status().problems, crash.label).toEqual([])
    } finally {
      await restarted.stop()
    }
  }
})

test('a power loss at any step of joining late and following loses nothing that was acked', async () => {
  const owner = await startNode()
  await publishAll(owner.model('m'), 4, dense)
  const disk = new SimulatedDisk()
  const promised = { acked: 0 }
  const { crashes, operations } = recordCrashes(disk, promised)
  const options = { join: await owner.invite(), maxDisk: BUDGET }
  const follower = await nodeOn(disk, options)
  onTestFinished(() => follower.stop())
  follower.addEventListener('ack', ({ detail }) => {
    if (detail.applied) promised.acked = detail.version.seq
    disk.after('ack', 'a version')
  })
  await follower.model('m').waitFor(4)
  for (let seq = 5; seq <= VERSIONS; seq++) await owner.model('m').publish(dense(seq), { wait: true })
  await snapshotted(disk, VERSIONS)
  await follower.gc({ target: 0 })
  await follower.stop()

  expect(promised.acked).toBe(VERSIONS)
  expect([...operations]).toEqual(expect.arrayContaining(SNAPSHOTS_AND_RECLAIMING))
  for (const [index, crash] of [...crashes.values()].entries()) {
    await expectWhole(crash)
    if (index % 10 !== 0) continue
    const restarted = await nodeOn(new SimulatedDisk(crash.image), options)
    try {
      await restarted.model('m').waitFor(VERSIONS)
      expect(await liveDigest(restarted.model('m')), crash.label).toBe(expected[VERSIONS])
    } finally {
      await restarted.stop()
    }
  }
})

test('a head that a killed node had not synced is synced before the next node serves it', async () => {
  const disk = new SimulatedDisk()
  const killed = await nodeOn(disk)
  await publishAll(killed.model('m'), 1)
  disk.after = (operation, path) => {
    if (operation !== 'rename' || !path.endsWith('/head')) return
    disk.before = () => {
      throw new Error('killed')
    }
  }
  await expect(killed.model('m').publish(sparse(2))).rejects.toThrow('killed')
  await killed.stop()
  disk.before = disk.after = () => {}

  for (const boot of [() => disk, () => new SimulatedDisk(disk.image(POWER_LOSS))]) {
    const node = await nodeOn(boot())
    await node.stop()
    expect(node.model('m').version?.seq).toBe(2)
  }
})

test('a power loss while old records are dropped from the log leaves a history that verifies', async () => {
  const disk = new SimulatedDisk()
  const node = await nodeOn(disk)
  onTestFinished(() => node.stop())
  await publishAll(node.model('m'), 135)
  await node.gc({ target: 0 })
  await node.stop()

  const { crashes, operations } = recordCrashes(disk, {})
  await (await Store.open(new Files(disk))).history('m').pruneLog(0)
  expect(operations).toContain('remove log')
  for (const { image, label } of crashes.values()) {
    const found = await verifyFiles(readerOf(new SimulatedDisk(image)), 'm')
    expect(found, label).toMatchObject({ problems: [], version: { seq: 135 } })
  }
})
