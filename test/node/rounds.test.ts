import { describe, expect, test } from 'vitest'
import { DEFAULT_POLICY, orderWriters, tally } from '../../src/node/rounds/rules.js'
import { f32, joinNode, scratchDir, startNode } from '../support/nodes.js'

const SOON = { timeout: 60_000 }
const weights = (values, own = 0) => ({ w: f32(values), 'own.bias': f32([own]) })
const valuesOf = (model, name = 'w') => model.read(({ tensors }) => [...tensors.get(name).data])

async function federation(count, policy = {}, options = {}) {
  const owner = await startNode(options)
  const writer = owner.model('m')
  await writer.setPolicy(policy)
  const nodes = []
  while (nodes.length < count) nodes.push(await joinNode(owner, 'learner'))
  const base = await writer.publish(weights([1, 2, 3, 4]), { wait: true })
  return { owner, writer, nodes, learners: nodes.map((node) => node.model('m')), base }
}

describe('a round', () => {
  test('waits for every learner that is online, and weighs them by samples', async () => {
    const { writer, nodes, learners, base } = await federation(2)
    const first = await learners[0].contribute(weights([2, 2, 3, 4]), { base, samples: 3 })
    expect(first.status).toBe('received')
    expect(await learners[0].contribute(weights([2, 2, 3, 4]), { base, samples: 3 })).toEqual(first)
    await expect(learners[0].contribute(weights([7, 2, 3, 4]), { base })).rejects.toMatchObject({
      code: 'already_contributed',
    })
    expect(await learners[1].round()).toMatchObject({
      quorum: 2,
      missing: [nodes[1].peer],
      contributions: [{ id: first.id }],
    })
    const second = await learners[1].contribute(weights([6, 2, 3, 0]), { base, wait: true })
    expect(second).toMatchObject({ status: 'merged', version: { seq: 2 } })
    expect(await valuesOf(learners[1])).toEqual([3, 2, 3, 0])
    const { merge } = await writer.waitFor(2)
    expect(merge).toMatchObject({ strategy: 'contributor-mean', mergedElements: 2, norm: Math.sqrt(20) })
    expect(merge.contributors.map(({ id }) => id)).toEqual([first.id, second.id].sort())
    await learners[0].waitFor(2)
    expect(await learners[0].contribute(weights([2, 2, 3, 4]), { base, samples: 3 })).toMatchObject({
      status: 'merged',
      version: { seq: 2 },
    })
  })

  test('closes at its deadline, or when the missing learner leaves', async () => {
    const { writer, nodes, learners, base } = await federation(2, { deadline: 100 })
    const { version } = await learners[0].contribute(weights([5, 2, 3, 4]), { base, wait: true })
    await writer.setPolicy({ deadline: 600_000 })
    await learners[0].contribute(weights([6, 2, 3, 4]), { base: version })
    await nodes[1].stop()
    await learners[0].waitFor(3)
    expect(await valuesOf(learners[0])).toEqual([6, 2, 3, 4])
  })

  test('refuses by name, and merges the rest', async () => {
    const { nodes, learners, base } = await federation(3, { maxNorm: 10 })
    const refusal = (code, index, cause) => ({
      code,
      message: expect.stringMatching(new RegExp(`${nodes[index].peer}.*${cause}`)),
    })
    await expect(learners[0].contribute(weights([Number.NaN, 2, 3, 4]), { base })).rejects.toMatchObject(
      refusal('non_finite', 0, '"w"'),
    )
    await expect(learners[1].contribute(weights([1e6, 2, 3, 4]), { base })).rejects.toMatchObject(
      refusal('norm_exceeded', 1, 'max-norm'),
    )
    await expect(learners[2].contribute(weights([1]), { base })).rejects.toMatchObject({ code: 'shape_mismatch' })
    for (const samples of [0, -1, Infinity, Number.NaN]) {
      await expect(learners[2].contribute(weights([2, 2, 3, 4]), { base, samples })).rejects.toMatchObject({
        code: 'bad_samples',
      })
    }
    await learners[2].contribute(weights([2, 2, 3, 4]), { base, wait: true })
    expect(await valuesOf(learners[2])).toEqual([2, 2, 3, 4])
  })

  test('refuses a stale base with the head, or within the limit applies its difference', async () => {
    const { writer, learners, base } = await federation(1)
    const { seq, id } = await writer.publish(weights([10, 20, 3, 4]), { wait: true })
    await expect(learners[0].contribute(weights([2, 2, 3, 4]), { base })).rejects.toMatchObject({
      code: 'stale_base',
      details: { head: { seq, id } },
    })
    await writer.setPolicy({ maxStaleness: 1 })
    await learners[0].contribute(weights([2, 2, 3, 4]), { base, wait: true })
    expect(await valuesOf(learners[0])).toEqual([11, 20, 3, 4])
  })

  test('refuses work on a version that was rolled back, until that is restored', async () => {
    const { writer, learners } = await federation(1, { maxStaleness: 8 })
    const send = (base, last) => learners[0].contribute(weights([base === 2 ? 9 : 1, 2, 3, last]), { base, wait: true })
    await writer.publish(weights([9, 2, 3, 4]))
    await writer.rollback(1, { wait: true })
    await expect(send(2, 5)).rejects.toMatchObject({
      code: 'stale_base',
      message: expect.stringContaining('rolled back'),
    })
    await send(1, 6)
    await expect(send(2, 7)).rejects.toMatchObject({ code: 'stale_base' })
    expect(await valuesOf(writer)).toEqual([1, 2, 3, 6])
    await writer.rollback(2, { wait: true })
    await send(2, 8)
    expect(await valuesOf(learners[0])).toEqual([9, 2, 3, 8])
  })

  test('does not wait for a learner that is on hold or on a channel', async () => {
    const { owner, writer, learners, base } = await federation(2)
    await writer.promote('stable')
    await (await joinNode(owner, 'learner', { channel: 'stable' })).model('m').waitFor(1)
    await learners[1].hold()
    await learners[0].contribute(weights([2, 2, 3, 4]), { base, wait: true, timeout: 20_000 })
    await learners[1].resume()
    await expect.poll(async () => (await writer.round()).quorum, SOON).toBe(2)
  })

  test('ends for those who wait when the model is deleted, and leaves nothing for the next', async () => {
    const { writer, nodes, learners, base } = await federation(2)
    const waiting = learners[0]
      .contribute(weights([2, 2, 3, 4]), { base, wait: true, timeout: 20_000 })
      .catch((error) => error)
    await expect.poll(async () => (await writer.round()).contributions.length, SOON).toBe(1)
    await writer.delete()
    expect(await waiting).toMatchObject({ code: 'not_found', message: expect.stringContaining('"m" has been deleted') })
    await writer.publish(weights([0, 0, 0, 0]), { wait: true })
    expect(await writer.round()).toMatchObject({ contributions: [], refused: [] })
    expect(nodes[0].status().problems).toEqual([])
  })

  test('names the learners whose work was refused, here or by their own node, until they contribute', async () => {
    const { writer, nodes, learners, base } = await federation(3, { quorum: 3 })
    await learners[0].contribute(weights([Number.NaN, 2, 3, 4]), { base }).catch(() => {})
    await learners[1].contribute(weights([1]), { base }).catch(() => {})
    await learners[2].contribute(weights([2, 2, 3, 4]), { base })
    await expect
      .poll(() => learners[2].round(), SOON)
      .toMatchObject({
        missing: [nodes[1].peer, nodes[0].peer],
        refused: [
          { learner: nodes[0].peer, code: 'non_finite' },
          { learner: nodes[1].peer, code: 'shape_mismatch', message: expect.stringContaining('"w"') },
        ],
      })
    await learners[0].contribute(weights([3, 2, 3, 4]), { base })
    expect(await writer.round()).toMatchObject({ missing: [nodes[1].peer], refused: [{ learner: nodes[1].peer }] })
  })

  test('weighs stale work less, and shows its staleness and metrics', async () => {
    const { writer, learners, base } = await federation(2, { maxStaleness: 1, staleWeight: 0.5 })
    await writer.publish(weights([10, 2, 3, 4]), { wait: true, metadata: { run: '7' } })
    await learners[0].contribute(weights([7, 2, 3, 4]), { base, metrics: { loss: 1.5 } })
    expect((await learners[1].round()).contributions).toMatchObject([{ staleness: 1, metrics: { loss: 1.5 } }])
    for (const metrics of [{ loss: Number.NaN }, { '\u001b': 1 }, [1]])
      await expect(learners[1].contribute(weights([1, 2, 3, 4]), { base: 2, metrics })).rejects.toThrow(/Metrics/)
    await learners[1].contribute(weights([13, 2, 3, 4]), { base: 2, wait: true })
    expect(await valuesOf(learners[1])).toEqual([14, 2, 3, 4])
    const [{ merge, metadata }] = await learners[1].log()
    expect(metadata).toEqual({ run: '7' })
    expect(merge.contributors.map(({ staleness, metrics }) => [staleness, metrics]).sort()).toEqual([
      [0, undefined],
      [1, { loss: 1.5 }],
    ])
  })

  test('is not made stale by equal weights, nor larger by a learner that arrives', async () => {
    const { owner, writer, learners, base } = await federation(2)
    await learners[0].contribute(weights([3, 2, 3, 4]), { base })
    await joinNode(owner, 'learner')
    await writer.publish(weights([1, 2, 3, 4]), { wait: true })
    const { version } = await learners[1].contribute(weights([5, 2, 3, 4]), { base, wait: true })
    expect([version.seq, await valuesOf(learners[1])]).toEqual([3, [4, 2, 3, 4]])
  })

  test('merges nothing below its minimum, and then at once', async () => {
    const { writer, learners, base } = await federation(3, { minimum: 2, deadline: 1 })
    await learners[0].contribute(weights([3, 2, 3, 4]), { base })
    await learners[1].contribute(weights([5, 2, 3, 4]), { base, wait: true })
    expect(await valuesOf(learners[1])).toEqual([4, 2, 3, 4])
    await expect(writer.setPolicy({ quorum: 1 })).rejects.toThrow(/minimum/)
  })

  test('leaves excluded tensors local', async () => {
    const { learners, base } = await federation(1, { exclude: ['own.*'] })
    const mine = weights([2, 2, 3, 4], 9)
    await learners[0].contribute(mine, { base, wait: true })
    await learners[0].copyTo(mine, { keepLocal: true })
    expect([await valuesOf(learners[0], 'own.bias'), [...mine['own.bias'].data]]).toEqual([[0], [9]])
  })

  test('takes no contribution from a reader, and no policy that makes no sense', async () => {
    const { owner, writer, base } = await federation(0)
    const reader = (await joinNode(owner)).model('m')
    await expect(reader.contribute(weights([2, 2, 3, 4]), { base })).rejects.toMatchObject({ code: 'forbidden' })
    await expect(reader.setPolicy({ quorum: 1 })).rejects.toMatchObject({ code: 'forbidden' })
    await expect(writer.setPolicy({ quorum: 0 })).rejects.toThrow(/quorum/)
  })
})

describe('a contribution outlives', () => {
  test("the writer's restart, even with its learner gone", async () => {
    const dir = scratchDir()
    const { owner, nodes, learners, base } = await federation(2, { quorum: 2 }, { dir })
    await learners[0].contribute(weights([3, 2, 3, 4]), { base })
    await Promise.all([nodes[0].stop(), owner.stop()])
    await startNode({ dir })
    await learners[1].contribute(weights([5, 2, 3, 4]), { base, wait: true })
    expect(await valuesOf(learners[1])).toEqual([4, 2, 3, 4])
  })

  test("its learner's restart, while no writer is online", async () => {
    const [writerDir, learnerDir] = [scratchDir(), scratchDir()]
    const owner = await startNode({ dir: writerDir })
    const learner = await joinNode(owner, 'learner', { dir: learnerDir })
    const base = await owner.model('m').publish(weights([1, 2, 3, 4]), { wait: true })
    await owner.stop()
    const { id, status } = await learner.model('m').contribute(weights([3, 2, 3, 4]), { base, timeout: 200 })
    expect(status).toBe('queued')
    await learner.stop()
    await joinNode(await startNode({ dir: writerDir }), 'learner', { dir: learnerDir }).then(async (again) => {
      expect((await again.model('m').waitFor(2)).merge.contributors).toMatchObject([{ id }])
    })
  })

  test('the merging writer, when another takes over', async () => {
    const { owner, learners, base } = await federation(2, { quorum: 2 })
    const second = await joinNode(owner, 'writer')
    await second.model('m').waitFor(1)
    await learners[0].contribute(weights([3, 2, 3, 4]), { base })
    await owner.stop()
    await expect.poll(async () => (await learners[1].round().catch(() => ({}))).writer, SOON).toBe(second.peer)
    await learners[1].contribute(weights([5, 2, 3, 4]), { base, wait: true })
    expect(learners[1].version).toMatchObject({ seq: 2, author: second.peer })
    expect(await valuesOf(learners[1])).toEqual([4, 2, 3, 4])
  })
})

describe('the rules', () => {
  test('order writers by the policy, then the owner, then by id', () => {
    expect(orderWriters(['b', 'owner', 'a', 'z'], { ...DEFAULT_POLICY, writers: ['away', 'z'] }, 'owner')).toEqual([
      'z',
      'owner',
      'a',
      'b',
    ])
  })

  test('count the deadline from the first contribution', () => {
    const state = {
      queued: [
        { learner: 'b', queuedAt: 70 },
        { learner: 'a', queuedAt: 50 },
      ],
      expected: ['a', 'c'],
    }
    const policy = { ...DEFAULT_POLICY, deadline: 100 }
    expect(tally(state, policy, 149)).toEqual({ missing: ['c'], quorum: 3, closesAt: 150, closed: false })
    expect(tally(state, policy, 150).closed).toBe(true)
    expect(tally(state, { ...policy, quorum: 2 }, 70).closed).toBe(true)
    expect(tally({ queued: [], expected: [] }, policy, 1e9).closed).toBe(false)
  })

  test('give the others a grace period after the quorum, but not past the deadline', () => {
    const state = { queued: [{ learner: 'a', queuedAt: 50 }], expected: ['a', 'b'] }
    const policy = { ...DEFAULT_POLICY, deadline: 100, quorum: 1, grace: 20 }
    expect(tally(state, policy, 69)).toMatchObject({ closesAt: 70, closed: false })
    expect(tally(state, policy, 70).closed).toBe(true)
    expect(tally(state, { ...policy, grace: 500 }, 150).closed).toBe(true)
    expect(tally({ ...state, expected: ['a'] }, policy, 50).closed).toBe(true)
  })
})
