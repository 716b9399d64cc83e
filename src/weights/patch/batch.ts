// Jobs as they cross to another thread. Bytes that it cannot read where they lie go through the batch's own memory.
import { type ErrorCode, toWeightSyncError, WeightSyncError } from '../../errors.js'
import { copyInto } from '../memory/buffers.js'
import type { FileRange } from '../tensors/source.js'
import { doJob, type Job, outputBytes, type Parts, type Result, type Use } from './jobs.js'

const MAX_JOBS = 256

type FilePlace = Pick<FileRange, 'fd' | 'position'>

interface PlacedJob {
  job: Job
  /** For a job whose `bytes` have yet to be read. They are then room in the batch's memory. */
  file: FilePlace | undefined
  /** Where its output starts in the batch's memory. A base that had to be copied lies there at first. */
  outputAt: number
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

export const roomFor = (job: Job): number => aligned(job.bytes.length) + aligned(outputBytes(job))

function partsOf(memory: SharedArrayBuffer, { job, outputAt }: PlacedJob): Parts {
  return { input: job.bytes as Uint8Array, output: new Uint8Array(memory, outputAt, outputBytes(job)) }
}

/** On the other thread. */
export function doBatch(
  { memory, jobs }: BatchRequest,
  read: (place: FilePlace, target: Uint8Array) => void,
): BatchReply {
  const results: Result[] = []
  try {
    for (const placed of jobs) {
      const { job, file } = placed
      const fetch: FileRange['read'] | undefined =
        file && ((target, offset) => read({ fd: file.fd, position: file.position + offset }, target))
      results.push(doJob(job, partsOf(memory, placed), fetch))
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
    const job = { ...given }
    const outputAt = this.#end + aligned(bytes.length)
    let file: FilePlace | undefined
    if (bytes instanceof Uint8Array) job.bytes = this.#shared(bytes, this.#end)
    else {
      job.bytes = new Uint8Array(this.request.memory, this.#end, bytes.length)
      file = { fd: bytes.fd, position: bytes.position }
      this.#ranges.push(bytes)
    }
    if ('base' in job) job.base = this.#shared(job.base, outputAt)
    this.request.jobs.push({ job, file, outputAt })
    this.#uses.push(use)
    this.#end += roomFor(given)
  }

  /** Call it once the other thread has finished, or will never begin. */
  releaseRanges(): void {
    for (const range of this.#ranges) range.release()
  }

  async use({ results, error }: BatchReply): Promise<void> {
    const { memory, jobs } = this.request
    for (const [index, result] of results.entries()) await this.#uses[index](result, partsOf(memory, jobs[index]))
    if (error) throw new WeightSyncError(error.code, error.message)
  }

  #shared(bytes: Uint8Array, at: number): Uint8Array {
    if (bytes.buffer instanceof SharedArrayBuffer) return bytes
    const copy = new Uint8Array(this.request.memory, at, bytes.length)
    copyInto(copy, bytes)
    return copy
  }
}
