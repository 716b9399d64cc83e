import type { Clock } from '../../clock.js'

/** All that one node knows of the world beside its transport and its volume. Nothing else may be asked. */
export interface Env extends Clock {
  /** Runs once the promises that are due have run, and before any timer or I/O. */
  soon(action: () => void): void
  /** From 0 to below 1. Not for secrets. */
  random(): number
  /** Fit for keys. */
  randomBytes(length: number): Buffer
  /** The bytes that this process may use. */
  memoryLimit(): number
}

export const defaultMemory = (env: Pick<Env, 'memoryLimit'>): number => Math.floor(env.memoryLimit() * 0.75)
