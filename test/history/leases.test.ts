import { expect, test } from 'vitest'
import { joinNode, nextEvent, nudge, scratchDir, startNode } from '../support/nodes.js'
import { dense, digest, digestAt, liveDigest, MODEL_BYTES, publishAll, sparse } from './samples.js'

test('a lease keeps its weights while the head moves on, on publisher and follower', async () => {
  const owner = await startNode()
  const follower = await joinNode(owner)
  const models = [owner.model('m'), follower.model('m')]
  await models[1].waitFor(await models[0].publish(sparse(1)))
  const leases = await Promise.all(models.map((model) => model.checkout()))
  await publishAll(models[0], 3)
  await models[1].waitFor(4)
  for (const model of models) expect(await liveDigest(model)).toBe(digest(sparse(4)))
  for (const lease of leases) expect([lease.version.seq, digest(lease.tensors)]).toEqual([1, digest(sparse(1))])
})

test('a released lease fails, and releasing it again takes nothing from another', async () => {
  const node = await startNode()
  const model = node.model('m')
  await publishAll(model, 1)
  const released = await model.checkout()
  released.release()
  const other = await model.checkout()
  released.release()
  await publishAll(model, 1)
  expect(() => released.tensors).toThrow(expect.objectContaining({ code: 'released' }))
  await expect(released.files()).rejects.toMatchObject({ code: 'released' })
  expect([node.status().models.m.leases, digest(other.tensors)]).toEqual([1, digest(sparse(1))])
})

test('a leased version is not reclaimed until it is released', async () => {
  const node = await startNode({ dir: scratchDir() })
  const model = node.model('m')
  await publishAll(model, 6, dense)
  const lease = await model.checkout(2)
  await node.gc({ target: 0 })
  expect(await digestAt(model, 2)).toBe(digest(dense(2)))
  lease.release()
  await node.gc({ target: 0 })
  await expect(model.checkout(2)).rejects.toMatchObject({ code: 'gone' })
  await expect(model.pin(2, 'late')).rejects.toMatchObject({ code: 'gone' })
})

test('a pin outlives a restart and any gc, until it is removed', async () => {
  const options = { dir: scratchDir(), listen: [] }
  const first = await startNode(options)
  const [, { id }] = await publishAll(first.model('m'), 6, dense)
  await first.model('m').pin(2, '__proto__')
  await first.stop()

  const node = await startNode(options)
  const model = node.model('m')
  await node.gc({ target: 0 })
  expect(Object.entries(node.status().models.m.pins)).toEqual([['__proto__', { seq: 2, id }]])
  expect(await digestAt(model, 2)).toBe(digest(dense(2)))
  await expect(model.pin(2, '')).rejects.toMatchObject({ code: 'bad_argument' })
  await model.unpin('__proto__')
  await expect(model.unpin('__proto__')).rejects.toMatchObject({ code: 'not_found' })
  await node.gc({ target: 0 })
  expect((await model.log()).find(({ seq }) => seq === 2)).toMatchObject({ retained: false, pins: [] })
})

test('leases count against the memory budget, and older versions stay on disk', async () => {
  const node = await startNode({ dir: scratchDir(), maxMemory: 2.5 * MODEL_BYTES })
  const model = node.model('m')
  await publishAll(model, 4, (seq) => nudge(dense(1), seq))
  const lease = await model.checkout(1)
  expect(node.status().memory).toEqual({ used: 2 * MODEL_BYTES, budget: 2.5 * MODEL_BYTES })
  await expect(model.checkout(2)).rejects.toMatchObject({ code: 'over_budget', retryable: true })
  await expect(model.publish(dense(5))).rejects.toMatchObject({ code: 'over_budget' })
  lease.release()
  expect(node.status().memory.used).toBe(MODEL_BYTES)
  expect(await digestAt(model, 2)).toBe(digest(nudge(dense(1), 2)))
})

test('a reader that holds on makes the ack `pending`, stops no other reader, and the version follows its release', async () => {
  const owner = await startNode()
  const follower = await joinNode(owner, 'reader', { lockTimeout: 50 })
  const model = follower.model('m')
  await model.waitFor(await owner.model('m').publish(sparse(1)))
  const letGo = Promise.withResolvers()
  const reading = model.read(({ tensors }) => letGo.promise.then(() => digest(tensors)))
  const ack = nextEvent(follower, 'ack', ({ applied }) => !applied)
  await owner.model('m').publish(sparse(2))
  expect(await ack).toMatchObject({ code: 'pending', retryable: true, version: { seq: 2 } })
  expect(follower.status().models.m).toMatchObject({
    seq: 1,
    problem: { code: 'pending', message: expect.stringContaining('1 reader') },
  })
  expect(await liveDigest(model)).toBe(digest(sparse(1)))
  letGo.resolve(undefined)
  expect(await reading).toBe(digest(sparse(1)))
  await model.waitFor(2)
  expect([await liveDigest(model), follower.status().models.m.problem]).toEqual([digest(sparse(2)), null])
})

test('a lease taken while a version is pending is not patched when that version goes live', async () => {
  const model = (await startNode({ lockTimeout: 20 })).model('m')
  await publishAll(model, 1)
  const letGo = Promise.withResolvers()
  void model.read(() => letGo.promise)
  await expect(model.publish(sparse(2))).rejects.toMatchObject({ code: 'pending', details: { seq: 2 } })
  await expect(model.publish(sparse(3))).rejects.toMatchObject({ code: 'busy' })
  const lease = await model.checkout()
  letGo.resolve(undefined)
  await model.waitFor(2)
  expect([digest(lease.tensors), await liveDigest(model)]).toEqual([digest(sparse(1)), digest(sparse(2))])
})
