import { expect, test, vi } from 'vitest'
import { JobQueue } from '../../src/job-queue.js'
import { StoreRoom } from '../../src/node/upkeep/store-room.js'

test('two fetches that take stock at once do not count on the same room', async () => {
  let free = 1_000_000
  const store = {
    largestModelBytes: 100_000,
    room: async () => free,
    requireRoom: vi.fn().mockRejectedValue(new Error('No room for the next snapshot.')),
    reservation: (_, { around }) => ({
      reserve: (bytes) =>
        around(bytes, async () => {
          await new Promise(setImmediate)
          free -= bytes
        }),
    }),
  }
  const room = new StoreRoom({
    stopped: new AbortController().signal,
    store,
    queue: new JobQueue(),
    snapshots: () => [],
  })
  const [first, second] = [0, 1].map(() => room.reservation({ purpose: 'Fetching', needsSnapshot: true }))
  await Promise.all([first.reserve(300_000), second.reserve(300_000)])
  await expect(first.reserve(350_000)).rejects.toThrow('next snapshot')
  expect(free).toBe(400_000)
})
