import { once } from 'node:events'
import { Worker } from 'node:worker_threads'
import type { Outcome } from './simulate.js'

/** A loop that never yields would stop simulated time, so only real time can catch it. */
const HANG_SECONDS = 300

/** It counts ticks, so the time for which the process is suspended is not held against a seed. */
async function outcomeOf(worker: Worker): Promise<Outcome> {
  const hang = new AbortController()
  let seconds = 0
  const timer = setInterval(() => ++seconds > HANG_SECONDS && hang.abort(), 1000)
  const [outcome] = await once(worker, 'message', { signal: hang.signal }).finally(() => clearInterval(timer))
  return outcome
}

export interface PoolOptions {
  jobs: number
  /** A known fault to plant. */
  fault?: string
  wantsEvents?: boolean
  /** Returns whether to go on. */
  onOutcome(outcome: Outcome): boolean
}

/** Runs seeds on threads, and gives the outcomes in the seeds' order. */
export async function runSeeds(seeds: readonly number[], options: PoolOptions): Promise<Outcome[]> {
  const { jobs, fault, wantsEvents = false, onOutcome } = options
  const outcomes: Outcome[] = []
  const start = (): Worker =>
    new Worker(new URL('./worker.js', import.meta.url), {
      workerData: fault,
      resourceLimits: { maxYoungGenerationSizeMb: 192 },
    })
  let next = 0
  const work = async (): Promise<void> => {
    let worker = start()
    while (next < seeds.length) {
      const index = next++
      const seed = seeds[index]
      worker.postMessage({ seed, wantsEvents })
      outcomes[index] = await outcomeOf(worker).catch(async (error: Error): Promise<Outcome> => {
        await worker.terminate()
        worker = start()
        const message = error.name === 'AbortError' ? 'it ran without end' : `its thread ended with ${error.stack}`
        return {
          seed,
          ok: false,
          trace: '',
          simulatedSeconds: 0,
          failure: { promise: 'bounded', message },
          events: [],
        }
      })
      if (!onOutcome(outcomes[index])) next = seeds.length
    }
    await worker.terminate()
  }
  await Promise.all(Array.from({ length: Math.min(jobs, seeds.length) }, work))
  return outcomes
}
