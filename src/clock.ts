import { setImmediate } from 'node:timers/promises'

const MAX_TIMER_MS = 2 ** 31 - 1

/** Time, for code that must also run where time is simulated. */
export interface Clock {
  /** Milliseconds that never go back. Every deadline and every order rests on these. */
  now(): number
  /** Milliseconds since 1970, which may jump either way. Only for showing, and for dates that a person has set. */
  date(): number
  /** Returns what cancels it. A timer that is `idle` does not keep the process alive. */
  after(ms: number, action: () => void, options?: { idle: boolean }): () => void
  /** Lets timers and I/O run. */
  nextTurn(): Promise<void>
}

export const systemClock: Clock = {
  now: () => performance.now(),
  date: () => Date.now(),
  after(ms, action, options) {
    const timer = setTimeout(action, Math.max(0, Math.min(ms, MAX_TIMER_MS)))
    if (options?.idle) timer.unref()
    return () => clearTimeout(timer)
  },
  nextTurn: () => setImmediate(),
}
