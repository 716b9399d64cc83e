import { doBatch } from '../../../src/weights/patch/batch.js'
import { BatchingWorkers } from '../../../src/weights/patch/batching-workers.js'
import { INLINE_WORKERS, type Workers } from '../../../src/weights/patch/jobs.js'
import type { SimulatedEnv } from './env.js'

/** Batches take a while, and end in any order. They are small, so that a small model fills several, and some jobs none. */
export function simulatedWorkers(env: SimulatedEnv, threads = 1): Workers {
  if (threads === 1) return INLINE_WORKERS
  return new BatchingWorkers({
    send: (request) => env.wait(3 * env.random()).then(() => doBatch(request)),
    batchBytes: 2 ** (14 + 2 * Math.floor(4 * env.random())),
    window: threads,
    leastBytes: 0,
    leastJobBytes: 64,
    leastDigestBytes: 0,
  })
}
