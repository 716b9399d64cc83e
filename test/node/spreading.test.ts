import { once } from 'node:events'
import { createServer } from 'node:net'
import { expect, onTestFinished, test } from 'vitest'
import { dialAny } from '../../src/node/libp2p/dial.js'
import { bitsOf, joinNode, liveBits, randomModel, scratchDir, startNode } from '../support/nodes.js'

const SOON = { timeout: 60_000 }
const known = (node) => node.status().peers.map(({ peer }) => peer)

test('a source that trickles holds up no transfer', async () => {
  // At this rate one piece takes 100 s, and bytes come too often for a stall.
  const owner = await startNode()
  const trickler = await joinNode(owner, 'reader', { maxUploadRate: 10_000 })
  const tensors = randomModel(1_500_000)
  await owner.model('m').publish(tensors, { wait: true })
  const late = await joinNode(owner)
  await late.model('m').waitFor(1, { signal: AbortSignal.timeout(90_000) })
  expect(await liveBits(late.model('m'))).toEqual(bitsOf(tensors))
  expect(trickler.status().traffic.sent).toBeGreaterThan(16_384)
}, 120_000)

test('a member that kept no key and has left is not handed on by one that remembers it', async () => {
  const owner = await startNode()
  const dir = scratchDir()
  const stayer = await joinNode(owner, 'writer', { dir })
  const visitor = await joinNode(owner)
  await expect.poll(() => known(stayer), SOON).toContain(visitor.peer)
  const listen = [stayer.addresses[0].replace(/\/p2p\/.*/, '')]
  const ticket = await owner.invite()
  await stayer.stop()
  await Promise.all([visitor.stop(), owner.stop()])
  const again = await startNode({ dir, listen })
  expect(known(again)).toContain(visitor.peer)
  const late = await startNode({ join: ticket })
  await again.model('m').publish(randomModel(), { wait: true })
  expect(known(late)).toContain(again.peer)
  expect(known(late)).not.toContain(visitor.peer)
})

test('of several addresses, only one that answers is dialled', async () => {
  const listen = async () => {
    const server = createServer((socket) => socket.destroy()).listen(0, '127.0.0.1')
    await once(server, 'listening')
    return server
  }
  const [open, closed] = [await listen(), await listen()]
  onTestFinished(() => void open.close())
  const [dead, live] = [closed, open].map((server) => `/dns4/localhost/tcp/${server.address().port}`)
  await once(closed.close(), 'close')
  const connections = { openConnection: async (targets) => targets.map(String) }
  expect(await dialAny(connections, '', [dead, live], new AbortController().signal)).toEqual([live])
})

test("pieces passed on for others keep to the relay's upload rate", async () => {
  const rate = 1_000_000
  const hub = await startNode({ models: ['other'], maxUploadRate: rate, maxUploads: 1 })
  const writer = await joinNode(hub, 'writer', { listen: [] })
  const reader = await joinNode(hub, 'reader', { listen: [] })
  const tensors = randomModel(600_000)
  const started = performance.now()
  await writer.model('m').publish(tensors)
  await reader.model('m').waitFor(1)
  // Only a lower bound on the time, which no load on the machine can break.
  expect(performance.now() - started).toBeGreaterThan((900 * hub.status().traffic.sent) / rate - 200)
  expect(await liveBits(reader.model('m'))).toEqual(bitsOf(tensors))
})

test('pieces that outgrow the cache stay whole while they are stored, read and served at once', async () => {
  const owner = await startNode({ dir: scratchDir() })
  const stores = [{ dir: scratchDir() }, { dir: scratchDir() }, {}]
  const followers = await Promise.all(stores.map((options) => joinNode(owner, 'reader', options)))
  const [first, second] = [1, 2].map((seed) => randomModel(6_000_000, seed))
  for (const tensors of [first, second]) await owner.model('m').publish(tensors, { waitFor: 3 })
  for (const node of [owner, ...followers]) {
    const old = await node.model('m').checkout(1)
    const same = [bitsOf(old.tensors), await liveBits(node.model('m'))].map(String)
    old.release()
    expect([same[0] === String(bitsOf(first)), same[1] === String(bitsOf(second))]).toEqual([true, true])
    expect(node.status().problems).toEqual([])
  }
})
