import { availableParallelism } from 'node:os'
import type { Piscina } from 'piscina'
import { WeightSyncError } from '../../errors.js'
import type { BatchReply, BatchRequest } from '../../weights/batch.js'
import { BatchingCodec } from '../../weights/batching-codec.js'
import { type Codec, INLINE_CODEC } from '../../weights/codec.js'
import { systemEnv } from './system-env.js'

export const MAX_THREADS = 256
const MIB = 2 ** 20
/** With its second batch at hand, a thread never waits for the node's. */
const BATCHES_PER_THREAD = Number(process.env.X_PER ?? 2)
const IDLE_MS = 60_000

/** One a core. A busy thread takes up to 30 MiB beside the memory budget, so a small budget gets fewer. */
export function defaultThreads(memory = systemEnv.memoryLimit()): number {
  return Math.min(availableParallelism(), MAX_THREADS, Math.max(2, Math.floor(memory / (256 * MIB))))
}

/** With one thread, the node's own does the work. More are started when there is work for them, and end when idle. */
export function threadPool(threads = 1): { codec: Codec; close(): Promise<void> } {
  if (threads === 1) return { codec: INLINE_CODEC, close: async () => {} }
  let pool: Promise<Piscina<BatchRequest, BatchReply>> | undefined
  const start = async (): NonNullable<typeof pool> =>
    new (await import('piscina')).Piscina({
      filename: new URL('codec-worker.js', import.meta.url).href,
      minThreads: 0,
      maxThreads: threads,
      concurrentTasksPerWorker: BATCHES_PER_THREAD,
      idleTimeout: IDLE_MS,
      recordTiming: false,
      // The process's own flags, such as --input-type or a loader, are not for these threads.
      execArgv: [],
      resourceLimits: { maxYoungGenerationSizeMb: 4 },
    })
  const send = async (request: BatchRequest): Promise<BatchReply> => {
    try {
      pool ??= start()
      return await (await pool).run(request)
    } catch (cause) {
      const message = `A worker thread failed (${(cause as Error).message}). If that goes on, pass --threads 1 (threads).`
      throw new WeightSyncError('internal', message, { cause })
    }
  }
  const window = threads * BATCHES_PER_THREAD + 1
  return {
    codec: new BatchingCodec({
      send,
      window,
      batchBytes: Number(process.env.X_MB ?? 4) * MIB + 128 * 1024,
      leastBytes: MIB / 2,
    }),
    close: async () =>
      pool?.then(
        (started) => started.destroy(),
        () => {},
      ),
  }
}
