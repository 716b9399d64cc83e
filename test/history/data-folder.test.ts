import { readdirSync, readFileSync, rmSync, statSync, truncateSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { expect, test } from 'vitest'
import { Files } from '../../src/history/folder/files.js'
import { diskVolume } from '../../src/history/folder/volume.js'
import { checkAttested } from '../../src/history/verify/attestation.js'
import { verifyFolder } from '../../src/history/verify/verify-folder.js'
import { createNode } from '../../src/index.js'
import { sourceOfTensors } from '../../src/weights/tensors/tensors.js'
import { scratchDir, startNode } from '../support/nodes.js'
import {
  copyOfFixture,
  digest,
  digestAt,
  FIXTURE,
  filesIn,
  fixture,
  liveDigest,
  publishAll,
  sparse,
} from './samples.js'

test('the fixture names no address, so a node on it dials nobody', () => {
  for (const bytes of filesIn(join(FIXTURE, 'folder')).values()) expect(String(bytes)).not.toMatch(/\/(ip[46]|dns)/)
})

test('a folder of format 1 opens with its versions, pin, roster and policy, and takes more', async () => {
  const dir = copyOfFixture()
  expect(await verifyFolder(dir, 'policy')).toMatchObject({
    problems: [],
    repairable: [],
    counts: { records: 103, rebuilt: 103, snapshots: 1, merges: 1 },
  })
  const node = await startNode({ dir, listen: [] })
  const model = node.model('policy')
  const { mesh, peers, problems, models } = node.status()
  expect([mesh, problems, models.policy.pins.good.seq]).toEqual([fixture.mesh, [], 2])
  expect(peers.map(({ peer, role }) => [peer, role])).toEqual([[fixture.writer, 'writer']])
  expect((await model.round()).policy).toMatchObject({ quorum: 2, exclude: ['count'] })
  const log = await model.log({ limit: 200 })
  expect(log.slice(0, 2)).toMatchObject([
    { kind: 'rollback', restores: { seq: 2 }, step: 2n ** 63n },
    { kind: 'merge' },
  ])
  for (const { seq, id, sha256 } of fixture.versions) {
    expect(log.find((version) => version.seq === seq)?.id).toBe(id)
    expect(await digestAt(model, seq)).toBe(sha256)
  }

  const lease = await model.checkout()
  expect(Buffer.from((await lease.files()).get('config.json')).toString()).toBe('{"layers":1}')
  const attestation = readFileSync(join(FIXTURE, 'attestation.json'))
  expect((await checkAttested(attestation, fixture.mesh, sourceOfTensors(lease.tensors))).version.seq).toBe(103)
  await model.rollback(102)
  expect(await verifyFolder(dir, 'policy', { from: 101 })).toMatchObject({ problems: [], version: { seq: 104 } })
})

test('a folder from a later release is refused untouched', async () => {
  const dir = copyOfFixture()
  await new Files(diskVolume(dir)).writeSealed('format', { format: 3 })
  writeFileSync(join(dir, 'key.tmp1'), 'what a crash left')
  const state = () => [readdirSync(dir), statSync(dir).mtimeMs, filesIn(dir).size, String([...filesIn(dir)])]
  const before = state()
  const refusal = { code: 'future_format', message: expect.stringContaining('format 3') }
  await expect(createNode({ dir, listen: [] })).rejects.toMatchObject(refusal)
  await expect(verifyFolder(dir, 'policy')).rejects.toMatchObject(refusal)
  expect(state()).toEqual(before)
})

test.each(['short', 'long-'.repeat(30)])(
  'a second node on a folder is refused until the first stops (%#)',
  async (name) => {
    const dir = join(scratchDir(), name)
    const first = await startNode({ dir, listen: [] })
    await expect(createNode({ dir, listen: [] })).rejects.toMatchObject({ code: 'folder_in_use', retryable: true })
    await publishAll(first.model('m'), 2)
    await first.stop()
    expect(await liveDigest((await startNode({ dir, listen: [] })).model('m'))).toBe(digest(sparse(2)))
  },
)

test("a folder that holds someone's files, or a file, is refused untouched", async () => {
  const dir = scratchDir()
  writeFileSync(join(dir, 'thesis.tex'), 'mine')
  for (const path of [dir, join(dir, 'thesis.tex')]) {
    await expect(createNode({ dir: path, listen: [] })).rejects.toMatchObject({ code: 'bad_folder' })
    await expect(verifyFolder(path, 'm')).rejects.toMatchObject({ code: 'bad_folder' })
  }
  expect(readdirSync(dir)).toEqual(['thesis.tex'])
})

test("a member's folder without its key is refused, and gets no new one", async () => {
  const dir = copyOfFixture()
  rmSync(join(dir, 'key'))
  await expect(createNode({ dir, listen: [] })).rejects.toMatchObject({ code: 'bad_folder' })
  expect(readdirSync(dir)).not.toContain('key')
})

test('a sealed file survives the loss of its end, but not of both copies', async () => {
  const dir = copyOfFixture()
  const key = readFileSync(join(dir, 'key'))
  truncateSync(join(dir, 'key'), key.length - 40)
  await (await startNode({ dir, listen: [] })).stop()
  expect(readFileSync(join(dir, 'key'))).toEqual(key)
  truncateSync(join(dir, 'key'), 40)
  await expect(createNode({ dir, listen: [] })).rejects.toMatchObject({
    code: 'damaged',
    message: expect.stringContaining('key'),
  })
})

test('models whose names are awkward as paths stay apart, and inside the folder', async () => {
  const root = scratchDir()
  const options = { dir: join(root, 'data'), listen: [] }
  const names = ['../../up', 'Org/Model', 'org/model', '.', 'CON', 'é'.repeat(250), 'head.tmp1']
  const node = await startNode(options)
  for (const [index, name] of names.entries()) await node.model(name).publish(sparse(index))
  await node.stop()
  const again = await startNode(options)
  for (const [index, name] of names.entries()) expect(await liveDigest(again.model(name))).toBe(digest(sparse(index)))
  expect(readdirSync(root)).toEqual(['data'])
})
