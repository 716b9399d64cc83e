import { expect, onTestFinished, test } from 'vitest'
import { nodeOn, SimulatedDisk } from '../history/simulated-disk.js'
import { bitsOf, liveBits, randomModel } from '../support/nodes.js'

test('a node starts on a full disk, and serves its head', async () => {
  const disk = new SimulatedDisk()
  const first = await nodeOn(disk)
  await first.model('m').publish(randomModel())
  await first.stop()
  disk.capacity = disk.used
  const again = await nodeOn(disk)
  onTestFinished(() => again.stop())
  expect(await liveBits(again.model('m'))).toEqual(bitsOf(randomModel()))
})
