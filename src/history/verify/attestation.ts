// A portable, signed statement that a version's history was replayed, and of what came out.

import { createHash } from 'node:crypto'
import { z } from 'zod'
import { hasCode, quote, WeightSyncError } from '../../errors.js'
import { parseStrictJson } from '../../framing/strict-json.js'
import { eachBlock, type Pacing, realPacing } from '../../weights/pacing.js'
import { formatShape, Layout, type TensorSpec } from '../../weights/tensors/layout.js'
import { matchByName } from '../../weights/tensors/match.js'
import type { TensorSource } from '../../weights/tensors/source.js'
import { checksumIn } from '../content/checks.js'
import { encodeLayout } from '../content/layout-piece.js'
import { readForm } from '../format-1/records.js'
import { Authority } from '../records/authority.js'
import {
  type Credential,
  credentialSchema,
  type Role,
  type RosterRecord,
  rosterSchema,
} from '../records/member-records.js'
import { refOf, type VersionRecord, type VersionRef, versionSchema } from '../records/model-records.js'
import {
  canonicalBytes,
  countField,
  envelope,
  hashField,
  idOf,
  nameField,
  type Signer,
  sha256,
  sortBy,
  sortedList,
  timeField,
  versionRefField,
} from '../records/record.js'
import type { WholeRoute } from '../records/route.js'

export const MAX_ATTESTATION_BYTES = 256 * 2 ** 20

const tensorField = z.strictObject({
  name: z.string(),
  dtype: z.string(),
  shape: z.array(countField),
  tiedTo: z.string().optional(),
  /** Its place in the model. */
  index: countField,
  sha256: hashField,
})

const attestationSchema = z.strictObject({
  ...envelope('attestation'),
  time: timeField,
  credential: credentialSchema.nullable(),
  request: z.strictObject({ model: nameField, from: versionRefField, to: versionRefField }),
  /** The records whose pieces were replayed, in order: one whole copy, then deltas. */
  inputs: z
    .array(z.strictObject({ kind: z.enum(['snapshot', 'version']), id: hashField, version: versionRefField }))
    .min(1),
  lineage: z.array(versionSchema).min(1),
  roster: rosterSchema.nullable(),
  counts: z.strictObject({ versions: countField, inputs: countField, tensors: countField, bytes: countField }),
  tensors: sortedList(tensorField, ({ name }) => name),
})

export type Attestation = Signed & { fingerprint: string }
type Signed = z.infer<typeof attestationSchema>
type TensorDigest = z.infer<typeof tensorField>

const fingerprintOf = (signed: Signed): string => sha256(canonicalBytes(signed))

/** The SHA-256 of each tensor's bytes, by name. `onBlock` sees each block. */
export async function digestTensors(
  source: TensorSource,
  progress: Omit<Pacing, 'clock'>,
  onBlock?: (index: number, bytes: Uint8Array) => void,
): Promise<TensorDigest[]> {
  const hashes = new Map(source.layout.owners.map(({ name }) => [name, createHash('sha256')]))
  await eachBlock(source.layout, realPacing(progress), async ({ index, tensor, offset, length }) => {
    const bytes = await source.read(tensor.name, offset, length)
    hashes.get(tensor.name)?.update(bytes)
    onBlock?.(index, bytes)
  })
  const digests = new Map([...hashes].map(([name, hash]) => [name, hash.digest('hex')]))
  return sortBy(
    source.layout.tensors.map((spec, index) => ({
      ...spec,
      shape: [...spec.shape],
      index,
      sha256: digests.get(spec.tiedTo ?? spec.name) as string,
    })),
    ({ name }) => name,
  )
}

export async function makeAttestation(
  signer: Signer,
  facts: {
    lineage: VersionRecord[]
    route: WholeRoute
    time: number
    roster: RosterRecord | null
    credential: Credential | null
    tensors: TensorDigest[]
  },
): Promise<Attestation> {
  const { lineage, route, roster, credential, tensors, time } = facts
  const last = lineage[lineage.length - 1]
  const inputs = [route.base, ...route.deltas].map((version) => {
    const snapshot = version === route.base ? route.snapshot : undefined
    return {
      kind: snapshot ? ('snapshot' as const) : ('version' as const),
      id: idOf(snapshot ?? version),
      version: refOf(version),
    }
  })
  const signed = await signer.sign<Signed>({
    type: 'attestation',
    time,
    credential,
    request: { model: last.model, from: refOf(lineage[0]), to: refOf(last) },
    inputs,
    lineage,
    roster,
    counts: { versions: lineage.length, inputs: inputs.length, tensors: tensors.length, bytes: last.modelBytes },
    tensors,
  })
  return { ...signed, fingerprint: fingerprintOf(signed) }
}

export interface Attested {
  model: string
  mesh: string
  version: VersionRef
  /** The writer that signed the version. */
  author: string
  /** The member that replayed its history, and vouches for the tensors' SHA-256. */
  attester: string
  attesterRole: Role
  /** ISO 8601, by the attester's clock. */
  time: string
  fingerprint: string
  counts: Attestation['counts']
}

function demand(holds: boolean, fault: string): void {
  if (!holds) throw new WeightSyncError('bad_attestation', `The attestation cannot be trusted: ${fault}.`)
}

const sameRef = (a: VersionRef, b: VersionRef): boolean => a.seq === b.seq && a.id === b.id

/** Every part must agree with the others, so that none can be taken from another document. */
function checkParts({ request, inputs, lineage, counts, tensors }: Attestation): Layout {
  const last = lineage[lineage.length - 1]
  demand(
    sameRef(request.from, refOf(lineage[0])) && sameRef(request.to, refOf(last)),
    'its lineage is not the range of its request',
  )
  for (const [index, version] of lineage.entries()) {
    const parent = lineage[index - 1]
    demand(version.model === request.model, `version ${version.seq} is of another model`)
    demand(
      !parent || (version.parent === idOf(parent) && version.seq === parent.seq + 1),
      `version ${version.seq} does not follow the one before it`,
    )
  }
  for (const [index, { kind, id, version }] of inputs.entries()) {
    const record = lineage[version.seq - request.from.seq]
    const fits = version.seq === last.seq - (inputs.length - 1 - index) && (!record || idOf(record) === version.id)
    demand(fits && (kind === 'snapshot' ? index === 0 : id === version.id), `input ${index + 1} is not of its lineage`)
    const isWhole = kind === 'snapshot' || record?.delta === null
    demand(!record || isWhole === (index === 0), 'its inputs are not one whole copy and then deltas')
  }
  const actual = { versions: lineage.length, inputs: inputs.length, tensors: tensors.length, bytes: last.modelBytes }
  demand(canonicalBytes(counts).equals(canonicalBytes(actual)), 'its counts disagree with its content')
  const ordered = tensors.toSorted((a, b) => a.index - b.index)
  const layout = new Layout(ordered as TensorSpec[])
  demand(
    ordered.every(({ index }, place) => index === place) && sha256(encodeLayout(layout)) === last.layout.hash,
    "its tensors are not the version's",
  )
  return layout
}

async function readAttestation(
  bytes: Uint8Array,
  mesh: string,
): Promise<{ attestation: Attestation; layout: Layout; role: Role }> {
  demand(bytes.length <= MAX_ATTESTATION_BYTES, 'it is larger than 256 MiB')
  const { fingerprint, ...rest } = Object(parseStrictJson(bytes, 'The attestation'))
  const signed = readForm(attestationSchema, rest, 'The attestation')
  const attestation = { ...signed, fingerprint }
  demand(fingerprint === fingerprintOf(signed), 'its fingerprint does not match its content')
  const authority = new Authority(mesh)
  await authority.authenticate(signed)
  if (attestation.roster) await authority.adopt(attestation.roster)
  const role = authority.roleOf(attestation.author, attestation.credential)
  demand(role !== undefined, `its attester, ${attestation.author}, is not a member of the mesh`)
  for (const version of attestation.lineage) await authority.checkVersion(version)
  const last = attestation.lineage[attestation.lineage.length - 1]
  demand(!authority.isPastCutoff(last), `its version's author, ${last.author}, had lost the writer role`)
  return { attestation, layout: checkParts(attestation), role: role as Role }
}

/** The tensors that a sound attestation speaks of. */
export async function attestedLayout(bytes: Uint8Array, mesh: string): Promise<Layout> {
  return (await readAttestation(bytes, mesh)).layout
}

/** Checks an attestation (UTF-8 JSON) against a mesh id that the user trusts, and then weights against it. */
export async function checkAttested(
  bytes: Uint8Array,
  mesh: string,
  weights: TensorSource,
  progress: Omit<Pacing, 'clock'> = {},
): Promise<Attested> {
  const { attestation, layout, role } = await readAttestation(bytes, mesh).catch((cause: unknown) => {
    if (!hasCode(cause, 'malformed', 'bad_record', 'bad_tensor', 'forbidden')) throw cause
    throw new WeightSyncError('bad_attestation', cause.message, { cause })
  })
  const { request, lineage, tensors, author, time, fingerprint, counts } = attestation
  const differs = (fault: string): WeightSyncError =>
    new WeightSyncError(
      'bad_hash',
      `The weights are not those of version ${request.to.seq} of ${quote(request.model)}: ${fault}.`,
    )
  const { groups, missing, unexpected, otherShape, otherDType } = matchByName(layout, weights.layout.tensors)
  for (const name of unexpected) throw differs(`it has no tensor ${quote(name)}`)
  for (const {
    expected: { name, dtype, shape },
  } of [...otherDType, ...otherShape])
    throw differs(`its tensor ${quote(name)} is ${dtype} ${formatShape(shape)}`)
  for (const name of missing) throw differs(`tensor ${quote(name)} is missing`)
  // A file may hold a tied tensor under any of its names, or under several. Each one that it has is checked.
  const nameInFile = new Map([...groups].map(([owner, [{ name }]]) => [owner, name]))
  const last = lineage[lineage.length - 1]
  const { ofBlock, ofModel } = checksumIn(last)
  const hashes = new BigUint64Array(layout.blocks.length)
  const inOrder: TensorSource = {
    layout,
    read: (name, offset, length) => weights.read(nameInFile.get(name) as string, offset, length),
  }
  const digests = await digestTensors(inOrder, progress, (index, bytes) => {
    hashes[index] = ofBlock(bytes)
  })
  const used = new Set(nameInFile.values())
  const copies = weights.layout.tensors
    .filter(({ name }) => !used.has(name))
    .map((spec) => ({ ...spec, tiedTo: undefined }))
  digests.push(
    ...(await digestTensors(
      { layout: new Layout(copies), read: (...range) => weights.read(...range) },
      { signal: progress.signal },
    )),
  )
  const expected = new Map(tensors.map(({ name, sha256: digest }) => [name, digest]))
  const wrong = digests.find(({ name, sha256: digest }) => expected.get(name) !== digest)
  if (wrong) throw differs(`tensor ${quote(wrong.name)} has another SHA-256`)
  demand(ofModel(hashes) === last.checksum, 'its tensors do not have the checksum that the author signed')
  return {
    model: request.model,
    mesh,
    version: request.to,
    author: last.author,
    attester: author,
    attesterRole: role,
    time: new Date(time).toISOString(),
    fingerprint,
    counts,
  }
}
