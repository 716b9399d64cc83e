type Release = () => void

/** Readers share it, a writer has it alone, and a waiting writer goes before readers that come after it. */
export class ReadWriteLock {
  /** Each settles when its reader leaves. */
  readonly #readers = new Set<Promise<void>>()
  #writing = false
  readonly #waitingReaders = new Set<() => void>()
  readonly #waitingWriters = new Set<() => void>()

  get readers(): number {
    return this.#readers.size
  }

  read(signal?: AbortSignal): Promise<Release> {
    let leave: () => void
    const left = new Promise<void>((resolve) => {
      leave = resolve
    })
    return this.#acquire(this.#waitingReaders, signal, (held) => {
      if (held) this.#readers.add(left)
      else if (this.#readers.delete(left)) leave()
    })
  }

  /** Resolves once those who are reading now have left, whoever comes after them. */
  async presentReadersLeft(): Promise<void> {
    await Promise.all(this.#readers)
  }

  /** A writer whose signal fires steps back, and the readers behind it go on. */
  write(signal?: AbortSignal): Promise<Release> {
    return this.#acquire(this.#waitingWriters, signal, (held) => {
      this.#writing = held
    })
  }

  #acquire(queue: Set<() => void>, signal: AbortSignal | undefined, mark: (held: boolean) => void): Promise<Release> {
    return new Promise((resolve, reject) => {
      signal?.throwIfAborted()
      let released = false
      const giveUp = (): void => {
        queue.delete(grant)
        reject(signal?.reason)
        this.#advance()
      }
      const grant = (): void => {
        queue.delete(grant)
        signal?.removeEventListener('abort', giveUp)
        mark(true)
        resolve(() => {
          if (released) return
          released = true
          mark(false)
          this.#advance()
        })
      }
      signal?.addEventListener('abort', giveUp, { once: true })
      queue.add(grant)
      this.#advance()
    })
  }

  #advance(): void {
    if (this.#writing) return
    const [writer] = this.#waitingWriters
    if (!writer) for (const grant of this.#waitingReaders) grant()
    else if (this.#readers.size === 0) writer()
  }
}
