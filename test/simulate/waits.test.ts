// Whom a wait counts, whom it lets go, and when it fails. Members that do not listen reach each other through the owner.
import { expect, onTestFinished, test, vi } from 'vitest'
import { costOfVersion, stepsAroundLeavers, totalOf } from '../../scripts/simulate/crowd.js'
import { NoticeSync } from '../../src/node/mesh/notice-sync.js'
import { inWorld, isolate } from './story.js'

const FAR = { listens: false, latencyMs: 10 }
const WAIT = { wait: true, timeout: 60_000 }

/** A hub that follows another model, and a writer behind it. */
const behindHub = (story) =>
  inWorld({}, async (tools) => {
    const { world, join } = tools
    const hub = await join('writer', { models: ['other'] })
    const writer = await join('writer', {}, FAR)
    const model = writer.node.model('m')
    let value = 0
    const outcome = async (call) => {
      const began = world.timeline.now
      const result = await call.then(
        ({ acks }) => ({ acks: acks.map(({ peer }) => peer).sort() }),
        ({ code, message, details }) => ({ code, message, laggards: details.laggards?.map(({ code }) => code) }),
      )
      return { ...result, seconds: Math.round((world.timeline.now - began) / 1000) }
    }
    const publish = (options = {}) => {
      const weights = new Map([['w', { dtype: 'F32', shape: [1], data: Float32Array.of(value++) }]])
      return outcome(model.publish(weights, { ...options, metadata: { tag: world.truth.willPublish(weights) } }))
    }
    const promote = (channel, options) => {
      world.truth.promoted.set(model.version.id, writer.peer)
      return outcome(model.promote(channel, options))
    }
    await story({ ...tools, hub, writer, publish, promote, follower: (options = {}) => join('reader', options, FAR) })
  })

/** From now on no notice is passed on. */
function withholdNotices() {
  const spy = vi.spyOn(NoticeSync.prototype, 'answerSync').mockReturnValue({ cursor: 0, degree: 1, changed: [] })
  onTestFinished(() => spy.mockRestore())
}

test('a follower that has just joined elsewhere is waited for', () =>
  behindHub(async ({ follower, publish }) => {
    await publish()
    const { peer } = await follower()
    expect(await publish(WAIT)).toMatchObject({ acks: [peer] })
  }))

test('a follower of which the writer has no notice is waited for', () =>
  behindHub(async ({ follower, publish, sleep }) => {
    await sleep(1)
    withholdNotices()
    await follower()
    expect(await publish({ ...WAIT, timeout: 3000 })).toMatchObject({
      code: 'timeout',
      message: expect.stringMatching(/not all members have answered/),
    })
  }))

test.each([
  ['a neighbour', { listens: true, latencyMs: 200 }],
  ['far', { ...FAR, latencyMs: 200 }],
])('a follower that is %s and has just resumed is waited for', (_, place) =>
  behindHub(async ({ join, publish, sleep }) => {
    const { node, peer } = await join('reader', {}, place)
    await sleep(10)
    await publish(WAIT)
    await node.model('m').hold()
    await publish()
    await sleep(10)
    await node.model('m').resume()
    expect(await publish(WAIT)).toMatchObject({ acks: [peer] })
  }),
)

test('a follower that has just been held is passed over', () =>
  behindHub(async ({ follower, publish }) => {
    const [held, { peer }] = [await follower(), await follower()]
    await publish(WAIT)
    await held.node.model('m').hold()
    expect(await publish(WAIT)).toEqual({ acks: [peer], seconds: 0 })
  }))

test('a publish needs no ack while no member follows the head', () =>
  behindHub(async ({ follower, publish }) => {
    expect(await publish(WAIT)).toEqual({ acks: [], seconds: 0 })
    await follower({ channel: 'stable' })
    expect(await publish(WAIT)).toEqual({ acks: [], seconds: 0 })
  }))

test.each([
  ['stopped', (member) => member.stop(), 'unreachable'],
  ['been killed', (member) => member.crash('kill'), 'unreachable'],
  ['been held', (member) => member.node.model('m').hold(), 'pending'],
])('a wait fails when the only follower has %s', (_, act, cause) =>
  behindHub(async ({ follower, publish, sleep }) => {
    const member = await follower()
    await publish(WAIT)
    await act(member)
    await sleep(10)
    expect(await publish(WAIT)).toMatchObject({ code: 'not_serving', laggards: [cause] })
  }),
)

test('the only follower is waited for if it is back soon after it was killed', () =>
  behindHub(async ({ follower, publish, sleep }) => {
    const member = await follower()
    await publish(WAIT)
    member.crash('kill')
    await sleep(10)
    const waiting = publish(WAIT)
    await sleep(5)
    await member.start()
    expect(await waiting).toMatchObject({ acks: [member.peer] })
  }))

test('a promotion to a channel that nobody serves fails at once', () =>
  behindHub(async ({ follower, publish, promote }) => {
    const { peer } = await follower({ channel: 'stable' })
    await publish()
    expect(await promote('stabel', WAIT)).toMatchObject({ code: 'not_serving', laggards: [], seconds: 0 })
    expect(await promote('stable', WAIT)).toMatchObject({ acks: [peer] })
  }))

test.each([
  ['all', WAIT],
  ['a name', { waitFor: ['gpu'], timeout: 60_000 }],
])('a wait for %s lets go of a follower that says goodbye, but not of one that is killed', (_, options) =>
  behindHub(async ({ follower, publish, sleep }) => {
    const [leaver, killed, { peer }] = await Promise.all([0, 1, 2].map(() => follower({ name: 'gpu' })))
    await publish(options)
    for (const [member, end, outcome] of [
      [leaver, () => leaver.stop(), { acks: [killed.peer, peer].sort(), seconds: 2 }],
      [killed, () => killed.crash('kill'), { code: 'timeout', laggards: ['unreachable'] }],
    ]) {
      member.node.model('m').attach()
      const waiting = publish(options)
      await sleep(2)
      await end()
      expect(await waiting).toMatchObject(outcome)
    }
  }),
)

test('a name is waited for before anybody has it', () =>
  behindHub(async ({ follower, publish, sleep }) => {
    const waiting = publish({ waitFor: ['worker-0'] })
    await sleep(3)
    const { peer } = await follower({ name: 'worker-0' })
    expect(await waiting).toMatchObject({ acks: [peer] })
    const laggards = ['not_a_member']
    expect(await publish({ waitFor: ['worker-0', 'worker-1'], timeout: 2000 })).toMatchObject({
      code: 'timeout',
      laggards,
    })
  }))

test('a wait outlasts the member that its answers came through', () =>
  behindHub(async ({ hub, follower, publish, sleep }) => {
    const member = await follower()
    await publish(WAIT)
    const client = member.node.model('m').attach()
    const waiting = publish(WAIT)
    await sleep(1)
    hub.crash('kill')
    client.close()
    await hub.start()
    const { acks, seconds } = await waiting
    expect([acks, seconds < 10]).toEqual([[member.peer], true])
  }))

test('a head crosses a member that does not follow it, though its author has left', () =>
  behindHub(async ({ writer, follower, publish, sleep, statusOf }) => {
    await Promise.all(Array.from({ length: 20 }, () => follower({ models: ['other'] })))
    await follower()
    await sleep(22)
    await publish(WAIT)
    await writer.stop()
    const late = await follower()
    await sleep(6)
    expect(statusOf(late).seq).toBe(1)
  }))

test('a survey shows where the members that are no neighbours stand now', () =>
  behindHub(async ({ writer, follower, publish, sleep }) => {
    const { peer } = await follower()
    await sleep(1)
    await publish()
    await sleep(1)
    const { peers } = await writer.node.survey()
    expect(peers.find((each) => each.peer === peer)).toMatchObject({
      connected: false,
      models: { m: { seq: 1, lag: 0 } },
    })
  }))

test('a version costs a node about the same in a mesh of four times the size', async () => {
  const [small, large] = [await costOfVersion(15, true), await costOfVersion(60, true)]
  const mean = ({ sent, deltaBytes }) => sent.reduce((sum, each) => sum + totalOf(each), 0) / sent.length - deltaBytes
  expect([small.acks, large.acks]).toEqual([14, 59])
  expect(mean(large)).toBeLessThan(Math.min(30_000, 1.5 * mean(small)))
  expect(large.tailMs).toBeLessThan(1000)
})

test('members that have left do not slow a waited step', async () => {
  const { beforeMs, afterMs } = await stepsAroundLeavers(50, true)
  expect(afterMs).toBeLessThan(1.05 * beforeMs)
})

test.each(['writer', 'follower'])(
  'a client of the %s that holds a deleted version is not taken to have its successor',
  (place) =>
    inWorld({}, async ({ world, join, publish, sleep }) => {
      const [owner, other] = [await join('writer'), await join('writer')]
      world.truth.mayBeDeleted.add('m')
      await publish(owner, { wait: true })
      isolate(world, owner, [other])
      await other.node.model('m').delete()
      for (let step = 0; step < 3; step++) await publish(owner)
      const model = owner.node.model('m')
      const [stuck, lagging] = [model.attach(), model.attach()]
      stuck.holds(model.version)
      world.network.mend()
      await sleep(10)
      const writer = place === 'writer' ? owner : other
      const waiting = publish(writer, WAIT)
      await sleep(1)
      lagging.holds(model.version)
      expect(await publish(writer)).toMatchObject({ seq: 3 })
      expect(await Promise.race([waiting, sleep(5)])).toBeUndefined()
      stuck.holds(model.version)
      expect(await waiting).toMatchObject({ seq: 2 })
    }),
)
