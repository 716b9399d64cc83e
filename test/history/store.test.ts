import { expect, onTestFinished, test, vi } from 'vitest'
import { Files } from '../../src/history/folder/files.js'
import { diskVolume, memoryVolume } from '../../src/history/folder/volume.js'
import { Store } from '../../src/history/store/store.js'
import { scratchDir } from '../support/nodes.js'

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
