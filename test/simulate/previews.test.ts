// Versions that followers take up before they are signed. The upload is held at an exact place by its source.
import { afterEach, expect, test, vi } from 'vitest'
import { stepFrom } from '../../scripts/simulate/trainer.js'
import { Previews } from '../../src/node/follow/previews.js'
import { MemoryHolder } from '../../src/node/replica/memory-holder.js'
import { PieceServer } from '../../src/node/transfer/piece-server.js'
import { sourceOfTensors } from '../../src/weights/tensors/tensors.js'
import { inWorld } from './story.js'

afterEach(() => vi.restoreAllMocks())

const MODEL = { bytes: 200_000 }

/** A step whose last tensor comes only once `go` is called, or fails with what `go` is given. */
async function heldStep(world, owner, whole?) {
  const model = owner.node.model('m')
  const weights = whole ?? stepFrom((await model.draft()).tensors, 0.5, world.random)
  const source = sourceOfTensors(weights)
  const gate = Promise.withResolvers()
  const read = async (name, ...range) => {
    if (name === 'bias') await gate.promise
    return source.read(name, ...range)
  }
  const metadata = { tag: world.truth.willPublish(weights) }
  const outcome = model
    .publishFrom({ layout: source.layout, read }, { metadata, newLayout: !!whole })
    .catch((error) => error)
  await world.timeline.sleep(2000)
  return { outcome, go: (error?) => (error ? gate.reject(error) : gate.resolve()) }
}

const usage = (member) => {
  const { memory, disk } = member.node.status()
  return { memory: memory.used, store: disk.used }
}

async function pair({ join, publish, sleep }, options = {}) {
  const [owner, reader] = [await join('writer'), await join('reader', options)]
  await publish(owner)
  await sleep(5)
  return { owner, reader, before: usage(reader) }
}

test.each([1, 2])(
  'a follower fetches and stages a preview, commits nothing, and does nothing twice (%i threads)',
  (threads) =>
    inWorld(MODEL, async (story) => {
      const { owner, reader, before } = await pair(story, { threads })
      const staged = vi.spyOn(MemoryHolder.prototype, 'stageDelta')
      const events = []
      reader.node.addEventListener('version', ({ detail }) => events.push(detail))
      const { outcome, go } = await heldStep(story.world, owner)
      expect(usage(reader).store - before.store).toBeGreaterThan(50_000)
      expect([story.statusOf(reader).seq, staged.mock.calls.length]).toEqual([1, 2])
      const { received } = reader.node.status().traffic
      go()
      const { id, bytes } = await outcome
      await story.sleep(1)
      expect(events).toMatchObject([{ version: { id }, fetchedBytes: bytes }])
      expect(reader.node.status().traffic.received - received).toBeLessThan(10_000)
      expect([usage(reader).memory, staged.mock.calls.length]).toEqual([before.memory, 2])
    }),
)

const LARGE = { bytes: 3_000_000 }

test.each([
  ['a first version', 1, false],
  ['a first version, on threads', 3, false],
  ['a new layout', 1, true],
])('a follower fetches and stages a whole copy while it is being made: %s', (_, threads, hasHead) =>
  inWorld(LARGE, async ({ world, users, join, publish, sleep, statusOf }) => {
    const [owner, reader] = [await join('writer'), await join('reader', { threads })]
    if (hasHead) await publish(owner)
    await sleep(5)
    const [before, [trainer]] = [usage(reader), users.trainers]
    if (hasHead) trainer.changeLayout()
    const replayed = vi.spyOn(MemoryHolder.prototype, 'stageRoute')
    const events = []
    reader.node.addEventListener('version', ({ detail }) => events.push(detail))
    const { received } = reader.node.status().traffic
    const { outcome, go } = await heldStep(world, owner, trainer.step())
    expect(usage(reader).store - before.store).toBeGreaterThan(2 ** 20)
    expect(events).toEqual([])
    go()
    const { id, modelBytes } = await outcome
    await sleep(5)
    expect(statusOf(reader)).toMatchObject({ id, problem: null })
    expect([events.length, replayed.mock.calls.length, usage(reader).memory]).toEqual([1, 0, modelBytes])
    expect(events[0].fetchedBytes).toBeGreaterThan(modelBytes / 2)
    expect(reader.node.status().traffic.received - received).toBeLessThan(modelBytes)
  }),
)

test('a first version that is abandoned leaves nothing, and a follower without room to spare waits for the next', () =>
  inWorld(LARGE, async ({ world, users, join, publish, sleep, statusOf }) => {
    const [owner, reader] = [await join('writer'), await join('reader')]
    const tight = await join('reader', { maxDisk: 1.5 * LARGE.bytes })
    await sleep(5)
    const before = usage(reader)
    const { outcome, go } = await heldStep(world, owner, users.trainers[0].step())
    expect([reader, tight].map((member) => usage(member).store > 2 ** 20)).toEqual([true, false])
    go(new Error('The trainer has died.'))
    await outcome
    await sleep(5)
    expect(usage(reader).memory).toBe(before.memory)
    expect(usage(reader).store - before.store).toBeLessThan(10_000)
    expect(reader.node.status().models).toEqual({})
    const { id } = await publish(owner)
    await sleep(5)
    expect([reader, tight].map((member) => statusOf(member).id)).toEqual([id, id])
  }))

test('a signed preview whose author dies leaves no transfer in the status, however slow the disk', () =>
  inWorld(MODEL, async (story) => {
    const { owner, reader } = await pair(story)
    const { delay } = reader.machine.disk
    const slow = (operation) => (operation === 'write' ? story.sleep(20) : delay(operation))
    reader.machine.disk.delay = slow
    const { outcome, go } = await heldStep(story.world, owner)
    vi.spyOn(PieceServer.prototype, 'answerPiece').mockResolvedValue({ answer: 'busy' })
    go()
    await outcome
    await story.sleep(1)
    expect(story.statusOf(reader).transfer).toMatchObject({ seq: 2 })
    owner.machine.kill()
    reader.machine.disk.delay = delay
    await story.sleep(120)
    expect(story.statusOf(reader)).toMatchObject({ seq: 1, transfer: null })
  }))

test('an abandoned preview gives its room back at once, and one whose author has died within a minute', () =>
  inWorld(MODEL, async (story) => {
    const { owner, reader, before } = await pair(story)
    const { outcome, go } = await heldStep(story.world, owner)
    go(new Error('The trainer has died.'))
    await outcome
    await story.sleep(1)
    expect(usage(reader)).toEqual(before)

    await heldStep(story.world, owner)
    expect(usage(reader).store).toBeGreaterThan(before.store)
    owner.machine.kill()
    await story.sleep(60)
    expect(usage(reader).memory).toBe(before.memory)
    expect(usage(reader).store - before.store).toBeLessThan(10_000)
    expect(story.statusOf(reader)).toMatchObject({ seq: 1, problem: null })
  }))

test("another writer's version wins over a preview", () =>
  inWorld(MODEL, async (story) => {
    const { owner, reader, before } = await pair(story)
    const other = await story.join('writer')
    await story.sleep(5)
    await heldStep(story.world, owner)
    const { id } = await story.publish(other)
    await story.sleep(1)
    expect(story.statusOf(reader)).toMatchObject({ id, problem: null })
    expect(usage(reader).memory).toBe(before.memory)
    owner.machine.kill()
  }))

test('a follower that is short of memory only fetches', () =>
  inWorld(MODEL, async (story) => {
    const { owner, reader, before } = await pair(story, { maxMemory: 450_000 })
    const { outcome, go } = await heldStep(story.world, owner)
    expect(usage(reader).memory).toBe(before.memory)
    expect(usage(reader).store).toBeGreaterThan(before.store)
    go()
    const { id } = await outcome
    await story.sleep(1)
    expect(story.statusOf(reader)).toMatchObject({ id, problem: null })
  }))

test('a preview is declined from a reader, on another parent, out of order, or if it is larger than its model', () =>
  inWorld(MODEL, async (story) => {
    const { owner, reader, before } = await pair(story)
    const answer = vi.spyOn(Previews.prototype, 'answer')
    await story.publish(owner)
    await story.sleep(1)
    const [previews] = answer.mock.contexts
    const piece = { hash: 'a'.repeat(64), size: 1000 }
    const sound = {
      model: 'm',
      parent: story.statusOf(reader).id,
      whole: null,
      preview: 1,
      from: 0,
      pieces: [piece],
      abandoned: false,
    }
    expect(previews.answer(sound, reader.peer)).toEqual({ wanted: false })
    for (const flaw of [{ parent: piece.hash }, { from: 1 }, { pieces: [{ ...piece, size: 2 * MODEL.bytes }] }])
      expect(previews.answer({ ...sound, ...flaw }, owner.peer)).toEqual({ wanted: false })
    // Its piece does not exist, and the version that follows is another.
    expect(previews.answer(sound, owner.peer)).toEqual({ wanted: true })
    const { id } = await story.publish(owner)
    await story.sleep(1)
    expect(story.statusOf(reader)).toMatchObject({ id, problem: null })
    expect(usage(reader).memory).toBe(before.memory)
  }))
