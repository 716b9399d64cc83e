// The records of a model's history.
import { z } from 'zod'
import { checkCompanions } from '../../checkpoints/companions.js'
import { quote } from '../../errors.js'
import { BASE_SAMPLES } from './base.js'
import { credentialSchema } from './member-records.js'
import {
  countField,
  envelope,
  hashField,
  idOf,
  nameField,
  peerField,
  sortedList,
  timeField,
  versionRefField,
} from './record.js'
import { MAX_STALENESS, policyFields } from './rules.js'

/** Pieces of weights hold about 1 MiB. A layout or a companion file is one piece, and may reach this size. */
export const MAX_PIECE_BYTES = 64 * 2 ** 20
export const MAX_METADATA_BYTES = 64 * 2 ** 10
export const MAX_MODEL_BYTES = 2 ** 42
export const MAX_METRICS = 16

export const pieceField = z.strictObject({ hash: hashField, size: countField.max(MAX_PIECE_BYTES) })
/** With `lists`, the piece is a list of others, which have so many bytes together. */
export const weightsField = z.array(pieceField.extend({ lists: countField.max(2 * MAX_MODEL_BYTES).optional() }))
export const checksumField = z.string().regex(/^[0-9a-f]{16}$/)
export const stepField = z.string().refine((text) => /^(0|[1-9]\d{0,19})$/.test(text) && BigInt(text) < 2n ** 64n)
export const metricsField = z
  .record(z.string().regex(/^[\p{L}\p{N}][\p{L}\p{N}_./@ -]{0,63}$/u), z.number())
  .refine((metrics) => Object.keys(metrics).length <= MAX_METRICS)

/** The tensors that a client has called buffers. content/buffer-marks.ts reads it. */
const buffersField = z
  .base64()
  .max(2 ** 18)
  .optional()

/** What a learner says of its work. `lossy` means that only its largest changes were sent. */
const workFields = {
  samples: z.number().positive(),
  metrics: metricsField.optional(),
  lossy: z.literal(true).optional(),
}

export const contributorField = z.strictObject({
  id: hashField,
  learner: peerField,
  ...workFields,
  /** How many versions with other weights came after its base, if that is known. */
  staleness: countField.max(MAX_STALENESS).optional(),
})

const { shape: policy } = policyFields

const mergeField = policyFields.pick({ strategy: true, trim: true, exclude: true, staleWeight: true }).extend({
  /** How many merges there have been since weights were last published, with this one. */
  number: countField,
  contributors: sortedList(contributorField, ({ id }) => id),
  outer: z.strictObject({ lr: policy.outerLr, momentum: policy.outerMomentum, buffers: policy.buffers }).nullable(),
  /** The merge whose state it began with. */
  from: z.strictObject({ seq: z.int().positive(), hash: hashField }).nullable(),
  /** The momentum and remainders that it left, if any. */
  state: z.strictObject({ hash: hashField, pieces: weightsField }).nullable(),
  mergedElements: countField,
  norm: z.number().nonnegative(),
})

/** A whole version can also be made from this one's weights and a difference. */
const baseField = z.strictObject({
  model: nameField,
  version: versionRefField,
  checksum: checksumField,
  /** Of some of the base's blocks, by which a seed is recognised as the base. */
  samples: z.array(checksumField).length(BASE_SAMPLES),
  /** The piece that lists the pieces of the difference. */
  list: pieceField,
  /** The size of the difference, with its list. */
  bytes: countField,
})

function areSafeFiles(files: { name: string; size: number }[]): boolean {
  try {
    checkCompanions(files.map(({ name, size }) => [name, size]))
    return true
  } catch {
    return false
  }
}

export const versionSchema = z
  .strictObject({
    ...envelope('version'),
    model: nameField,
    seq: z.int().positive(),
    parent: hashField.nullable(),
    kind: z.enum(['publish', 'merge', 'rollback']),
    step: stepField.nullable(),
    time: timeField,
    metadata: z.record(z.string(), z.string()),
    layout: pieceField,
    modelBytes: countField.max(MAX_MODEL_BYTES),
    checksum: checksumField,
    /** `null` when `pieces` hold the whole weights, so that the version is its own snapshot. */
    delta: z
      .strictObject({
        changed: countField,
        movement: z.number().nonnegative(),
        /** The deltas, this one included, since a snapshot was last due. Both are 0 when one is due here. */
        run: countField,
        runBytes: countField,
      })
      .nullable(),
    pieces: weightsField,
    files: sortedList(pieceField.extend({ name: z.string() }), ({ name }) => name).refine(areSafeFiles, 'are not safe'),
    /** The size of the layout and of the files, as far as the parent does not have them too. */
    extraBytes: countField,
    push: z.strictObject({ peer: peerField, hash: hashField }).nullable(),
    restores: versionRefField.nullable(),
    /** What it was trained from, in place of its parent. The `seq` is 0 if the run started over. */
    resumes: versionRefField.extend({ seq: countField }).optional(),
    merge: mergeField.nullable(),
    buffers: buffersField,
    base: baseField.nullable(),
    /** The counter of the deletion that it was published after, or 0. */
    after: countField,
    credential: credentialSchema.nullable(),
  })
  .refine(({ seq, parent }) => (seq === 1) === (parent === null), 'only the first version has no parent')
  .refine(({ parent, delta }) => parent !== null || delta === null, 'the first version cannot be a delta')
  .refine(({ base, delta }) => base === null || delta === null, 'only a whole version has a base')
  .refine(({ kind, merge }) => (kind === 'merge') === (merge !== null), 'kind and merge disagree')
  .refine(({ kind, restores }) => (kind === 'rollback') === (restores !== null), 'kind and restores disagree')

/** Any member makes these for itself. Another's is used only if a writer signed it. */
export const snapshotSchema = z.strictObject({
  ...envelope('snapshot'),
  model: nameField,
  version: versionRefField,
  pieces: weightsField,
  credential: credentialSchema.nullable(),
})

/** By a learner. It holds no time, so the same work always has the same id. */
export const contributionSchema = z.strictObject({
  ...envelope('contribution'),
  model: nameField,
  base: versionRefField,
  ...workFields,
  buffers: buffersField,
  /** Of the base patched by `pieces`, but for their entries in the codecs that only contributions have. */
  checksum: checksumField,
  pieces: weightsField,
  credential: credentialSchema.nullable(),
})

/** By a writer: it has stored a contribution, or refuses it. Signed, as it may pass through other members. */
export const receiptSchema = z.strictObject({
  ...envelope('receipt'),
  model: nameField,
  contribution: hashField,
  /** The offer that it answers, so that a late refusal cannot end a new try. `null` for one that was in the round. */
  attempt: countField.nullable(),
  refusal: z
    .strictObject({ code: z.string().max(64), message: z.string().max(4000), head: versionRefField.nullable() })
    .nullable(),
})

export type PieceRef = z.infer<typeof weightsField>[number]
export type VersionRef = z.infer<typeof versionRefField>
export type VersionRecord = z.infer<typeof versionSchema>
export type Merge = z.infer<typeof mergeField>
export type Contributor = z.infer<typeof contributorField>
export type SnapshotRecord = z.infer<typeof snapshotSchema>
export type ContributionRecord = z.infer<typeof contributionSchema>
export type ReceiptRecord = z.infer<typeof receiptSchema>

export function refOf(version: VersionRecord): VersionRef {
  return { seq: version.seq, id: idOf(version) }
}

export function parentOf(version: VersionRecord): VersionRef | undefined {
  return version.parent === null ? undefined : { seq: version.seq - 1, id: version.parent }
}

/** The rule by which every node picks the same head: greater `seq`, then smaller id. */
export function beats(a: VersionRef, b: VersionRef | null | undefined): boolean {
  return !b || a.seq > b.seq || (a.seq === b.seq && a.id < b.id)
}

export function sizeOf(pieces: readonly PieceRef[]): number {
  return pieces.reduce((sum, { size, lists = 0 }) => sum + size + lists, 0)
}

/** All that a version needs beside its parent, or with a snapshot's pieces, beside nothing. */
export function payloadOf(version: VersionRecord, pieces: readonly PieceRef[] = version.pieces): PieceRef[] {
  return [version.layout, ...pieces, ...version.files.map(({ hash, size }) => ({ hash, size }))]
}

export function describe(model: string, version: VersionRef): string {
  return `version ${version.seq} (${version.id.slice(0, 12)}) of ${quote(model)}`
}

export const nameOf = (version: VersionRecord): string => describe(version.model, refOf(version))

export function contributorOf(record: ContributionRecord, staleness: number | undefined): Contributor {
  const { author: learner, samples, metrics, lossy } = record
  return { id: idOf(record), learner, samples, staleness, ...(metrics && { metrics }), ...(lossy && { lossy }) }
}

/** Whether it only published its parent's weights again. */
export const keepsWeights = ({ kind, delta }: VersionRecord): boolean => kind !== 'merge' && delta?.changed === 0

/** The `seq` of the newest version, up to this one, at which its author asked for a snapshot. */
export const snapshotDueAt = ({ seq, delta }: VersionRecord): number => seq - (delta?.run ?? 0)
