// Faults that seeds have found.

import { createHash } from 'node:crypto'
import { expect, test, vi } from 'vitest'
import { KILL } from '../../scripts/simulate/machine/disk.js'
import { SimulatedEnv } from '../../scripts/simulate/machine/env.js'
import { Random } from '../../scripts/simulate/machine/random.js'
import { Timeline } from '../../scripts/simulate/machine/timeline.js'
import { plainMember } from '../../scripts/simulate/plan.js'
import { WeightSyncError } from '../../src/errors.js'
import { Retirement } from '../../src/node/channels/retirement.js'
import { WatchedLane } from '../../src/node/mesh/watched-lane.js'
import { Replica } from '../../src/node/replica/replica.js'
import { StoreRoom } from '../../src/node/upkeep/store-room.js'
import { inWorld, isolate } from './story.js'

test('the records of a branch that has lost make way in a tight store', () =>
  inWorld({ bytes: 19_000, density: 1, metadataBytes: 20_000 }, async ({ world, join, publish, sleep, statusOf }) => {
    const [owner, tight] = [await join('writer'), await join('writer', { maxDisk: 575_000 })]
    await publish(owner, { wait: true })
    world.network.cut(owner.machine.port, tight.machine.port)
    world.network.cut(tight.machine.port, owner.machine.port)
    for (let step = 0; step < 6; step++) await publish(tight)
    for (let step = 0; step < 7; step++) await publish(owner)
    world.network.mend()
    for (let step = 0; step < 8; step++) await sleep(1).then(() => publish(owner))
    await sleep(30)
    expect(statusOf(tight)).toMatchObject({ seq: 16, problem: null })
  }))

test('a piece that the disk cannot read for a while is not thrown away', () =>
  inWorld({}, async ({ join, publish, sleep, statusOf }) => {
    const owner = await join('writer')
    await publish(owner)
    await owner.stop()
    const { disk } = owner.machine
    const read = disk.read.bind(disk)
    owner.hasHadErrors = true
    disk.read = (path) =>
      path.startsWith('pieces/') ? Promise.reject(Object.assign(new Error('EIO'), { code: 'EIO' })) : read(path)
    await owner.start()
    expect(statusOf(owner)).toMatchObject({ seq: 0, problem: { code: 'damaged' } })
    disk.read = read
    await sleep(30)
    expect(statusOf(owner)).toMatchObject({ seq: 1, problem: null })
  }))

test('a disk that fails while a node opens gives a named error', () =>
  inWorld({}, async ({ join }) => {
    const { machine } = await join('writer')
    await machine.stop()
    machine.errors.read = 1
    await expect(machine.start(undefined, () => {})).rejects.toMatchObject({ code: 'io_error' })
  }))

test('a version is not acked by those who are on a branch that its author has skipped ahead to', () =>
  inWorld({ metadataBytes: 20_000 }, async ({ world, join, publish, sleep }) => {
    const [owner, loser] = [await join('writer', { maxDisk: 400_000 }), await join('writer')]
    await publish(owner, { wait: true })
    world.network.cut(owner.machine.port, loser.machine.port)
    world.network.cut(loser.machine.port, owner.machine.port)
    const waiting = publish(loser, { waitFor: 1 })
    for (let step = 0; step < 30; step++) await publish(owner)
    await sleep(1)
    world.network.mend()
    expect(await waiting).toBeUndefined()
    expect(world.journal.lines).toContainEqual(expect.stringMatching(/head_moved: This node has skipped ahead/))
  }))

test('a first version that the owner was fetching when its author lost the role stays good for joiners', () =>
  inWorld({ bytes: 200_000 }, async ({ join, publish, sleep, statusOf }) => {
    const [owner, writer] = [await join('writer'), await join('writer', {}, { bytesPerMs: 100 })]
    await publish(writer)
    await sleep(0.5)
    writer.hasOtherRole = true
    await owner.node.allow(writer.peer, 'reader')
    await sleep(30)
    const joiner = await join('reader')
    await sleep(30)
    expect([statusOf(owner), statusOf(joiner)]).toMatchObject([
      { seq: 1, problem: null },
      { seq: 1, problem: null },
    ])
  }))

test('a contribution is not merged into a head that has stepped back below its base', () =>
  inWorld({}, async ({ world, join, publish, sleep, statusOf }) => {
    const [owner, merger, former] = [await join('writer'), await join('writer'), await join('writer')]
    await publish(owner, { wait: true })
    await merger.node.model('m').setPolicy({ writers: [merger.peer], quorum: 2, deadline: 10_000 })
    await sleep(1)
    for (const { machine } of [merger, former]) world.network.cut(machine.port, owner.machine.port)
    await publish(former, { waitFor: [merger.peer] })
    const { tensors, version } = await merger.node.model('m').draft()
    await merger.node.model('m').contribute(tensors, { base: version })
    former.hasOtherRole = true
    await owner.node.allow(former.peer, 'reader')
    world.network.mend()
    await sleep(60)
    expect(statusOf(merger)).toMatchObject({ seq: 1 })
  }))

test.each([
  ['has no signed snapshot', { bytes: 14_000, density: 0.01, metadataBytes: 20_000 }, 570_000],
  ['has lost the deltas after one', { bytes: 20_000, density: 1 }, 300_000],
])('a joiner beside a follower that %s asks for a writer, and catches up once one is back', (_, model, maxDisk) =>
  inWorld(model, async ({ join, publish, sleep, statusOf }) => {
    const [owner, follower, joiner] = [await join('writer'), await join('reader', { maxDisk }), await join('reader')]
    await sleep(1)
    await joiner.stop()
    for (let step = 0; step < 28; step++) await publish(owner, { waitFor: [follower.peer] })
    await sleep(3)
    await owner.stop()
    await joiner.start()
    await sleep(30)
    expect(statusOf(joiner).problem.message).toContain('Start a writer that has this version')
    await owner.start()
    await sleep(60)
    expect(statusOf(joiner)).toMatchObject({ seq: 28, problem: null })
  }),
)

test('a writer signs the snapshot that its head rests on, once its author has lost the role', () =>
  inWorld({ bytes: 200_000, density: 1 }, async ({ world, join, publish, sleep, statusOf }) => {
    const [owner, former, heir] = [await join('writer'), await join('writer'), await join('writer')]
    await publish(owner, { wait: true })
    await heir.stop()
    isolate(world, owner, [former, heir])
    for (let step = 0; step < 12; step++) await publish(former)
    await heir.start()
    await sleep(60)
    await former.stop()
    await publish(heir)
    former.hasOtherRole = true
    await owner.node.allow(former.peer, 'reader')
    world.network.mend()
    await sleep(400)
    expect(statusOf(owner)).toMatchObject({ seq: 14, problem: null })
  }))

test('a writer that the owner has not met keeps its past when it is given a lesser role', () =>
  inWorld({}, async ({ world, join, publish, sleep, statusOf }) => {
    const [owner, reader] = [await join('writer'), await join('reader')]
    await publish(owner, { wait: true })
    const stranger = world.add(plainMember('writer'))
    stranger.ticket = await owner.node.invite({ role: 'writer', expires: 'never' })
    isolate(world, owner, [reader, stranger])
    await stranger.start()
    await sleep(30)
    await publish(stranger, { waitFor: [reader.peer] })
    stranger.hasOtherRole = true
    await owner.node.allow(stranger.peer, 'reader')
    world.network.mend()
    await sleep(400)
    expect([statusOf(owner), statusOf(reader)]).toMatchObject([
      { seq: 2, problem: null },
      { seq: 2, problem: null },
    ])
  }))

test.each([16, 17])('a tight writer that has fetched %i versions at once has room to publish', (versions) =>
  inWorld({ bytes: 23_000, density: 0.01, metadataBytes: 20_000 }, async ({ join, publish, sleep }) => {
    const owner = await join('writer')
    for (let step = 0; step < versions; step++) await publish(owner)
    const tight = await join('writer', { maxDisk: 600_000 })
    await sleep(30)
    expect(await publish(tight)).toMatchObject({ seq: versions + 1 })
  }),
)

test('a fetch ends quietly if its target is cut off while it is planned', () =>
  inWorld({ bytes: 600_000, density: 1 }, async ({ world, join, publish, sleep, statusOf }) => {
    const [owner, former] = [await join('writer'), await join('writer')]
    const reader = await join('reader', { maxDisk: 2_200_000 })
    await publish(owner, { wait: true })
    isolate(world, owner, [former])
    await reader.stop()
    await owner.stop()
    await reader.start()
    await publish(former, { waitFor: [reader.peer] })
    await reader.stop()
    for (let step = 0; step < 2; step++) await publish(former)
    await owner.start()
    former.hasOtherRole = true
    await owner.node.allow(former.peer, 'reader')
    isolate(world, owner, [reader])
    const { disk } = reader.machine
    const freeBytes = disk.freeBytes.bind(disk)
    disk.freeBytes = async () => {
      disk.freeBytes = freeBytes
      world.network.mend()
      await sleep(400)
      return freeBytes()
    }
    await reader.start()
    await sleep(500)
    expect(statusOf(reader)).toMatchObject({ seq: 1, problem: null })
  }))

test('an owner that has lost a cut-off names the version at which members have stayed', () =>
  inWorld({}, async ({ world, join, publish, sleep, statusOf }) => {
    const [owner, former, reader] = [await join('writer'), await join('writer'), await join('reader')]
    const bystander = await join('reader', { models: ['other'] })
    const backup = owner.machine.disk.image(() => 0)
    await publish(former, { waitFor: [owner.peer, reader.peer] })
    await reader.stop()
    await former.stop()
    await publish(owner)
    former.revoked = 'sure'
    await owner.node.revoke(former.peer)
    await sleep(1)
    await owner.stop()
    owner.machine.replaceDisk(backup)
    owner.acked.clear()
    await owner.start()
    await world.until(() => (owner.node.isMember(former.peer) ? [bystander.name] : []), 60_000)
    await reader.start()
    await sleep(60)
    expect(statusOf(owner)).toMatchObject({ seq: 1, problem: null })
  }))

test.each([482_000, 488_000])(
  'a follower with pins and %i bytes keeps room for a snapshot, and goes on once unpinned',
  (maxDisk) =>
    inWorld({ bytes: 1652, density: 0.01, metadataBytes: 20_480 }, async ({ join, publish, sleep, statusOf }) => {
      const [owner, tight] = [await join('writer'), await join('reader', { maxDisk })]
      for (let step = 0; step < 21; step++) {
        await publish(owner)
        await sleep(1)
        if (step === 6) await tight.node.model('m').pin(2, 'kept')
        if (step === 11) await tight.node.model('m').pin(statusOf(tight).seq, 'newer')
      }
      for (const pin of Object.keys(statusOf(tight).pins)) await tight.node.model('m').unpin(pin)
      await sleep(60)
      expect(statusOf(tight)).toMatchObject({ seq: 21, problem: null })
    }),
)

test('no version is signed with a companion file that is known to be lost, and a later one is fetched without it', () =>
  inWorld({}, async ({ join, publish, sleep, statusOf }) => {
    const owner = await join('writer')
    const files = new Map([['config.json', Buffer.from('{}')]])
    await publish(owner, { files })
    await owner.stop()
    const path = `pieces/${createHash('sha256').update('{}').digest('hex')}`
    owner.flipped.add(path)
    owner.machine.disk.flipBit(path, 0.5)
    await owner.start()
    const reader = await join('reader')
    await sleep(10)
    expect(await publish(owner)).toBeUndefined()
    await publish(owner, { files: new Map([['config.json', Buffer.from('{"new":1}')]]) })
    await sleep(70)
    expect(statusOf(reader)).toMatchObject({ seq: 2 })
  }))

test('a publish waits for the memory of a copy that was fetched to mend the store', () =>
  inWorld({ bytes: 20_000, density: 1 }, async ({ join, publish }) => {
    const owner = await join('writer', { maxMemory: 50_000 }, { diskMs: 30 })
    await join('reader', {}, { latencyMs: 40 })
    for (let step = 0; step < 3; step++) await publish(owner, { wait: true })
    await owner.stop()
    const [path] = [...owner.machine.disk.image(KILL)].find(
      ([path, data]) => /^pieces/.test(path) && data?.length > 10_000,
    )
    owner.flipped.add(path)
    owner.machine.disk.flipBit(path, 0.5)
    await owner.start()
    expect(await publish(owner)).toMatchObject({ seq: 4 })
  }))

test('a joiner is not led astray by the snapshot of a branch that was cut off', () =>
  inWorld({ bytes: 200_000, density: 1 }, async ({ world, join, publish, sleep, statusOf }) => {
    const [owner, writer, other] = [await join('writer'), await join('writer'), await join('writer')]
    await sleep(5)
    await publish(owner, { wait: true })
    await publish(owner, { wait: true })
    isolate(world, owner, [writer, other])
    for (let step = 0; step < 6; step++) await sleep(1).then(() => publish(writer))
    await sleep(200)
    await owner.node.allow(writer.peer, 'reader')
    world.network.mend()
    await sleep(70)
    expect(statusOf(other)).toMatchObject({ seq: 2 })
    await publish(owner, { wait: true })
    const joiner = await join('reader')
    await sleep(30)
    expect(statusOf(joiner)).toMatchObject({ seq: 3 })
  }))

test('pieces stay for as long as a file that could not be rewritten lists them', () =>
  inWorld({}, async ({ world, join, publish, statusOf }) => {
    const owner = await join('writer')
    await publish(owner)
    const model = owner.node.model('m')
    const other = new Map([['other', { dtype: 'F32', shape: [9], data: new Float32Array(9) }]])
    await model.publish(other, { newLayout: true, metadata: { tag: world.truth.willPublish(other) } })
    const { disk } = owner.machine
    const write = disk.write.bind(disk)
    disk.write = () => Promise.reject(Object.assign(new Error('EIO'), { code: 'EIO', syscall: 'write' }))
    await expect(owner.node.gc({ target: 0 })).rejects.toMatchObject({ code: 'io_error' })
    disk.write = write
    expect((await owner.node.gc({ target: 0 })).freed).toBeGreaterThan(0)
    await owner.stop()
    await owner.start()
    expect([statusOf(owner).seq, owner.node.status().problems]).toEqual([2, []])
  }))

test('a node changes branch although its log no longer reaches the whole copy on which both rest', () =>
  inWorld({ bytes: 19_000, density: 1, metadataBytes: 20_000 }, async ({ world, join, publish, sleep, statusOf }) => {
    const [owner, tight] = [await join('writer'), await join('writer', { maxDisk: 400_000 })]
    for (let step = 0; step < 6; step++) await publish(owner, { wait: true })
    world.network.cut(owner.machine.port, tight.machine.port)
    world.network.cut(tight.machine.port, owner.machine.port)
    for (let step = 0; step < 2; step++) await publish(tight)
    await tight.node.gc({ target: 0 })
    for (let step = 0; step < 3; step++) await publish(owner)
    await tight.stop()
    tight.plan.options.maxDisk = undefined
    await tight.start()
    world.network.mend()
    await sleep(60)
    expect(statusOf(tight)).toMatchObject({ seq: 9, problem: null })
  }))

test('a client is not led past a span that it could not read', () =>
  inWorld({ bytes: 100_000, density: 1 }, async ({ join, publish }) => {
    const owner = await join('writer', { maxMemory: 30_000 })
    const { id } = await publish(owner)
    await publish(owner)
    const open = await owner.node.model('m').open()
    const changes = await open.changesSince(id)
    const damaged = new WeightSyncError('damaged', 'The working copy cannot be read.')
    await expect(changes(({ index }) => (index === 0 ? Promise.reject(damaged) : undefined))).rejects.toBe(damaged)
  }))

test('a deletion fails if its writer loses the role while it catches up', () =>
  inWorld({ bytes: 200_000, density: 1 }, async ({ join, publish, sleep }) => {
    const [owner, writer] = [await join('writer', { maxUploadRate: 50_000 }), await join('writer')]
    await publish(owner)
    await sleep(0.5)
    const deleting = writer.node.model('m').delete()
    await owner.node.allow(writer.peer, 'reader')
    await expect(deleting).rejects.toMatchObject({ code: 'forbidden' })
  }))

test('two nodes whose heads are both damaged mend each other', () =>
  inWorld({ density: 1 }, async ({ world, join, publish, sleep, statusOf }) => {
    const owner = await join('writer')
    await join('reader')
    await publish(owner, { wait: true })
    await publish(owner, { wait: true })
    for (const [at, member] of world.members.entries()) {
      await member.stop()
      const [path] = [...member.machine.disk.image(KILL)].filter(
        ([path, data]) => /^pieces/.test(path) && data?.length > 2000,
      )[at]
      member.flipped.add(path)
      member.machine.disk.flipBit(path, 0.5)
    }
    await Promise.all(world.members.map((member) => member.start()))
    await sleep(60)
    expect(world.members.map(statusOf)).toMatchObject(Array(2).fill({ seq: 2, problem: null }))
  }))

test('a lane with no open request keeps no process alive', async () => {
  const env = new SimulatedEnv(new Timeline(), new Random(1), () => 0)
  const connection = { peer: 'other', openLane: () => ({ request: async () => new Uint8Array() }) }
  await new WatchedLane(env, connection, {}, () => false).request(0, [])
  expect(env.timers).toBe(0)
})

test('a publish that is refused during a deletion lets go of its base', () =>
  inWorld({}, async ({ world, join, publish, sleep }) => {
    const owner = await join('writer')
    const [model, base] = ['m', 'base'].map((name) => owner.node.model(name))
    const weights = new Map([['w', { dtype: 'F32', shape: [1024], data: new Float32Array(1024) }]])
    const metadata = { tag: world.truth.willPublish(weights) }
    await base.publish(weights, { metadata })
    await publish(owner)
    world.truth.mayBeDeleted.add('m')
    // The deletion stands, and this node has yet to carry it out.
    const stalled = vi.spyOn(Retirement.prototype, 'run').mockResolvedValue()
    await model.delete()
    const { used } = owner.node.status().memory
    const refused = await model.publish(weights, { newLayout: true, base: 'base', metadata }).catch((error) => error)
    stalled.mockRestore()
    const next = new Map([['w', { dtype: 'F32', shape: [1024], data: new Float32Array(1024).fill(1) }]])
    await base.publish(next, { metadata: { tag: world.truth.willPublish(next) } })
    await sleep(1)
    expect([refused.code, owner.node.status().memory.used]).toEqual(['busy', used])
  }))

test('the pieces that a failed fetch has left do not count as room for the next try', () =>
  inWorld({ density: 0.01, metadataBytes: 20_000 }, async ({ join, publish, sleep, statusOf }) => {
    const owner = await join('writer')
    for (let step = 0; step < 16; step++) await publish(owner)
    // As when another model's fetch takes the room meanwhile.
    const hasty = vi.spyOn(StoreRoom.prototype, 'fits').mockResolvedValueOnce(true)
    const joiner = await join('reader', { maxDisk: 510_000 })
    await sleep(30)
    hasty.mockRestore()
    expect(statusOf(joiner)).toMatchObject({ seq: 16, problem: null })
  }))

test('a joiner keeps room for a snapshot, though its route seemed to fit', () =>
  inWorld({ bytes: 22_000, density: 1 }, async ({ join, publish, sleep, statusOf }) => {
    const owner = await join('writer')
    for (let step = 0; step < 7; step++) await publish(owner)
    const hasty = vi.spyOn(StoreRoom.prototype, 'fits').mockResolvedValueOnce(true)
    const joiner = await join('reader', { maxDisk: 270_000 })
    await sleep(10)
    hasty.mockRestore()
    await publish(owner)
    await sleep(10)
    expect(statusOf(joiner)).toMatchObject({ seq: 8, problem: null })
  }))

test('a joiner counts the records before its snapshot too, when it asks whether a route fits', () =>
  inWorld({ bytes: 5000, density: 0.01, metadataBytes: 2000 }, async ({ join, publish, sleep, statusOf }) => {
    const owner = await join('writer')
    for (let step = 0; step < 105; step++) await publish(owner)
    const fits = vi.spyOn(StoreRoom.prototype, 'fits')
    const joiner = await join('reader')
    await sleep(10)
    const asked = Math.max(...fits.mock.calls.map(([bytes]) => bytes))
    fits.mockRestore()
    const { length } = await joiner.node.model('m').log({ limit: 1000 })
    expect([statusOf(joiner).seq, length]).toEqual([105, 105])
    expect(asked).toBeGreaterThan(length * 2000)
  }))

test('a joiner with no room for the older records begins its log at the snapshot', () =>
  inWorld({ bytes: 5000, density: 0.01, metadataBytes: 3000 }, async ({ join, publish, sleep, statusOf }) => {
    const owner = await join('writer')
    for (let step = 0; step < 105; step++) await publish(owner)
    const joiner = await join('reader', { maxDisk: 200_000 })
    await sleep(30)
    expect(statusOf(joiner)).toMatchObject({ seq: 105, problem: null })
  }))

test('a follower that rebuilds each version from its own whole copy still keeps room for a snapshot', () =>
  inWorld({ bytes: 1500, density: 0.01 }, async ({ join, publish, sleep, statusOf }) => {
    const owner = await join('writer')
    await publish(owner)
    const follower = await join('reader', { maxDisk: 200_000 })
    await sleep(1)
    await follower.stop()
    for (let step = 0; step < 45; step++) await publish(owner)
    const notLive = vi.spyOn(Replica.prototype, 'atHand', 'get').mockReturnValue(undefined)
    await follower.start()
    await sleep(60)
    notLive.mockRestore()
    expect(statusOf(follower)).toMatchObject({ seq: 46, problem: null })
  }))

test('a pin keeps a snapshot, and not all the deltas before it, where those would fill the store', () =>
  inWorld({ bytes: 5000, density: 0.3, metadataBytes: 20_000 }, async ({ join, publish }) => {
    const owner = await join('writer', { maxDisk: 520_000 })
    for (let step = 0; step < 9; step++) await publish(owner)
    const model = owner.node.model('m')
    await model.pin(9, 'kept')
    for (let seq = 10; seq < 20; seq++) expect(await publish(owner)).toMatchObject({ seq })
    expect(await model.log()).toContainEqual(expect.objectContaining({ seq: 9, retained: true }))
  }))

test('a promoted version that only the live one still leads to gets a snapshot, and so reaches joiners', () =>
  inWorld({}, async ({ world, join, publish, sleep, statusOf }) => {
    const owner = await join('writer')
    await publish(owner)
    const pieces = [...owner.machine.disk.image(KILL)].filter(([path]) => path.startsWith('pieces/'))
    const [[whole]] = pieces.sort(([, a], [, b]) => b.length - a.length)
    for (let step = 0; step < 70; step++) await publish(owner)
    world.truth.promoted.set((await owner.node.model('m').promote('stable', { at: 70 })).id, owner.peer)
    owner.flipped.add(whole)
    owner.machine.disk.flipBit(whole, 0.5)
    const joiner = await join('reader', { channel: 'stable' })
    await sleep(30)
    expect(statusOf(joiner)).toMatchObject({ seq: 70, problem: null })
  }))
