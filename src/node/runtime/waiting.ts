import { WeightSyncError } from '../../errors.js'

const MAX_TIMER_MS = 2 ** 31 - 1

/** Runs `work` under a signal that fires with the first of several, or at a deadline, and leaves no listener behind. */
export async function withSignals<T>(
  signals: (AbortSignal | undefined)[],
  work: (signal: AbortSignal) => Promise<T>,
  deadline?: { ms: number; error: () => Error },
): Promise<T> {
  for (const signal of signals) signal?.throwIfAborted()
  const controller = new AbortController()
  const forward = (event: Event): void => controller.abort((event.target as AbortSignal).reason)
  for (const signal of signals) signal?.addEventListener('abort', forward)
  const timer = deadline && setTimeout(() => controller.abort(deadline.error()), Math.min(deadline.ms, MAX_TIMER_MS))
  try {
    return await work(controller.signal)
  } finally {
    clearTimeout(timer)
    for (const signal of signals) signal?.removeEventListener('abort', forward)
  }
}

/** Stops waiting when the signal fires. The work itself goes on. */
export function raceSignal<T>(work: Promise<T>, signal: AbortSignal): Promise<T> {
  return new Promise((resolve, reject) => {
    const giveUp = (): void => reject(signal.reason)
    if (signal.aborted) giveUp()
    else signal.addEventListener('abort', giveUp, { once: true })
    work.then(resolve, reject).finally(() => signal.removeEventListener('abort', giveUp))
  })
}

/** Wakes whoever waits for a condition, whenever anything that it could depend on has changed. */
export class Changes {
  readonly #listeners = new Set<() => void>()

  notify(): void {
    for (const listener of [...this.#listeners]) listener()
  }

  listen(listener: () => void): () => void {
    this.#listeners.add(listener)
    return () => this.#listeners.delete(listener)
  }

  /** The first result of `check` that is not `undefined`. */
  async until<T>(check: () => T | undefined | Promise<T | undefined>, signal: AbortSignal): Promise<T> {
    let changed = Promise.withResolvers<void>()
    const stop = this.listen(() => changed.resolve())
    try {
      for (;;) {
        const result = await check()
        if (result !== undefined) return result
        await raceSignal(changed.promise, signal)
        changed = Promise.withResolvers()
      }
    } finally {
      stop()
    }
  }
}

/** Work that is asked for often, and runs once at a time: a request during a run leads to one more. */
export class Chore {
  readonly #work: () => Promise<void>
  readonly #owner: { signal: AbortSignal; spawn(work: Promise<unknown>): void }
  #running = false
  #again = false
  #timer: NodeJS.Timeout | undefined
  #due = Infinity
  readonly #cancel = (): void => {
    clearTimeout(this.#timer)
    this.#due = Infinity
    this.#owner.signal.removeEventListener('abort', this.#cancel)
  }

  constructor(owner: { signal: AbortSignal; spawn(work: Promise<unknown>): void }, work: () => Promise<void>) {
    this.#owner = owner
    this.#work = work
  }

  get running(): boolean {
    return this.#running
  }

  now(): void {
    this.#again = true
    if (!this.#running && !this.#owner.signal.aborted) this.#owner.spawn(this.#run())
  }

  /** No later than `ms` from now. */
  within(ms: number): void {
    const due = performance.now() + ms
    if (due >= this.#due || this.#owner.signal.aborted) return
    this.#cancel()
    this.#due = due
    this.#owner.signal.addEventListener('abort', this.#cancel)
    this.#timer = setTimeout(
      () => {
        this.#cancel()
        this.now()
      },
      Math.max(0, Math.min(ms, MAX_TIMER_MS)),
    )
  }

  async #run(): Promise<void> {
    this.#running = true
    try {
      while (this.#again && !this.#owner.signal.aborted) {
        this.#again = false
        await this.#work()
      }
    } finally {
      this.#running = false
    }
  }
}

export function checkPositive(value: number | undefined, name: string): void {
  if (value === undefined || (typeof value === 'number' && value > 0)) return
  throw new WeightSyncError('bad_argument', `\`${name}\` must be a positive number.`)
}
