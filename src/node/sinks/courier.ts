import { quote, toWeightSyncError, WeightSyncError } from '../../errors.js'
import type { Version } from '../api.js'
import type { AttachedClient, HostedModel } from '../daemon-api.js'
import { backOff } from '../runtime/back-off.js'
import { type Delivery, nameVersion, type Sink, type SinkNeeds } from './sink.js'

const RETRY_MS = { first: 1000, most: 30_000 }
/** How often a sink is asked what it has, or whether it is back. */
const CHECK_MS = 1000

interface CourierNeeds extends Pick<SinkNeeds, 'node' | 'signal'> {
  model: HostedModel
  sinks: Sink[]
  /** What is said to be behind when a version cannot be prepared. */
  label: string
}

/**
 * Takes one model's live version to its sinks, in their order. The next delivery takes whatever is live by then, so
 * what is slow or fails skips versions and never queues them.
 */
export class Courier {
  readonly #needs: CourierNeeds
  /** It follows as any client does, so that `publish --wait` and `/readyz` wait for it. */
  #client: AttachedClient | undefined
  #delivery: Delivery | undefined
  /** Whether a sink has lost its version since this round of loads began. */
  #isLost = false
  #isDeleted = false
  #failures = 0
  #hasNews = false
  /** Those who wait for the next attempt. */
  #asking: ((outcome: Promise<Delivery | Error | undefined>) => void)[] = []
  #running: Promise<void> | undefined
  #retry: NodeJS.Timeout | undefined
  #watch: NodeJS.Timeout | undefined

  constructor(needs: CourierNeeds) {
    this.#needs = needs
  }

  /** Call it as each version goes live, before the node can ack it. */
  moved(): void {
    const { model, sinks } = this.#needs
    if (sinks.some(({ isObserver }) => !isObserver)) this.#client ??= model.attach({ isDaemons: true })
    this.#failures = 0
    this.#wake()
  }

  /** Makes an attempt that begins after this call. Nothing comes of it if no version is live by then. */
  prepared(): Promise<Delivery | Error | undefined> {
    this.#wake()
    return new Promise((resolve) => this.#asking.push(resolve))
  }

  deleted(): void {
    this.#isDeleted = true
    this.#detach()
    this.#wake()
  }

  /** Once the signal has aborted. */
  async close(): Promise<void> {
    await this.#running
    clearTimeout(this.#retry)
    this.#detach()
  }

  #detach(): void {
    clearTimeout(this.#watch)
    this.#client?.close()
    this.#client = this.#watch = undefined
  }

  #wake(): void {
    this.#hasNews = true
    this.#running ??= Promise.resolve().then(() => this.#run())
  }

  async #run(): Promise<void> {
    while (this.#hasNews && !this.#needs.signal.aborted) {
      this.#hasNews = false
      clearTimeout(this.#retry)
      const { promise, resolve } = Promise.withResolvers<Delivery | Error | undefined>()
      for (const ask of this.#asking.splice(0)) ask(promise)
      const delay = await this.#attempt(resolve)
      resolve(undefined)
      if (delay !== undefined) this.#retry = setTimeout(() => this.#wake(), delay)
    }
    this.#running = undefined
  }

  /** Returns when to try again, if it must. */
  async #attempt(tell: (outcome?: Delivery | Error) => void): Promise<number | undefined> {
    const { node, model, sinks, label, signal } = this.#needs
    let delivery: Delivery
    try {
      if (this.#isDeleted) await this.#retire()
      if (!model.version) return undefined
      delivery = this.#delivery?.version.id === model.version.id ? this.#delivery : await this.#prepare()
    } catch (error) {
      if (signal.aborted || (!model.version && !this.#isDeleted)) return undefined
      const { code, message } = toWeightSyncError(error)
      const said = `The ${label} of ${quote(model.name)} is behind: ${message}`
      node.report(new WeightSyncError(code, said), { model: model.name })
      tell(new WeightSyncError(code, said))
      if (model.version) this.#client?.fails(model.version, said)
      return backOff(this.#failures++, RETRY_MS)
    }
    this.#delivery = delivery
    tell(delivery)
    const errors = await this.#load(delivery)
    if (signal.aborted || this.#isDeleted) return undefined
    for (const sink of sinks) if (sink.isObserver) await sink.load?.(delivery).catch(() => {})
    if (errors.length === 0) this.#failures = 0
    else if (errors.every(({ code }) => code === 'unreachable')) return CHECK_MS
    return errors.length > 0 ? backOff(this.#failures++, RETRY_MS) : undefined
  }

  async #prepare(): Promise<Delivery> {
    const { model, sinks, signal } = this.#needs
    this.#delivery = undefined
    if (!sinks.some(({ prepare }) => prepare)) return { version: model.version as Version }
    const lease = await model.open(undefined, { signal })
    try {
      const delivery = { version: lease.version }
      for (const sink of sinks) await sink.prepare?.(lease, delivery)
      return delivery
    } finally {
      lease.release()
    }
  }

  /** Acks the version, or says why not. */
  async #load(delivery: Delivery): Promise<WeightSyncError[]> {
    const { sinks, signal } = this.#needs
    const { version } = delivery
    const errors: WeightSyncError[] = []
    this.#isLost = false
    // One at a time, so that a machine's other engines go on answering.
    for (const sink of sinks.filter(({ isObserver }) => !isObserver)) {
      await sink.load?.(delivery).catch((error) => {
        const { code, message } = toWeightSyncError(error)
        errors.push(new WeightSyncError(code, `${sink.name} did not load ${nameVersion(version)}. ${message}`))
      })
    }
    if (signal.aborted || this.#isDeleted) return []
    if (errors.length > 0) {
      if (sinks.some((sink) => sink.isDown?.(version.model))) this.#client?.holds(null)
      this.#client?.fails(version, errors.map(({ message }) => message).join(' '))
    } else if (!this.#isLost) {
      this.#client?.holds(version)
    }
    if (!this.#watch && sinks.some(({ check }) => check)) this.#keepChecking()
    return errors
  }

  /** Beside the deliveries, which a command may hold up for minutes. */
  #keepChecking(): void {
    const { model, sinks, signal } = this.#needs
    const check = (sink: Sink): unknown =>
      sink.check?.(model.name).catch((error) => {
        this.#isLost = true
        this.#delivery = undefined
        if (signal.aborted || !model.version) return
        const { message } = toWeightSyncError(error)
        this.#client?.holds(null)
        this.#client?.fails(model.version, `${sink.name} has lost ${quote(model.name)}. ${message}`)
        this.#wake()
      })
    const timer = setTimeout(async () => {
      await Promise.all(sinks.map(check))
      if (this.#watch === timer) this.#keepChecking()
    }, CHECK_MS)
    this.#watch = timer
  }

  /** Backwards, so that nothing serves from a folder that has gone. */
  async #retire(): Promise<void> {
    this.#delivery = undefined
    for (const sink of this.#needs.sinks.toReversed()) await sink.drop(this.#needs.model.name)
    this.#isDeleted = false
  }
}
