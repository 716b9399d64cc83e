import { stripVTControlCharacters } from 'node:util'
import type { Clock } from '../../clock.js'
import { type ErrorCode, isErrorCode, printable, toWeightSyncError } from '../../errors.js'
import type { Problem } from '../api.js'

const REMEMBERED = 50

export type About = Pick<Problem, 'model' | 'peer'>

/** A later release may have codes that this one lacks. */
export const knownCode = (code: string): ErrorCode => (isErrorCode(code) ? code : 'internal')

export function problemOf(code: ErrorCode, message: string, date: number, about: About): Problem {
  // Cut first: half a surrogate pair could not be signed into a report.
  return {
    code,
    message: printable(printable(stripVTControlCharacters(message)).slice(0, 1990)),
    time: new Date(date).toISOString(),
    ...about,
  }
}

/** Every refusal, and every fault that the node works around. */
export class Problems {
  /** Newest first. */
  readonly recent: Problem[] = []
  readonly #clock: Clock
  readonly #stopped: AbortSignal
  readonly #emit: (problem: Problem) => void

  constructor(clock: Clock, stopped: AbortSignal, emit: (problem: Problem) => void) {
    this.#clock = clock
    this.#stopped = stopped
    this.#emit = emit
  }

  report(cause: unknown, about: About = {}): Problem {
    const { code, message } = toWeightSyncError(cause)
    const problem = problemOf(code, message, this.#clock.date(), about)
    if (this.#stopped.aborted) return problem
    this.recent.unshift(problem)
    this.#trim()
    this.#emit(problem)
    return problem
  }

  /** Adds those of an earlier run. */
  recall(earlier: Problem[]): Problem[] {
    this.recent.push(...earlier.slice(0, REMEMBERED))
    this.#trim()
    return [...this.recent]
  }

  /** The commonest kind makes room, so that a flood of it hides no other. */
  #trim(): void {
    while (this.recent.length > REMEMBERED) {
      const counts = this.recent.map((a) => this.recent.filter((b) => a.code === b.code && a.model === b.model).length)
      this.recent.splice(counts.lastIndexOf(Math.max(...counts)), 1)
    }
  }
}
