// The work on spans and pieces that takes a processor's time, and the seam behind which other threads can do it.

import { createHash } from 'node:crypto'
import { own, release } from './buffers.js'
import type { DType } from './dtypes.js'
import { compressPiece, decompressPiece } from './link-codec.js'
import { type Pacing, realPacing } from './pacing.js'
import type { FileRange } from './source.js'
import { type CodedBlock, decodeSpan, type EncodedSpan, encodeSpan, hashSpan, type SpanChange } from './span-codec.js'

export type Job =
  | { kind: 'encode'; bytes: Uint8Array | FileRange; base: Uint8Array; dtype: DType }
  | { kind: 'decode'; bytes: Uint8Array; base: Uint8Array; dtype: DType; coded: CodedBlock[]; rehash: boolean }
  | { kind: 'hash'; bytes: Uint8Array }
  | { kind: 'digest'; bytes: Uint8Array }
  | { kind: 'compress'; bytes: Uint8Array }
  | { kind: 'decompress'; bytes: Uint8Array; size: number }

interface Results {
  encode: EncodedSpan
  decode: SpanChange
  /** XXH3 of each block. */
  hash: bigint[]
  /** SHA-256. */
  digest: string
  /** The output's length, if that saves enough. */
  compress: number | undefined
  /** SHA-256 of the output. */
  decompress: string
}

export type Result<J extends Job = Job> = Results[J['kind']]

/** A job's `bytes`, and what it has written. Of a file's range, `input` has only the dense stretches. */
export interface Parts {
  input: Uint8Array
  output: Uint8Array
}

export function outputBytes(job: Job): number {
  if (job.kind === 'encode' || job.kind === 'decode') return job.base.length
  return job.kind === 'decompress' ? job.size : job.kind === 'compress' ? job.bytes.length : 0
}

const digestOf = (bytes: Uint8Array): string => createHash('sha256').update(bytes).digest('hex')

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
      return digestOf(input)
    case 'compress':
      return compressPiece(input, output)?.length
    case 'decompress':
      return digestOf(decompressPiece(input, job.size, output))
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
export interface Codec {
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
export const INLINE_CODEC: Codec = {
  async run(_, work) {
    const jobs = new InlineJobs()
    await work(jobs)
    jobs.end()
  },
}

/** One job by itself. */
export async function runJob<J extends Job, T>(
  codec: Codec,
  job: J,
  use: (result: Result<J>, parts: Parts) => T,
): Promise<T> {
  let used: T | undefined
  await codec.run(job.bytes.length, (jobs) =>
    jobs.add(job, (result, parts) => {
      used = use(result, parts)
    }),
  )
  return used as T
}

/** How a pass over a model is paced, and who does its work. */
export interface Coding extends Pacing {
  codec: Codec
}

/** For work outside a node. */
export function realCoding(options: Omit<Pacing, 'clock'> = {}): Coding {
  return { ...realPacing(options), codec: INLINE_CODEC }
}
