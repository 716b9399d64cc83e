import { describe, expect, test } from 'vitest'
import { verifyFolder } from '../../src/history/verify/verify-folder.js'
import { federation, floatsOf } from '../support/federation.js'
import { f32, joinNode, liveBits, randomModel, scratchDir, startNode } from '../support/nodes.js'

const ONE_OF_FOUR = { topK: 0.25, topKDecay: 1, quorum: 1 }
const zeros = { w: f32([0, 0, 0, 0]) }

async function move(learner, steps, options = {}) {
  const trained = (await floatsOf(learner)).map((value, at) => value + (steps[at] ?? 0))
  await learner.contribute({ w: f32(trained) }, { base: learner.version, wait: true, ...options })
  return [...(await floatsOf(learner))]
}

describe('sparse uploads', () => {
  test('are about a hundredth of the model, are labelled, and merge into a version that verifies', async () => {
    const dir = scratchDir()
    const { owner, writer, learners, base } = await federation(randomModel(100_000), 2, { topK: 0.03 }, [{ dir }])
    const sent = await Promise.all(
      learners.map((learner, at) => learner.contribute(randomModel(100_000, at + 2), { base, wait: true })),
    )
    expect(sent.map(({ lossy, bytes }) => lossy && bytes < 4000)).toEqual([true, true])
    const version = await writer.waitFor(2)
    expect(version.bytes).toBeLessThan(1.05 * (sent[0].bytes + sent[1].bytes))
    expect(version.merge.contributors.map(({ lossy }) => lossy)).toEqual([true, true])
    const joiner = (await joinNode(owner)).model('m')
    await joiner.waitFor(2)
    expect(await liveBits(joiner)).toEqual(await liveBits(writer))
    expect(await verifyFolder(dir, 'm')).toMatchObject({ ok: true, counts: { merges: 1 } })
  })

  test('carry the rest forward, across a restart and a collection, and let it decay', async () => {
    const dir = scratchDir()
    const { writer, nodes, learners } = await federation(zeros, 1, ONE_OF_FOUR, [{}, { dir }])
    expect(await move(learners[0], [1, -8, 4, 2])).toEqual([0, -8, 0, 0])
    await nodes[0].gc({ target: 0 })
    await nodes[0].stop()
    const again = (await startNode({ dir })).model('m')
    await again.waitFor(2)
    expect(await move(again, [])).toEqual([0, -8, 4, 0])
    await writer.setPolicy({ topKDecay: 0.5 })
    await expect.poll(async () => (await again.round()).policy.topKDecay, { timeout: 60_000 }).toBe(0.5)
    expect(await move(again, [])).toEqual([0, -8, 4, 1])
  })

  test('take back what is refused, once, but nothing that is not finite', async () => {
    const { writer, learners, base } = await federation(zeros, 1, ONE_OF_FOUR)
    await writer.publish({ w: f32([0, 0, 0, 1]) }, { wait: true })
    await expect(learners[0].contribute({ w: f32([8, 2, 0, 0]) }, { base })).rejects.toMatchObject({
      code: 'stale_base',
    })
    await expect(move(learners[0], [0, 64, Number.NaN])).rejects.toMatchObject({ code: 'non_finite' })
    expect(await move(learners[0], [])).toEqual([8, 0, 0, 1])
    expect(await move(learners[0], [])).toEqual([8, 2, 0, 1])
    expect(await move(learners[0], [])).toEqual([8, 2, 0, 1])
  })

  test('count the same work once', async () => {
    const { writer, learners, base } = await federation(zeros, 1, { ...ONE_OF_FOUR, quorum: 2 })
    const send = () => learners[0].contribute({ w: f32([8, 2, 0, 0]) }, { base })
    expect(await send()).toEqual(await send())
    await writer.setPolicy({ quorum: 1 })
    await learners[0].waitFor(2)
    expect(await move(learners[0], [])).toEqual([8, 2, 0, 0])
  })

  test('send buffers and integers whole, and carry nothing of them', async () => {
    const model = (value, w) => ({
      count: { dtype: 'I32', shape: [], data: Int32Array.of(value) },
      'bn.running_var': f32([value, 0.1 * value]),
      w: f32([w, 0, 0, 0]),
    })
    const { writer, learners, base } = await federation(model(0, 0), 1, ONE_OF_FOUR)
    await writer.publish(model(1, 0), { wait: true })
    await expect(learners[0].contribute(model(7, 4), { base })).rejects.toMatchObject({ code: 'stale_base' })
    await learners[0].contribute(model(3, 2), { base: 2, wait: true })
    expect(Object.fromEntries((await learners[0].draft()).tensors)).toMatchObject(model(3, 6))
  })
})
