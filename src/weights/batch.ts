// Jobs as they cross to another thread: their bytes in shared memory, and the rest as a message.
import { type ErrorCode, toWeightSyncError, WeightSyncError } from '../errors.js'
import { copyInto, release } from './buffers.js'
import { doJob, type Job, type Result, type Use } from './codec.js'

const MAX_JOBS = 256

/** A job's `bytes` lie at `at`. After them comes its base, which the bytes of its result then replace. */
interface Placed {
  facts: Omit<Job, 'bytes' | 'base'>
  at: number
  length: number
  baseLength: number | undefined
}

export interface BatchRequest {
  memory: SharedArrayBuffer
  jobs: Placed[]
}

/** It ends at the first job that fails. */
export interface BatchReply {
  results: { facts: Omit<Result, 'bytes'>; length: number | undefined }[]
  error?: { code: ErrorCode; message: string }
}

const aligned = (length: number): number => (length + 63) & ~63

function secondPart({ memory }: BatchRequest, { at, length }: Placed, bytes: number): Uint8Array {
  return new Uint8Array(memory, at + aligned(length), bytes)
}

export function roomFor(job: Job): number {
  const { length } = job.bytes
  if ('base' in job) return aligned(length) + aligned(job.base.length)
  return aligned(length) + aligned(job.kind === 'decompress' ? job.size : job.kind === 'compress' ? length : 0)
}

/** On the other thread. */
export function doBatch(request: BatchRequest): BatchReply {
  const results: BatchReply['results'] = []
  try {
    for (const placed of request.jobs) {
      const given = new Uint8Array(request.memory, placed.at, placed.length)
      const base = placed.baseLength === undefined ? undefined : secondPart(request, placed, placed.baseLength)
      const { bytes, ...facts } = doJob({ ...placed.facts, bytes: given, base } as Job)
      if (bytes && bytes !== base) copyInto(secondPart(request, placed, bytes.length), bytes)
      results.push({ facts, length: bytes?.length })
      release(bytes)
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
  #end = 0

  constructor(memory: SharedArrayBuffer) {
    this.request = { memory, jobs: [] }
  }

  hasRoom(bytes: number): boolean {
    return this.#end + bytes <= this.request.memory.byteLength && this.#uses.length < MAX_JOBS
  }

  add(job: Job, use: Use): void {
    const { bytes, base, ...facts } = job as Job & { base?: Uint8Array }
    const placed = { facts, at: this.#end, length: bytes.length, baseLength: base?.length }
    copyInto(new Uint8Array(this.request.memory, placed.at, bytes.length), bytes)
    if (base) copyInto(secondPart(this.request, placed, base.length), base)
    this.request.jobs.push(placed)
    this.#uses.push(use)
    this.#end += roomFor(job)
  }

  async use({ results, error }: BatchReply): Promise<void> {
    const { request } = this
    for (const [index, { facts, length }] of results.entries()) {
      const placed = request.jobs[index]
      const bytes = length === undefined ? undefined : secondPart(request, placed, length)
      await this.#uses[index]({ ...facts, bytes } as Result, new Uint8Array(request.memory, placed.at, placed.length))
    }
    if (error) throw new WeightSyncError(error.code, error.message)
  }
}
