import { expect, onTestFinished, test, vi } from 'vitest'
import { KILL } from '../../scripts/simulate/machine/disk.js'
import { Presence } from '../../src/node/mesh/presence.js'
import { PieceServer } from '../../src/node/transfer/piece-server.js'
import { RecordServer } from '../../src/node/transfer/record-server.js'
import { inWorld, isolate } from './story.js'

const STABLE = { channel: 'stable' }

async function promote(world, member) {
  const model = member.node.model('m')
  world.truth.promoted.set(model.version.id, member.peer)
  await model.promote('stable', { wait: true })
}

test('a joiner finds the one member that retains the version of its channel', () =>
  inWorld({ bytes: 200_000, density: 1 }, async ({ world, join, publish, sleep, statusOf }) => {
    const owner = await join('writer')
    const canaries = [await join('reader'), await join('reader'), await join('reader'), await join('reader')]
    const joiner = await join('reader', STABLE)
    await sleep(5)
    for (const member of [...canaries, joiner]) await member.stop()
    for (let step = 0; step < 6; step++) await publish(owner)
    const stable = await join('reader', STABLE)
    await sleep(5)
    await promote(world, owner)
    for (let step = 0; step < 8; step++) await publish(owner)
    for (const member of canaries) await member.start()
    await sleep(30)
    await owner.stop()
    await joiner.start()
    await sleep(60)
    expect([statusOf(stable), statusOf(joiner)]).toMatchObject(Array(2).fill({ seq: 6, problem: null }))
  }))

test.each([false, true])('a node that returns to a cleared channel does not go back (held meanwhile: %s)', (isHeld) =>
  inWorld({}, async ({ world, join, publish, sleep, statusOf }) => {
    const [owner, node] = [await join('writer'), await join('reader', { ...STABLE })]
    const restart = async (channel) => {
      await node.stop()
      node.plan.options.channel = channel
      await node.start()
      await sleep(5)
    }
    await publish(owner)
    await promote(world, owner)
    if (isHeld) await node.node.model('m').hold()
    await restart(undefined)
    await node.node.model('m').resume()
    for (let step = 0; step < 2; step++) await publish(owner, { waitFor: 1 })
    await owner.node.model('m').clearChannel('stable')
    await sleep(1)
    await restart('stable')
    expect(statusOf(node)).toMatchObject({ seq: 0, ready: false, problem: { code: 'not_found' } })
  }),
)

test('a deleted model leaves no file of its own, and can be published again', () =>
  inWorld({}, async ({ world, join, publish, sleep }) => {
    const [owner] = [await join('writer'), await join('reader')]
    world.truth.mayBeDeleted.add('m')
    for (const seq of [1, 2]) {
      expect(await publish(owner, { wait: true })).toMatchObject({ seq })
      await owner.node.model('m').delete()
      await sleep(5)
      for (const { machine } of world.members)
        expect([...machine.disk.image(KILL).keys()].filter((path) => path.includes('/'))).toEqual([])
    }
  }))

test('deleted models, their channels and their policies do not use up the rules that a mesh can have', () =>
  inWorld({}, async ({ world, join }) => {
    const { node } = await join('writer', {}, { hasFolder: false })
    const { truth } = world
    const weights = new Map([['w', { dtype: 'F32', shape: [1], data: new Float32Array(1) }]])
    const metadata = { tag: truth.willPublish(weights) }
    const revived = node.model('revived')
    await revived.publish(weights, { metadata })
    await revived.setPolicy({ quorum: 7 })
    await revived.delete()
    await revived.publish(weights, { metadata })
    for (let run = 0; run < 1030; run++) {
      const model = node.model(`run-${run}`)
      await model.publish(weights, { metadata })
      await model.promote('stable')
      await model.setPolicy({ quorum: 3 })
      await model.delete()
    }
    const again = (run) => node.model(`run-${run}`).publish(weights, { metadata })
    expect([await again(5), await again(6)]).toMatchObject([{ seq: 1 }, { seq: 2 }])
    const quorumOf = async (name) => (await node.model(name).round()).policy.quorum
    expect(await Promise.all(['revived', 'run-5', 'run-6'].map(quorumOf))).toEqual([7, null, 3])
  }))

test("a head that was reported before a deletion stands in nobody's way, however high it is", () =>
  inWorld({ bytes: 40_000, density: 1 }, async ({ world, join, publish, sleep, statusOf }) => {
    const [owner, other] = [await join('writer'), await join('writer', {}, { latencyMs: 50 })]
    world.truth.mayBeDeleted.add('m')
    await publish(owner, { wait: true })
    const gone = vi.spyOn(PieceServer.prototype, 'answerPiece').mockResolvedValue({ answer: 'gone' })
    onTestFinished(() => gone.mockRestore())
    for (let step = 0; step < 3; step++) await publish(owner)
    await sleep(20)
    expect(statusOf(other)).toMatchObject({ seq: 1, lag: 3 })
    // The owner's next report would withdraw its head.
    const silent = vi.spyOn(Presence.prototype, 'report').mockResolvedValue()
    onTestFinished(() => silent.mockRestore())
    const forgotten = vi.spyOn(RecordServer.prototype, 'answerVersions').mockResolvedValue({ versions: [] })
    onTestFinished(() => forgotten.mockRestore())
    await other.node.model('m').delete()
    await sleep(1)
    expect(statusOf(other)).toBeUndefined()
    expect(await publish(other)).toMatchObject({ seq: 2 })
    expect(statusOf(other)).toMatchObject({ lag: 0, ready: true, problem: null })
  }))

test('a decision holds again when the one that replaced it is void, though the owner has neither', () =>
  inWorld({}, async ({ world, join, publish, sleep }) => {
    const [owner, first, second] = [await join('writer'), await join('writer'), await join('writer')]
    await publish(owner, { wait: true })
    isolate(world, owner, [first, second])
    for (const [member, quorum] of [
      [first, 2],
      [second, 3],
    ]) {
      await member.node.model('m').setPolicy({ quorum })
      await sleep(1)
    }
    for (const member of [first, second]) await member.stop()
    second.hasOtherRole = true
    await owner.node.allow(second.peer, 'reader')
    world.network.mend()
    await Promise.all([first.start(), second.start()])
    await sleep(60)
    for (const { node } of world.members) expect((await node.model('m').round()).policy.quorum).toBe(2)
  }))

test('a node on a channel says so when it has lost its head, which it then no longer offers', () =>
  inWorld({ bytes: 20_000 }, async ({ join, publish, sleep, statusOf }) => {
    const owner = await join('writer', STABLE)
    await publish(owner)
    await owner.stop()
    const image = owner.machine.disk.image(KILL)
    owner.machine.replaceDisk(new Map([...image].filter(([, data]) => !(data?.length > 15_000))))
    owner.hasHadErrors = true
    await owner.start()
    await sleep(5)
    expect(statusOf(owner).problem).toMatchObject({ code: 'damaged', message: expect.stringContaining('version 1') })
    expect(await publish(owner)).toMatchObject({ seq: 2 })
    await sleep(5)
    expect(statusOf(owner).problem.code).toBe('not_found')
  }))

test('a writer on a channel makes a way past a lost companion file of an earlier version', () =>
  inWorld({}, async ({ join, publish, sleep, statusOf }) => {
    const owner = await join('writer', STABLE)
    for (const text of ['first', 'second']) await publish(owner, { files: new Map([['notes.txt', Buffer.from(text)]]) })
    await owner.stop()
    owner.machine.replaceDisk(
      new Map([...owner.machine.disk.image(KILL)].filter(([, data]) => String(data) !== 'first')),
    )
    owner.hasHadErrors = true
    await owner.start()
    const reader = await join('reader')
    await sleep(30)
    expect(statusOf(reader)).toMatchObject({ seq: 2, problem: null })
  }))

test('a member that gets a roster as it links goes back to the decision before the cut-off', () =>
  inWorld({}, async ({ join, publish, sleep }) => {
    const [owner, former, reader] = [await join('writer'), await join('writer'), await join('reader')]
    await publish(owner, { wait: true })
    await former.node.model('m').setPolicy({ quorum: 2 })
    await sleep(1)
    await Promise.all([former.stop(), reader.stop()])
    former.hasOtherRole = true
    await owner.node.allow(former.peer, 'reader')
    await owner.stop()
    await Promise.all([former.start(), reader.start()])
    await former.node.model('m').setPolicy({ quorum: 3 })
    await sleep(5)
    await former.stop()
    await owner.start()
    await sleep(60)
    expect((await reader.node.model('m').round()).policy.quorum).toBe(2)
  }))
