import { readdirSync } from 'node:fs'
import { join } from 'node:path'
import { expect, onTestFinished, test, vi } from 'vitest'
import { Deliveries } from '../../src/node/sinks/deliveries.js'
import { dense, digest, MODEL_BYTES } from '../history/samples.js'
import { nodeOn, noSpace, SimulatedDisk } from '../history/simulated-disk.js'
import { loadModel, scratch } from '../support/daemon.js'

const faults = vi.hoisted(() => ({ open: (_path) => {}, rm: (_path) => {}, statfs: (_path): unknown => undefined }))
vi.mock('node:fs/promises', async (original) => {
  const real = await original()
  const failing =
    (name) =>
    async (path, ...rest) =>
      (await faults[name](String(path))) ?? real[name](path, ...rest)
  return { ...real, open: failing('open'), rm: failing('rm'), statfs: failing('statfs') }
})

async function mirrored(disk) {
  const node = await nodeOn(disk)
  const mirror = scratch()
  const deliveries = new Deliveries(node, { dir: scratch(), mirror })
  onTestFinished(async () => {
    await deliveries.close().then(() => node.stop())
    Object.assign(faults, { open() {}, rm() {}, statfs() {} })
    vi.restoreAllMocks()
  })
  await deliveries.start()
  return { mirror, publish: (seq) => node.model('m').publish(dense(seq), { wait: true, timeout: 30_000 }) }
}

test('spare versions make way for the mirror on a disk that it shares with the store', async () => {
  const disk = new SimulatedDisk()
  disk.capacity = 9 * MODEL_BYTES
  const { mirror, publish } = await mirrored(disk)
  faults.open = async (path) => {
    if (path.startsWith(mirror) && path.endsWith('.tmp') && (await disk.freeBytes()) < 1.5 * MODEL_BYTES)
      throw noSpace()
  }
  for (let seq = 1; seq <= 16; seq++) await publish(seq)
  expect(digest(await loadModel(join(mirror, 'm')))).toBe(digest(dense(16)))
})

test('a folder that cannot be removed yet holds up no version, and goes later', async () => {
  const { mirror, publish } = await mirrored(new SimulatedDisk())
  faults.statfs = () => ({ bavail: 0, bsize: 1 })
  faults.rm = (path) => {
    if (/\/1-\w+$/.test(path))
      throw Object.assign(new Error('ENOTEMPTY: rmdir'), { code: 'ENOTEMPTY', syscall: 'rmdir' })
  }
  for (const seq of [1, 2, 3, 4]) await publish(seq)
  expect(digest(await loadModel(join(mirror, 'm')))).toBe(digest(dense(4)))
  faults.rm = () => {}
  await publish(5)
  expect(readdirSync(join(mirror, '.versions', 'm'))).toHaveLength(2)
})

test('replaced folders take half of the room at most, and go after ten minutes', async () => {
  const { mirror, publish } = await mirrored(new SimulatedDisk())
  const kept = () => readdirSync(join(mirror, '.versions', 'm')).map((name) => Number.parseInt(name, 10))
  const folderBytes = MODEL_BYTES + 2 ** 16
  faults.statfs = () => ({ bavail: 2 * MODEL_BYTES + (8 - kept().length) * folderBytes, bsize: 1 })
  for (let seq = 1; seq <= 8; seq++) await publish(seq)
  expect(kept().sort()).toEqual([4, 5, 6, 7, 8])
  const now = performance.now.bind(performance)
  vi.spyOn(performance, 'now').mockImplementation(() => now() + 600_000)
  await expect.poll(() => kept().sort(), { timeout: 30_000 }).toEqual([7, 8])
})
