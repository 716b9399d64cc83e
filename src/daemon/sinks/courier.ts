import { hasCode, quote, toWeightSyncError, WeightSyncError } from '../../errors.js'
import type { Version } from '../../node/api.js'
import type { AttachedClient, HostedModel, HostedNode, OpenVersion } from '../../node/daemon-api.js'
import { backOff } from '../../node/runtime/back-off.js'
import type { Log } from '../log/log.js'
import { nameVersion } from '../log/node-log.js'
import { architectureOf } from './engines/architecture.js'
import { runHook } from './hook.js'
import { mirrorVersion, removeFromMirror } from './mirror/folders.js'
import { MirrorLinks } from './mirror/links.js'
import type { MirroredModels } from './mirror/mirrored-models.js'
import type { Delivery, Loader } from './sink.js'

const RETRY_MS = { first: 1000, most: 30_000 }
/** How often an engine is asked what it has, or whether it is back. */
const CHECK_MS = 1000
/** A copy in the mirror, with its header, and with what the store writes meanwhile. */
const HEADROOM = 2

export interface CourierNeeds {
  node: Pick<HostedNode, 'freeDisk' | 'report'>
  model: HostedModel
  dir: string
  mirror?: { root: string; spare: number; models: MirroredModels }
  loaders: Loader[]
  /** Whether the node serves a channel, which may go backwards. */
  onVersion?: string
  log: Log
  signal: AbortSignal
}

/**
 * Takes one model's live version to the mirror, then to its loaders, then to the hook. The next delivery takes whatever
 * is live by then, so what is slow or fails skips versions and never queues them.
 */
export class Courier {
  readonly #needs: CourierNeeds
  readonly #links = new MirrorLinks()
  /** It follows as any client does, so that `publish --wait` and `/readyz` wait for it. */
  #client: AttachedClient | undefined
  #delivery: Delivery | undefined
  #hooked: string | undefined
  #isDeleted = false
  #failures = 0
  #hasNews = false
  #running: Promise<void> | undefined
  #retry: NodeJS.Timeout | undefined
  #watch: NodeJS.Timeout | undefined

  constructor(needs: CourierNeeds) {
    this.#needs = needs
  }

  /** Call it as each version goes live, before the node can ack it. */
  moved(): void {
    const { model, mirror, loaders } = this.#needs
    if (mirror || loaders.length > 0) this.#client ??= model.attach({ isDaemons: true })
    this.#failures = 0
    this.#wake()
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
      const delay = await this.#attempt()
      if (delay !== undefined) this.#retry = setTimeout(() => this.#wake(), delay)
    }
    this.#running = undefined
  }

  /** Returns when to try again, if it must. */
  async #attempt(): Promise<number | undefined> {
    const { node, model, mirror, signal } = this.#needs
    let delivery: Delivery
    try {
      if (this.#isDeleted) await this.#retire()
      if (!model.version) return undefined
      delivery = this.#delivery?.version.id === model.version.id ? this.#delivery : await this.#prepare()
    } catch (error) {
      if (signal.aborted || (!model.version && !this.#isDeleted)) return undefined
      const { code, message } = toWeightSyncError(error)
      const said = `The ${mirror ? 'mirror' : 'delivery'} of ${quote(model.name)} is behind: ${message}`
      node.report(new WeightSyncError(code, said), { model: model.name })
      if (model.version) this.#client?.fails(model.version, said)
      return backOff(this.#failures++, RETRY_MS)
    }
    this.#delivery = delivery
    const errors = await this.#load(delivery)
    if (signal.aborted) return undefined
    await this.#runHook(delivery)
    if (errors.length === 0) this.#failures = 0
    else if (errors.every(({ code }) => code === 'unreachable')) return CHECK_MS
    return errors.length > 0 ? backOff(this.#failures++, RETRY_MS) : undefined
  }

  async #prepare(): Promise<Delivery> {
    const { model, mirror, loaders, signal } = this.#needs
    const hasEngine = loaders.some(({ check }) => check)
    this.#delivery = undefined
    if (!mirror && !hasEngine) return { version: model.version as Version }
    const lease = await model.open(undefined, { signal })
    try {
      const architecture = hasEngine ? await architectureOf(lease) : undefined
      return { version: lease.version, architecture, ...(mirror && (await this.#switch(mirror, lease))) }
    } finally {
      lease.release()
    }
  }

  async #switch(
    { root, spare, models }: NonNullable<CourierNeeds['mirror']>,
    lease: OpenVersion,
  ): Promise<{ path: string; folder: string }> {
    const { node, loaders, log, signal } = this.#needs
    const { version } = lease
    const { model, seq, id } = version
    const inUse = loaders.flatMap((loader) => loader.lastLoaded(model)?.folder ?? [])
    const write = (): ReturnType<typeof mirrorVersion> =>
      mirrorVersion(root, lease, { links: this.#links, spare, inUse, signal })
    await models.set(model, true)
    const place = await write().catch(async (error: unknown) => {
      if (!hasCode(toWeightSyncError(error), 'disk_full')) throw error
      // If the store lies on the same disk, its spare versions make way.
      const files = [...(await lease.files()).values()].reduce((sum, { length }) => sum + length, 0)
      await node.freeDisk(HEADROOM * (version.modelBytes + files))
      return write()
    })
    log('info', 'mirror', `${quote(place.path)} holds ${nameVersion(version)}.`, { model, seq, id, path: place.path })
    return place
  }

  /** Acks the version, or says why not. */
  async #load(delivery: Delivery): Promise<WeightSyncError[]> {
    const { loaders, log, signal } = this.#needs
    const { version } = delivery
    const { model, seq, id } = version
    const errors: WeightSyncError[] = []
    const loadInto = async (loader: Loader): Promise<void> => {
      await loader.load(delivery)
      const fields = { model, seq, id, engine: loader.name }
      if (loader.check) log('info', 'engine', `${loader.name} serves ${quote(model)} ${nameVersion(version)}.`, fields)
    }
    const lacking = (): Loader[] => loaders.filter((loader) => loader.serves(model)?.version.id !== id)
    // One at a time, so that a machine's other engines go on answering.
    for (const loader of lacking()) {
      await loadInto(loader).catch((error) => {
        const { code, message } = toWeightSyncError(error)
        errors.push(new WeightSyncError(code, `${loader.name} did not load ${nameVersion(version)}. ${message}`))
      })
    }
    if (signal.aborted || this.#isDeleted) return []
    if (errors.length > 0) {
      if (loaders.some((loader) => loader.check && !loader.serves(model))) this.#client?.holds(null)
      this.#client?.fails(version, errors.map(({ message }) => message).join(' '))
    } else if (lacking().length === 0) {
      this.#client?.holds(version)
    }
    if (!this.#watch && loaders.some(({ check }) => check)) this.#watchEngines()
    return errors
  }

  /** Beside the deliveries, which a hook may hold up for minutes. */
  #watchEngines(): void {
    const { model, loaders, signal } = this.#needs
    const check = (loader: Loader): unknown =>
      loader.check?.(model.name).catch((error) => {
        if (signal.aborted || !model.version) return
        const { message } = toWeightSyncError(error)
        this.#client?.holds(null)
        this.#client?.fails(model.version, `${loader.name} has lost ${quote(model.name)}. ${message}`)
        this.#wake()
      })
    const timer = setTimeout(async () => {
      await Promise.all(loaders.map(check))
      if (this.#watch === timer) this.#watchEngines()
    }, CHECK_MS)
    this.#watch = timer
  }

  async #runHook(delivery: Delivery): Promise<void> {
    const { node, dir, onVersion: command, log, signal } = this.#needs
    const { model, id } = delivery.version
    if (!command || this.#hooked === id || this.#isDeleted) return
    this.#hooked = id
    const failure = await runHook({ flag: 'on-version', command }, { dir, ...delivery }, log, signal)
    const message = `--on-version for ${quote(model)} ${nameVersion(delivery.version)} ${failure}`
    if (failure) node.report(new WeightSyncError('not_serving', message), { model })
  }

  async #retire(): Promise<void> {
    const { node, mirror, loaders, log } = this.#needs
    const { name: model } = this.#needs.model
    this.#delivery = this.#hooked = undefined
    for (const loader of loaders) {
      await loader.drop(model).catch((error) => {
        const message = `${loader.name} may still serve ${quote(model)}. ${toWeightSyncError(error).message}`
        node.report(new WeightSyncError('not_serving', message), { model })
      })
    }
    if (mirror) {
      await removeFromMirror(mirror.root, model)
      await mirror.models.set(model, false)
      log('info', 'unmirrored', `${quote(model)} was deleted, and is gone from the mirror.`, { model })
    }
    this.#isDeleted = false
  }
}
