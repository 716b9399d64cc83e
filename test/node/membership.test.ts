import { copyFileSync, statSync } from 'node:fs'
import { join } from 'node:path'
import { generateKeyPair } from '@libp2p/crypto/keys'
import { peerIdFromPrivateKey } from '@libp2p/peer-id'
import { multiaddr } from '@multiformats/multiaddr'
import { describe, expect, onTestFinished, test, vi } from 'vitest'
import { MESSAGE_TYPES } from '../../src/framing/frames.js'
import { Files } from '../../src/history/folder/files.js'
import { diskVolume } from '../../src/history/folder/volume.js'
import { idOf, Signer } from '../../src/history/records/record.js'
import { createNode } from '../../src/index.js'
import { describeTicket, parseTicket, redeem } from '../../src/node/members/tickets.js'
import { bitsOf, joinNode, liveBits, nextEvent, randomModel, scratchDir, startNode } from '../support/nodes.js'
import { frame, message, rawPeer } from '../support/raw-peer.js'
import { cardBody } from '../support/records.js'

const SOON = { timeout: 60_000 }
const knows = (node, peer) => node.status().peers.some((member) => member.peer === peer)

/** A raw peer with a key, that greets the node as a member would. */
async function greeter(node, credentialFor = async () => null, roster = null) {
  const privateKey = await generateKeyPair('Ed25519')
  const raw = await rawPeer({ privateKey })
  const signer = new Signer(privateKey, node.mesh)
  const credential = await credentialFor(raw.peer)
  const card = await signer.sign(cardBody({ credential }))
  const channel = await raw.open(node)
  channel.stream.send(message(MESSAGE_TYPES.hello, { card, roster, degree: 0, format: 2 }))
  return { ...raw, ...channel, signer, credential }
}

describe('a stranger', () => {
  test('is refused every frame, and learns no model name', async () => {
    const node = await startNode()
    await node.model('secret-model').publish(randomModel())
    const { stream, reply } = await (await rawPeer()).open(node)
    for (const type of [7, ...Object.values(MESSAGE_TYPES)]) {
      stream.send(message(type, { since: 0, model: 'secret-model', card: null, roster: null, degree: 0, format: 2 }))
      const { type: replyType, payload } = await reply()
      expect([replyType, JSON.parse(payload).code]).toEqual([7, 'not_a_member'])
      expect(payload.toString()).not.toContain('secret')
    }
  })

  test('may not send a large greeting', async () => {
    const node = await startNode()
    const stranger = await rawPeer()
    const { stream, ack } = await stranger.open(node)
    stream.send(frame(MESSAGE_TYPES.hello, Buffer.alloc(4), 2 ** 20))
    expect((await ack()).code).toBe('too_large')
  })

  test('has a bounded share of connections, which leaves room for a joiner', async () => {
    const node = await startNode()
    const stranger = await rawPeer()
    const connections = []
    while (connections.length < 40)
      connections.push(await stranger.libp2p.dial(multiaddr(node.addresses[0]), { force: true }))
    await expect.poll(() => connections.filter(({ status }) => status === 'open').length, SOON).toBeLessThanOrEqual(32)
    expect((await joinNode(node)).mesh).toBe(node.peer)
  })

  test("is not let in by another's credential, or by a grant that it has altered", async () => {
    const node = await startNode()
    const ticket = parseTicket(await node.invite())
    expect((await (await greeter(node, () => redeem(ticket, node.peer, Date.now()))).ack()).code).toBe('bad_record')
    const promoted = { ...ticket, grant: { ...ticket.grant, role: 'writer' } }
    expect((await (await greeter(node, (peer) => redeem(promoted, peer, Date.now()))).ack()).code).toBe('bad_signature')
  })
})

describe('a ticket', () => {
  test('that is empty, cut short or of another mesh is refused without being repeated', async () => {
    const [owner, other] = [await startNode(), await startNode()]
    const ticket = await owner.invite()
    for (const join of ['', 'hello', ticket.slice(0, 200)]) {
      await expect(createNode({ join })).rejects.toMatchObject({
        code: 'bad_ticket',
        message: expect.not.stringContaining(ticket.slice(4, 30)),
      })
    }
    const dir = scratchDir()
    await (await startNode({ dir, join: `"${ticket.replace(/.{70}/g, '$&\r\n')}"\n` })).stop()
    expect(statSync(join(dir, 'key')).mode & 0o777).toBe(0o600)
    await expect(createNode({ dir, join: await other.invite() })).rejects.toMatchObject({ code: 'wrong_mesh' })
    expect((await startNode({ dir, join: ticket })).mesh).toBe(owner.peer)
  })

  test('admits nobody after its date, though those who joined in time stay', async () => {
    const owner = await startNode()
    const ticket = await owner.invite({ expires: 60_000 })
    const dir = scratchDir()
    await (await startNode({ dir, join: ticket })).stop()
    onTestFinished(() => vi.restoreAllMocks())
    const now = Date.now.bind(Date)
    const expire = () => vi.spyOn(Date, 'now').mockImplementation(() => now() + 120_000)
    const backdated = await greeter(owner, (peer) => redeem(parseTicket(ticket), peer, Date.now()).finally(expire))
    expect((await backdated.ack()).code).toBe('ticket_expired')
    await expect(createNode({ join: ticket })).rejects.toMatchObject({ code: 'ticket_expired' })
    await owner.model('m').publish(randomModel())
    expect((await (await startNode({ dir, join: ticket })).model('m').waitFor(1)).seq).toBe(1)
  })

  test('serves a fleet while the owner is away', async () => {
    const owner = await startNode()
    const anchor = await joinNode(owner, 'writer')
    const ticket = await owner.invite()
    await owner.stop()
    await anchor.model('m').publish(randomModel())
    for (const node of await Promise.all([1, 2, 3].map(() => startNode({ join: ticket }))))
      await node.model('m').waitFor(1)
    await expect(anchor.invite()).rejects.toMatchObject({ code: 'forbidden' })
  })

  test('leaves no trace of bearers that have long been absent', async () => {
    const owner = await startNode()
    const passing = await joinNode(owner)
    const lasting = await joinNode(owner, 'reader', { dir: scratchDir() })
    await Promise.all([passing.stop(), lasting.stop()])
    await expect.poll(() => owner.status().peers.some(({ online }) => online), SOON).toBe(false)
    const now = performance.now.bind(performance)
    const clock = vi.spyOn(performance, 'now').mockImplementation(() => now() + 2 * 86_400_000)
    onTestFinished(() => clock.mockRestore())
    await expect.poll(() => knows(owner, passing.peer), SOON).toBe(false)
    expect(knows(owner, lasting.peer)).toBe(true)
    clock.mockImplementation(() => now() + 8 * 86_400_000)
    await expect.poll(() => knows(owner, lasting.peer), SOON).toBe(false)
  })

  test('with nobody at its addresses fails in time, and leaves the folder free to join later', async () => {
    const owner = await startNode()
    const ticket = await owner.invite()
    await owner.stop()
    const dir = scratchDir()
    await expect(createNode({ dir, join: ticket, joinTimeout: 300 })).rejects.toMatchObject({ code: 'unreachable' })
    const other = await startNode()
    expect((await joinNode(other, 'reader', { dir })).mesh).toBe(other.peer)
  })

  test('is not needed by a peer that was allowed by id', async () => {
    const owner = await startNode()
    const privateKey = await generateKeyPair('Ed25519')
    await expect(createNode({ privateKey, join: owner.addresses[0] })).rejects.toMatchObject({ code: 'not_a_member' })
    await owner.allow(peerIdFromPrivateKey(privateKey), { role: 'writer' })
    const writer = await startNode({ privateKey, join: owner.addresses[0] })
    expect((await writer.model('m').publish(randomModel(), { wait: true })).acks).toHaveLength(1)
  })
})

test('the owner comes back from a backup of four files', async () => {
  const [dir, backup] = [scratchDir(), scratchDir()]
  const owner = await startNode({ dir })
  const member = await joinNode(owner)
  await owner.allow(member.peer, 'writer')
  await owner.model('m').publish(randomModel(), { wait: true })
  await owner.stop()
  for (const name of ['format', 'key', 'membership', 'rules']) copyFileSync(join(dir, name), join(backup, name))
  const restored = await startNode({ dir: backup, join: member.addresses[0] })
  await restored.model('m').waitFor(1)
  expect((await joinNode(restored)).mesh).toBe(owner.peer)
})

describe('revoking', () => {
  test('a ticket spreads, closes connections, and turns later bearers away', async () => {
    const owner = await startNode()
    const other = await joinNode(owner)
    const ticket = await owner.invite()
    const bearer = await startNode({ join: ticket })
    await expect.poll(() => knows(other, bearer.peer), SOON).toBe(true)
    await owner.revoke(describeTicket(ticket).id)
    await expect.poll(() => knows(other, bearer.peer), SOON).toBe(false)
    await expect.poll(() => bearer.status().problems.map(({ code }) => code), SOON).toContain('revoked')
    await owner.model('m').publish(randomModel(), { wait: true })
    expect(bearer.model('m').version).toBeUndefined()
    await expect(createNode({ join: ticket })).rejects.toMatchObject({ code: 'revoked' })
  })

  test('holds after a restart, and against an older roster', async () => {
    const dir = scratchDir()
    const owner = await startNode({ dir })
    let older
    const allowThenRevoke = async (peer) => {
      await owner.allow(peer, 'writer')
      older = (await new Files(diskVolume(dir), true).readSealed('rules'))[0]
      await owner.revoke(peer)
      return null
    }
    const { signer, open } = await greeter(owner, allowThenRevoke)
    await owner.stop()
    const { stream, ack } = await open(await startNode({ dir }))
    const card = await signer.sign(cardBody({ counter: 2 }))
    stream.send(message(MESSAGE_TYPES.hello, { card, roster: older, degree: 0, format: 2 }))
    expect((await ack()).code).toBe('revoked')
  })

  test("keeps a writer's earlier history good for a new joiner", async () => {
    const owner = await startNode()
    const writer = await joinNode(owner, 'writer')
    for (let seq = 1; seq <= 5; seq++) await writer.model('m').publish(randomModel(100_000, seq), { wait: true })
    await owner.revoke(writer.peer)
    const late = (await joinNode(owner)).model('m')
    expect(await late.waitFor(5)).toMatchObject({ author: writer.peer })
    expect(await liveBits(late)).toEqual(bitsOf(randomModel(100_000, 5)))
  })

  test('undoes what the writer published beyond the head that the owner named', async () => {
    const dir = scratchDir()
    const owner = await startNode({ dir })
    const writer = await joinNode(owner, 'writer')
    const readerDir = scratchDir()
    const reader = await joinNode(owner, 'reader', { dir: readerDir })
    const kept = await writer.model('m').publish(randomModel(1000, 1), { waitFor: 2 })
    await owner.stop()
    await writer.model('m').publish(randomModel(1000, 2), { waitFor: [reader.peer] })
    await Promise.all([writer.stop(), reader.stop()])
    const back = await startNode({ dir })
    await back.revoke(writer.peer)
    const misled = (await joinNode(back, 'reader', { dir: readerDir })).model('m')
    await expect.poll(() => misled.version.id, SOON).toBe(kept.id)
    expect(await liveBits(misled)).toEqual(bitsOf(randomModel(1000, 1)))
    expect(back.model('m').version.id).toBe(kept.id)
  })
})

describe('a version that a member announces', () => {
  test.each([
    ['forbidden', 'reader', (version) => version],
    ['bad_signature', 'writer', (version) => ({ ...version, time: 2 })],
  ])('is refused as %s', async (code, role, alter) => {
    const node = await startNode()
    const ticket = parseTicket(await node.invite({ role }))
    const { signer, credential, stream, reply } = await greeter(node, (peer) => redeem(ticket, peer, Date.now()))
    await reply()
    const body = {
      type: 'version',
      base: null,
      after: 0,
      model: 'm',
      seq: 1,
      parent: null,
      kind: 'publish',
      step: null,
      time: 1,
      metadata: {},
    }
    const content = {
      layout: { hash: '0'.repeat(64), size: 2 },
      modelBytes: 0,
      checksum: '0'.repeat(16),
      pieces: [],
      files: [],
    }
    const nothing = { extraBytes: 0, delta: null, push: null, restores: null, merge: null }
    const version = alter(await signer.sign({ ...body, ...content, ...nothing, credential }))
    const position = {
      model: 'm',
      head: { seq: 1, id: idOf(version) },
      applied: null,
      bytes: 0,
      held: false,
      promotion: 0,
      after: 0,
      snapshot: 0,
      problem: null,
    }
    const refused = nextEvent(node, 'problem', (problem) => problem.model === 'm')
    stream.send(message(MESSAGE_TYPES.head, { counter: 5, position, version }))
    expect((await refused).code).toBe(code)
    // Nor does a head that cannot be had keep a writer waiting.
    expect(await node.model('m').publish(randomModel())).toMatchObject({ seq: 1, author: node.peer })
  })
})
