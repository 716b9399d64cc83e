// The records of a model's history.
import { z } from 'zod'
import { checkCompanions } from '../../checkpoints/companions.js'
import { quote } from '../../errors.js'
import { MERGE_STRATEGIES } from '../../weights/merge/merge.js'
import { credentialSchema, policyFields } from './member-records.js'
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

/** Pieces of weights hold about 1 MiB. A layout or a companion file is one piece, and may reach this size. */
export const MAX_PIECE_BYTES = 64 * 2 ** 20
export const MAX_METADATA_BYTES = 64 * 2 ** 10
export const MAX_MODEL_BYTES = 2 ** 42

export const pieceField = z.strictObject({ hash: hashField, size: countField.max(MAX_PIECE_BYTES) })
/** With `lists`, the piece is a list of others, which have so many bytes together. */
export const weightsField = z.array(pieceField.extend({ lists: countField.max(2 * MAX_MODEL_BYTES).optional() }))
export const checksumField = z.string().regex(/^[0-9a-f]{16}$/)
export const stepField = z.string().refine((text) => /^(0|[1-9]\d{0,19})$/.test(text) && BigInt(text) < 2n ** 64n)
const samplesField = z.number().positive()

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
    merge: z
      .strictObject({
        strategy: z.enum(MERGE_STRATEGIES),
        trim: policyFields.shape.trim,
        exclude: policyFields.shape.exclude,
        contributors: sortedList(
          z.strictObject({ id: hashField, learner: peerField, samples: samplesField }),
          ({ id }) => id,
        ),
        mergedElements: countField,
        norm: z.number().nonnegative(),
      })
      .nullable(),
    credential: credentialSchema.nullable(),
  })
  .refine(({ seq, parent }) => (seq === 1) === (parent === null), 'only the first version has no parent')
  .refine(({ parent, delta }) => parent !== null || delta === null, 'the first version cannot be a delta')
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
  samples: samplesField,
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

/** The `seq` of the newest version, up to this one, at which its author asked for a snapshot. */
export const snapshotDueAt = ({ seq, delta }: VersionRecord): number => seq - (delta?.run ?? 0)
