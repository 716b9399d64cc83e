// Jobs as they cross to another thread. Bytes that it cannot read where they lie go through the batch's own memory.
import { type ErrorCode, toWeightSyncError, WeightSyncError } from '../../errors.js'
import { copyInto } from '../memory/buffers.js'
import { bytesOf } from '../tensors/tensors.js'
import { doJob, type Job, outputBytes, type Result, type Use, workOf } from './jobs.js'

const MAX_JOBS = 256
const INPUTS = ['base', 'bytes', 'indices'] as const

type Inputs = Partial<Record<(typeof INPUTS)[number], Uint8Array | Uint32Array>>

export interface BatchRequest {
  memory: SharedArrayBuffer
  jobs: { job: Job; outputAt: number }[]
}

/** It ends at the first job that fails. */
export interface BatchReply {
  results: Result[]
  error?: { code: ErrorCode; message: string }
}

const aligned = (length: number): number => (length + 63) & ~63

export const isShared = ({ buffer }: ArrayBufferView): boolean => buffer instanceof SharedArrayBuffer

/** Of its inputs, what has to be copied for another thread. */
export function copiedBytes(job: Job): number {
  const inputs = INPUTS.map((key) => (job as Inputs)[key])
  return inputs.reduce((sum, input) => sum + (!input || isShared(input) ? 0 : Math.ceil(input.byteLength / 64) * 64), 0)
}

export const roomFor = (job: Job): number => copiedBytes(job) + aligned(outputBytes(job))

const outputOf = ({ memory, jobs }: BatchRequest, at: number): Uint8Array =>
  new Uint8Array(memory, jobs[at].outputAt, outputBytes(jobs[at].job))

/** On the other thread. */
export function doBatch(request: BatchRequest): BatchReply {
  const results: Result[] = []
  try {
    for (const [at, { job }] of request.jobs.entries()) results.push(doJob(job, outputOf(request, at)))
    return { results }
  } catch (thrown) {
    const { code, message } = toWeightSyncError(thrown)
    return { results, error: { code, message } }
  }
}

export class Batch {
  readonly request: BatchRequest
  readonly #uses: (Use | undefined)[] = []
  #end = 0
  #work = 0

  constructor(memory: SharedArrayBuffer) {
    this.request = { memory, jobs: [] }
  }

  /** Whether it is as much work as a pass over its memory, which is enough to be worth a message. */
  get isFull(): boolean {
    return this.#work >= this.request.memory.byteLength || this.#uses.length === MAX_JOBS
  }

  hasRoom(bytes: number): boolean {
    return this.#end + bytes <= this.request.memory.byteLength
  }

  add(given: Job, use: Use | undefined): void {
    const { memory, jobs } = this.request
    const job: Job & Inputs = { ...given }
    for (const key of INPUTS) {
      const input = job[key]
      if (!input || isShared(input)) continue
      const copy = new (key === 'indices' ? Uint32Array : Uint8Array)(memory as never, this.#end, input.length)
      copyInto(bytesOf(copy), bytesOf(input))
      ;(job as Inputs)[key] = copy
      this.#end += aligned(input.byteLength)
    }
    jobs.push({ job, outputAt: this.#end })
    this.#uses.push(use)
    this.#end += aligned(outputBytes(job))
    this.#work += workOf(job)
  }

  async use({ results, error }: BatchReply): Promise<void> {
    for (const [at, result] of results.entries())
      await this.#uses[at]?.(result, outputOf(this.request, at), this.request.jobs[at].job)
    if (error) throw new WeightSyncError(error.code, error.message)
  }
}
