import { expect, test } from 'vitest'
import { f32, joinNode, nextEvent, scratchDir, startNode } from '../support/nodes.js'

const weights = (value) => ({ w: f32([value]) })
const stalenesses = (model, ...versions) => Promise.all(versions.map((version) => model.staleness(version)))
const ackedSeqs = ({ acks }) => acks.map(({ version }) => version.seq)

async function publishAll(model, ...values) {
  const versions = []
  for (const value of values) versions.push(await model.publish(weights(value)))
  return versions
}

/** A member whose one client takes a version only when told to. */
async function worker(owner, options = {}) {
  const node = await joinNode(owner, 'reader', options)
  const model = node.model('m')
  return { node, model, client: model.attach() }
}

/** Settles once the wait has found a follower that it is still owed. */
function publishHeld(model, value, options) {
  const held = Promise.withResolvers()
  const onProgress = ({ phase, done, total }) => phase === 'wait' && done < total && held.resolve()
  const published = model.publish(weights(value), { ...options, onProgress })
  return held.promise.then(() => ({ published }))
}

test('staleness counts along what was trained from what, through resumes and rollbacks, on every member', async () => {
  const dir = scratchDir()
  const owner = await startNode({ dir })
  const model = owner.model('m')
  await publishAll(model, 1, 2, 3, 3, 5)
  expect(await stalenesses(model, 1, 2, 3, 4, 5)).toEqual([3, 2, 1, 1, 0])

  const resumed = await model.publish(weights(2), { resumes: 2 })
  expect(resumed).toMatchObject({ seq: 6, resumes: { seq: 2 } })
  await publishAll(model, 7)
  expect(await stalenesses(model, 1, 2, 3, 4, 5, 6, 7)).toEqual([2, 1, null, null, null, 1, 0])

  // Version 4 only repeated version 3.
  await model.rollback(3)
  await model.publish(weights(9), { resumes: 8 })
  const expected = [3, 2, 1, 1, null, 2, null, 1, 0]
  const all = expected.map((_, index) => index + 1)
  expect(await stalenesses(model, ...all)).toEqual(expected)

  const late = (await joinNode(owner)).model('m')
  await late.waitFor(9)
  expect(await stalenesses(late, ...all)).toEqual(expected)
  await owner.stop()
  const again = (await startNode({ dir })).model('m')
  expect(await stalenesses(again, ...all)).toEqual(expected)

  await again.publish(weights(1), { resumes: 0 })
  expect(await stalenesses(again, 1, 9, 10)).toEqual([null, null, 0])
})

test('a version of another branch or of a deleted model is abandoned, and an unknown one is refused', async () => {
  const model = (await startNode()).model('m')
  const [first, second] = await publishAll(model, 1, 2)
  const foreign = 'ab'.repeat(32)
  expect(await model.staleness({ seq: 2, id: foreign })).toBe(null)
  for (const unknown of [3, foreign, { seq: 3, id: foreign }]) {
    await expect(model.staleness(unknown)).rejects.toMatchObject({ code: 'not_found' })
    await expect(model.publish(weights(3), { resumes: unknown })).rejects.toThrow(/to resume from/)
  }
  expect(model.version.seq).toBe(2)
  await model.pin(first, 'kept')
  await model.delete()
  const [anew] = await publishAll(model, 3, 4)
  expect(await stalenesses(model, first, second, anew)).toEqual([null, null, 1])
})

test('a version behind the records that a node has kept is gone, and not abandoned', async () => {
  const node = await startNode({ maxDisk: 2 ** 19 })
  const model = node.model('m')
  const metadata = { note: 'x'.repeat(8000) }
  const versions = []
  for (let value = 0; value < 100; value++) versions.push(await model.publish(weights(value), { metadata }))
  await expect(model.staleness(versions[0])).rejects.toMatchObject({ code: 'gone' })
  await model.publish(weights(-1), { resumes: 0 })
  expect(await model.staleness(versions[0])).toBe(null)
})

test('maxLag holds a publish until each follower is that near, and an ack names what its follower has', async () => {
  const owner = await startNode()
  const source = owner.model('m')
  const [quick, slow] = [await worker(owner), await worker(owner, { name: 'slow' })]
  quick.client.close()
  // However few versions there are, one that serves none is not near.
  const first = await publishHeld(source, 1, { maxLag: 2 })
  slow.client.holds(await slow.model.waitFor(1))
  expect(ackedSeqs(await first.published)).toEqual([1, 1])

  const second = await source.publish(weights(2), { maxLag: 2 })
  const third = await source.publish(weights(3), { maxLag: 2 })
  expect(third.acks.find(({ peer }) => peer === slow.node.peer).version.seq).toBe(1)
  const late = await source.publish(weights(4), { maxLag: 2, timeout: 500 }).catch((error) => error)
  expect(late).toMatchObject({ code: 'timeout', details: { seq: 4, laggards: [{ name: 'slow', seq: 1 }] } })
  expect(late.message).toMatch(/only 1 of 2 followers are within 2 of it/)
  expect((await source.publish(weights(5), { maxLag: 1, waitFor: 1 })).acks).toMatchObject([{ peer: quick.node.peer }])

  const sixth = await publishHeld(source, 6, { maxLag: 4, waitFor: ['slow'] })
  slow.client.holds(second)
  expect(ackedSeqs(await sixth.published)).toEqual([2])

  // An abandoned version is not near either.
  const resumed = await publishHeld(source, 7, { maxLag: 100, resumes: 1, waitFor: ['slow'] })
  slow.client.holds(await slow.model.waitFor(7))
  expect(ackedSeqs(await resumed.published)).toEqual([7])
})

test("maxLag covers the node's own clients, passes over a hold, and lets go of one that leaves", async () => {
  const owner = await startNode()
  const source = owner.model('m')
  const [held, leaving] = [await worker(owner), await worker(owner)]
  const [first] = await publishAll(source, 1)
  for (const { model, client } of [held, leaving]) client.holds(await model.waitFor(1))
  await held.model.hold()
  await joinNode(owner)
  const own = source.attach()
  own.holds(first)
  await source.publish(weights(2), { maxLag: 1 })

  const third = await publishHeld(source, 3, { maxLag: 1 })
  await leaving.node.stop()
  own.holds(source.version)
  expect((await third.published).acks).toHaveLength(1)
  await source.publish(weights(4), { maxLag: 1 })
  await expect(source.publish(weights(5), { maxLag: 1, timeout: 500 })).rejects.toThrow(/this node does not serve it/)
  for (const maxLag of [-1, 0.5, 1025]) await expect(source.publish(weights(6), { maxLag })).rejects.toThrow(/maxLag/)
  expect(source.version.seq).toBe(5)
})

test('a follower knows its lag, and a read waits for it to be small enough', async () => {
  const owner = await startNode()
  const [source, model] = [owner.model('m'), (await joinNode(owner)).model('m')]
  await model.waitFor((await publishAll(source, 1))[0])
  let gate = Promise.withResolvers()
  gate.resolve()
  const follower = await model.follow(weights(0), { onVersion: () => gate.promise })
  expect(follower.lag).toBe(0)
  gate = Promise.withResolvers()
  await publishAll(source, 2)
  await model.waitFor(2)
  await follower.read(({ seq }) => expect(seq).toBe(2), { maxLag: 0 })
  await model.waitFor((await publishAll(source, 3, 4))[1])
  expect(follower.lag).toBe(2)
  const reading = follower.read(({ seq }) => seq, { maxLag: 1 })
  expect(await follower.read(({ seq }) => seq, { maxLag: 2 })).toBe(2)
  gate.resolve()
  expect([await reading, follower.lag]).toEqual([4, 0])

  await model.waitFor(await source.publish({ other: f32([1]) }, { newLayout: true }))
  await expect(follower.read(() => {}, { maxLag: 0 })).rejects.toMatchObject({ code: 'layout_mismatch' })
})

test('lag is measured against a channel or a hold, in either direction', async () => {
  const owner = await startNode()
  const source = owner.model('m')
  const { model } = await worker(owner, { channel: 'stable' })
  const versions = await publishAll(source, 1, 2, 3, 4)
  const promote = (at) => Promise.all([nextEvent(model, 'version'), source.promote('stable', { at })])
  await promote(3)
  expect(versions.map((version) => model.lagOf(version))).toEqual([2, 1, 0, 1])
  await promote(1)
  await model.hold()
  await source.promote('stable', { at: 4 })
  expect(versions.map((version) => model.lagOf(version))).toEqual([0, 1, 2, 3])
})
