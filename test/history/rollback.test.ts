import { expect, test } from 'vitest'
import { f32, joinNode, scratchDir, startNode } from '../support/nodes.js'
import { dense, digest, liveDigest, publishAll, sparse } from './samples.js'

test('a rollback is a new version, as a delta, with the old step, metadata and files, and the mesh follows', async () => {
  const owner = await startNode({ dir: scratchDir() })
  const follower = await joinNode(owner)
  const model = owner.model('m')
  const config = (text) => new Map([['config.json', new TextEncoder().encode(text)]])
  const good = await model.publish(sparse(1), { step: 10, metadata: { run: 'a' }, files: config('good') })
  await follower.model('m').waitFor(await model.publish(sparse(2), { step: 20, files: config('bad') }))

  const back = await model.rollback(good.id.slice(0, 12), { wait: true })
  expect(back).toMatchObject({ seq: 3, kind: 'rollback', step: 10, metadata: { run: 'a' }, checksum: good.checksum })
  expect(back).toMatchObject({ restores: { seq: 1, id: good.id }, acks: [{ applied: true, peer: follower.peer }] })
  expect(back.bytes).toBeLessThan(good.bytes / 10)
  const lease = await follower.model('m').checkout()
  expect(digest(lease.tensors)).toBe(digest(sparse(1)))
  expect(await lease.files()).toEqual(config('good'))
  await expect(follower.model('m').rollback(1)).rejects.toMatchObject({ code: 'forbidden' })
})

test('a rollback crosses a change of layout, and can restore the head itself', async () => {
  const model = (await startNode()).model('m')
  await model.publish(sparse(1))
  await model.publish({ other: f32([1, 2]) }, { newLayout: true })
  for (const seq of [1, 3]) {
    await model.rollback(seq)
    expect(await liveDigest(model)).toBe(digest(sparse(1)))
  }
  expect(model.version).toMatchObject({ seq: 4, changedElements: 0 })
})

test('a rollback to a version that is unknown or reclaimed changes nothing', async () => {
  const node = await startNode({ dir: scratchDir() })
  const model = node.model('m')
  await publishAll(model, 6, dense)
  await node.gc({ target: 0 })
  await expect(model.rollback(9)).rejects.toMatchObject({ code: 'not_found' })
  await expect(model.rollback(1)).rejects.toMatchObject({ code: 'gone' })
  await expect(model.rollback('yesterday')).rejects.toMatchObject({ code: 'bad_argument' })
  expect([model.version?.seq, await liveDigest(model)]).toEqual([6, digest(dense(6))])
})

test('`expect` lets one of two racing publishes through, and stops a trainer after a rollback', async () => {
  const model = (await startNode()).model('m')
  const first = await model.publish(sparse(1), { expect: 0 })
  const race = await Promise.allSettled([2, 3].map((seed) => model.publish(sparse(seed), { expect: first })))
  expect(race).toMatchObject([
    { value: { seq: 2 } },
    { reason: { code: 'head_moved', retryable: false, details: { head: { seq: 2 } } } },
  ])
  const trainers = model.version
  await expect(model.rollback(1, { expect: 1 })).rejects.toMatchObject({ code: 'head_moved' })
  await model.rollback(1, { expect: trainers.id.slice(0, 12) })
  for (const selector of [trainers, 2, '2', trainers.id, 0])
    await expect(model.publish(sparse(4), { expect: selector })).rejects.toMatchObject({ code: 'head_moved' })
  expect([model.version?.seq, await liveDigest(model)]).toEqual([3, digest(sparse(1))])
})
