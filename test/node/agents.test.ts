import { expect, test } from 'vitest'
import { bitsOf, f32, joinNode, nextEvent, nudge, randomModel, startNode } from '../support/nodes.js'

async function pair() {
  const owner = await startNode()
  const agent = await joinNode(owner, 'learner', { name: 'agent' })
  return { owner, agent, source: owner.model('m'), model: agent.model('m') }
}

test('follow keeps arrays at each version, whole, and the ack waits for onVersion', async () => {
  const { source, model } = await pair()
  const [weights, own] = [randomModel(5000), randomModel(5000, 2)]
  const seen = []
  const follower = await model.follow(own, { onVersion: async ({ seq }) => seen.push(await seq) })
  const reading = follower.read(({ seq }) => seq)
  for (const share of [0.01, 0.01, 1, 0.01]) {
    const { seq } = await source.publish(nudge(weights, seen.length, share), { waitFor: 1 })
    expect([seen.at(-1), bitsOf(own)]).toEqual([seq, bitsOf(weights)])
  }
  expect(await reading).toBe(1)
  const before = bitsOf(weights)
  await follower.read(async () => {
    for (const seed of [7, 8]) await model.waitFor(await source.publish(nudge(weights, seed)))
    expect(bitsOf(own)).toEqual(before)
  })
  expect(await follower.waitFor(6)).toMatchObject({ seq: 6 })
  expect(bitsOf(own)).toEqual(bitsOf(weights))
  follower.close()
  await source.publish(nudge(weights, 9), { waitFor: 1 })
  expect(follower.version.seq).toBe(6)
})

test('follow widens to f32, and takes a part only when told to', async () => {
  const { source, model } = await pair()
  await model.waitFor(await source.publish({ a: f32([1, 2]), b: f32([3]) }, { dtype: 'bf16' }))
  const own = { a: f32([0, 0]), extra: f32([9]) }
  await expect(model.follow({ a: own.a })).rejects.toThrow(/no array for tensor "b".*partial/)
  await model.follow(own, { partial: true })
  await source.publish({ a: f32([1, 4]), b: f32([3]) }, { dtype: 'bf16', waitFor: 1 })
  expect([...own.a.data, ...own.extra.data]).toEqual([1, 4, 9])
})

test('a version that the arrays cannot take changes nothing, and the publisher hears why', async () => {
  const { owner, source, model } = await pair()
  const own = { a: f32([0]) }
  const follower = await model.follow(own)
  await source.publish({ a: f32([1]) }, { waitFor: 1 })
  const failure = await source
    .publish({ a: f32([1, 2]) }, { newLayout: true, wait: true, timeout: 3000 })
    .catch((error) => error)
  expect(failure.message).toMatch(/agent \(\w+\): .*"a" has shape \[2\], not \[1\]/)
  await expect(follower.waitFor(2)).rejects.toMatchObject({ code: 'shape_mismatch' })
  expect([await follower.read(({ seq }) => seq), ...own.a.data]).toEqual([1, 1])
  await source.publish({ a: f32([3]) }, { newLayout: true, waitFor: 1 })
  expect([follower.error, own.a.data[0], owner.status().peers[0].lastError]).toEqual([undefined, 3, null])
})

test('updates gives copies of what has changed, acks when asked for more, and ends with the node', async () => {
  const { agent, source, model } = await pair()
  await source.publish({ a: f32([1]), b: f32([2]) })
  const updates = model.updates()
  const { value: first } = await updates.next()
  expect([[...first.changed.keys()], agent.status().ready]).toEqual([['a', 'b'], false])
  const [second] = await Promise.all([updates.next(), source.publish({ a: f32([1]), b: f32([5]) })])
  expect(bitsOf(second.value.changed)).toEqual(bitsOf(new Map([['b', f32([5])]])))
  expect(first.changed.get('b').data[0]).toBe(2)
  const last = updates.next()
  await agent.stop()
  expect(await last).toEqual({ done: true, value: undefined })
})

test('an option that a call does not have is reported once, with the one that was meant and without its value', async () => {
  const node = await startNode({ listen: [], ticket: 'a secret' })
  const heard = await nextEvent(node, 'problem')
  expect(heard).toMatchObject({
    code: 'bad_argument',
    message: expect.stringMatching(/"ticket".*Did you mean `join`\?$/),
  })
  for (const value of [1, 2]) await node.model('m').publish({ a: f32([value]) }, { wait_for: 1, colour: 'red' })
  expect(node.status().problems.map(({ message }) => message)).toEqual([
    expect.stringMatching(/^`publish` has no option "colour".* It takes signal, /),
    expect.stringMatching(/"wait_for".*Did you mean `waitFor`/),
    expect.not.stringContaining('secret'),
  ])
})
