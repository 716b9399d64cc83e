import type { Env } from '../../../src/node/runtime/env.js'
import type { Random } from './random.js'
import type { Timeline } from './timeline.js'

const FIRST_DATE = Date.UTC(2030, 0, 1)

/** What one process knows of time. Once it is killed, none of its timers fires. */
export class SimulatedEnv implements Env {
  isAlive = true
  /** Timers that would keep a real process from ending. */
  timers = 0
  readonly random: () => number
  readonly #timeline: Timeline
  readonly #random: Random
  readonly #skew: () => number
  readonly #origin: number
  /** No two crystals agree. */
  readonly #rate: number

  constructor(timeline: Timeline, random: Random, skew: () => number) {
    this.random = random.next
    this.#timeline = timeline
    this.#random = random
    this.#skew = skew
    this.#origin = timeline.now - random.between(0, 500)
    this.#rate = random.between(0.999, 1.001)
  }

  now(): number {
    return (this.#timeline.now - this.#origin) * this.#rate
  }

  date(): number {
    return Math.floor(FIRST_DATE + this.#timeline.now + this.#skew())
  }

  /** As Node's timers, it takes at least a millisecond, and may be a little late. */
  after(ms: number, action: () => void, options?: { idle: boolean }): () => void {
    let counted = Number(!options?.idle)
    const uncount = (): void => {
      this.timers -= counted
      counted = 0
    }
    this.timers += counted
    const cancel = this.#timeline.at(this.#timeline.now + Math.max(1, ms) / this.#rate + this.random(), () => {
      uncount()
      if (this.isAlive) action()
    })
    return () => {
      uncount()
      cancel()
    }
  }

  /** For the simulator's own use: exact, and it never resolves in a process that is killed meanwhile. */
  wait(ms: number): Promise<void> {
    return new Promise((resolve) => this.#timeline.at(this.#timeline.now + ms, () => this.isAlive && resolve()))
  }

  nextTurn(): Promise<void> {
    return this.wait(0.01)
  }

  soon(action: () => void): void {
    this.#timeline.at(this.#timeline.now, () => this.isAlive && action())
  }

  readonly randomBytes = (length: number): Buffer => this.#random.bytes(length)

  memoryLimit(): number {
    return 2 ** 33
  }
}
