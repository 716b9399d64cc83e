import type { Clock } from '../../clock.js'
import { toWeightSyncError, WeightSyncError } from '../../errors.js'
import type { Problems } from './problems.js'
import { onAbort, withSignals } from './waiting.js'

/** Starts background work. */
export interface Spawner {
  /** Fires when the node stops. */
  readonly signal: AbortSignal
  /** Its failure is reported. */
  spawn(work: Promise<unknown>): void
  job(work: () => Promise<void> | void): BackgroundJob
}

/** Everything that a node has under way, so that stopping can end it and wait for it. */
export class Tasks implements Spawner {
  readonly #clock: Clock
  readonly #stopping: AbortController
  readonly #problems: Problems
  readonly #running = new Set<Promise<unknown>>()

  constructor(clock: Clock, stopping: AbortController, problems: Problems) {
    this.#clock = clock
    this.#stopping = stopping
    this.#problems = problems
  }

  get signal(): AbortSignal {
    return this.#stopping.signal
  }

  spawn(work: Promise<unknown>): void {
    this.#track(work.catch((error: unknown) => this.#problems.report(error)))
  }

  job(work: () => Promise<void> | void): BackgroundJob {
    return new BackgroundJob(this.#clock, this, work)
  }

  /** Runs `work` for as long as the node does, `ms` from one start to the next. */
  every(ms: () => number, work: () => Promise<void> | void): void {
    const job = this.job(() => {
      job.within(ms())
      return work()
    })
    job.within(ms())
  }

  /** A public call: it ends when the caller's signal fires or the node stops, and fails with a named error. */
  call<T>(callers: AbortSignal | undefined, work: (signal: AbortSignal) => Promise<T>): Promise<T> {
    const result = withSignals([this.signal, callers], work).catch((error: unknown) => {
      throw callers?.aborted && error === callers.reason ? error : toWeightSyncError(error)
    })
    this.#track(result.catch(() => {}))
    // A promise of its own, so that a rejection which the caller ignores is still theirs to hear of.
    return result.then()
  }

  async stop(): Promise<void> {
    this.#stopping.abort(new WeightSyncError('stopped', 'The node has stopped.'))
    while (this.#running.size > 0) await Promise.all(this.#running)
  }

  #track(task: Promise<unknown>): void {
    this.#running.add(task)
    void task.then(() => this.#running.delete(task))
  }
}

/** The part of a node's background work that serves one model, so that it can be ended by itself. */
export class TaskGroup implements Spawner {
  readonly signal: AbortSignal
  readonly #clock: Clock
  readonly #all: Spawner
  readonly #jobs: BackgroundJob[] = []
  #running = 0

  constructor(clock: Clock, all: Spawner) {
    this.signal = all.signal
    this.#clock = clock
    this.#all = all
  }

  get isIdle(): boolean {
    return this.#running === 0
  }

  spawn(work: Promise<unknown>): void {
    this.#running++
    this.#all.spawn(work.finally(() => this.#running--))
  }

  job(work: () => Promise<void> | void): BackgroundJob {
    this.#jobs.push(new BackgroundJob(this.#clock, this, work))
    return this.#jobs[this.#jobs.length - 1]
  }

  end(): void {
    for (const job of this.#jobs) job.end()
  }
}

/** Work that is asked for often, and runs once at a time: a request during a run leads to one more. */
export class BackgroundJob {
  readonly #clock: Clock
  readonly #tasks: Spawner
  readonly #work: () => Promise<void> | void
  #running = false
  #again = false
  #ended = false
  #timer: { due: number; cancel(): void } | undefined

  constructor(clock: Clock, tasks: Spawner, work: () => Promise<void> | void) {
    this.#clock = clock
    this.#tasks = tasks
    this.#work = work
  }

  get isRunning(): boolean {
    return this.#running
  }

  now(): void {
    this.#again = true
    if (!this.#running && !this.#isOver) this.#tasks.spawn(this.#run())
  }

  /** No later than `ms` from now. */
  within(ms: number): void {
    const due = this.#clock.now() + ms
    if (due >= (this.#timer?.due ?? Infinity) || this.#isOver) return
    this.#timer?.cancel()
    const cancel = (): void => {
      for (const stop of stops) stop()
      this.#timer = undefined
    }
    const ring = (): void => {
      cancel()
      this.now()
    }
    const stops = [this.#clock.after(ms, ring), onAbort(this.#tasks.signal, cancel)]
    this.#timer = { due, cancel }
  }

  /** It never runs again. */
  end(): void {
    this.#ended = true
    this.#timer?.cancel()
  }

  get #isOver(): boolean {
    return this.#ended || this.#tasks.signal.aborted
  }

  async #run(): Promise<void> {
    this.#running = true
    this.#again = false
    try {
      await this.#work()
    } finally {
      this.#running = false
      if (this.#again) this.now()
    }
  }
}
