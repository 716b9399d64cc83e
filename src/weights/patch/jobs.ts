// The work on spans and pieces that takes a processor's time, and the seam behind which other threads can do it.

import { createHash } from 'node:crypto'
import { own, release } from '../memory/buffers.js'
import { type Pacing, realPacing } from '../pacing.js'
import type { DType } from '../tensors/dtypes.js'
import type { FileRange } from '../tensors/source.js'
import { type CodedBlock, decodeSpan, type EncodedSpan, encodeSpan, hashSpan, type SpanChange } from './span-codec.js'

export type Job =
  | { kind: 'encode'; bytes: Uint8Array | FileRange; base: Uint8Array; dtype: DType }
  | { kind: 'decode'; bytes: Uint8Array; base: Uint8Array; dtype: DType; coded: CodedBlock[]; rehash: boolean }
  | { kind: 'hash'; bytes: Uint8Array }
  | { kind: 'digest'; bytes: Uint8Array }

interface Results {
  encode: EncodedSpan
  decode: SpanChange
  /** XXH3 of each block. */
  hash: bigint[]
  /** SHA-256. */
  digest: string
}

export type Result<J extends Job = Job> = Results[J['kind']]

/** A job's `bytes`, and what it has written. Of a file's range, `input` has only the dense stretches. */
export interface Parts {
  input: Uint8Array
  output: Uint8Array
}

export const outputBytes = (job: Job): number => ('base' in job ? job.base.length : 0)

/** `fetch` reads a job's range of a file. */
export function doJob(job: Job, { input, output }: Parts, fetch?: FileRange['read']): Result {
  switch (job.kind) {
    case 'encode':
      return encodeSpan(job.dtype, { base: job.base, next: input, output }, fetch)
    case 'decode':
      return decodeSpan(job.dtype, { base: job.base, bytes: input, output }, job.coded, job.rehash)
    case 'hash':
      return hashSpan(input)
    case 'digest':
      return createHash('sha256').update(input).digest('hex')
  }
}

/** The parts last until it has ended. */
export type Use<J extends Job = Job> = (result: Result<J>, parts: Parts) => unknown

/** One call runs at a time. Each `use` runs in order within some call, and what it or its job throws comes out there. */
export interface Jobs {
  /** The job's bytes are free again once this has settled, but those in shared memory only once it has been used. */
  add<J extends Job>(job: J, use: Use<J>): Promise<unknown>
  /** Uses the results that are ready, and waits for no others. */
  poll(): Promise<void> | undefined
}

/** Results never depend on which one does the work. */
export interface Workers {
  /** Resolves once `work` has, and all that it added has been used. `bytes` is about how much that will be. */
  run(bytes: number, work: (jobs: Jobs) => Promise<unknown>): Promise<unknown>
}

export class InlineJobs implements Jobs {
  #scratch: Uint8Array = new Uint8Array(0)

  async add<J extends Job>(job: J, use: Use<J>): Promise<unknown> {
    const range = job.bytes instanceof Uint8Array ? undefined : job.bytes
    const end = outputBytes(job)
    const length = end + (range?.length ?? 0)
    if (this.#scratch.length < length) this.#scratch = own(Buffer.allocUnsafeSlow(length))
    const input = range ? this.#scratch.subarray(end, length) : (job.bytes as Uint8Array)
    const parts = { input, output: this.#scratch.subarray(0, end) }
    const result = doJob(job, parts, range?.read)
    range?.release()
    return use(result as Result<J>, parts)
  }

  poll(): undefined {}

  end(): void {
    release(this.#scratch)
  }
}

/** On the caller's thread. */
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
export function realCoding(options: Omit<Pacing, 'clock'> = {}): Coding {
  return { ...realPacing(options), workers: INLINE_WORKERS }
}
