import { spawnSync } from 'node:child_process'
import { deflateRawSync, inflateRawSync } from 'node:zlib'
import { privateKeyFromProtobuf } from '@libp2p/crypto/keys'
import { describe, expect, test } from 'vitest'
import { MESSAGE_TYPES } from '../../src/framing/frames.js'
import { readDataFolder } from '../../src/history/folder/data-folder.js'
import { checkAttested } from '../../src/history/verify/attestation.js'
import { verifyFolder } from '../../src/history/verify/verify-folder.js'
import { sourceOfTensors } from '../../src/weights/tensors/tensors.js'
import { released } from '../support/format-1.js'
import { joinNode, scratchDir, startNode } from '../support/nodes.js'
import { message, rawPeer } from '../support/raw-peer.js'
import { digest, digestAt, eventually, liveDigest } from './samples.js'

const [first, second] = ['2d4d28a', '440bb22'].map(released)

const sealed = async (dir, path) => (await readDataFolder(dir)).readSealed(path)

const rejoin = (dir, owner, options = {}) => startNode({ dir, join: owner.addresses[0], listen: [], ...options })

async function trained(model) {
  const { tensors, version } = await model.draft()
  tensors.get('weight').data[5] += 0.25
  tensors.get('embed').data[9] += 1
  return { tensors, version }
}

async function contribute(node, name) {
  const { tensors, version } = await trained(node.model(name))
  return node.model(name).contribute(tensors, { base: version, wait: true })
}

async function expectVersions(node, name, { versions }) {
  const log = await node.model(name).log({ limit: 200 })
  for (const { seq, id, kind, sha256 } of versions) {
    expect(log.find((version) => version.seq === seq)).toMatchObject({ id, kind })
    expect(await digestAt(node.model(name), seq), `version ${seq} of ${name}`).toBe(sha256)
  }
}

describe.each([first, second])('the folders of release $commit', (release) => {
  const { peers, models, folderOf } = release

  test('verify as they did, and hold every version, pin, policy and member', async () => {
    const dir = folderOf('owner')
    for (const name in models)
      expect(await verifyFolder(dir, name)).toMatchObject({ problems: [], counts: models[name].counts })

    const owner = await startNode({ dir, listen: [] })
    for (const name in models) await expectVersions(owner, name, models[name])
    const status = owner.status()
    expect([status.mesh, status.problems, status.models.steps.pins.good.seq]).toEqual([peers.owner, [], 2])
    expect(Object.fromEntries(status.peers.map(({ peer, role }) => [peer, role]))).toEqual({
      [peers.learner]: 'learner',
      [peers.other]: 'learner',
      [peers.writer]: 'writer',
      [peers.server]: 'reader',
    })
    expect(await owner.model('rounds').round()).toMatchObject({
      policy: models.rounds.policy,
      contributions: [{ id: release.pending, learner: peers.learner }],
    })

    const lease = await owner.model('steps').checkout()
    expect(lease.version).toMatchObject({ restores: { seq: 2 }, step: 2n ** 63n })
    expect(Buffer.from((await lease.files()).get('config.json')).toString()).toBe('{"layers":1}')
    const attestation = Buffer.from(JSON.stringify(release.attestation))
    expect((await checkAttested(attestation, peers.owner, sourceOfTensors(lease.tensors))).version.seq).toBe(104)
  })

  test('take new versions, which a newcomer with an old ticket fetches on top of the old ones', async () => {
    const dirs = [folderOf('owner'), folderOf('writer'), scratchDir()]
    const owner = await startNode({ dir: dirs[0] })
    const writer = await rejoin(dirs[1], owner)
    const { tensors } = await trained(writer.model('steps'))
    await writer.model('steps').publish(tensors, { waitFor: [owner.peer] })

    const ticket = JSON.parse(String(inflateRawSync(Buffer.from(release.ticket.slice(4), 'base64url'))))
    const join = `wst1${deflateRawSync(JSON.stringify({ ...ticket, addresses: owner.addresses })).toString('base64url')}`
    const newcomer = await startNode({ dir: dirs[2], join })
    await newcomer.model('steps').waitFor(105)
    expect(await liveDigest(newcomer.model('steps'))).toBe(digest(tensors))
    for (const name of Object.keys(models).filter((name) => name !== 'steps')) {
      const head = models[name].versions.at(-1)
      await newcomer.model(name).waitFor(head)
      expect(await liveDigest(newcomer.model(name))).toBe(head.sha256)
    }

    await owner.model('steps').rollback(3, { waitFor: [writer.peer, newcomer.peer] })
    for (const node of [writer, newcomer])
      expect(await liveDigest(node.model('steps'))).toBe(models.steps.versions[2].sha256)
    for (const dir of dirs) expect(await verifyFolder(dir, 'steps', { from: 101 })).toMatchObject({ problems: [] })
    const { attestation } = await verifyFolder(dirs[0], 'steps', { from: 101, attest: true })
    const weights = sourceOfTensors((await newcomer.model('steps').checkout()).tensors)
    expect((await checkAttested(Buffer.from(JSON.stringify(attestation)), peers.owner, weights)).version.seq).toBe(106)

    const revoked = await rejoin(folderOf('revoked'), owner)
    await eventually(() => revoked.status().shutOut?.code).toBe('revoked')
  })

  test('merge the contribution that was waiting with a new one', async () => {
    const dir = folderOf('owner')
    const owner = await startNode({ dir })
    const [learner, other] = await Promise.all(['learner', 'other'].map((name) => rejoin(folderOf(name), owner)))
    const { id } = await contribute(other, 'rounds')
    const { merge } = await learner.model('rounds').waitFor(4)
    expect(merge.contributors.map((each) => each.id)).toEqual([release.pending, id].sort())
    if (release === second) expect(merge).toMatchObject({ outer: { lr: 0.7, momentum: 0.9 }, state: 'carried' })
    expect(await liveDigest(learner.model('rounds'))).toBe(await liveDigest(owner.model('rounds')))
    expect(await verifyFolder(dir, 'rounds')).toMatchObject({ problems: [], counts: { merges: 3 } })
  })
})

test('a kill at any step of the migration leaves a folder of either format, and all that it held', async () => {
  const formats = []
  for (let signal = 'SIGKILL'; signal; ) {
    const dir = second.folderOf('server')
    signal = spawnSync(process.execPath, ['test/history/killed-opening.mjs', dir, `${formats.length + 1}`]).signal
    formats.push((await sealed(dir, 'format')).format)
    const server = await startNode({ dir, channel: 'stable', models: ['steps', 'rounds'], listen: [] })
    expect(server.status()).toMatchObject({ problems: [], models: { steps: { seq: 102 }, rounds: { onHold: true } } })
    await server.stop()
    expect(await sealed(dir, 'format')).toEqual({ format: 2 })
  }
  expect(formats.join('')).toMatch(/^1{4,}2{2,}$/)
})

test('a member that greets as format 1 did is named in status and to a waiting publisher, on every member', async () => {
  const { peers, folderOf } = second
  const dir = folderOf('owner')
  const { card } = (await sealed(dir, 'members')).find(({ card }) => card.author === peers.learner)
  const owner = await startNode({ dir })
  const writer = await rejoin(folderOf('writer'), owner)
  const { key } = await sealed(folderOf('learner'), 'key')
  const old = await rawPeer({ privateKey: privateKeyFromProtobuf(Buffer.from(key, 'base64')) })
  const { stream, ack } = await old.open(owner)
  stream.send(message(MESSAGE_TYPES.hello, { card, roster: null, degree: 0 }))
  expect(await ack()).toMatchObject({ code: 'future_format', error: expect.stringMatching(/Upgrade weightsync on it/) })

  for (const node of [owner, writer])
    await eventually(() => node.status().peers.flatMap(({ peer, otherRelease }) => (otherRelease ? peer : []))).toEqual(
      [peers.learner],
    )
  const { tensors } = await trained(writer.model('steps'))
  await expect(writer.model('steps').publish(tensors, { wait: true })).rejects.toMatchObject({
    code: 'unsupported_version',
    message: expect.stringContaining(`${peers.learner}: It runs an older release. Upgrade weightsync on it.`),
    details: { seq: 105, acks: [{ peer: peers.owner }] },
  })

  await old.libp2p.stop()
  await (await rejoin(folderOf('learner'), owner)).model('steps').waitFor(105)
  await eventually(() => writer.status().peers.filter(({ otherRelease }) => otherRelease)).toEqual([])
})

describe('what only the second release had', () => {
  const { peers, models, folderOf } = second
  const versionOf = (name, seq) => models[name].versions.find((version) => version.seq === seq)

  test('a node on a channel serves its version, and stays where it is held', async () => {
    const server = await startNode({ dir: folderOf('server'), channel: 'stable', listen: [] })
    expect(server.model('steps').channels()).toMatchObject([
      {
        name: 'stable',
        promotions: [
          { version: { seq: 102 }, by: peers.writer },
          { version: { seq: 2 }, by: peers.owner },
        ],
      },
    ])
    expect(await liveDigest(server.model('steps'))).toBe(versionOf('steps', 102).sha256)
    expect(await liveDigest(server.model('rounds'))).toBe(versionOf('rounds', 2).sha256)
    expect(await server.model('rounds').resume()).toBe(true)
    await server.model('rounds').waitFor(3)
    expect(await liveDigest(server.model('rounds'))).toBe(versionOf('rounds', 3).sha256)
  })

  test('a member that was away hears of the deletions, and a newcomer of the channel and the base', async () => {
    const owner = await startNode({ dir: folderOf('owner') })
    expect(owner.status().peers.find(({ peer }) => peer === peers.server)).toMatchObject({ name: 'gpu-1' })
    expect(owner.model('tuned').version.base).toMatchObject({ model: 'steps', seq: 103 })
    const other = await rejoin(folderOf('other'), owner)
    await other.model('again').waitFor(versionOf('again', 2))
    await eventually(() => other.model('gone').version).toBeUndefined()
    expect(owner.model('gone').version).toBeUndefined()

    const newcomer = await joinNode(owner, 'reader', { channel: 'stable' })
    await newcomer.model('steps').waitFor(102)
    expect(await liveDigest(newcomer.model('steps'))).toBe(versionOf('steps', 102).sha256)
  })

  test('learners go on from the changes that they had yet to send', async () => {
    const dir = folderOf('owner')
    const owner = await startNode({ dir })
    const learners = await Promise.all(['learner', 'other'].map((name) => rejoin(folderOf(name), owner)))
    const untrained = async (model) => {
      const { tensors, version } = await model.draft()
      return model.contribute(tensors, { base: version, wait: true })
    }
    await Promise.all(learners.map((node) => untrained(node.model('top-k'))))
    const { changedElements, merge } = await owner.model('top-k').waitFor(4)
    expect(changedElements).toBeGreaterThan(0)
    expect(merge.contributors).toMatchObject([{ lossy: true }, { lossy: true }])
    expect(await verifyFolder(dir, 'top-k')).toMatchObject({ problems: [], counts: { merges: 3 } })
  })
})
