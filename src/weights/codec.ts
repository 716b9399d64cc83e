// The work on blocks and pieces that takes a processor's time, and the seam behind which other threads can do it.
import { createHash } from 'node:crypto'
import { type BlockPatch, decodeBlock, type EncodedBlock, encodeBlockBriefly } from './block-codec.js'
import { hashBlock } from './checksum.js'
import type { DType } from './dtypes.js'
import { compressPiece, decompressPiece } from './link-codec.js'
import { type Pacing, realPacing } from './pacing.js'

export type Job = { bytes: Uint8Array } & (
  | { kind: 'encode'; dtype: DType; base: Uint8Array }
  | { kind: 'decode'; dtype: DType; base: Uint8Array; codec: number }
  | { kind: 'hash' }
  | { kind: 'digest' }
  | { kind: 'compress' }
  | { kind: 'decompress'; size: number }
)

interface Results {
  encode: EncodedBlock
  /** The patch if there is one, and else the new block. */
  decode: { hash: bigint; patch?: BlockPatch; bytes?: Uint8Array }
  /** XXH3, of a block. */
  hash: { hash: bigint; bytes?: undefined }
  /** SHA-256, of a piece. */
  digest: { digest: string; bytes?: undefined }
  compress: { bytes: Uint8Array | undefined }
  decompress: { bytes: Uint8Array; digest: string }
}

export type Result<J extends Job = Job> = Results[J['kind']]

const digestOf = (bytes: Uint8Array): string => createHash('sha256').update(bytes).digest('hex')

export function doJob(job: Job): Result {
  const { bytes } = job
  switch (job.kind) {
    case 'encode':
      return encodeBlockBriefly(job.dtype, job.base, bytes)
    case 'decode': {
      const { hash, patch, result } = decodeBlock(job.dtype, job.base, job.codec, bytes)
      return patch ? { hash, patch } : { hash, bytes: result }
    }
    case 'hash':
      return { hash: hashBlock(bytes) }
    case 'digest':
      return { digest: digestOf(bytes) }
    case 'compress':
      return { bytes: compressPiece(bytes) }
    case 'decompress': {
      const piece = decompressPiece(bytes, job.size)
      return { bytes: piece, digest: digestOf(piece) }
    }
  }
}

/** Is given the job's `bytes` again, which last until it has ended. The result's last only until it first awaits. */
export type Use<J extends Job = Job> = (result: Result<J>, bytes: Uint8Array) => unknown

export interface Jobs {
  /**
   * The job's bytes are free again once this has settled. Each `use` runs in order, within this call, a later one or
   * the end of the run, and what it throws comes out there. One call runs at a time.
   */
  add<J extends Job>(job: J, use: Use<J>): Promise<unknown>
}

/** Results never depend on which one does the work. */
export interface Codec {
  /** Resolves once `work` has, and all that it added has been used. `bytes` is about how much that will be. */
  run(bytes: number, work: (jobs: Jobs) => Promise<unknown>): Promise<unknown>
}

export const INLINE_JOBS: Jobs = { add: async (job, use) => use(doJob(job) as Result<typeof job>, job.bytes) }

/** On the caller's thread. */
export const INLINE_CODEC: Codec = { run: (_, work) => work(INLINE_JOBS) }

/** How a pass over a model is paced, and who does its work. */
export interface Coding extends Pacing {
  codec: Codec
}

/** For work outside a node. */
export function realCoding(options: Omit<Pacing, 'clock'> = {}): Coding {
  return { ...realPacing(options), codec: INLINE_CODEC }
}
