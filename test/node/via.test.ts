// Real nodes on loopback, with a resolver of the test's own.
import { expect, test, vi } from 'vitest'
import { foundInFolder } from '../../src/node/without-daemon.js'
import { nextEvent, randomModel, scratchDir, startNode } from '../support/nodes.js'

const names = vi.hoisted(() => new Map([['127.0.0.1', ['127.0.0.1']]]))
vi.mock('node:dns/promises', () => ({
  lookup: async (host) =>
    names.get(host)?.map((address) => ({ address })) ??
    Promise.reject(Object.assign(new Error(), { code: 'ENOTFOUND' })),
}))

const portOf = (node) => node.addresses[0].split('/')[4]

test('a name that does not resolve is said, and looked up again', async () => {
  const { tickets } = await foundInFolder(scratchDir(), 'never')
  const waiting = await startNode({ join: tickets.reader })
  expect(waiting.status().alone.message).toContain('waits to be dialled')
  const writer = await startNode({ join: tickets.writer, via: [`mesh.test:${portOf(waiting)}`], ephemeral: true })
  const { code, message } = await nextEvent(writer, 'problem', ({ message }) => message.includes('alone'))
  expect([code, message]).toEqual(['unreachable', expect.stringMatching(/is alone.*does not resolve \(ENOTFOUND\)/)])
  const publishing = writer.model('m').publish(randomModel(), { wait: true })
  names.set('mesh.test', ['127.0.0.1'])
  expect(await publishing).toMatchObject({ seq: 1, acks: [{ peer: waiting.peer }] })
  expect([writer, waiting].map((node) => node.status().alone)).toEqual([null, null])
  await Promise.all([nextEvent(waiting, 'problem', ({ message }) => message.includes('alone')), writer.stop()])
  expect(waiting.status()).toMatchObject({ peers: [], alone: { code: 'unreachable' } })
})

test('a first start that finds only another mesh fails, and leaves its folder free', async () => {
  const [other, dir] = [await startNode(), scratchDir()]
  const { tickets } = await foundInFolder(scratchDir(), 'never')
  const via = [`127.0.0.1:${portOf(other)}`]
  await expect(startNode({ dir, via, join: tickets.writer })).rejects.toMatchObject({
    code: 'wrong_mesh',
    message: expect.stringMatching(/--via leads to a node at .* of another mesh/),
  })
  expect(other.status().peers).toEqual([])
  // This ticket names the same node, so both ways lead to one connection.
  expect((await startNode({ dir, via, join: await other.invite() })).status().peers).toMatchObject([
    { connected: true },
  ])
})

test('a node that is led to itself is alone', async () => {
  const { tickets } = await foundInFolder(scratchDir(), 'never')
  const first = await startNode()
  const port = portOf(first)
  await first.stop()
  const places = {
    listen: [`/ip4/127.0.0.1/tcp/${port}`],
    announce: ['/ip4/127.0.0.1/tcp/1'],
    via: [`127.0.0.1:${port}`],
  }
  const node = await startNode({ join: tickets.writer, ...places })
  expect(await node.model('m').publish(randomModel(), { expect: 0 })).toMatchObject({ seq: 1 })
  expect(node.status()).toMatchObject({ peers: [], alone: { code: 'unreachable' } })
})

test('an ephemeral node founds no mesh', () =>
  expect(startNode({ ephemeral: true })).rejects.toThrow("would be its mesh's owner"))

test.each([
  'mesh.test',
  ':7447',
  'mesh.test:0',
  'mesh.test:65536',
  '10.0.0:1',
  '::1:7447',
  '/ip4/127.0.0.1/tcp/1',
  7447,
])('%s is no place to look', (via) => expect(startNode({ via: [via] })).rejects.toThrow('is not HOST:PORT'))
