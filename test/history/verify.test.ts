import { generateKeyPair } from '@libp2p/crypto/keys'
import { peerIdFromPrivateKey } from '@libp2p/peer-id'
import { expect, test } from 'vitest'
import { readKey } from '../../src/history/folder/data-folder.js'
import { Files } from '../../src/history/folder/files.js'
import { diskVolume } from '../../src/history/folder/volume.js'
import { upgraded } from '../../src/history/format-1/records.js'
import { refOf } from '../../src/history/records/model-records.js'
import { canonicalBytes, Signer } from '../../src/history/records/record.js'
import { stepTo } from '../../src/history/records/route.js'
import { Store } from '../../src/history/store/store.js'
import { verifyFiles, verifyFolder } from '../../src/history/verify/verify-folder.js'
import { scratchDir, startNode } from '../support/nodes.js'
import { copyOfFixture, dense, filesIn, fixture, publishAll } from './samples.js'

/** The fixture, with its merge signed anew after `change` as the head. No file is damaged. */
async function verifyRewrittenMerge(change) {
  const dir = copyOfFixture()
  const files = new Files(diskVolume(dir))
  const history = (await Store.open(files)).history('policy')
  const merge = JSON.parse(JSON.stringify(await history.branch.at(102)))
  const { by = await readKey(files), ...changes } = await change(merge, history)
  const body = { ...merge, ...changes, author: peerIdFromPrivateKey(by).toString(), signature: undefined }
  const signature = changes.signature ?? Buffer.from(await by.sign(canonicalBytes(body))).toString('base64url')
  const record = upgraded({ ...body, signature })
  await history.commit({ records: [record], route: stepTo(record) })
  return verifyFolder(dir, 'policy', { from: 101, attest: true })
}

test('a merge is computed again from its contributions', async () => {
  const found = await verifyRewrittenMerge(() => ({ time: 1 }))
  expect(found).toMatchObject({ problems: [], counts: { merges: 2 }, attestation: { request: { to: { seq: 102 } } } })
})

test.each([
  [
    'a result that its contributions do not give',
    /gives other weights/,
    async (_, { branch }) => ({ pieces: [], checksum: (await branch.at(101)).checksum }),
  ],
  ['another norm', /another norm/, ({ merge }) => ({ merge: { ...merge, norm: merge.norm * 2 } })],
  [
    'another sample count',
    /sample count/,
    ({ merge }) => ({ merge: { ...merge, contributors: merge.contributors.map((one) => ({ ...one, samples: 9 })) } }),
  ],
  ['a wrong checksum', /checksum/, () => ({ checksum: '0'.repeat(16) })],
  ["another record's signature", /signature/, ({ signature }) => ({ time: 1, signature })],
  ['an author that is no writer', /without the writer role/, async () => ({ by: await generateKeyPair('Ed25519') })],
  ['an unknown key', /Unrecognized key/, () => ({ note: 1 })],
])('a version with %s is reported by name, and not attested', async (_, why, change) => {
  const { ok, problems, attestation } = await verifyRewrittenMerge(change)
  expect([ok, attestation]).toEqual([false, undefined])
  expect(problems).toContainEqual({ seq: 102, message: expect.stringMatching(why) })
  expect(problems[0].message).toMatch(/version 102 \([0-9a-f]{12}\) of "policy"/)
})

test("a snapshot that holds another version's weights is reported", async () => {
  const dir = copyOfFixture()
  const files = new Files(diskVolume(dir))
  const history = (await Store.open(files)).history('policy')
  const [{ pieces }, version] = [await history.branch.at(1), refOf(await history.branch.at(3))]
  const signer = new Signer(await readKey(files), fixture.mesh)
  await history.addSnapshot(await signer.sign({ type: 'snapshot', model: 'policy', version, pieces, credential: null }))
  expect((await verifyFolder(dir, 'policy', { to: 4 })).problems).toMatchObject([{ seq: 3 }])
})

test('a range limits what is checked, a wrong one is refused, and nothing is written', async () => {
  const dir = copyOfFixture()
  const before = String([...filesIn(dir)])
  expect((await verifyFolder(dir, 'policy', { from: 2, to: 3 })).counts).toMatchObject({ records: 2, rebuilt: 2 })
  await expect(verifyFolder(dir, 'policy', { from: 3, to: 2 })).rejects.toMatchObject({ code: 'bad_argument' })
  await expect(verifyFolder(dir, 'policy', { to: 200 })).rejects.toMatchObject({ code: 'not_found' })
  await expect(verifyFolder(dir, 'polcy')).rejects.toThrow('It has: "policy"')
  await expect(verifyFolder(dir, 'policy', { signal: AbortSignal.abort(new Error('Enough.')) })).rejects.toThrow(
    'Enough.',
  )
  expect(String([...filesIn(dir)])).toBe(before)
})

test('a node that publishes and reclaims during every attempt causes no false report', async () => {
  const dir = scratchDir()
  const node = await startNode({ dir, listen: [] })
  await publishAll(node.model('m'), 4, dense)
  const disk = diskVolume(dir)
  let rounds = 0
  const open = async () => {
    let moved = false
    const read = async (path) => {
      if (path.startsWith('pieces/') && !moved) {
        moved = true
        rounds++
        await publishAll(node.model('m'), 4, dense)
        await node.gc({ target: 0 })
      }
      return disk.read(path)
    }
    return new Files({ ...disk, read }, true)
  }
  expect((await verifyFiles(open, 'm')).problems).toEqual([])
  expect(rounds).toBeGreaterThan(0)
})
