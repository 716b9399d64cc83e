import { readFileSync } from 'node:fs'
import { join } from 'node:path'
import { fileURLToPath } from 'node:url'
import { expect, test } from 'vitest'
import { filesIn } from '../history/samples.js'
import { cli, expectHeld, joinDaemon, LOOPBACK, startDaemon, untilSnapshot } from './support/daemon.js'
import { scratch } from './support/process.js'
import { current, released } from './support/sides.js'
import { digestOf, fromSafetensors, nudged, sampleModel } from './support/weights.js'

const FILES = { 'config.json': '{"layers":2}', 'tokenizer/vocab.txt': 'a\nb\n' }
const POLICY = { quorum: 1, strategy: 'fedavg', maxStaleness: 2, exclude: ['steps'] }

/** A released owner and learner that have done all that leaves a trace in a folder. `models` has each version's bits. */
async function releasedMesh(mirror) {
  const owner = await startDaemon(released, { flags: [...LOOPBACK, '--mirror', mirror, '--max-disk', '64MiB'] })
  const learner = await joinDaemon(released, owner, 'learner')
  const strangers = [scratch(), scratch()]
  const [allowed, revoked] = await Promise.all(strangers.map((dir) => cli(released, 'id', '--dir', dir)))
  for (const { peer } of [allowed, revoked]) await owner.call('POST', 'allow', { body: { peer, role: 'writer' } })
  await owner.call('POST', 'revoke', { body: { target: revoked.peer } })
  await owner.setPolicy(POLICY)

  // Two dense deltas call for a snapshot.
  const models = [sampleModel(0), sampleModel(1), sampleModel(2), nudged(sampleModel(2), 0)]
  for (const [step, model] of models.entries()) {
    await owner.publish(model, { step, wait: true, metadata: { run: 'first' }, files: step === 0 ? FILES : undefined })
  }
  await Promise.all([owner, learner].map(untilSnapshot))
  await owner.call('PUT', 'models/policy/pins/best', { body: { version: 2 } })

  models.push(nudged(models[3], 1))
  const { version } = await learner.contribute(models[4], { base: 4, samples: 7, wait: true })
  await expectHeld([owner, learner], version, models[4])
  return { owner, learner, models, allowedDir: strangers[0], revokedDir: strangers[1] }
}

/** What a node knows from its folder. */
async function stateOf(daemon) {
  const { peer, mesh, role, addresses, disk, peers, models } = await daemon.status()
  const members = Object.fromEntries(peers.map(({ peer, role, ticket }) => [peer, { role, ticket }]))
  const [history, { policy }] = await Promise.all([daemon.history(), daemon.round()])
  // A node moves if its port has been taken meanwhile.
  const hosts = addresses.map((address) => address.split('/tcp/')[0])
  return { peer, mesh, role, hosts, budget: disk.budget, members, pins: models.policy.pins, history, policy }
}

test("the release's data folders open whole, verify, and take more versions", async () => {
  const mirror = scratch()
  const { models, allowedDir, revokedDir, ...old } = await releasedMesh(mirror)
  const ticket = await old.owner.invite('reader')
  const before = await Promise.all([old.owner, old.learner].map(stateOf))
  expect(before[0]).toMatchObject({ budget: 64 * 2 ** 20, pins: { best: { seq: 2 } }, policy: POLICY })
  expect(before[0].history.map(({ kind }) => kind)).toEqual(['merge', 'publish', 'publish', 'publish', 'publish'])
  await Promise.all([old.owner.stop(), old.learner.stop()])

  for (const { dir } of [old.owner, old.learner]) {
    const [theirs, ours] = await Promise.all(
      [released, current].map((side) => cli(side, 'verify', 'policy', '--dir', dir)),
    )
    expect(theirs).toMatchObject({ ok: true, counts: { rebuilt: 5 } })
    expect(ours).toMatchObject(theirs)
  }

  // Each starts with no flags and no peer, so that all it knows comes from its folder.
  for (const [index, { dir }] of [old.owner, old.learner].entries()) {
    const alone = await startDaemon(current, { dir, flags: [] })
    expect(await stateOf(alone)).toMatchObject(before[index])
    for (const [at, model] of models.entries()) expect(await alone.digest({ at: at + 1 })).toEqual(digestOf(model))
    expect(await alone.files()).toEqual(FILES)
    await alone.stop()
  }

  const files = () => String([...filesIn(old.owner.dir)])
  const migrated = files()
  await expect(cli(released, 'run', '--dir', old.owner.dir)).rejects.toThrow('[future_format]')
  expect(files()).toBe(migrated)

  const tolerated = ['revoked']
  const owner = await startDaemon(current, { dir: old.owner.dir, flags: [], tolerated })
  const learner = await startDaemon(current, { dir: old.learner.dir, flags: [], tolerated })
  const joining = (address) => [...LOOPBACK, '--join', address]
  const writer = await startDaemon(current, { dir: allowedDir, flags: joining(owner.addresses[0]), tolerated })
  const reader = await startDaemon(current, { flags: joining(ticket), tolerated })
  const refused = cli(current, 'run', '--dir', revokedDir, ...joining(owner.addresses[0]))
  await expect(refused).rejects.toThrow('[revoked]')

  const all = [owner, learner, writer, reader]
  await expectHeld(all, before[0].history[0], models[4])
  const sixth = nudged(models[4], 2)
  await expectHeld(all, await writer.publish(sixth), sixth)
  const seventh = nudged(sixth, 3)
  await expectHeld(all, (await learner.contribute(seventh, { base: 6, wait: true })).version, seventh)
  await expectHeld(all, await owner.cli('rollback', 'policy', 'best'), models[1])

  await owner.logged({ event: 'mirror', seq: 8 })
  const mirrored = (name) => readFileSync(join(mirror, 'policy', name))
  expect(digestOf(fromSafetensors(mirrored('model.safetensors')).model)).toEqual(digestOf(models[1]))
  for (const [name, text] of Object.entries(FILES)) expect(String(mirrored(name))).toBe(text)
  expect(await owner.cli('verify', 'policy')).toMatchObject({ ok: true, counts: { rebuilt: 8, merges: 2 } })
})

test('a folder that the release published takes its next version from the same command', async () => {
  const cases = [['lora-adapter'], ['sentence-dense'], ['extra-heads'], ['mixed-dtypes.safetensors', '--dtype', 'bf16']]
  const publishAll = (daemon) =>
    Promise.all(
      cases.map(([name, ...flags]) =>
        daemon.cli('publish', name, fileURLToPath(new URL(`../fixtures/folders/${name}`, import.meta.url)), ...flags),
      ),
    )
  const old = await startDaemon(released)
  const before = await publishAll(old)
  await old.stop()
  expect(await publishAll(await startDaemon(current, { dir: old.dir }))).toMatchObject(
    before.map(({ id, files }) => ({ parent: id, files, changedElements: 0 })),
  )
})
