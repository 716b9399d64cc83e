/** Runs jobs one at a time, in the order in which they came. */
export class Serial {
  #last: Promise<unknown> = Promise.resolve()

  /** The signal ends the wait for a turn. A job that has begun must watch it for itself. */
  run<T>(job: () => Promise<T>, signal?: AbortSignal): Promise<T> {
    return new Promise((resolve, reject) => {
      signal?.throwIfAborted()
      const giveUp = (): void => reject(signal?.reason)
      signal?.addEventListener('abort', giveUp, { once: true })
      this.#last = this.#last.then(async () => {
        signal?.removeEventListener('abort', giveUp)
        if (signal?.aborted) return
        try {
          resolve(await job())
        } catch (error) {
          reject(error)
        }
      })
    })
  }

  /** Resolves once the jobs given so far have ended. */
  async idle(): Promise<void> {
    await this.#last
  }
}
