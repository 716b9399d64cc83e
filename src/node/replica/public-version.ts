// Version records as callers see them.

import { MANIFEST_FILE } from '../../checkpoints/tree/manifest.js'
import { WeightSyncError } from '../../errors.js'
import { refOf, sizeOf, type VersionRecord } from '../../history/records/model-records.js'
import { changedNames } from '../../weights/patch/weights.js'
import type { Step, Version } from '../api.js'
import type { Applied } from './serving.js'

export function encodeStep(step: Step | undefined): string | null {
  if (step === undefined || step === null) return null
  if ((typeof step === 'bigint' || Number.isSafeInteger(step)) && step >= 0 && step < 2n ** 64n) return String(step)
  throw new WeightSyncError(
    'bad_argument',
    'A step must be a whole number from 0 to 2^64 - 1, and a bigint if it is past 2^53.',
  )
}

export function toVersion(record: VersionRecord): Version {
  const { model, parent, kind, author, push, step, metadata, checksum, modelBytes, delta, restores, merge } = record
  const { base, resumes } = record
  return {
    model,
    ...refOf(record),
    parent,
    kind,
    author,
    ...(push && { pushedBy: push.peer }),
    ...(step !== null && { step: Number.isSafeInteger(Number(step)) ? Number(step) : BigInt(step) }),
    time: new Date(record.time).toISOString(),
    metadata: { ...metadata },
    checksum,
    bytes: sizeOf(record.pieces) + record.extraBytes,
    modelBytes,
    ...(delta && { changedElements: delta.changed, movement: delta.movement }),
    files: record.files.flatMap(({ name }) => (name === MANIFEST_FILE ? [] : name)),
    ...(restores && { restores: { ...restores } }),
    ...(resumes && { resumes: { ...resumes } }),
    ...(base && { base: { model: base.model, ...base.version, bytes: base.bytes + record.extraBytes } }),
    ...(merge && {
      merge: {
        strategy: merge.strategy,
        contributors: structuredClone(merge.contributors),
        mergedElements: merge.mergedElements,
        norm: merge.norm,
        ...(merge.outer && { outer: { lr: merge.outer.lr, momentum: merge.outer.momentum } }),
        ...((merge.from || merge.state) && { state: merge.from ? ('carried' as const) : ('afresh' as const) }),
      },
    }),
  }
}

/** The tensors that differ from the version that was live before. */
export function changedBy({ before, live }: Applied): string[] {
  return changedNames(
    before?.version.layout.hash === live.version.layout.hash ? before.blockSums : undefined,
    live.source,
  )
}
