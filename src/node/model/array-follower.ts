import type { Clock } from '../../clock.js'
import { quote, toWeightSyncError, WeightSyncError } from '../../errors.js'
import { ReadWriteLock } from '../../weights/memory/lock.js'
import { checkCopy } from '../../weights/tensors/copy-out.js'
import { parseDType } from '../../weights/tensors/dtypes.js'
import type { Layout } from '../../weights/tensors/layout.js'
import { matchByName } from '../../weights/tensors/match.js'
import { type TensorInput, type TensorsInput, tensorEntries } from '../../weights/tensors/tensors.js'
import type { Follower, FollowOptions, Version, VersionSelector, WaitOptions } from '../api.js'
import type { AttachedClient, HostedModel, OpenVersion } from '../daemon-api.js'
import { checkMaxLag } from '../publish/training-line.js'
import { backOff } from '../runtime/back-off.js'
import { type Changes, withSignals } from '../runtime/waiting.js'
import { bringArrays } from './bring-arrays.js'
import type { Feed } from './updates.js'

const RETRY_MS = { first: 1000, most: 30_000 }

interface ArrayFollowerNeeds extends Feed {
  model: Feed['model'] & Pick<HostedModel, 'version' | 'waitFor' | 'lagOf'>
  clock: Clock
  changes: Changes
  stopped: AbortSignal
  /** The untied tensors that are never written. */
  local(layout: Layout): ReadonlySet<string>
}

/** Keeps a caller's own arrays at the version that the node serves. */
export class ArrayFollower implements Follower {
  version: Version | undefined
  error: WeightSyncError | undefined
  readonly #needs: ArrayFollowerNeeds
  readonly #targets: Map<string, TensorInput>
  readonly #options: FollowOptions
  readonly #client: AttachedClient
  readonly #lock = new ReadWriteLock()
  readonly #closed = new AbortController()
  /** `version`, and while the next is being written, the one before. */
  #last: Version | undefined
  /** Whether `onVersion` has returned for the version held. */
  #isAcked = false
  /** The id of the version that `error` is about. */
  #failedWith: string | undefined

  private constructor(needs: ArrayFollowerNeeds, tensors: TensorsInput, options: FollowOptions) {
    this.#needs = needs
    this.#targets = new Map(tensorEntries(tensors))
    this.#options = options
    this.#client = needs.model.attach()
  }

  /** If the model has a version, the arrays hold it by then. */
  static async start(needs: ArrayFollowerNeeds, tensors: TensorsInput, options: FollowOptions): Promise<Follower> {
    const follower = new ArrayFollower(needs, tensors, options)
    try {
      if (needs.model.version) await follower.#update(options.signal ?? needs.stopped)
    } catch (error) {
      follower.close()
      throw error
    }
    void withSignals([needs.stopped, follower.#closed.signal, options.signal], (signal) => follower.#run(signal)).catch(
      () => follower.close(),
    )
    return follower
  }

  get lag(): number {
    return this.#needs.model.lagOf(this.#last)
  }

  async read<T>(
    callback: (version: Version) => T | Promise<T>,
    options: WaitOptions & { maxLag?: number } = {},
  ): Promise<T> {
    const { signal, maxLag } = options
    checkMaxLag(maxLag)
    const near = (): Version | undefined => (maxLag === undefined || this.lag <= maxLag ? this.version : undefined)
    for (;;) {
      await this.#until(near, signal)
      const leave = await (signal ? withSignals([signal], (waiting) => this.#lock.read(waiting)) : this.#lock.read())
      try {
        const version = near()
        if (version) return await callback(version)
      } finally {
        leave()
      }
    }
  }

  async waitFor(selector: VersionSelector, options: WaitOptions = {}): Promise<Version> {
    const { model } = this.#needs
    const reached = await model.waitFor(selector, options)
    const hasIt = ({ id, seq }: Version): boolean =>
      id === reached.id || (id === model.version?.id && seq > reached.seq)
    return this.#until(
      () => (this.version && this.#isAcked && hasIt(this.version) ? this.version : undefined),
      options.signal,
    )
  }

  close(): void {
    this.#closed.abort(
      new WeightSyncError('stopped', `This follower of ${quote(this.#needs.model.name)} has been closed.`),
    )
    this.#client.close()
  }

  [Symbol.dispose](): void {
    this.close()
  }

  async #until<T>(find: () => T | undefined, signal: AbortSignal | undefined): Promise<T> {
    const check = (): T | undefined => {
      const found = find()
      if (found === undefined && this.error && this.#failedWith === this.#needs.model.version?.id) throw this.error
      return found
    }
    return check() ?? withSignals([this.#closed.signal, signal], (waiting) => this.#needs.changes.until(check, waiting))
  }

  async #run(signal: AbortSignal): Promise<never> {
    const { model, clock, next } = this.#needs
    for (let failures = 0; ; ) {
      if (!this.error) await next(this.version, signal)
      const { version } = model
      try {
        await this.#update(signal)
        failures = 0
      } catch (cause) {
        signal.throwIfAborted()
        this.error = toWeightSyncError(cause, 'not_serving')
        this.#failedWith = version?.id
        if (version)
          this.#client.fails(
            version,
            `A follower in this process cannot take version ${version.seq}: ${this.error.message}`,
          )
        this.#needs.changes.notify()
        const rest = { clock, ms: backOff(failures++, RETRY_MS), error: () => new Error('Trying again.') }
        await withSignals([signal], (waiting) => next(version, waiting), rest).catch(() => signal.throwIfAborted())
      }
    }
  }

  async #update(signal: AbortSignal): Promise<void> {
    const unlock = await withSignals([signal], (waiting) => this.#lock.write(waiting))
    const writing = this.#needs.model
      .open(undefined, { signal })
      .then((opened) => this.#write(opened).finally(opened.release))
    const version = await writing.finally(unlock)
    this.#needs.changes.notify()
    await this.#options.onVersion?.(version)
    this.#isAcked = true
    this.error = undefined
    this.#client.holds(version)
    this.#needs.changes.notify()
  }

  async #write(opened: OpenVersion): Promise<Version> {
    const { clock, local } = this.#needs
    const { layout } = opened.source
    const changes = this.version && (await opened.changesSince(this.version.id))
    const targets = this.#targetsIn(layout)
    checkCopy(layout, targets)
    const skipped = this.#options.keepLocal ? local(layout) : new Set<string>()
    this.version = undefined
    this.#isAcked = false
    await bringArrays(targets, skipped, opened, changes, { clock })
    this.version = this.#last = opened.version
    return opened.version
  }

  #targetsIn(layout: Layout): Map<string, TensorInput> {
    if (this.#options.partial) return new Map([...this.#targets].filter(([name]) => layout.get(name)))
    const given = [...this.#targets].map(([name, { dtype, shape }]) => ({ name, dtype: parseDType(dtype), shape }))
    const [lacking] = matchByName(layout, given).missing
    if (lacking === undefined) return this.#targets
    throw new WeightSyncError(
      'layout_mismatch',
      `There is no array for tensor ${quote(lacking)}. Give one, or pass \`partial\`.`,
    )
  }
}
