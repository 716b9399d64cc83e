// Jobs as they cross to another thread. Bytes that it cannot read where they lie go through the batch's own memory.
import { type ErrorCode, toWeightSyncError, WeightSyncError } from '../errors.js'
import { copyInto, release } from './buffers.js'
import { doJob, type Job, type Result, type Use } from './codec.js'
import { getKernel } from './kernel/kernel.js'
import type { FileRange } from './source.js'

const MAX_JOBS = 256

type FilePlace = Pick<FileRange, 'fd' | 'position' | 'length'>

/** Its room in the batch's memory has two parts: for its `bytes`, and for its base and then its result's bytes. */
interface PlacedJob {
  job: Omit<Job, 'bytes'> & { bytes: Uint8Array | FilePlace; base?: Uint8Array }
  first: number
  second: number
}

export interface BatchRequest {
  memory: SharedArrayBuffer
  jobs: PlacedJob[]
}

/** It ends at the first job that fails. */
export interface BatchReply {
  results: Result[]
  error?: { code: ErrorCode; message: string }
}

const aligned = (length: number): number => (length + 63) & ~63

export function roomFor(job: Job): number {
  const { length } = job.bytes
  if ('base' in job) return aligned(length) + aligned(job.base.length)
  return aligned(length) + aligned(job.kind === 'decompress' ? job.size : job.kind === 'compress' ? length : 0)
}

function copyTo(memory: SharedArrayBuffer, at: number, bytes: Uint8Array): Uint8Array {
  const copy = new Uint8Array(memory, at, bytes.length)
  copyInto(copy, bytes)
  return copy
}

/** On the other thread. */
export function doBatch(
  { memory, jobs }: BatchRequest,
  read: (place: FilePlace, target: Uint8Array) => void,
): BatchReply {
  const kernel = getKernel()
  const results: Result[] = []
  try {
    for (const { job, first, second } of jobs) {
      const place = job.bytes instanceof Uint8Array ? undefined : job.bytes
      // Straight to where the encoder wants it. Most blocks are never needed anywhere else.
      const given = place ? kernel.view(kernel.at.NEXT, place.length) : (job.bytes as Uint8Array)
      if (place) read(place, given)
      const result = doJob(job as Job, given)
      const { bytes } = result
      if (place && bytes?.length && !('patch' in result)) copyTo(memory, first, given)
      if (bytes) result.bytes = copyTo(memory, second, bytes)
      release(bytes)
      results.push(result)
    }
    return { results }
  } catch (thrown) {
    const { code, message } = toWeightSyncError(thrown)
    return { results, error: { code, message } }
  }
}

export class Batch {
  readonly request: BatchRequest
  readonly #uses: Use[] = []
  readonly #ranges: FileRange[] = []
  #end = 0

  constructor(memory: SharedArrayBuffer) {
    this.request = { memory, jobs: [] }
  }

  hasRoom(bytes: number): boolean {
    return this.#end + bytes <= this.request.memory.byteLength && this.#uses.length < MAX_JOBS
  }

  add(given: Job, use: Use): void {
    const { bytes } = given
    const job: PlacedJob['job'] = { ...given }
    const [first, second] = [this.#end, this.#end + aligned(bytes.length)]
    if (bytes instanceof Uint8Array) job.bytes = this.#shared(bytes, first)
    else {
      job.bytes = { fd: bytes.fd, position: bytes.position, length: bytes.length }
      this.#ranges.push(bytes)
    }
    if (job.base) job.base = this.#shared(job.base, second)
    this.request.jobs.push({ job, first, second })
    this.#uses.push(use)
    this.#end += roomFor(given)
  }

  /** Call it once the other thread has finished, or will never begin. */
  releaseRanges(): void {
    for (const range of this.#ranges) range.release()
  }

  async use({ results, error }: BatchReply): Promise<void> {
    const { memory, jobs } = this.request
    for (let index = 0; index < results.length; index++) {
      const { job, first } = jobs[index]
      const { bytes } = job
      await this.#uses[index](
        results[index],
        bytes instanceof Uint8Array ? bytes : new Uint8Array(memory, first, bytes.length),
      )
    }
    if (error) throw new WeightSyncError(error.code, error.message)
  }

  #shared(bytes: Uint8Array, at: number): Uint8Array {
    return bytes.buffer instanceof SharedArrayBuffer ? bytes : copyTo(this.request.memory, at, bytes)
  }
}
