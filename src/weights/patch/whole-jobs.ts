// The jobs that a whole copy takes on its way: on its pieces, and on the arrays that it fills.
import { copyInto, copyOf, own } from '../memory/buffers.js'
import { isShared } from './batch.js'
import { type Job, type Jobs, type Result, type Workers, workOf } from './jobs.js'

async function runOne<J extends Job, T>(
  workers: Workers,
  job: J,
  use: (result: Result<J>, output: Uint8Array) => T,
): Promise<T> {
  let made: T | undefined
  await workers.run(workOf(job), (jobs) =>
    jobs.add(job, (result, output) => {
      made = use(result, output)
    }),
  )
  return made as T
}

/** SHA-256. */
export const digestOf = (workers: Workers, bytes: Uint8Array): Promise<string> =>
  runOne(workers, { kind: 'digest', bytes }, (digest) => digest)

/** Nothing, if that would save little. The caller may `release` the result. */
export const compressed = (workers: Workers, bytes: Uint8Array): Promise<Uint8Array | undefined> =>
  runOne(workers, { kind: 'compress', bytes }, (length, output) =>
    length ? own(copyOf(output.subarray(0, length))) : undefined,
  )

/** With the SHA-256 of the result, which the caller may `release`. */
export const decompressed = (workers: Workers, bytes: Uint8Array, size: number): Promise<[Uint8Array, string]> =>
  runOne(workers, { kind: 'decompress', bytes, size }, (digest, output) => [own(copyOf(output)), digest])

/**
 * Sums a run's blocks, and copies them to `target` if there is one. The first write to new memory takes longer than
 * the copy, so the threads do that where they can reach it.
 */
export function sumAndPlace(
  jobs: Jobs,
  bytes: Uint8Array,
  target: Uint8Array | undefined,
  use: (sums: BigUint64Array, bytes: Uint8Array) => unknown,
): Promise<unknown> {
  const into = target && isShared(target) ? target : undefined
  if (target && !into) copyInto(target, bytes)
  return jobs.add({ kind: 'sum', bytes, into }, (sums, _, done) => use(sums, done.bytes))
}
