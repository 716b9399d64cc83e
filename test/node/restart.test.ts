import { expect, onTestFinished, test } from 'vitest'
import { nodeOn, SimulatedDisk } from '../history/simulated-disk.js'
import { bitsOf, joinNode, liveBits, nudge, randomModel, scratchDir, startNode } from '../support/nodes.js'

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

test('a follower with little room catches up with dense steps, however many it missed', async () => {
  const owner = await startNode()
  const tensors = randomModel(250_000)
  const options = { dir: scratchDir(), maxDisk: 4_500_000 }
  const publish = () => owner.model('m').publish(nudge(tensors, owner.model('m').version?.seq ?? 0, 3))
  await publish()
  for (const missed of [1, 2, 3, 4, 5, 2]) {
    const follower = await joinNode(owner, 'reader', options)
    await follower.model('m').waitFor(owner.model('m').version)
    expect(await liveBits(follower.model('m'))).toEqual(bitsOf(tensors))
    await follower.stop()
    for (let step = 0; step < missed; step++) await publish()
  }
})
