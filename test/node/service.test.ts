// weightsync() within an application's libp2p node, whose settings are all the defaults.
import { noise } from '@chainsafe/libp2p-noise'
import { yamux } from '@chainsafe/libp2p-yamux'
import { identify } from '@libp2p/identify'
import { tcp } from '@libp2p/tcp'
import { createLibp2p } from 'libp2p'
import { expect, onTestFinished, test } from 'vitest'
import { weightsync } from '../../src/index.js'
import { encodeCheckpoint } from '../../src/spfc.js'
import { bitsOf, joinNode, liveBits, nudge, randomModel, scratchDir, startNode } from '../support/nodes.js'

const GREETING = '/application/greeting/1.0.0'

async function startApplication(options = {}, { services = { identify: identify() } as object, start = true } = {}) {
  const libp2p = await createLibp2p({
    start: false,
    addresses: { listen: ['/ip4/127.0.0.1/tcp/0'] },
    transports: [tcp()],
    connectionEncrypters: [noise()],
    streamMuxers: [yamux()],
    services: { ...services, weights: weightsync(options) },
  })
  onTestFinished(() => libp2p.stop())
  await libp2p.handle(GREETING, async (stream, { remotePeer }) => {
    stream.send(Buffer.from(`hello ${remotePeer}`))
    await stream.close()
  })
  if (start) await libp2p.start()
  return { libp2p, weights: libp2p.services.weights }
}

async function expectGreeting(from, to) {
  let text = ''
  for await (const chunk of await from.libp2p.dialProtocol(to.libp2p.getMultiaddrs(), GREETING))
    text += Buffer.from(chunk.subarray())
  expect(text).toBe(`hello ${from.libp2p.peerId}`)
}

test("two applications sync 12 MB each way at once, beside the application's protocol", async () => {
  const first = await startApplication()
  const second = await startApplication({ join: await first.weights.invite({ role: 'writer' }) })
  expect(second.weights.peer).toBe(String(second.libp2p.peerId))
  async function send(from, to, name, seed) {
    const tensors = randomModel(3_000_000, seed)
    for (const step of [1, 2]) {
      const publishing = from.weights.model(name).publish(nudge(tensors, step), { waitFor: 1 })
      await Promise.all([publishing, expectGreeting(from, to)])
      expect(await liveBits(to.weights.model(name))).toEqual(bitsOf(tensors))
    }
  }
  await Promise.all([send(first, second, 'there', 1), send(second, first, 'back', 2)])
  expect([first, second].flatMap(({ weights }) => weights.status().problems)).toEqual([])
})

test('without identify, it shares a mesh with a plain node and takes a large push', async () => {
  const owner = await startNode()
  const application = await startApplication({ join: await owner.invite({ role: 'writer' }) }, { services: {} })
  const tensors = randomModel(3_000_000)
  const payload = await encodeCheckpoint({ model: 'policy', tensors })
  expect(await owner.push(application.weights.addresses[0], payload)).toMatchObject({ applied: true })
  await owner.model('policy').waitFor(1)
  expect(await liveBits(owner.model('policy'))).toEqual(bitsOf(tensors))
})

test("a stranger is refused weights, and still served the application's protocol", async () => {
  const member = await startApplication()
  const stranger = await startApplication()
  const tensors = randomModel()
  await member.weights.model('policy').publish(tensors)
  const connection = await stranger.libp2p.dial(member.libp2p.getMultiaddrs())

  const payload = await encodeCheckpoint({ model: 'policy', tensors: randomModel(1000, 2) })
  expect(await stranger.weights.push(member.weights.addresses[0], payload)).toMatchObject({ code: 'not_a_member' })
  await expectGreeting(stranger, member)
  expect(connection.status).toBe('open')
  expect(await liveBits(member.weights.model('policy'))).toEqual(bitsOf(tensors))
  expect(member.weights.status().peers).toEqual([])
  expect(stranger.weights.status().models).toEqual({})
})

test('it stops and starts again with its libp2p node, keeping its folder', async () => {
  const { libp2p, weights } = await startApplication({ dir: scratchDir() }, { start: false })
  expect(() => weights.status()).toThrow(/has not started/)
  await libp2p.start()
  const tensors = randomModel()
  await weights.model('policy').publish(tensors)
  const waiting = weights
    .model('policy')
    .waitFor(2)
    .catch((error) => error.code)

  await libp2p.stop()
  expect(await waiting).toBe('stopped')
  expect(libp2p.getProtocols().filter((protocol) => /weightsync|meshsub/.test(protocol))).toEqual([])
  await expect(weights.model('policy').publish(tensors)).rejects.toMatchObject({ code: 'stopped' })

  await libp2p.start()
  const follower = await joinNode(weights)
  expect(await weights.model('policy').publish(nudge(tensors, 1), { waitFor: 1 })).toMatchObject({ seq: 2 })
  expect(await liveBits(follower.model('policy'))).toEqual(bitsOf(tensors))
})

test('a join that fails, fails the start of libp2p and frees the folder', async () => {
  const owner = await startNode()
  const ticket = await owner.invite()
  await owner.revoke(ticket)
  const dir = scratchDir()
  await expect(startApplication({ dir, join: ticket })).rejects.toMatchObject({ code: 'revoked' })
  expect((await startApplication({ dir, join: await owner.invite() })).weights.mesh).toBe(owner.peer)
})
