// Membership never changes by surprise.
import { cpSync } from 'node:fs'
import { describe, expect, onTestFinished, test } from 'vitest'
import { nodeOn, noSpace, SimulatedDisk } from '../history/simulated-disk.js'
import { joinDaemon, saveModel, scratch, smallModel, startDaemon } from '../support/daemon.js'
import { joinNode, randomModel, scratchDir, startNode } from '../support/nodes.js'

const SOON = { timeout: 60_000 }
const knows = (node, peer) => node.status().peers.some((member) => member.peer === peer)

test('an owner that does not follow a model takes none of it back by revoking its writer', async () => {
  const owner = await startNode({ models: ['other'] })
  const [writer, reader] = [await joinNode(owner, 'writer'), await joinNode(owner)]
  for (let seed = 1; seed <= 6; seed++)
    await writer.model('m').publish(randomModel(1000, seed), { waitFor: [reader.peer] })
  await expect.poll(() => owner.status().peers.map(({ models }) => models.m?.seq), SOON).toEqual([6, 6])
  const { id } = reader.model('m').version
  const cutoffs = []
  await owner.revoke(writer.peer, { onCutoff: (cutoff) => cutoffs.push(cutoff) })
  await expect.poll(() => knows(reader, writer.peer), SOON).toBe(false)
  expect(await (await joinNode(owner)).model('m').waitFor(6)).toMatchObject({ id })
  expect(reader.model('m').version.id).toBe(id)
  expect(cutoffs).toEqual([{ model: 'm', kept: { seq: 6, id }, cut: null }])
})

describe.each([
  ['revoked', (owner, peer) => owner.revoke(peer)],
  ['made a reader', (owner, peer) => owner.allow(peer, 'reader')],
])('a writer that is %s', (_, takeRole) => {
  const POLICY = { outerLr: 0.7, outerMomentum: 0.9, quorum: 1 }
  const rulesOn = async (node) => {
    const { outerLr, outerMomentum, quorum } = (await node.model('kept').round()).policy
    const models = Object.keys(node.status().models)
    return {
      stable: node.model('kept').channels()[0]?.version?.seq,
      models,
      policy: { outerLr, outerMomentum, quorum },
    }
  }
  const STANDING = { stable: 1, models: ['kept'], policy: POLICY }

  /** Its members dial only the owner, which stays at one address. `away` has missed the writer's decisions. */
  async function ruledMesh() {
    const dirs = { owner: scratchDir(), writer: scratchDir(), away: scratchDir() }
    const owner = await startNode({ dir: dirs.owner })
    const writer = await joinNode(owner, 'writer', { dir: dirs.writer, listen: [] })
    const away = await joinNode(owner, 'reader', { dir: dirs.away, listen: [] })
    for (const [seed, name] of ['kept', 'kept', 'gone'].entries())
      await owner.model(name).publish(randomModel(1000, seed + 1), { wait: true })
    await away.stop()
    await writer.model('kept').promote('stable', { at: 1 })
    await writer.model('kept').setPolicy(POLICY)
    await writer.model('gone').delete()
    return { owner, writer, dirs, listen: [owner.addresses[0].replace(/\/p2p\/.*/, '')] }
  }

  test('leaves its channel, deletion and policy standing, also for who was away, joins later or restarts', async () => {
    const { owner: first, writer, dirs, listen } = await ruledMesh()
    await takeRole(first, writer.peer)
    await Promise.all([first.stop(), writer.stop()])
    const owner = await startNode({ dir: dirs.owner, listen })
    const away = await startNode({ dir: dirs.away, listen: [] })
    const [stable, learner] = [await joinNode(owner, 'reader', { channel: 'stable' }), await joinNode(owner, 'learner')]
    for (const node of [away, stable, learner, owner]) await expect.poll(() => rulesOn(node), SOON).toEqual(STANDING)
    expect((await stable.model('kept').waitFor(1)).seq).toBe(1)

    await learner.model('kept').waitFor(2)
    await learner.model('kept').contribute(randomModel(1000, 9), { base: 2, wait: true })
    expect(learner.model('kept').version.merge.outer).toEqual({ lr: 0.7, momentum: 0.9 })
  })

  test('changes nothing by what it signs afterwards, even on a member that hears of that first', async () => {
    const { owner: first, writer: before, dirs, listen } = await ruledMesh()
    await expect.poll(() => rulesOn(first), SOON).toEqual(STANDING)
    await before.stop()
    await takeRole(first, before.peer)
    await first.stop()

    const writer = await startNode({ dir: dirs.writer })
    const away = await startNode({ dir: dirs.away, join: writer.addresses[0], listen: [] })
    await writer.model('kept').promote('stable', { at: 2 })
    await writer.model('kept').setPolicy({ outerLr: 5 })
    await writer.model('kept').delete()
    await expect.poll(() => rulesOn(away), SOON).toMatchObject({ models: [], policy: { outerLr: 5 } })
    await writer.stop()

    const owner = await startNode({ dir: dirs.owner, listen })
    for (const node of [away, owner]) await expect.poll(() => rulesOn(node), SOON).toEqual(STANDING)
    expect((await away.model('kept').waitFor(2)).seq).toBe(2)
  })
})

test('the command says which versions it cuts off', async () => {
  const owner = await startDaemon({ flags: ['--listen', '/ip4/127.0.0.1/tcp/0', '--model', 'other'] })
  const [writer, reader] = [await joinDaemon(owner, { role: 'writer' }), await joinDaemon(owner)]
  const publish = async (step, ...flags) =>
    writer.json('publish', 'm', await saveModel(`${scratch()}/m.safetensors`, smallModel(step)), ...flags)
  const seen = async () => (await owner.json('status')).peers.map(({ models }) => models.m?.seq).sort()
  await publish(1, '--wait-for', '1')
  await reader.stop()
  for (const step of [2, 3]) await publish(step)
  await expect.poll(seen, SOON).toEqual([1, 3])
  const { code, stderr } = await owner.run('revoke', writer.ready.peer)
  expect([code, stderr]).toEqual([
    0,
    expect.stringMatching(/"m" stays good up to version 1 .* versions 2 to 3 is cut off/),
  ])
})

test('a revocation survives an owner that is restored from an older backup and decides before it hears anyone', async () => {
  const [dir, backup] = [scratchDir(), scratchDir()]
  const first = await startNode({ dir })
  const listen = [first.addresses[0].replace(/\/p2p\/.*/, '')]
  const [writer, witnessDir] = [await joinNode(first, 'writer'), scratchDir()]
  let witness = await joinNode(first, 'reader', { dir: witnessDir })
  await first.stop()
  cpSync(dir, backup, { recursive: true })
  const second = await startNode({ dir, listen })
  await expect.poll(() => knows(witness, writer.peer), SOON).toBe(true)
  await second.revoke(writer.peer)
  await expect.poll(() => knows(witness, writer.peer), SOON).toBe(false)
  await Promise.all([second.stop(), witness.stop()])

  const restored = await startNode({ dir: backup, listen })
  const newcomer = await startNode({ listen: [] })
  await restored.allow(newcomer.peer)
  witness = await startNode({ dir: witnessDir })
  await expect.poll(() => knows(witness, newcomer.peer), SOON).toBe(true)
  await expect.poll(() => [knows(restored, writer.peer), knows(witness, writer.peer)], SOON).toEqual([false, false])
})

test('a revocation that cannot be stored is not in force', async () => {
  const disk = new SimulatedDisk()
  const owner = await nodeOn(disk, { listen: undefined })
  onTestFinished(() => owner.stop())
  const member = await joinNode(owner)
  disk.before = (operation) => {
    if (operation === 'write') throw noSpace()
  }
  await expect(owner.revoke(member.peer)).rejects.toMatchObject({ code: 'disk_full' })
  disk.before = () => {}
  expect(knows(owner, member.peer)).toBe(true)
  expect((await owner.model('m').publish(randomModel(), { wait: true })).acks).toHaveLength(1)
})
