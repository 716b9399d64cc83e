import { expect, test } from 'vitest'
import { eventually, expectHeld, joinDaemon, memberOf, startDaemon } from './support/daemon.js'
import { current, released } from './support/sides.js'
import { nudged, sampleModel } from './support/weights.js'

const REFUSALS = { tolerated: ['norm_exceeded', 'unsupported_version'] }

/** Its bf16 tensor as f32, a little larger. */
function finer(model, step) {
  const data = new Float32Array(Uint32Array.from(model.embed.data, (code) => code << 16).buffer)
  return { ...model, embed: { ...model.embed, dtype: 'F32', data: data.map((value) => value * (1 + step)) } }
}

test('a released writer verifies the rounds that it could merge, and refuses those that it could not', async () => {
  const owner = await startDaemon(current, REFUSALS)
  const old = await joinDaemon(released, owner, 'writer', REFUSALS)
  const learner = await joinDaemon(current, owner, 'learner', REFUSALS)
  const base = sampleModel()
  await expectHeld([old, learner], await owner.publish(base), base)
  await eventually(async () => expect(await memberOf(learner, old)).toMatchObject({ online: true }))
  const setPolicy = async (policy) => {
    await owner.setPolicy(policy)
    await eventually(async () => expect((await learner.round()).policy).toMatchObject(policy))
  }

  await setPolicy({ quorum: 2, writers: [old.peer], takeover: 600_000 })
  await learner.contribute(finer(base, 0.01), { base: 1, samples: 3 })
  await owner.contribute(nudged(base, 0), { base: 1, wait: true })
  await setPolicy({ quorum: 3, writers: [owner.peer] })
  await learner.reach({ seq: 2, id: (await owner.history())[0].id })
  await Promise.all([
    learner.contribute(finer(base, 0.03), { base: 2 }),
    owner.contribute(finer(base, 0.02), { base: 2 }),
  ])
  await eventually(async () => expect((await old.round()).contributions).toHaveLength(2))
  const { version } = await old.contribute(nudged(base, 1), { base: 2, wait: true })
  expect(await owner.reach(version)).toMatchObject({ author: owner.peer })
  expect(await old.cli('verify', 'policy')).toMatchObject({ ok: true })
  expect(await owner.cli('verify', 'policy')).toMatchObject({ ok: true })

  await setPolicy({ quorum: 1, writers: [old.peer], outerLr: 0.5, takeover: 600_000 })
  await eventually(async () => expect((await old.round()).policy.writers).toEqual([old.peer]))
  expect(await memberOf(owner, old)).toMatchObject({ tooOldFor: ['policy'] })
  await expect(learner.contribute(nudged(base, 2), { base: 3, wait: true })).rejects.toThrow(/too old/)
  expect((await old.history())[0].seq).toBe(3)
})

test('a released learner takes part in sparse rounds, and follows them', async () => {
  const owner = await startDaemon(current)
  const [old, learner] = await Promise.all([
    joinDaemon(released, owner, 'learner'),
    joinDaemon(current, owner, 'learner'),
  ])
  const base = sampleModel()
  await owner.setPolicy({ quorum: 1, topK: 0.03 })
  await expectHeld([old, learner], await owner.publish(base), base)
  await eventually(async () => expect(await memberOf(owner, old)).toMatchObject({ tooOldFor: ['policy'] }))
  await eventually(async () => expect((await learner.round()).policy.topK).toBe(0.03))
  const { version, lossy } = await learner.contribute(sampleModel(1), { base: 1, wait: true })
  await old.reach(version)
  expect([lossy, await old.digest()]).toEqual([true, await learner.digest()])
  expect(await old.contribute(sampleModel(2), { base: 2, wait: true })).toMatchObject({ version: { seq: 3 } })
})
