import { setMaxListeners } from 'node:events'
import { raceSignal } from 'race-signal'
import type { Clock } from '../../clock.js'
import { WeightSyncError } from '../../errors.js'

export interface Deadline {
  clock: Clock
  ms: number
  error: () => Error
}

const watchers = new WeakMap<AbortSignal, Set<() => void>>()

/** A signal gets one listener however many wait on it, since it may be a caller's, and Node warns of more than ten. */
export function onAbort(signal: AbortSignal, action: () => void): () => void {
  const known = watchers.get(signal)
  const actions = known ?? new Set()
  if (!known) {
    watchers.set(signal, actions)
    const runAll = (): void => {
      for (const each of [...actions]) each()
    }
    signal.addEventListener('abort', runAll, { once: true })
  }
  actions.add(action)
  return () => actions.delete(action)
}

/** Its signal may have any number of listeners. */
export function sharedController(): AbortController {
  const controller = new AbortController()
  setMaxListeners(0, controller.signal)
  return controller
}

/** Runs `work` under a signal that fires with the first of several, or at a deadline. */
export async function withSignals<T>(
  signals: (AbortSignal | undefined)[],
  work: (signal: AbortSignal) => Promise<T>,
  deadline?: Deadline,
): Promise<T> {
  for (const signal of signals) signal?.throwIfAborted()
  const controller = sharedController()
  const stops = signals.map((signal) => signal && onAbort(signal, () => controller.abort(signal.reason)))
  stops.push(deadline?.clock.after(deadline.ms, () => controller.abort(deadline.error())))
  try {
    return await work(controller.signal)
  } finally {
    for (const stop of stops) stop?.()
  }
}

/** Waits for the work, but for no longer than `ms`, and gives nothing if it is late or fails. It goes on regardless. */
export function briefly<T>(clock: Clock, ms: number, work: Promise<T>): Promise<T | undefined> {
  const deadline = { clock, ms, error: () => new Error('Not waiting any longer.') }
  return withSignals([], (signal) => raceSignal(work, signal), deadline).catch(() => undefined)
}

export async function sleep(clock: Clock, ms: number, signal?: AbortSignal): Promise<void> {
  const { promise, resolve } = Promise.withResolvers<void>()
  await raceSignal(promise, signal).finally(clock.after(ms, resolve))
}

/** Wakes whoever waits for a condition, whenever anything that it could depend on has changed. */
export class Changes {
  readonly #listeners = new Set<() => void>()

  notify(): void {
    for (const listener of [...this.#listeners]) listener()
  }

  /** The first result of `check` that is not `undefined`. */
  async until<T>(check: () => T | undefined | Promise<T | undefined>, signal: AbortSignal): Promise<T> {
    let changed = Promise.withResolvers<void>()
    const listener = (): void => changed.resolve()
    this.#listeners.add(listener)
    try {
      for (;;) {
        const result = await check()
        if (result !== undefined) return result
        await raceSignal(changed.promise, signal)
        changed = Promise.withResolvers()
      }
    } finally {
      this.#listeners.delete(listener)
    }
  }
}

export function checkPositive(value: number | undefined, name: string): void {
  if (value === undefined || (typeof value === 'number' && value > 0)) return
  throw new WeightSyncError('bad_argument', `\`${name}\` must be a positive number.`)
}
