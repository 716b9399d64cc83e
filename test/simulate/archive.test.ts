// An archive over minutes of its members' time, and with faults at exact moments.
import { expect, test } from 'vitest'
import { KILL } from '../../scripts/simulate/machine/disk.js'
import { plainMember } from '../../scripts/simulate/plan.js'
import { HOST } from '../../scripts/simulate/world.js'
import { inWorld, isolate } from './story.js'

const DENSE = { bytes: 300_000, density: 1 }
const archiveOf = ({ node }) => node.status().archive

/** A mesh from `init`, whose members all have the archive. The name has the addresses of those that run. */
const withArchive = (model, story) =>
  inWorld(model, async (tools) => {
    const { world, join, publish } = tools
    const bucket = world.addBucket()
    await world.init(plainMember('writer'))
    world.network.names.set(HOST, () =>
      world.members.flatMap(({ machine }) => (machine.process ? machine.port.ip : [])),
    )
    const writer = await join('writer')
    await publish(writer, { expect: 0 })
    const keys = (pattern) => [...bucket.objects.keys()].filter((key) => pattern.test(key))
    const bytes = () => [...bucket.objects.values()].reduce((sum, object) => sum + object.bytes.length, 0)
    await story({ ...tools, bucket, writer, keys, bytes })
  })

test.each([
  ['an outage', (bucket, isOn) => Object.assign(bucket, { outage: isOn ? 'fails' : undefined }), 'unreachable'],
  ['a hang', (bucket, isOn) => Object.assign(bucket, { outage: isOn ? 'hangs' : undefined }), 'unreachable'],
  ['throttling', (bucket, isOn) => Object.assign(bucket, { throttling: Number(isOn) }), 'busy'],
  ['wrong keys', (bucket, isOn) => bucket.refused[isOn ? 'add' : 'delete']('n1'), 'forbidden'],
  ['a full archive', (bucket, isOn) => Object.assign(bucket, { isFull: isOn }), 'disk_full'],
])('%s is named, holds no publish up, and loses nothing', (_, set, code) =>
  withArchive({}, async ({ world, bucket, writer, join, publish, sleep, statusOf }) => {
    await sleep(5)
    set(bucket, true)
    const began = world.timeline.now
    for (let step = 0; step < 3; step++) await publish(writer)
    expect(world.timeline.now - began).toBeLessThan(100)
    await sleep(40)
    expect(archiveOf(writer)).toMatchObject({ problem: { code }, models: { m: { lag: 3 } } })
    set(bucket, false)
    await sleep(60)
    expect(archiveOf(writer)).toMatchObject({ problem: null, models: { m: { head: { seq: 4 }, lag: 0 } } })
    writer.crash('losePower')
    const reader = await join('reader')
    await sleep(10)
    expect(statusOf(reader)).toMatchObject({ seq: 4, ready: true })
  }),
)

test('a clean stop finishes the copy, or says within its deadline that it could not', () =>
  withArchive({}, async ({ world, bucket, writer, publish, keys }) => {
    await publish(writer)
    await writer.stop()
    expect([writer.lastError, keys(/head-.*-0-2-/).length]).toEqual([undefined, 1])
    await writer.start()
    bucket.outage = 'hangs'
    await publish(writer)
    const began = world.timeline.now
    await writer.stop()
    expect([writer.lastError, world.timeline.now - began < 50_000]).toEqual(['unreachable', true])
  }))

test.each([0, 1, 2, 3])(
  'a writer that is killed after %i puts of a copy leaves a whole version, and goes on later',
  (puts) =>
    withArchive(DENSE, async ({ bucket, writer, join, publish, sleep, statusOf }) => {
      await sleep(5)
      let left = puts
      bucket.afterPut = () => left-- === 0 && writer.crash('kill')
      await publish(writer)
      await publish(writer)
      await sleep(5)
      const reader = await join('reader')
      await sleep(10)
      expect([statusOf(reader).ready, archiveOf(reader).problem]).toEqual([true, null])
      await writer.start()
      await sleep(10)
      expect(archiveOf(writer).models.m).toMatchObject({ head: { seq: 3 }, lag: 0 })
    }),
)

test.each([
  ['missing piece', /pieces/, 'gone'],
  ['damaged piece', /pieces/, 'damaged'],
  ['missing record', /versions/, 'gone'],
  ['damaged record', /versions/, 'damaged'],
])('a %s is named, and a writer puts it back', (_, pattern, code) =>
  withArchive({}, async ({ world, bucket, writer, keys, join, sleep, statusOf }) => {
    await writer.stop()
    const [key] = keys(pattern)
    world.truth.isArchiveHarmed = true
    if (code === 'gone') bucket.objects.delete(key)
    else bucket.objects.get(key).bytes[20] ^= 1
    const reader = await join('reader')
    await sleep(10)
    expect(archiveOf(reader).problem).toMatchObject({ code, message: expect.stringContaining(key) })
    expect(reader.node.status().ready).toBe(false)
    bucket.objects.delete(key)
    isolate(world, writer, [reader])
    await writer.start()
    await sleep(90)
    expect([statusOf(reader).seq, archiveOf(reader).problem]).toEqual([1, null])
  }),
)

test('an archive that is wound back takes no node back, and is brought forward again', () =>
  withArchive({}, async ({ world, bucket, writer, join, publish, sleep, statusOf }) => {
    const promote = async () =>
      world.truth.promoted.set((await publish(writer)).id, writer.peer) && writer.node.model('m').promote('stable')
    await promote()
    await sleep(5)
    const backup = new Map(bucket.objects)
    await promote()
    await writer.stop()
    const readers = [await join('reader'), await join('reader', { channel: 'stable' })]
    await sleep(30)
    bucket.objects = backup
    for (const reader of readers) await reader.stop().then(() => reader.start())
    await sleep(60)
    expect(readers.map((reader) => [statusOf(reader).seq, archiveOf(reader).models.m.lag])).toEqual([
      [3, 1],
      [3, 1],
    ])
    await writer.start()
    await sleep(10)
    expect(archiveOf(writer)).toMatchObject({ models: { m: { lag: 0 } }, lackingRules: 0 })
  }))

test('a writer with an empty disk builds on the archive, and refuses while it cannot tell what that has', () =>
  withArchive({}, async ({ world, bucket, writer, keys, join, publish }) => {
    await writer.stop()
    const next = await join('writer')
    expect(await publish(next)).toMatchObject({ seq: 2 })
    await next.stop()
    bucket.outage = 'fails'
    await join('reader')
    const blind = await join('writer')
    expect([await publish(blind), blind.lastError]).toEqual([undefined, 'unreachable'])
    world.truth.isArchiveHarmed = true
    for (const key of keys(/versions/)) bucket.objects.delete(key)
    bucket.outage = undefined
    expect([await publish(blind), blind.lastError]).toEqual([undefined, 'unreachable'])
  }))

test.each([
  ['from a member that has it', true, 0.1],
  ['from the archive', false, 3],
])('24 joiners take a model %s, and do not each read a copy', (_, isWriterOnline, copies) =>
  withArchive({ bytes: 3_000_000 }, async ({ writer, join, sleep, statusOf }) => {
    await (isWriterOnline ? sleep(10) : writer.stop())
    const readers = await Promise.all(Array.from({ length: 24 }, () => join('reader', {}, { hasFolder: false })))
    await sleep(20)
    expect(readers.map((reader) => statusOf(reader).seq)).toEqual(readers.map(() => 1))
    expect(readers.reduce((sum, reader) => sum + archiveOf(reader).traffic.read, 0) / 3_000_000).toBeLessThan(copies)
  }),
)

test('two writers that reach only the archive take turns in it, and it keeps the head and the channel in bounded room', () =>
  withArchive(DENSE, async ({ world, writer, join, publish, sleep, statusOf, bytes }) => {
    world.truth.promoted.set((await publish(writer)).id, writer.peer)
    await writer.node.model('m').promote('stable')
    const other = await join('writer')
    isolate(world, other, [writer])
    for (let step = 0; step < 14; step++) await sleep(20).then(() => publish(step % 2 ? writer : other))
    await sleep(20)
    for (const each of [writer, other]) await each.stop()
    expect(bytes() / DENSE.bytes).toBeLessThan(7)
    const readers = [await join('reader'), await join('reader', { channel: 'stable' })]
    await sleep(30)
    expect(readers.map((reader) => statusOf(reader).seq)).toEqual([16, 2])
  }))

test('a deleted model leaves the archive, and one that was away hears of that there', () =>
  withArchive({}, async ({ users, writer, keys, join, sleep, statusOf }) => {
    const reader = await join('reader')
    await sleep(10)
    await reader.stop()
    await users.operator.delete(writer, writer.node.model('m'))
    await writer.stop()
    expect(keys(/models\/|head-/)).toEqual([])
    await reader.start()
    await sleep(10)
    expect([
      statusOf(reader),
      [...reader.machine.disk.image(KILL).keys()].filter((path) => path.startsWith('pieces/')),
    ]).toEqual([undefined, []])
  }))

test('a head that is reclaimed before its copy begins is no damage, and the next is copied', () =>
  withArchive(DENSE, async ({ bucket, writer, publish, sleep }) => {
    bucket.latencyMs = 2000
    for (let step = 0; step < 40; step++) {
      await publish(writer)
      await writer.node.gc({ target: 0 })
      await sleep(0.3)
    }
    await sleep(120)
    expect(writer.node.status().problems.map(({ code }) => code)).not.toContain('damaged')
    expect(archiveOf(writer)).toMatchObject({ problem: null, models: { m: { head: { seq: 41 }, lag: 0 } } })
  }))

test('what a killed writer left is removed a day later', () =>
  withArchive({}, async ({ bucket, writer, keys, publish, sleep }) => {
    await sleep(5)
    const [young, old] = ['a', 'b'].map((digit) => keys(/pieces/)[0].replace(/\w{64}$/, digit.repeat(64)))
    bucket.objects.set(young, { bytes: new Uint8Array(9), modified: -80_000_000 })
    bucket.objects.set(old, { bytes: new Uint8Array(9), modified: -90_000_000 })
    await publish(writer)
    await writer.stop()
    expect([young, old].map((key) => bucket.objects.has(key))).toEqual([true, false])
  }))

test('the momentum of a merge outlives its writer', () =>
  withArchive({}, async ({ users, writer, join, sleep }) => {
    await writer.node.model('m').setPolicy({ quorum: 1, outerLr: 0.7, outerMomentum: 0.5 })
    const merge = async (member) => {
      await users.contribute(member, member.node.model('m'), users.trainers[0])
      await sleep(10)
      return member.node.model('m').version.merge.state
    }
    expect(await merge(writer)).toBe('afresh')
    await writer.stop()
    const heir = await join('writer')
    await sleep(10)
    expect(await merge(heir)).toBe('carried')
  }))
