import PQueue from 'p-queue'

/** Runs jobs in the order in which they came, by default one at a time. */
export class JobQueue {
  readonly #queue: PQueue

  constructor(concurrency = 1) {
    this.#queue = new PQueue({ concurrency })
  }

  /** Jobs that run or wait. */
  get size(): number {
    return this.#queue.size + this.#queue.pending
  }

  /** The signal ends the wait for a turn. A job that has begun keeps its turn, and must watch the signal itself. */
  async run<T>(job: () => Promise<T>, signal?: AbortSignal): Promise<T> {
    signal?.throwIfAborted()
    if (!signal || this.size < this.#queue.concurrency) return this.#queue.add(job)
    // Given the signal itself, p-queue would start the next job beside one that has yet to notice.
    const waiting = new AbortController()
    const giveUp = (): void => waiting.abort(signal.reason)
    signal.addEventListener('abort', giveUp, { once: true })
    const begin = (): Promise<T> => {
      signal.removeEventListener('abort', giveUp)
      return job()
    }
    return this.#queue.add(begin, { signal: waiting.signal })
  }

  idle(): Promise<void> {
    return this.#queue.onIdle()
  }
}
