// The work on runs and pieces that takes a processor's time, and the seam behind which other threads can do it.
import { hash } from 'node:crypto'
import { sumBlocks } from '../codecs/checksum.js'
import { compressPiece, decompressPiece } from '../codecs/link-codec.js'
import { copyInto, own, release } from '../memory/buffers.js'
import { type Pacing, realPacing } from '../pacing.js'
import { type DType, unitBytes } from '../tensors/dtypes.js'
import { type CodedRun, decodePatch, decodeWhole } from './decode.js'
import { codedBytes, compareSpan, encodePatch } from './encode.js'
import { Listing } from './listing.js'
import { gather, type ListPatch, scatter } from './patch.js'

interface Bytes {
  bytes: Uint8Array
}
/** `base` is the run as it is. */
type OnRun = Bytes & { dtype: DType; base: Uint8Array }
/** `bytes` are the patch's values. */
type WithPatch = OnRun & Omit<ListPatch, 'values'>

export const patchOf = ({ indices, origin, bytes }: WithPatch): ListPatch => ({ indices, origin, values: bytes })

const KINDS = {
  compare: ({ dtype, base, bytes }: OnRun, output: Uint8Array) => compareSpan(dtype, base, bytes, output),
  encode: (job: WithPatch, output: Uint8Array) => encodePatch(job.dtype, job.base, patchOf(job), output),
  decodePatch,
  decodeWhole,
  /** The output gets the values that the patch would replace. */
  gather: (job: WithPatch, values: Uint8Array) => gather(job.base, unitBytes(job.dtype), { ...patchOf(job), values }),
  /** The one job that writes to live weights. */
  scatter: (job: WithPatch) => scatter(job.base, unitBytes(job.dtype), patchOf(job)),
  /** It also copies the bytes `into` shared memory, if given any. */
  sum: ({ bytes, into }: Bytes & { into?: Uint8Array }) => {
    if (into) copyInto(into, bytes)
    return sumBlocks(bytes)
  },
  /** SHA-256. */
  digest: ({ bytes }: Bytes) => hash('sha256', bytes),
  /** Gives the length of the output, if there is any. */
  compress: ({ bytes }: Bytes, output: Uint8Array) => compressPiece(bytes, output)?.length,
  /** Gives the SHA-256 of the output. */
  decompress: ({ bytes, size }: Bytes & { size: number }, output: Uint8Array) =>
    hash('sha256', decompressPiece(bytes, size, output)),
}
type Kinds = typeof KINDS

export type Job = { [K in keyof Kinds]: { kind: K } & Parameters<Kinds[K]>[0] }[keyof Kinds]
export type Result<J extends Job = Job> = ReturnType<Kinds[J['kind']]>

export const doJob = (job: Job, output: Uint8Array): Result => KINDS[job.kind](job as never, output)

export function outputBytes(job: Job): number {
  if (job.kind === 'compare' || job.kind === 'decodeWhole') return job.base.length
  if (job.kind === 'encode') return codedBytes(job.base.length, job.indices.length, unitBytes(job.dtype))
  if (job.kind === 'decodePatch') return Listing.bytes(job.most, unitBytes(job.dtype))
  if (job.kind === 'decompress') return job.size
  return job.kind === 'gather' || job.kind === 'compress' ? job.bytes.length : 0
}

/** A change that is listed takes about as long as a pass over so many bytes. */
const BYTES_PER_CHANGE = 64

/** In bytes of a pass. */
export function workOf(job: Job): number {
  if ('indices' in job) return job.indices.length * BYTES_PER_CHANGE
  if (job.kind === 'decompress') return job.size
  return job.kind === 'decodePatch' ? job.most * BYTES_PER_CHANGE : ((job as CodedRun).base ?? job.bytes).length
}

/** `job` may be a copy. Both it and the output last until this has settled. */
export type Use<J extends Job = Job> = (result: Result<J>, output: Uint8Array, job: J) => unknown

/** One call runs at a time. Each `use` runs in order within some call, and what it or its job throws comes out there. */
export interface Jobs {
  /** The job's bytes are free again once this has settled, but those in shared memory only once it has been used. */
  add<J extends Job>(job: J, use?: Use<J>): Promise<unknown>
  /** Uses the results that are ready, and waits for no others. */
  poll(): Promise<void> | undefined
}

/** Results never depend on which thread does the work. */
export interface Workers {
  /** Settles once `work` has, and no thread is busy with what it added. `bytes` is about the most that this can be. */
  run(bytes: number, work: (jobs: Jobs) => Promise<unknown>): Promise<unknown>
}

export class InlineJobs implements Jobs {
  #scratch: Uint8Array = new Uint8Array(0)

  async add<J extends Job>(job: J, use?: Use<J>): Promise<unknown> {
    const length = outputBytes(job)
    if (this.#scratch.length < length) {
      this.end()
      this.#scratch = own(Buffer.allocUnsafeSlow(length))
    }
    const output = this.#scratch.subarray(0, length)
    const result = doJob(job, output) as Result<J>
    return use?.(result, output, job)
  }

  poll(): undefined {}

  end(): void {
    release(this.#scratch)
  }
}

/** The caller's own thread. */
export const INLINE_WORKERS: Workers = {
  async run(_, work) {
    const jobs = new InlineJobs()
    await work(jobs)
    jobs.end()
  },
}

/** How a pass over a model is paced, and who does its work. */
export interface Coding extends Pacing {
  workers: Workers
}

/** For work outside a node. */
export function realCoding(options: Omit<Pacing, 'clock'> = {}, workers = INLINE_WORKERS): Coding {
  return { ...realPacing(options), workers }
}
