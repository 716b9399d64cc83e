import { expect, onTestFinished, test, vi } from 'vitest'
import { Files } from '../../src/history/folder/files.js'
import { memoryVolume } from '../../src/history/folder/volume.js'
import { Store } from '../../src/history/store/store.js'

test('a store over its default budget does not take stock for each piece', async () => {
  const store = await Store.open(new Files(memoryVolume()), { memory: { budget: 3_000_000, free: Infinity } })
  const listings = vi.spyOn(store.pieces, 'all')
  const reservation = store.reservation('A test')
  onTestFinished(() => reservation.release())
  for (let index = 0; index < 5000; index++) await reservation.add(Buffer.from(String(index).padEnd(100)))
  expect(store.used).toBeGreaterThan(1.5 * store.budget)
  expect(listings.mock.calls.length).toBeLessThan(50)
})
