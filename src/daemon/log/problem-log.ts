import type { ErrorCode } from '../../errors.js'
import type { Problem } from '../../node/api.js'
import type { Log } from './log.js'

const WINDOW_MS = 10_000
const LINES_PER_WINDOW = 10

/** Logs problems within a rate limit for each code, so that a flood of one kind does not hide another. */
export class ProblemLog {
  readonly #log: Log
  readonly #counts = new Map<ErrorCode, number>()
  #timer: NodeJS.Timeout | undefined

  constructor(log: Log) {
    this.#log = log
  }

  /** `name` is that of `peer`. */
  add({ code, message, model, peer, name }: Omit<Problem, 'time'> & { name?: string }): void {
    const count = (this.#counts.get(code) ?? 0) + 1
    this.#counts.set(code, count)
    this.#timer ??= setTimeout(() => this.flush(), WINDOW_MS).unref()
    if (count > LINES_PER_WINDOW) return
    this.#log(code === 'internal' ? 'error' : 'warn', 'problem', `${message} [${code}]`, { code, model, peer, name })
  }

  /** Ends the window, saying how many were left out. */
  flush(): void {
    clearTimeout(this.#timer)
    this.#timer = undefined
    for (const [code, seen] of this.#counts) {
      const count = seen - LINES_PER_WINDOW
      if (count > 0)
        this.#log('warn', 'suppressed', `${count} more like that were not logged. [${code}]`, { code, count })
    }
    this.#counts.clear()
  }
}
