import { toWeightSyncError } from '../../errors.js'
import { JobQueue } from '../../job-queue.js'
import type { Identity } from '../members/identity.js'
import { backOff } from '../runtime/back-off.js'
import type { Env } from '../runtime/env.js'
import type { BackgroundJob, Spawner } from '../runtime/tasks.js'
import { sleep } from '../runtime/waiting.js'
import type { Archive } from './archive.js'

/** Between two passes. Versions that come faster go together, which bounds the requests that a bucket charges for. */
const GAP_MS = 1000
const RETRY_MS = { first: 1000, most: 30_000 }
/** Longer than a try and its wait take. The work may end meanwhile, as when its model is deleted. */
const FAULT_MS = 300_000
const STILL_MS = 15_000

export interface Work {
  /** Names it among the archive's faults. */
  readonly name: string
  readonly model?: string
  /** When a pass is next needed, by the monotonic clock. */
  dueAt(): number
  /** Whether the archive lacks something that this node could give it. */
  isOwed(): boolean
  /** `isLast` when the node is stopping. */
  pass(isLast: boolean): Promise<void>
}

/** Keeps a writer at some work for its archive: in the background, after each failure again, and once more at the end. */
export class Errand {
  readonly #needs: { env: Env; tasks: Spawner; identity: Identity; archive: Archive }
  readonly #work: Work
  readonly #job: BackgroundJob
  readonly #queue = new JobQueue()
  #notBefore = -Infinity
  #failures = 0

  constructor(needs: { env: Env; tasks: Spawner; identity: Identity; archive: Archive }, work: Work) {
    this.#needs = needs
    this.#work = work
    this.#job = needs.tasks.job(async () => {
      if (needs.env.now() >= this.#dueAt()) await this.#pass(false).catch(() => {})
      this.soon()
    })
  }

  get isOwed(): boolean {
    return this.#needs.identity.role === 'writer' && this.#work.isOwed()
  }

  /** Call it when a pass may have come due. */
  soon(): void {
    const at = this.#dueAt()
    if (at < Infinity) this.#job.within(Math.max(1, at - this.#needs.env.now()))
  }

  /** Tries for as long as something is owed, another try could succeed, and the archive has lately taken something. */
  async finish(signal: AbortSignal): Promise<void> {
    const { env, identity, archive } = this.#needs
    const began = env.now()
    this.#job.end()
    for (let tries = 0; identity.role === 'writer'; tries++) {
      const failure = await this.#pass(true).catch(toWeightSyncError)
      if (!this.isOwed) return
      const isStill = env.now() - Math.max(began, archive.objects.putAt) > STILL_MS
      if (failure && (isStill || (!failure.retryable && failure.code !== 'gone'))) throw failure
      await sleep(env, backOff(tries, { first: 100, most: 2000 }), signal)
    }
  }

  #dueAt(): number {
    const { identity, archive } = this.#needs
    if (identity.role !== 'writer' || archive.isStarting) return Infinity
    return this.#failures > 0 ? this.#notBefore : Math.max(this.#notBefore, this.#work.dueAt())
  }

  #pass(isLast: boolean): Promise<void> {
    const { env, archive } = this.#needs
    const { name, model } = this.#work
    return this.#queue.run(async () => {
      try {
        await this.#work.pass(isLast)
        this.#failures = 0
        this.#notBefore = env.now() + GAP_MS
        archive.setFault(name, undefined)
      } catch (error) {
        this.#notBefore = env.now() + backOff(this.#failures++, RETRY_MS) * (0.75 + env.random() / 2)
        archive.setFault(name, error, { model, ms: FAULT_MS })
        throw error
      }
    })
  }
}
