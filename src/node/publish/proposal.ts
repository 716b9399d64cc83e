// What a call, a push or a merge offers as the next version.
import { WeightSyncError } from '../../errors.js'
import { MAX_METADATA_BYTES, type VersionRecord } from '../../history/records/model-records.js'
import type { BlockSource } from '../../weights/tensors/source.js'
import type { Loaded, Opened } from '../replica/holder.js'

export interface Proposal {
  /** It becomes a delta if it has the very layout of the head, and else a whole copy. */
  source: BlockSource
  /** Asked for last. */
  facts(): Partial<
    Pick<VersionRecord, 'kind' | 'step' | 'metadata' | 'push' | 'restores' | 'resumes' | 'merge' | 'buffers'>
  >
  /** Called once the source has been read. It stores what else the version names, and may give a shorter delta. */
  complete?(): Promise<Partial<Pick<VersionRecord, 'pieces'>>>
  /** Whether `complete` gives a delta, so that the pieces which are made first must not be sent as a preview. */
  recodes?: boolean
  /** New companion files, or stored ones. By default the head's. */
  files?: ReadonlyMap<string, Uint8Array> | VersionRecord['files']
  /** Stored ones, beside new ones. */
  keptFiles?: VersionRecord['files']
  /** For a whole copy, what to store a difference against. The maker releases it. */
  base?: Opened
  allowNonFinite?: boolean
  /** Called once the source has been read, with the sums of the result. It throws if that is not what was meant. */
  check?(blockSums: BigUint64Array): unknown
  /** Whether its version lets the store reclaim as much as it takes, as a merge does its contributions. */
  freesRoom?: boolean
}

/**
 * Runs in the publish's turn, and is given the version that it follows, with its weights if there are any. If it gives
 * a version instead, that is the result and nothing is made.
 */
export type Propose = (head: Loaded | undefined, follows?: VersionRecord) => Promise<Proposal | VersionRecord>

export function checkMetadata(metadata: Record<string, string> | undefined): void {
  const isText = (text: unknown): boolean => typeof text === 'string' && !/\p{Cs}/u.test(text)
  const entries = Object.entries(metadata ?? {})
  if (!entries.every(([key, value]) => isText(key) && key !== '__proto__' && isText(value))) {
    throw new WeightSyncError('bad_argument', 'Metadata must map names to text. Turn other values into strings.')
  }
  if (Buffer.byteLength(JSON.stringify(entries)) > MAX_METADATA_BYTES) {
    throw new WeightSyncError('too_large', 'Metadata is limited to 64 KiB. Put larger things in a companion file.')
  }
}
