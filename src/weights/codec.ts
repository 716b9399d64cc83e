// The work on blocks and pieces that takes a processor's time, and the seam behind which other threads can do it.

import { createHash } from 'node:crypto'
import { type BlockPatch, decodeBlock, type EncodedBlock, encodeBlockBriefly } from './block-codec.js'
import { hashBlock } from './checksum.js'
import type { DType } from './dtypes.js'
import { BLOCK_BYTES } from './layout.js'
import { compressPiece, decompressPiece } from './link-codec.js'
import { type Pacing, realPacing } from './pacing.js'
import type { FileRange } from './source.js'

export type Job =
  | { kind: 'encode'; bytes: Uint8Array | FileRange; base: Uint8Array; dtype: DType }
  | { kind: 'decode'; bytes: Uint8Array; base: Uint8Array; dtype: DType; codec: number }
  | { kind: 'hash' | 'digest' | 'compress'; bytes: Uint8Array }
  | { kind: 'decompress'; bytes: Uint8Array; size: number }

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

/** `bytes` are the job's own, at hand. */
export function doJob(job: Job, bytes: Uint8Array): Result {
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

/**
 * Is given the job's `bytes` again, unless the result has a patch or no change. They last until it has ended, and the
 * result's only until it first awaits.
 */
export type Use<J extends Job = Job> = (result: Result<J>, bytes: Uint8Array) => unknown

export interface Jobs {
  /**
   * The job's bytes are free again once this has settled, but those in shared memory only once it has been used. Each
   * `use` runs in order, within this call, a later one or the end of the run, and what it throws comes out there.
   * One call runs at a time.
   */
  add<J extends Job>(job: J, use: Use<J>): Promise<unknown>
}

/** Results never depend on which one does the work. */
export interface Codec {
  /** Resolves once `work` has, and all that it added has been used. `bytes` is about how much that will be. */
  run(bytes: number, work: (jobs: Jobs) => Promise<unknown>): Promise<unknown>
}

export class InlineJobs implements Jobs {
  #scratch: Uint8Array | undefined

  async add<J extends Job>(job: J, use: Use<J>): Promise<unknown> {
    const bytes = job.bytes instanceof Uint8Array ? job.bytes : this.#read(job.bytes)
    return use(doJob(job, bytes) as Result<J>, bytes)
  }

  #read(range: FileRange): Uint8Array {
    this.#scratch ??= new Uint8Array(BLOCK_BYTES)
    const bytes = this.#scratch.subarray(0, range.length)
    range.read(bytes)
    range.release()
    return bytes
  }
}

/** On the caller's thread. */
export const INLINE_CODEC: Codec = { run: (_, work) => work(new InlineJobs()) }

/** How a pass over a model is paced, and who does its work. */
export interface Coding extends Pacing {
  codec: Codec
}

/** For work outside a node. */
export function realCoding(options: Omit<Pacing, 'clock'> = {}): Coding {
  return { ...realPacing(options), codec: INLINE_CODEC }
}
