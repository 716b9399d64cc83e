// An input is a byte of flags, and the JSON of a record, an attestation or a layout.
import assert from 'node:assert/strict'
import { WeightSyncError } from '../../../src/errors.js'
import { parseStrictJson } from '../../../src/framing/strict-json.js'
import { Layout } from '../../../src/weights/tensors/layout.js'
import { assertSameBytes } from '../agree.js'
import { fixtures } from '../fixtures.js'
import * as mesh from '../mesh-parsers.js'
import { JSON_WORDS, jsonBytes, mutateJson } from '../mutate-json.js'
import { MESH, OWNER_KEY, recordsIn, sampleRecords } from '../sample-records.js'
import type { Target } from '../target.js'

/** The owner signs the mutant, so that it reaches the checks behind the signature. */
const SIGN_AGAIN = 1

const [ATTESTATION] = fixtures(/attestation\.json$/)
const [LAYOUT] = fixtures(/pieces\/26db/)
const ZEROS = { layout: new Layout(JSON.parse(String(LAYOUT))), read: async (_, __, length) => new Uint8Array(length) }
const RECORDS = await sampleRecords()
const GENUINE = new Set(RECORDS.map(mesh.idOf))
const SCHEMAS = new Map(
  Object.entries(mesh).flatMap(([name, schema]) => (name.endsWith('Schema') ? [[name.slice(0, -6), schema]] : [])),
)
const sign = mesh.signerOf(OWNER_KEY)

async function signAgain(value): Promise<Buffer> {
  for (const record of recordsIn(value).filter(({ author }) => author === MESH)) {
    const bytes = mesh.canonicalBytes({ ...record, signature: undefined, fingerprint: undefined })
    record.signature = Buffer.from(await sign(bytes)).toString('base64url')
  }
  if (value?.fingerprint) value.fingerprint = mesh.sha256(mesh.canonicalBytes({ ...value, fingerprint: undefined }))
  return jsonBytes(value)
}

function readLayout(bytes: Buffer): string {
  const layout = mesh.decodeLayout(bytes, ZEROS.layout.bytes)
  assert.deepEqual(mesh.decodeLayout(mesh.encodeLayout(layout), layout.bytes).tensors, layout.tensors)
  return 'layout'
}

async function readRecord(value, signedAgain: boolean): Promise<string> {
  const schema = SCHEMAS.get(value?.type) ?? mesh.versionSchema
  const record = mesh.readForm(schema, value, 'A record')
  assert(schema.safeParse(record).success, 'The compiled schema takes what the plain one refuses')
  const canonical = mesh.canonicalBytes(record)
  assertSameBytes(mesh.canonicalBytes(parseStrictJson(canonical, 'It')), canonical, 'The canonical form is not stable')
  await mesh.checkSignature(record, MESH)
  assert(signedAgain || GENUINE.has(mesh.idOf(record)), 'A changed record passes its signature check')
  const authority = new mesh.Authority(MESH)
  if (record.type === 'version') await authority.checkVersion(record)
  else if (record.type === 'roster') await authority.adopt(record)
  else if ('credential' in record) await authority.authenticate(record)
  return record.type
}

export const target: Target = {
  covers:
    /src\/.*\/(records?|rules|(model|member)-records|keys|authority|attestation|strict-json|layout|companions)\.js/,
  words: [...JSON_WORDS, '['.repeat(33)],
  seeds: () =>
    [...RECORDS.map(jsonBytes), ATTESTATION, LAYOUT].flatMap((json) =>
      [0, SIGN_AGAIN].map((flags) => Buffer.concat([Buffer.of(flags), json])),
    ),
  mutate: (input, random, other) =>
    Buffer.concat([input.subarray(0, 1), mutateJson(input.subarray(1), random, other.subarray(1))]),
  async run(input) {
    const signedAgain = (input[0] & SIGN_AGAIN) > 0
    const given = input.subarray(1)
    const bytes = signedAgain ? await signAgain(parseStrictJson(given, 'A record')) : given
    const value = parseStrictJson(bytes, 'A record')
    if (Array.isArray(value)) return readLayout(bytes)
    if (value?.type !== 'attestation') return readRecord(value, signedAgain)
    // The weights are not the attested ones, so a sound attestation gets as far as their hashes.
    return mesh.checkAttested(bytes, MESH, ZEROS).catch((error) => {
      if (error instanceof WeightSyncError && error.code === 'bad_hash') return 'attestation'
      throw error
    })
  },
}
