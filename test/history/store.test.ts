import { expect, onTestFinished, test, vi } from 'vitest'
import { readDataFolder } from '../../src/history/folder/data-folder.js'
import { Files } from '../../src/history/folder/files.js'
import { diskVolume, memoryVolume } from '../../src/history/folder/volume.js'
import { idOf } from '../../src/history/records/record.js'
import { Store } from '../../src/history/store/store.js'
import { scratchDir, startNode } from '../support/nodes.js'
import { dense, publishAll, snapshotted } from './samples.js'

test('a store over its default budget does not take stock for each piece', async () => {
  const store = await Store.open(new Files(memoryVolume()), { memory: { budget: 3_000_000, free: Infinity } })
  const listings = vi.spyOn(store.pieces, 'all')
  const reservation = store.reservation('A test')
  onTestFinished(() => reservation.release())
  for (let index = 0; index < 5000; index++) await reservation.add(Buffer.from(String(index).padEnd(100)))
  expect(store.used).toBeGreaterThan(1.5 * store.budget)
  expect(listings.mock.calls.length).toBeLessThan(50)
})

test('what a failed write leaves behind counts against the budget, until it can be removed', async () => {
  const volume = memoryVolume()
  const store = await Store.open(new Files(volume))
  const before = store.used
  vi.spyOn(volume, 'rename').mockRejectedValueOnce(new Error('EIO'))
  vi.spyOn(volume, 'remove').mockRejectedValueOnce(new Error('EIO'))
  await expect(store.pieces.put('a'.repeat(64), new Uint8Array(10_000))).rejects.toThrow('EIO')
  expect(store.used - before).toBeGreaterThanOrEqual(10_000)
  await store.pieces.removeOrphans(store.pieces.all().map(({ hash }) => hash))
  expect([store.used, [...(await volume.list('pieces'))]]).toEqual([before, []])
})

test('unsent changes that were stored during a deletion go with the folder, and can be stored again', async () => {
  const files = new Files(diskVolume(scratchDir()))
  const history = (await Store.open(files)).history('policy')
  const { carried } = history.contributions
  const unsent = { layout: 'a'.repeat(64), pieces: [], sent: [] }
  await files.place('pieces/first', new Uint8Array(1))
  await history.retire()
  await carried.keep(unsent)
  await history.erase()
  expect([carried.unsent, files.under('models')]).toEqual([undefined, []])
  await carried.drop()
  await carried.keep(unsent)
  expect(files.under('models')).toHaveLength(1)
})

test('a head rests on a snapshot whose version the log no longer has, also after a restart', async () => {
  const dir = scratchDir()
  const node = await startNode({ dir })
  await publishAll(node.model('m'), 4, dense)
  await snapshotted(dir, 3)
  await node.stop()
  const source = await Store.open(await readDataFolder(dir))
  const [base, head] = await Promise.all([3, 4].map((seq) => source.history('m').branch.at(seq)))
  const snapshot = source.history('m').retained.get(idOf(base)).snapshot.record

  const volume = diskVolume(scratchDir())
  const store = await Store.open(new Files(volume))
  for (const { hash } of source.pieces.all()) await store.pieces.put(hash, await source.pieces.get(hash))
  const [history, commit] = [store.history('m'), { records: [head], route: { base, snapshot, deltas: [head] } }]
  const withBase = history.bytesToCommit({ ...commit, records: [base, head] })
  expect(history.bytesToCommit(commit)).toBe(withBase)
  await history.commit(commit)
  for (const each of [store, await Store.open(new Files(volume))])
    expect(each.history('m').route(idOf(head), { intact: true })?.base.seq).toBe(3)
})
