import { invariant } from '../../../src/errors.js'
import { doBatch } from '../../../src/weights/batch.js'
import { BatchingCodec } from '../../../src/weights/batching-codec.js'
import { type Codec, INLINE_CODEC } from '../../../src/weights/codec.js'
import type { SimulatedEnv } from './env.js'

const noFiles = (): void => invariant(false, 'a simulated source lies in no file')

/** Batches take a while, and end in any order. They are small, so that a small model fills several, and some jobs none. */
export function simulatedCodec(env: SimulatedEnv, threads = 1): Codec {
  if (threads === 1) return INLINE_CODEC
  return new BatchingCodec({
    send: (request) => env.wait(3 * env.random()).then(() => doBatch(request, noFiles)),
    batchBytes: 2 ** (14 + 2 * Math.floor(4 * env.random())),
    window: threads,
    leastBytes: 0,
    leastJobBytes: 64,
  })
}
