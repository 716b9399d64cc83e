import { availableParallelism } from 'node:os'
import { setFlagsFromString } from 'node:v8'
import { runInNewContext } from 'node:vm'
import type { Piscina } from 'piscina'
import { WeightSyncError } from '../../errors.js'
import type { Sharing } from '../../weights/memory/arrays.js'
import type { BatchReply, BatchRequest } from '../../weights/patch/batch.js'
import { BatchingWorkers } from '../../weights/patch/batching-workers.js'
import { INLINE_WORKERS, type Workers } from '../../weights/patch/jobs.js'
import { systemEnv } from './system-env.js'

export const MAX_THREADS = 256
const MIB = 2 ** 20
/** With its second batch at hand, a thread never waits for the node's. */
const BATCHES_PER_THREAD = 2
const BATCH_BYTES = 8 * MIB
const IDLE_MS = 60_000

/** One a core. A busy thread takes up to 30 MiB beside the memory budget, so a small budget gets fewer. */
export function defaultThreads(memory = systemEnv.memoryLimit()): number {
  return Math.min(availableParallelism(), MAX_THREADS, Math.max(2, Math.floor(memory / (256 * MIB))))
}

type Pool = Piscina<BatchRequest, BatchReply>

let collectGarbage: (() => void) | undefined

/** With one thread, the node's own does the work. More are started when there is work for them, and end when idle. */
export class ThreadPool {
  readonly #threads: number
  #pool: Promise<Pool> | undefined
  #retired: Promise<unknown> = Promise.resolve()
  #isClosed = false

  constructor(threads = 1) {
    this.#threads = threads
  }

  /** Its part of a node's `Host`. In a daemon, no other code sees the live arrays. */
  host(isDaemon = false): { workers: Workers; sharing?: Sharing } {
    const sharing = { collect: () => this.#collect(), mayReuse: isDaemon }
    if (this.#threads === 1) return { workers: INLINE_WORKERS, ...(isDaemon && { sharing }) }
    const workers = new BatchingWorkers({
      send: (request) => this.#send(request),
      window: this.#threads * BATCHES_PER_THREAD,
      batchBytes: BATCH_BYTES,
      // A smaller model is done before a thread has started. The pieces of a large one are just over it.
      leastBytes: 3 * MIB,
      leastJobBytes: MIB / 64,
      leastDigestBytes: MIB / 2,
    })
    return { workers, sharing }
  }

  async close(): Promise<void> {
    this.#isClosed = true
    this.#retire()
    await this.#retired
  }

  /** A thread keeps the shared memory that it has been shown until its next full collection, or its end. */
  #collect(): void {
    this.#retire()
    if (this.#isClosed) return
    if (!collectGarbage) setFlagsFromString('--expose-gc')
    collectGarbage ??= runInNewContext('gc') as () => void
    collectGarbage()
  }

  /** The threads end once they have done what they were given. */
  #retire(): void {
    const closing = this.#pool?.then((pool) => pool.close()).catch(() => {})
    this.#retired = Promise.all([this.#retired, closing]).then(() => {})
    this.#pool = undefined
  }

  async #start(): Promise<Pool> {
    const pool: Pool = new (await import('piscina')).Piscina({
      filename: new URL('worker.js', import.meta.url).href,
      minThreads: 0,
      maxThreads: this.#threads,
      concurrentTasksPerWorker: BATCHES_PER_THREAD,
      idleTimeout: IDLE_MS,
      recordTiming: false,
      // The process's own flags, such as --input-type or a loader, are not for these threads.
      execArgv: [],
      resourceLimits: { maxYoungGenerationSizeMb: 4 },
    })
    // A thread's failure reaches those who wait for it, as their batch's.
    return pool.on('error', () => {})
  }

  async #send(request: BatchRequest): Promise<BatchReply> {
    if (this.#isClosed) throw new WeightSyncError('stopped', 'The node has stopped.')
    this.#pool ??= this.#start()
    try {
      return await (await this.#pool).run(request)
    } catch (cause) {
      const message = `A worker thread failed (${(cause as Error).message}). If that goes on, pass --threads 1 (threads).`
      throw new WeightSyncError('internal', message, { cause })
    }
  }
}
