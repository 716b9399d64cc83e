// A publish that succeeds is not ignored.
import { expect, test, vi } from 'vitest'
import { KILL } from '../../scripts/simulate/machine/disk.js'
import { Presence } from '../../src/node/mesh/presence.js'
import { Announcer } from '../../src/node/publish/announcer.js'
import { inWorld, isolate } from './story.js'

async function restoreFromKeyBackup(owner) {
  await owner.stop()
  const kept = ['format', 'key', 'membership', 'rules']
  owner.machine.replaceDisk(new Map([...owner.machine.disk.image(KILL)].filter(([path]) => kept.includes(path))))
  owner.acked.clear()
}

test('an owner that is restored from a backup of its key catches up before it publishes', () =>
  inWorld({}, async ({ join, publish, sleep }) => {
    const [owner, reader] = [await join('writer'), await join('reader')]
    for (let step = 0; step < 5; step++) await publish(owner, { wait: true })
    await restoreFromKeyBackup(owner)
    await sleep(100)
    await owner.start()
    expect(await publish(owner, { wait: true })).toMatchObject({ seq: 6, acks: [{ peer: reader.peer }] })
  }))

test('one that hears from nobody refuses, until it is told to expect no version, and is told when that loses', () =>
  inWorld({}, async ({ world, join, publish, sleep, statusOf }) => {
    const [owner, reader] = [await join('writer'), await join('reader')]
    for (let step = 0; step < 5; step++) await publish(owner, { wait: true })
    await reader.stop()
    for (const restart of [() => restoreFromKeyBackup(owner), () => owner.stop()]) {
      await restart()
      await owner.start()
      expect(await publish(owner)).toBeUndefined()
      expect(world.journal.lines.at(-1)).toMatch(/unreachable: .*--expect 0/)
    }
    const { seq, id } = await publish(owner, { expect: 0 })
    await reader.start()
    await sleep(30)
    expect(await publish(owner, { wait: true })).toMatchObject({ seq: 6, superseded: [{ seq, id }] })
    expect(await publish(owner, { wait: true })).toMatchObject({ superseded: [] })
    expect(statusOf(owner).superseded).toEqual([{ seq: 1, id }])
    expect(owner.node.status().problems).toContainEqual(expect.objectContaining({ code: 'head_moved', model: 'm' }))
  }))

test('a lone owner publishes at once, after a restart too', () =>
  inWorld({}, async ({ world, join, publish }) => {
    const owner = await join('writer')
    owner.crash('losePower')
    await owner.start()
    expect(await publish(owner)).toMatchObject({ seq: 1 })
    expect(world.timeline.now).toBeLessThan(1000)
  }))

test.each(['online', 'gone again'])('a writer builds on a head that it cannot fetch, whose holder is %s', (holder) =>
  inWorld({ bytes: 20_000, density: 1 }, async ({ join, publish, sleep, statusOf }) => {
    const [owner, spare, tight] = [
      await join('writer'),
      await join('writer'),
      await join('reader', { maxDisk: 300_000 }),
    ]
    await publish(owner, { wait: true })
    await spare.stop()
    for (let step = 0; step < 27; step++) await publish(owner, { waitFor: [tight.peer] })
    await owner.stop()
    await spare.start()
    await sleep(30)
    expect(statusOf(spare).problem.message).toContain('publish a new one')
    if (holder !== 'online') await tight.stop()
    expect(await publish(spare, { expect: 1 })).toBeUndefined()
    const bias = { dtype: 'F32', shape: [16], data: new Float32Array(16) }
    await expect(spare.node.model('m').publish({ bias }, { partial: true })).rejects.toThrow('weights of version 28')
    const { seq, id } = await publish(spare)
    await tight.start()
    await sleep(30)
    expect([seq, statusOf(tight).id]).toEqual([29, id])
  }),
)

test('members agree when a former writer has a version between two of its cut-offs', () =>
  inWorld({}, async ({ world, join, publish, sleep, statusOf }) => {
    const [owner, former, reader] = [await join('writer'), await join('writer'), await join('reader')]
    await publish(former, { wait: true })
    const backup = owner.machine.disk.image(KILL)
    await reader.stop()
    await publish(former, { waitFor: [owner.peer] })
    await former.stop()
    await publish(owner)
    former.hasOtherRole = true
    await owner.node.allow(former.peer, 'reader')
    const rules = owner.machine.disk.image(KILL).get('rules')
    await owner.stop()
    owner.machine.replaceDisk(new Map([...backup, ['rules', rules]]))
    owner.acked.clear()
    await Promise.all([owner.start(), reader.start()])
    await sleep(60)
    await former.start()
    await sleep(60)
    expect(world.members.map((member) => statusOf(member))).toMatchObject(Array(3).fill({ seq: 1, problem: null }))
  }))

test('a store with no room for two branches changes to the one that has won', () =>
  inWorld({ bytes: 20_000, density: 1 }, async ({ world, join, publish, sleep, statusOf }) => {
    const [owner, tight] = [await join('writer'), await join('writer', { maxDisk: 300_000 })]
    await publish(owner, { wait: true })
    isolate(world, tight, [owner])
    for (let step = 0; step < 11; step++) await publish(tight)
    for (let step = 0; step < 12; step++) await publish(owner)
    world.network.mend()
    await sleep(60)
    expect(statusOf(tight)).toMatchObject({ id: statusOf(owner).id, problem: null })
  }))

test('a publish waits for the memory of a fetch that is being tried again', () =>
  inWorld({ bytes: 200_000, density: 1 }, async ({ world, join, publish, sleep }) => {
    const [owner, other] = [await join('writer', { maxMemory: 500_000 }), await join('writer', {}, { bytesPerMs: 100 })]
    await publish(owner, { wait: true })
    await owner.stop()
    for (let step = 0; step < 6; step++) await publish(other)
    await owner.start()
    owner.machine.errors.write = 1
    await world.until(() => (owner.node.status().models.m.problem ? [] : ['no failure']), 60_000)
    owner.machine.errors.write = 0
    await world.until(() => (owner.node.status().memory.used > 300_000 ? [] : ['no second try']), 60_000)
    await sleep(0.01)
    expect(await publish(owner)).toMatchObject({ seq: 8 })
  }))

test('a restored owner builds on what lies below a head that it refuses', () =>
  inWorld({}, async ({ world, join, publish, sleep, statusOf }) => {
    const [owner, former] = [await join('writer'), await join('writer')]
    for (let step = 0; step < 2; step++) await publish(owner, { wait: true })
    await restoreFromKeyBackup(owner)
    await publish(former)
    await former.stop()
    await owner.start()
    former.hasOtherRole = true
    await owner.node.allow(former.peer, 'reader')
    await Promise.all([former.start(), sleep(1)])
    const { id } = await publish(owner)
    await sleep(30)
    expect(world.members.map(statusOf)).toMatchObject(Array(2).fill({ id, problem: null }))
  }))

test('a writer with no version remembers a head whose holder left before it was fetched', () =>
  inWorld({ bytes: 200_000 }, async ({ join, publish, sleep }) => {
    const [owner, spare] = [await join('writer', { maxUploadRate: 20_000 }), await join('writer')]
    await publish(owner)
    await sleep(1)
    await owner.stop()
    await sleep(100)
    expect(await publish(spare)).toMatchObject({ seq: 2 })
  }))

test('a former writer says so if it alone has its version, which joiners refuse', () =>
  inWorld({}, async ({ world, join, publish, sleep, statusOf }) => {
    const [owner, former] = [await join('writer', { models: ['other'] }), await join('writer')]
    // The status shows a model that was once deleted like any other.
    world.truth.mayBeDeleted.add('m')
    await publish(former)
    await former.node.model('m').delete()
    await publish(former)
    former.hasOtherRole = true
    await owner.node.allow(former.peer, 'reader')
    const joiner = await join('reader')
    await sleep(20)
    expect([former, joiner].map((member) => statusOf(member).problem?.code)).toEqual(['revoked', 'revoked'])
    await publish(await join('writer'))
    await sleep(20)
    expect([former, joiner].map(statusOf)).toMatchObject(Array(2).fill({ ready: true, problem: null }))
  }))

test('a former writer says that its version is cut off, also while it fails to fetch the one before', () =>
  inWorld({}, async ({ world, users, join, publish, sleep, statusOf }) => {
    const [owner, former] = [await join('writer'), await join('writer')]
    await publish(former)
    await sleep(1)
    for (const [path] of owner.machine.disk.image(KILL)) {
      if (!path.startsWith('pieces/')) continue
      owner.flipped.add(path)
      owner.machine.disk.flipBit(path, 0.5)
    }
    await owner.stop()
    users.trainers[0].changeLayout()
    await publish(former)
    await former.node.gc({ target: 0 })
    isolate(world, former, [owner])
    await owner.start()
    former.hasOtherRole = true
    await owner.node.allow(former.peer, 'reader')
    world.network.mend()
    await sleep(120)
    expect(statusOf(former)).toMatchObject({ seq: 2, problem: { code: 'revoked' } })
  }))

test('a writer does not build below a head that the owner is about to name as a cut-off', () =>
  inWorld({}, async ({ join, publish, sleep, statusOf }) => {
    const [owner, former, reader] = [await join('writer'), await join('writer'), await join('reader')]
    for (let step = 0; step < 3; step++) await publish(former, { wait: true })
    await Promise.all([former.stop(), reader.stop()])
    await restoreFromKeyBackup(owner)
    await owner.start()
    former.hasOtherRole = true
    await owner.node.allow(former.peer, 'reader')
    await Promise.all([former.start(), reader.start()])
    const { seq, id } = await publish(owner)
    await sleep(30)
    expect([seq, statusOf(reader).id]).toEqual([4, id])
  }))

test('a publish waits for the memory that a client holds while it reads an earlier version', () =>
  inWorld({ bytes: 200_000, density: 1 }, async ({ join, publish, sleep }) => {
    const owner = await join('writer', { maxMemory: 500_000 })
    const model = owner.node.model('m')
    await publish(owner)
    const [client, open] = [model.attach(), await model.open()]
    await publish(owner)
    const publishing = publish(owner)
    await sleep(1)
    open.release()
    client.holds(model.version)
    expect(await publishing).toMatchObject({ seq: 3 })
  }))

test('a restored owner builds on a head that it has heard of from a member that it then revoked', () =>
  inWorld({ bytes: 200_000, density: 1 }, async ({ world, join, publish, sleep }) => {
    const [owner, reader] = [await join('writer'), await join('reader', { maxUploadRate: 10_000 })]
    await publish(owner, { wait: true })
    await restoreFromKeyBackup(owner)
    await owner.start()
    await world.until(() => (owner.node.status().models.m?.transfer ? [] : ['no fetch']), 60_000)
    await owner.node.revoke(reader.peer)
    await sleep(5)
    expect(await publish(owner)).toMatchObject({ seq: 2 })
  }))

test('a writer with no history asks its neighbours for a head that they have yet to announce', () =>
  inWorld({}, async ({ join, publish, sleep }) => {
    const owner = await join('writer')
    await sleep(1)
    const late = vi.spyOn(Announcer.prototype, 'tellAgain').mockImplementation(() => {})
    const unreported = vi.spyOn(Presence.prototype, 'report').mockResolvedValue()
    await publish(owner)
    const writer = await join('writer')
    const published = await publish(writer)
    for (const mock of [late, unreported]) mock.mockRestore()
    expect(published).toMatchObject({ seq: 2 })
  }))
