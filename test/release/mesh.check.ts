import { readFileSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { fileURLToPath } from 'node:url'
import { describe, expect, test } from 'vitest'
import {
  cli,
  eventually,
  expectAcked,
  expectHeld,
  joinDaemon,
  LOOPBACK,
  memberOf,
  startDaemon,
  untilOnline,
  untilSnapshot,
} from './support/daemon.js'
import { scratch } from './support/process.js'
import { BOTH_WAYS, current, released } from './support/sides.js'
import { nudged, sampleModel, toSafetensors } from './support/weights.js'

function fileOf(name, bytes) {
  const path = join(scratch(), name)
  writeFileSync(path, bytes)
  return path
}

describe.each(BOTH_WAYS)('the owner is $one.name, the other side $other.name', ({ one, other }) => {
  test('a follower acks a whole copy, deltas of each size, and a rollback', async () => {
    const owner = await startDaemon(one)
    const follower = await joinDaemon(other, owner, 'reader')
    const files = { 'config.json': '{}' }
    const first = sampleModel()
    // A delta of up to 16 KiB rides with its announcement, and a larger one is fetched.
    const steps = [
      [first, { files, step: 2n ** 60n, metadata: { run: 'é' } }, 512 * 1024, Infinity],
      [nudged(first, 0), {}, 1, 16 * 1024],
      [nudged(first, 1, 4), {}, 16 * 1024, 256 * 1024],
      [sampleModel(1), {}, 256 * 1024, Infinity],
    ]
    for (const [model, options, least, most] of steps) {
      const version = await owner.publish(model, { ...options, wait: true })
      expect(version.bytes).toSatisfy((bytes) => bytes >= least && bytes < most)
      expectAcked(version, [follower])
      await expectHeld([follower], version, model)
    }

    const back = await owner.cli('rollback', 'policy', '1', '--wait')
    expectAcked(back, [follower])
    await expectHeld([follower], back, first)
    expect(await follower.files()).toEqual(files)

    const [ours, theirs] = await Promise.all(
      (one === current ? [owner, follower] : [follower, owner]).map((daemon) => daemon.history()),
    )
    expect(ours).toMatchObject(theirs)
    expect(await follower.cli('verify', 'policy')).toMatchObject({ ok: true, counts: { rebuilt: 5 } })
  })

  test('a late joiner starts from a snapshot', async () => {
    const owner = await startDaemon(one)
    for (const seed of [0, 1, 2]) await owner.publish(sampleModel(seed))
    await untilSnapshot(owner)
    const model = nudged(sampleModel(2), 0)
    const version = await owner.publish(model)

    const late = await joinDaemon(other, owner, 'reader')
    await expectHeld([late], version, model)
    const retained = (await late.history()).filter(({ retained }) => retained).map(({ seq }) => seq)
    expect(retained).toEqual([4, 3])
  })

  test('a writer of the other side publishes, rolls back and pushes', async () => {
    const owner = await startDaemon(one)
    const writer = await joinDaemon(other, owner, 'writer')
    await untilOnline(writer, owner)
    const models = [sampleModel()]
    for (const start of [0, 1, 2, 3]) models.push(nudged(models[start], start))

    const first = await writer.cli('publish', 'policy', fileOf('a.safetensors', toSafetensors(models[0])), '--wait')
    expectAcked(first, [owner])
    await expectHeld([owner], first, models[0])
    await expectHeld([writer], await owner.publish(models[1]), models[1])
    await expectHeld([owner], await writer.publish(models[2]), models[2])

    const { encodeCheckpoint, encodeDelta } = other.require('weightsync/spfc')
    const pushes = [
      [models[3], encodeCheckpoint({ model: 'policy', tensors: models[3] })],
      [models[4], encodeDelta({ model: 'policy', base: models[3], tensors: models[4] })],
    ]
    for (const [model, payload] of pushes) {
      const ack = await writer.cli('push', owner.addresses[0], fileOf('update.spfc', payload))
      expect(ack).toMatchObject({ status: 'applied', from: writer.peer, bytes_received: payload.length })
      await expectHeld([owner, writer], ack.version, model)
    }

    const back = await writer.cli('rollback', 'policy', '2', '--wait')
    expectAcked(back, [owner])
    await expectHeld([owner], back, models[1])
  })

  test('the owner merges learners of both sides, by a policy that a writer of the other side set', async () => {
    const owner = await startDaemon(one)
    const [far, near] = await Promise.all([joinDaemon(other, owner, 'learner'), joinDaemon(one, owner, 'learner')])
    const writer = await joinDaemon(other, owner, 'writer')
    const all = [owner, writer, far, near]
    const base = sampleModel()
    await expectHeld(all, await owner.publish(base), base)
    const policy = { quorum: 2, maxStaleness: 1, writers: [owner.peer], takeover: 600_000 }
    await writer.setPolicy(policy)
    for (const daemon of all) await eventually(async () => expect((await daemon.round()).policy).toMatchObject(policy))

    const offer = await far.contribute(nudged(base, 0), { base: 1, samples: 3 })
    expect(offer.status).toBe('received')
    // The receipt may be the other writer's, ahead of the owner's.
    const open = { writer: owner.peer, contributions: [{ id: offer.id, samples: 3 }] }
    await eventually(async () => expect(await far.round()).toMatchObject(open))
    const { version } = await near.contribute(nudged(base, 1), { base: 1, samples: 5, wait: true })

    // The default strategy keeps a lone change whole.
    await expectHeld(all, version, nudged(nudged(base, 0), 1))
    const { contributors } = (await far.history())[0].merge
    expect(contributors.map(({ learner }) => learner).sort()).toEqual([far.peer, near.peer].sort())
    const verified = await cli(current, 'verify', 'policy', '--dir', owner.dir)
    expect(verified).toMatchObject({ ok: true, counts: { merges: 1 } })
  })

  test("a writer's revocation spreads, and its earlier version stays good", async () => {
    const options = { tolerated: ['revoked'] }
    const owner = await startDaemon(one, options)
    const [writer, follower] = await Promise.all(
      ['writer', 'reader'].map((role) => joinDaemon(other, owner, role, options)),
    )
    const first = sampleModel()
    const kept = await writer.publish(first)
    await expectHeld([owner, follower], kept, first)
    await eventually(async () => expect(await memberOf(follower, writer)).toMatchObject({ role: 'writer' }))

    await owner.cli('revoke', writer.peer)
    await eventually(async () => expect(await memberOf(follower, writer)).toBeUndefined())
    const payload = other.require('weightsync/spfc').encodeCheckpoint({ model: 'policy', tensors: nudged(first, 0) })
    await writer.stop()
    const push = writer.cli('push', follower.addresses[0], fileOf('update.spfc', payload))
    await expect(push).rejects.toThrow('"code":"revoked"')

    const late = await joinDaemon(other, owner, 'reader', options)
    await expectHeld([late], kept, first)
    const second = nudged(first, 1)
    await expectHeld([follower, late], await owner.publish(second), second)
  })

  test.each([
    ['holds the model', []],
    ['follows another model', ['--model', 'other']],
  ])('members that only dial out meet through a hub that %s', async (_, flags) => {
    const hub = await startDaemon(one, { flags: [...LOOPBACK, ...flags] })
    const [writer, learner] = await Promise.all(
      ['writer', 'learner'].map((role) => joinDaemon(other, hub, role, { flags: ['--no-listen'] })),
    )
    await Promise.all([untilOnline(writer, learner), untilOnline(learner, writer)])

    const first = sampleModel()
    const second = nudged(first, 0, 4)
    for (const model of [first, second]) {
      const version = await writer.publish(model, { waitFor: learner.peer })
      expect(version.acks).toContainEqual(expect.objectContaining({ peer: learner.peer, applied: true }))
      await expectHeld([learner], version, model)
    }

    const policy = { quorum: 1, writers: [writer.peer], takeover: 600_000 }
    await writer.setPolicy(policy)
    await eventually(async () => expect((await learner.round()).policy).toMatchObject(policy))
    const third = nudged(second, 1)
    const { version } = await learner.contribute(third, { base: 2, wait: true })
    await expectHeld([writer, learner], version, third)
    expect((await learner.history())[0].author).toBe(writer.peer)
    expect(await memberOf(writer, learner)).toMatchObject({ connected: false })
  })
})

test('a folder that the release published takes its next version from the same command', async () => {
  const owner = await startDaemon(released)
  const writer = await joinDaemon(current, owner, 'writer')
  const fixture = (name) => fileURLToPath(new URL(`../fixtures/folders/${name}`, import.meta.url))
  const cases = [
    ['lora-adapter', 'adapter_model.safetensors'],
    ['sentence-dense', '2_Dense/model.safetensors'],
    ['extra-heads', 'sparse_linear.pt'],
    ['compiled-layers', 'model.safetensors'],
    ['mixed-dtypes.safetensors', 'model.safetensors', '--dtype', 'bf16'],
  ]
  for (const [name, file, ...flags] of cases) {
    await owner.cli('publish', name, fixture(name), '--wait', ...flags)
    expectAcked(await writer.cli('publish', name, fixture(name), '--wait', ...flags), [owner])
    const copy = scratch()
    await writer.cli('export', name, copy)
    expect(readFileSync(join(copy, file), 'latin1')).not.toContain('_orig_mod')
  }
  expect((await memberOf(writer, owner)).tooOldFor.sort()).toEqual(
    cases
      .slice(0, 4)
      .map(([name]) => name)
      .sort(),
  )
})

test('a released node passes on a promotion and a deletion, and follows the model when it starts anew', async () => {
  const relay = await startDaemon(released)
  // Neither listens, so all that they hear comes through the released node.
  const writer = await joinDaemon(current, relay, 'writer', { flags: ['--no-listen'] })
  const stable = await joinDaemon(current, relay, 'reader', {
    flags: ['--no-listen', '--channel', 'stable'],
    tolerated: ['not_found'],
  })
  const first = await writer.publish(sampleModel(0))
  await expectHeld([relay], await writer.publish(sampleModel(1)), sampleModel(1))
  await writer.cli('promote', 'policy', 'stable', '--at', '1', '--wait-for', stable.peer)
  await expectHeld([stable], first, sampleModel(0))

  await writer.cli('delete', 'policy', '--yes')
  await eventually(async () => expect((await stable.status()).models).toEqual({}))
  const anew = await writer.publish(sampleModel(2))
  await expectHeld([relay], anew, sampleModel(2))
})
