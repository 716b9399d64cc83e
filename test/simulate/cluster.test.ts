// Meshes with no owner online, and members that come and go, over minutes of their time.
import { expect, test } from 'vitest'
import { footprintAroundPassers } from '../../scripts/simulate/crowd.js'
import { plainMember } from '../../scripts/simulate/plan.js'
import { HOST } from '../../scripts/simulate/world.js'
import { inWorld, isolate } from './story.js'

const EPHEMERAL = { ephemeral: true }
const listedBy = ({ node }) => node.status().peers.map(({ peer }) => peer)
const codesOf = ({ node }) => node.status().problems.map(({ code }) => code)

/** A mesh from `init`. The name has the addresses of the members that are put in `listed`. */
const inCluster = (story) =>
  inWorld({}, async (tools) => {
    const listed = []
    await tools.world.init(plainMember('writer'))
    tools.world.network.names.set(HOST, () => listed.map(({ machine }) => machine.port.ip))
    await story({ ...tools, listed })
  })

async function startWith(world, ticket, plan) {
  const member = Object.assign(world.add(plan), { ticket })
  await member.start()
  return member
}

test('a lone writer publishes only if it expects no version, and parts that formed apart become one', () =>
  inCluster(async ({ listed, join, publish, sleep, statusOf }) => {
    const writer = await join('writer')
    expect([await publish(writer), writer.lastError]).toEqual([undefined, 'unreachable'])
    expect(codesOf(writer)).toEqual(['unreachable', 'unreachable'])
    expect(await publish(writer, { expect: 0 })).toMatchObject({ seq: 1 })
    await writer.stop()
    listed.push(await join('reader'))
    const apart = await join('reader')
    listed[0] = writer
    await writer.start()
    await sleep(30)
    expect(statusOf(apart).seq).toBe(1)
  }))

test('a writer that has lost its disk builds on the head, though a member with nothing answers first', () =>
  inCluster(async ({ world, listed, join, publish }) => {
    const holder = await join('reader', {}, { latencyMs: 400 })
    listed.push(holder)
    const old = await join('writer', EPHEMERAL)
    await publish(old)
    await publish(old, { wait: true })
    old.crash('losePower')
    listed.pop()
    const empty = await join('reader')
    isolate(world, empty, [holder])
    listed.push(holder, old, empty)
    expect(await publish(await join('writer', EPHEMERAL))).toMatchObject({ seq: 3 })
  }))

test('an owner from init does not take itself for the only member', () =>
  inCluster(async ({ world: { owner }, publish }) => {
    Object.assign(owner.plan.options, { via: [] })
    owner.isHeldBack = false
    await owner.start()
    expect([await publish(owner), owner.lastError]).toEqual([undefined, 'unreachable'])
  }))

test('an address does not vouch for the expired ticket of whoever is there', () =>
  inWorld({}, async ({ world, join, sleep }) => {
    const owner = await join('writer')
    const late = world.add(plainMember('writer', { options: { via: ['10.9.9.9:1'] } }))
    late.ticket = await owner.node.invite({ role: 'writer', expires: 10_000 })
    const fresh = await owner.node.invite()
    await owner.stop()
    await late.start()
    await sleep(20)
    const node = await startWith(
      world,
      fresh,
      plainMember('reader', { options: { via: [`${late.machine.port.ip}:7447`] } }),
    )
    await sleep(30)
    expect(node.node.status()).toMatchObject({ peers: [], shutOut: null, alone: { code: 'ticket_expired' } })
    expect(late.node.status().shutOut).toMatchObject({ code: 'ticket_expired' })
  }))

test('a ticket that is made after a revocation keeps the revoked out, with nobody else left to say so', () =>
  inCluster(async ({ world, listed, join, sleep }) => {
    const { owner, tickets } = world
    owner.isHeldBack = false
    await owner.start()
    await owner.node.revoke(tickets.writer)
    tickets.reader = await owner.node.invite()
    await owner.stop()
    const reader = await join('reader')
    listed.push(reader)
    const thief = await join('writer')
    await sleep(10)
    expect([thief.lastError, listedBy(reader)]).toEqual(['revoked', []])
  }))

test('an ephemeral member goes at its goodbye, or minutes after it vanishes, and what it signed stays good', () =>
  inWorld({}, async ({ join, publish, sleep, statusOf }) => {
    const [owner, far] = [await join('writer'), await join('reader', {}, { listens: false })]
    const [writer, killed] = [await join('writer', EPHEMERAL, { listens: false }), await join('reader', EPHEMERAL)]
    await publish(writer)
    await writer.node.model('m').promote('stable')
    const { id } = await publish(writer, { wait: true })
    await writer.stop()
    expect([listedBy(owner), listedBy(far)]).toEqual(
      [owner, far].map((each) => [each === far ? owner.peer : far.peer, killed.peer]),
    )
    killed.crash('losePower')
    await sleep(280)
    expect(listedBy(owner)).toContain(killed.peer)
    await sleep(60)
    expect([listedBy(owner), listedBy(far)]).toEqual([[far.peer], [owner.peer]])
    const newcomer = await join('reader')
    await sleep(2)
    expect(statusOf(newcomer)).toMatchObject({ id, channels: { stable: { seq: 1 } } })
    await writer.start()
    await sleep(2)
    expect(await publish(owner, { wait: true }).then(({ acks }) => acks.map(({ peer }) => peer))).toContain(writer.peer)
  }))

test('a wait does not succeed because a follower has been forgotten', () =>
  inWorld({}, async ({ world, join, publish, sleep }) => {
    const [owner, other, follower] = [
      await join('writer'),
      await join('reader', EPHEMERAL),
      await join('reader', EPHEMERAL),
    ]
    follower.crash('losePower')
    expect([await publish(owner, { wait: true, timeout: 400_000 }), owner.lastError]).toEqual([undefined, 'timeout'])
    expect(listedBy(owner)).toEqual([other.peer])
    await owner.node.forget({ offline: 0 })

    // The last one is cut off for so long that each forgets the other.
    isolate(world, other, [owner])
    await sleep(400)
    expect(listedBy(owner)).toEqual([])
    expect([await publish(owner, { wait: true }), owner.lastError]).toEqual([undefined, 'not_serving'])
    world.network.mend()
    await sleep(30)
    expect(await publish(owner, { wait: true })).toMatchObject({ acks: [{ peer: other.peer }] })
  }))

test('a wait fails if its only follower says goodbye, though that one is forgotten at once', () =>
  inWorld({}, async ({ join, publish, sleep }) => {
    const [owner, follower] = [await join('writer'), await join('reader', EPHEMERAL, { sinks: ['m'], sinkMs: 5 })]
    follower.sinkFault = 'hangs'
    const waiting = publish(owner, { wait: true })
    await sleep(1)
    await follower.stop()
    expect([await waiting, owner.lastError]).toEqual([undefined, 'not_serving'])
  }))

test('ephemeral members that have forgotten each other in a long split meet again, past their ticket', () =>
  inWorld({}, async ({ world, join, sleep }) => {
    const owner = await join('writer')
    const ticket = await owner.node.invite({ expires: 10_000 })
    const plan = plainMember('reader', { options: EPHEMERAL })
    const [a, b] = [await startWith(world, ticket, plan), await startWith(world, ticket, plan)]
    await sleep(1)
    await owner.stop()
    isolate(world, a, [b])
    await sleep(400)
    expect(listedBy(a)).toEqual([owner.peer])
    world.network.mend()
    await sleep(60)
    expect(listedBy(a)).toEqual([owner.peer, b.peer])
  }))

test('what a writer forgets, a member that was away does not bring back, and one that runs again is back', () =>
  inWorld({}, async ({ join, sleep }) => {
    const [owner, writer] = [await join('writer'), await join('writer', {}, { listens: false })]
    const [old, away, recent] = [await join('reader', { name: 'old' }), await join('reader'), await join('reader')]
    await old.stop()
    await sleep(100)
    await Promise.all([away.stop(), recent.stop()])
    await expect(writer.node.forget(owner.peer)).rejects.toThrow('is the owner')
    await expect(owner.node.forget(writer.peer)).rejects.toThrow('is online')
    await expect(writer.node.forget('nobody')).rejects.toMatchObject({ code: 'not_found' })
    expect(await writer.node.forget({ offline: 60_000 })).toEqual([{ peer: old.peer, name: 'old' }])
    await writer.node.forget(recent.peer)
    await sleep(1)
    await Promise.all([owner.stop(), writer.stop()])
    await owner.start()
    await away.start()
    await sleep(10)
    expect([listedBy(owner), listedBy(away)]).toEqual([
      [writer.peer, away.peer],
      [owner.peer, writer.peer],
    ])
    await expect(away.node.forget(writer.peer)).rejects.toMatchObject({ code: 'forbidden' })
    old.machine.skew = -3_600_000
    await Promise.all([old.start(), writer.start()])
    await sleep(10)
    for (const member of [owner, writer, away]) expect(listedBy(member)).toContain(old.peer)
  }))

test('a writer hears the goodbye of one whose only neighbour can no longer pass it on', () =>
  inWorld({}, async ({ world, join, publish, sleep }) => {
    const [hub, writer] = [await join('writer'), await join('writer')]
    const leaver = world.add(plainMember('reader', { options: EPHEMERAL, listens: false }))
    isolate(world, leaver, [writer])
    leaver.ticket = await hub.node.invite()
    await leaver.start()
    await sleep(1.5)
    world.network.mend()
    isolate(world, leaver, [hub])
    expect(writer.node.status().peers[1]).toMatchObject({ online: true, connected: false })
    await leaver.stop()
    expect(await publish(writer, { wait: true, timeout: 40_000 })).toMatchObject({ acks: [{ peer: hub.peer }] })
  }))

test('ephemeral members that have come and gone leave nothing behind', async () => {
  const { before, after } = await footprintAroundPassers(10)
  expect(after).toMatchObject({ listed: before.listed, notices: before.notices, memory: before.memory })
  // Less than one card. The file `members` now says what each of the three serves.
  expect(Math.max(...after.disk.map((bytes, at) => bytes - before.disk[at]))).toBeLessThan(500)
  expect(after.stepMs).toBeLessThan(1.1 * before.stepMs)
})

test('a wait lets go of followers that stop together with all their neighbours', () =>
  inCluster(async ({ listed, join, publish, sleep }) => {
    const fleet = [await join('reader', EPHEMERAL)]
    listed.push(fleet[0])
    while (fleet.length < 24) fleet.push(await join('reader', EPHEMERAL))
    const writer = await join('writer', {}, { latencyMs: 100 })
    await sleep(10)
    expect((await publish(writer, { wait: true })).acks).toHaveLength(24)
    await Promise.all(fleet.slice(0, -1).map((member) => member.stop()))
    expect((await publish(writer, { wait: true, timeout: 20_000 }))?.acks).toHaveLength(1)
  }))
