// Membership never changes by surprise.
import { cpSync } from 'node:fs'
import { expect, onTestFinished, test } from 'vitest'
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
