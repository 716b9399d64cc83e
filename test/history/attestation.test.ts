import { readFileSync } from 'node:fs'
import { join } from 'node:path'
import { generateKeyPair } from '@libp2p/crypto/keys'
import { beforeAll, describe, expect, test } from 'vitest'
import { replay, storedPieces } from '../../src/history/content/replay.js'
import { readDataFolder, readKey } from '../../src/history/folder/data-folder.js'
import { canonicalBytes, Signer, sha256 } from '../../src/history/records/record.js'
import { Store } from '../../src/history/store/store.js'
import { checkAttested } from '../../src/history/verify/attestation.js'
import { verifyFolder } from '../../src/history/verify/verify-folder.js'
import { realCoding } from '../../src/weights/patch/jobs.js'
import { tensorsOf } from '../../src/weights/patch/weights.js'
import { sourceOfTensors } from '../../src/weights/tensors/tensors.js'
import { f32, joinNode, scratchDir, startNode } from '../support/nodes.js'
import { FIXTURE, fixture, publishAll, sparse } from './samples.js'

const FOLDER = join(FIXTURE, 'folder')
const TEXT = readFileSync(join(FIXTURE, 'attestation.json'), 'utf8')
let tensors
let key
/** Another sound attestation of the same mesh and model. */
let other

beforeAll(async () => {
  const files = await readDataFolder(FOLDER)
  const store = await Store.open(files)
  const route = store.history('policy').route(fixture.versions.at(-1).id)
  tensors = tensorsOf(await replay(route, storedPieces(store.pieces), realCoding()))
  key = await readKey(files)
  other = (await verifyFolder(FOLDER, 'policy', { from: 1, to: 3, attest: true })).attestation
})

function check(document, weights = tensors, mesh = fixture.mesh) {
  const text = typeof document === 'string' ? document : JSON.stringify(document)
  return checkAttested(Buffer.from(text), mesh, sourceOfTensors(weights))
}

function withFingerprint({ fingerprint: _, ...rest }) {
  return { ...rest, fingerprint: sha256(canonicalBytes(rest)) }
}

async function signedAgain({ fingerprint: _, signature: __, ...rest }, by = key) {
  return withFingerprint({ ...rest, signature: Buffer.from(await by.sign(canonicalBytes(rest))).toString('base64url') })
}

test('the result names attester and author separately', async () => {
  const owner = await startNode()
  const dir = scratchDir()
  const reader = await joinNode(owner, 'reader', { dir })
  const [, { id }] = await publishAll(owner.model('m'), 2)
  await reader.model('m').waitFor(2)
  const { attestation } = await verifyFolder(dir, 'm', { attest: true })
  expect(await check(attestation, sparse(2), owner.mesh)).toMatchObject({
    version: { seq: 2, id },
    author: owner.peer,
    attester: reader.peer,
    attesterRole: 'reader',
    counts: { versions: 2, tensors: 2, bytes: 4000 },
  })
  await expect(check(attestation, sparse(2), fixture.mesh)).rejects.toMatchObject({ code: 'wrong_mesh' })
})

test('spacing, the order of keys and signed keys in the `ext` of format 1 do not matter', async () => {
  const document = JSON.parse(TEXT)
  const reordered = JSON.stringify(Object.fromEntries(Object.entries(document).reverse()), null, 2)
  expect((await check(reordered)).fingerprint).toBe(withFingerprint(document).fingerprint)
  expect((await check(await signedAgain({ ...document, ext: { later: [1] } }))).version.seq).toBe(103)
})

describe('weights', () => {
  const altered = (change) => {
    const copy = structuredClone(tensors)
    change(copy)
    return copy
  }
  const untied = (copy) => copy.set('head', { dtype: 'BF16', shape: [32, 16], data: copy.get('embed').data.slice() })

  test.each([
    ['in another order', (copy) => copy.delete('weight') && copy.set('weight', tensors.get('weight'))],
    ['without the second name of a tied tensor', (copy) => copy.delete('head')],
    ['with a tied tensor stored twice', untied],
  ])('pass %s', async (_, change) => {
    expect((await check(TEXT, altered(change))).version.seq).toBe(103)
  })

  test.each([
    ['one bit flipped', 'weight', (copy) => new Uint32Array(copy.get('weight').data.buffer)[9]++],
    ['a tensor missing', 'count', (copy) => copy.delete('count')],
    ['a tensor added', 'more', (copy) => copy.set('more', f32([1]))],
    ['another shape', 'weight', (copy) => Object.assign(copy.get('weight'), { shape: [256] })],
    ['the first copy of a tied tensor changed', 'embed', (copy) => untied(copy).get('embed').data[0]++],
    ['the second copy of a tied tensor changed', '', (copy) => untied(copy).get('head').data[0]++],
  ])('fail with %s', async (_, name, change) => {
    const refusal = { code: 'bad_hash', message: expect.stringContaining(`"${name}`) }
    await expect(check(TEXT, altered(change))).rejects.toMatchObject(refusal)
  })
})

test.each([
  ['a duplicate key', TEXT.replace('{', '{"type":"attestation",')],
  ['a duplicate key within', TEXT.replace('"counts":{', '"counts":{"versions":3,')],
  ['a duplicate key that is escaped', TEXT.replace('{', '{"t\\u0079pe":"attestation",')],
  ['its end missing', TEXT.slice(0, -10)],
  ['text after its end', `${TEXT}{}`],
  ['nothing in it', 'null'],
])('an attestation with %s is refused', async (_, text) => {
  await expect(check(text)).rejects.toMatchObject({ code: 'bad_attestation' })
})

const take =
  (...parts) =>
  (document) => {
    for (const part of parts) document[part] = other[part]
  }

/** What is changed, and why even the attester's own signature does not save it. */
const FAULTS = [
  ['an unknown key', /Unrecognized key/, (document) => Object.assign(document, { note: 1 })],
  ['an unknown key within', /Unrecognized key/, ({ request }) => Object.assign(request, { note: 1 })],
  ['an unknown key in a record', /Unrecognized key/, ({ lineage }) => Object.assign(lineage[0], { note: 1 })],
  ['a later format', /format 3/, (document) => Object.assign(document, { format: 3 })],
  ['an earlier format', /format 0/, (document) => Object.assign(document, { format: 0 })],
  ['a record of a later format', /lineage.0.format/, ({ lineage }) => Object.assign(lineage[0], { format: 3 })],
  ['unsorted tensors', /sorted/, (document) => document.tensors.reverse()],
  ['a repeated tensor', /sorted/, (document) => document.tensors.unshift(document.tensors[0])],
  ['unsorted contributors', /sorted/, ({ lineage }) => lineage[1].merge.contributors.reverse()],
  ['unsorted inputs', /input 1/, ({ inputs }) => inputs.reverse()],
  ['an unsorted lineage', /range/, ({ lineage }) => lineage.reverse()],
  ['a gap in its lineage', /does not follow/, ({ lineage }) => lineage.splice(1, 1)],
  ['a changed record', /signature/, ({ lineage }) => Object.assign(lineage[2], { step: '1' })],
  ['a changed roster', /signature/, ({ roster }) => roster.revoked.pop()],
  ['no whole copy among its inputs', /whole copy/, ({ inputs, counts }) => inputs.shift() && counts.inputs--],
  ['another model', /another model/, ({ request }) => Object.assign(request, { model: 'other' })],
  ...['versions', 'inputs', 'tensors', 'bytes'].map((name) => [
    `a wrong count of ${name}`,
    /counts/,
    ({ counts }) => counts[name]++,
  ]),
  ["another's request", /range/, take('request')],
  ["another's inputs", /input 1/, take('inputs')],
  ["another's lineage", /range/, take('lineage')],
  ["another's tensors", /SHA-256/, take('tensors')],
  ["another's history, under these tensors", /checksum/, take('request', 'inputs', 'lineage', 'counts')],
]

test.each(FAULTS)(
  'an attestation with %s is refused, even with a new fingerprint and signature',
  async (_, why, change) => {
    const document = JSON.parse(TEXT)
    change(document)
    const refusal = { code: expect.stringMatching(/^(bad_attestation|bad_signature|unsupported_version)$/) }
    await expect(check(document)).rejects.toMatchObject(refusal)
    await expect(check(withFingerprint(document))).rejects.toMatchObject(refusal)
    await expect(check(await signedAgain(document))).rejects.toThrow(why)
  },
)

test("another's signature or fingerprint, or a stranger's signature, is refused", async () => {
  const document = JSON.parse(TEXT)
  await expect(check({ ...document, fingerprint: other.fingerprint })).rejects.toThrow('fingerprint')
  await expect(check(withFingerprint({ ...document, signature: other.signature }))).rejects.toThrow('signature')
  const stranger = await generateKeyPair('Ed25519')
  const author = new Signer(stranger, fixture.mesh).peer
  await expect(check(await signedAgain({ ...document, author }, stranger))).rejects.toThrow('not a member')
})
