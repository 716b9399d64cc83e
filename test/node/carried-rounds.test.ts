import { readdirSync, readFileSync, rmSync } from 'node:fs'
import { join } from 'node:path'
import { describe, expect, test } from 'vitest'
import { verifyFolder } from '../../src/history/verify/verify-folder.js'
import { federation, floatsOf } from '../support/federation.js'
import { f32, joinNode, scratchDir, seeded, startNode } from '../support/nodes.js'

const SOON = { timeout: 60_000 }
const carriedIn = (dir) => join(dir, 'models', readdirSync(join(dir, 'models'))[0], 'carried')
const sum = (values) => values.reduce((total, value) => total + value, 0)

describe('f32 learners of a bf16 model', () => {
  // Two blocks. The gap between two of these values is 2^-7.
  const length = 140_000
  const ones = { w: { dtype: 'BF16', shape: [length], data: new Uint16Array(length).fill(0x3fc0) } }

  test.each([
    ['fedavg', 1e-5],
    ['contributor-mean', 1e-5],
    ['contributor-mean', 3e-3],
    ['fedavg', 0.1],
  ])('move it as far as they mean to, by %s, in steps of %d', async (strategy, size) => {
    const dir = scratchDir()
    const { writer, learners } = await federation(ones, 2, { strategy }, [{ dir }])
    const random = seeded(1)
    let meant = 0
    for (let round = 1; round <= 3; round++) {
      const before = await floatsOf(writer)
      const sending = learners.map((learner) => {
        const trained = before.map((value) => value + size * (0.1 + 1.8 * random()))
        meant += (sum(trained) - sum(before)) / 2
        return learner.contribute({ w: f32(trained) }, { base: round, wait: true })
      })
      await Promise.all([...sending, writer.waitFor(round + 1)])
      const share = (sum(await floatsOf(writer)) - 1.5 * length) / meant
      expect([share > 0.8, share < 1.2]).toEqual([true, true])
    }
    expect(await verifyFolder(dir, 'm')).toMatchObject({ ok: true, counts: { merges: 3 } })
  })

  test('add up in each element, and leave alone those that nobody touched', async () => {
    const { writer, learners } = await federation({ w: { ...ones.w, shape: [64], data: ones.w.data.slice(0, 64) } }, 1)
    for (let round = 1; round <= 8; round++) {
      const trained = (await floatsOf(learners[0])).map((value, at) => value + (at < 60 ? 2 ** -10 : 0))
      await learners[0].contribute({ w: f32(trained) }, { base: round, wait: true, dtype: 'bf16' })
    }
    expect([...(await floatsOf(learners[0]))]).toEqual([...Array(60).fill(1.5 + 2 ** -7), 1.5, 1.5, 1.5, 1.5])
    expect((await writer.log()).map(({ merge }) => merge?.state).slice(6)).toEqual(['carried', 'afresh', undefined])
    const huge = learners[0].contribute({ w: f32(Array(64).fill(3.4e38)) }, { base: 9, wait: true })
    await expect(huge).rejects.toMatchObject({ code: 'non_finite' })
  })
})

describe('the outer optimiser', () => {
  const POLICY = { outerLr: 0.5, outerMomentum: 0.5, quorum: 1, takeover: 0 }
  const weights = (w, mean = 0) => ({ w: f32(w), 'bn.running_mean': f32([mean]) })

  /** Moves the first weight and the buffer by 1, and gives how far they have moved after the merge. */
  async function step(learner) {
    const read = async () => [(await floatsOf(learner))[0], (await floatsOf(learner, 'bn.running_mean'))[0]]
    const [w, mean] = await read()
    await learner.contribute(weights([w + 1, 0], mean + 1), { base: learner.version, wait: true })
    return (await read()).map((value, at) => value - [w, mean][at])
  }

  test('takes Nesterov steps after the plain rounds, across a restart, and leaves buffers alone', async () => {
    const dir = scratchDir()
    const { owner, learners } = await federation(weights([0, 0]), 1, { ...POLICY, outerWarmup: 1 }, [{ dir }])
    expect([await step(learners[0]), await step(learners[0])]).toEqual([
      [1, 1],
      [0.75, 1],
    ])
    await owner.gc({ target: 0 })
    await owner.stop()
    const again = await startNode({ dir })
    expect(await step(learners[0])).toEqual([0.875, 1])
    await again.model('m').publish((await again.model('m').draft()).tensors, { wait: true })
    expect(await step(learners[0])).toEqual([0.9375, 1])
    expect(learners[0].version.merge).toMatchObject({ outer: { lr: 0.5, momentum: 0.5 }, state: 'carried' })
    const { ok, counts } = await verifyFolder(dir, 'm')
    expect([ok, counts.merges >= 2]).toEqual([true, true])
    await again.model('m').publish(weights([5, 0]), { wait: true })
    expect([await step(learners[0]), await step(learners[0])]).toEqual([
      [1, 1],
      [0.75, 1],
    ])
  })

  test.each(['publish', 'contribution'])('and sparse uploads leave alone a buffer that a %s marks', async (by) => {
    const dir = scratchDir()
    const model = (w, variance) => ({ w: f32([w, 0]), var: f32([variance, variance / 2, variance / 4]) })
    const policy = { outerLr: 0.7, outerMomentum: 0.9, topK: 0.3, maxStaleness: 1 }
    const { writer, learners } = await federation(model(0, 1), 1, policy, [{ dir }])
    const marks = (when) => (by === when ? { buffers: ['var'] } : {})
    await writer.publish(model(0, 1), { wait: true, ...marks('publish') })
    const send = async (variance, options) => {
      await learners[0].contribute(model(1, variance), { wait: true, ...options })
      expect(await floatsOf(learners[0], 'var')).toEqual(model(1, variance).var.data)
    }
    await send(0.25, { base: 2, ...marks('contribution') })
    expect((await floatsOf(learners[0]))[0]).toBeGreaterThan(1.2)
    await writer.publish((await writer.draft()).tensors, { wait: true })
    await send(0.0625, { base: 4 })
    await send(0.03125, { base: 5 })
    await send(0.015625, { base: 5, samples: 2 })
    expect(await verifyFolder(dir, 'm')).toMatchObject({ ok: true, counts: { merges: 4 } })
    await expect(send(1, { base: 7, buffers: ['vra'] })).rejects.toThrow(/`buffers`.*"vra"/)
  })

  test('passes its momentum to the writer that takes over', async () => {
    const dir = scratchDir()
    const { owner, learners } = await federation(weights([0, 0]), 1, { ...POLICY, takeover: 600_000 })
    const second = await joinNode(owner, 'writer', { dir })
    await second.model('m').waitFor(1)
    await step(learners[0])
    await expect.poll(() => readdirSync(carriedIn(dir)).filter((name) => /^2-\w+$/.test(name)), SOON).toHaveLength(1)
    await owner.stop()
    expect(await step(learners[0])).toEqual([0.875, 1])
    expect(learners[0].version).toMatchObject({ author: second.peer, merge: { state: 'carried' } })
  })

  test('says so when its momentum is lost', async () => {
    const dir = scratchDir()
    const { owner, learners } = await federation(weights([0, 0]), 1, POLICY, [{ dir }])
    await step(learners[0])
    await owner.stop()
    const [file] = readdirSync(carriedIn(dir))
    const [, hash] = /"pieces":\[\{"hash":"(\w+)"/.exec(readFileSync(join(carriedIn(dir), file), 'utf8'))
    rmSync(join(dir, 'pieces', hash))
    const again = await startNode({ dir })
    expect(await step(learners[0])).toEqual([0.75, 1])
    expect(learners[0].version.merge.state).toBe('afresh')
    expect(again.status().problems.map(({ message }) => message)).toContainEqual(expect.stringContaining('afresh'))
  })
})

test("a stale contribution's base does not take the memory that the merge needs", async () => {
  const length = 2 ** 21
  const filled = (value) => ({ w: f32(new Float32Array(length).fill(value)) })
  const options = [{ dir: scratchDir(), maxMemory: 2.7 * 4 * length }]
  const { writer, learners } = await federation(filled(1), 1, { maxStaleness: 1 }, options)
  await writer.publish(filled(2), { wait: true })
  await learners[0].contribute(filled(1.5), { base: 1, wait: true, timeout: 20_000 })
  await writer.waitFor(3)
  expect(new Set(await floatsOf(writer))).toEqual(new Set([2.5]))
})
