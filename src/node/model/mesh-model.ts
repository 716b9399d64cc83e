import type { MessagePort } from 'node:worker_threads'
import { TypedEventEmitter } from '@libp2p/interface'
import type { Clock } from '../../clock.js'
import { WeightSyncError } from '../../errors.js'
import { idOf } from '../../history/records/record.js'
import { parseSelector } from '../../history/store/branch.js'
import type { ModelHistory } from '../../history/store/model-history.js'
import { excludedOwners } from '../../weights/merge/merge.js'
import { copyOut } from '../../weights/tensors/copy-out.js'
import type { Layout } from '../../weights/tensors/layout.js'
import { scanOf, type TensorSource } from '../../weights/tensors/source.js'
import { readTensors, sourceOfTensors, type TensorsInput } from '../../weights/tensors/tensors.js'
import type * as api from '../api.js'
import { channelsOf } from '../channels/controls.js'
import type { AttachedClient, HostedModel, OpenVersion } from '../daemon-api.js'
import type { Channels } from '../members/channels.js'
import type { Identity } from '../members/identity.js'
import { stalenessOf } from '../publish/training-line.js'
import type { Loaded, Opened, OpenOptions } from '../replica/holder.js'
import type { Leases } from '../replica/leases.js'
import { toVersion } from '../replica/public-version.js'
import type { Policies } from '../rounds/policies.js'
import type { Tasks } from '../runtime/tasks.js'
import type { Changes } from '../runtime/waiting.js'
import { ArrayFollower } from './array-follower.js'
import type { Models } from './models.js'
import type { OptionCheck } from './options.js'
import { hasReached, listVersions, pinVersion } from './past-versions.js'
import type { ModelServices } from './services.js'
import { shareModel } from './shared-model.js'
import { type Feed, updatesOf } from './updates.js'

const EVENTS: (keyof api.ModelEvents)[] = ['version', 'superseded', 'deleted', 'progress']

export interface MeshModelNeeds {
  clock: Clock
  tasks: Tasks
  changes: Changes
  identity: Identity
  policies: Policies
  channels: Channels
  models: Models
  histories: ReadonlyMap<string, ModelHistory>
  optionCheck: OptionCheck
  isShared: boolean
  /** Told whether it has any, each time that one comes or goes. */
  onListeners(any: boolean): void
}

/** The public face of one model. It keeps no state, so that asking for a model creates nothing. */
export class MeshModel extends TypedEventEmitter<api.ModelEvents> implements HostedModel {
  readonly name: string
  readonly #needs: MeshModelNeeds

  constructor(name: string, needs: MeshModelNeeds) {
    super()
    this.name = name
    this.#needs = needs
  }

  get version(): api.Version | undefined {
    const live = this.#live
    return live && toVersion(live.version)
  }

  get head(): HostedModel['head'] {
    const replica = this.#needs.models.find(this.name)?.replica
    return (
      replica?.history.head && { version: toVersion(replica.settled ?? replica.history.head), layout: replica.layout }
    )
  }

  get named(): HostedModel['named'] {
    const pins = this.#needs.histories.get(this.name)?.pins ?? new Map()
    return {
      pins,
      channels: new Map(this.channels().flatMap(({ name, version }) => (version ? [[name, version]] : []))),
    }
  }

  async publish(tensors: TensorsInput, options: api.PublishOptions = {}): Promise<api.Published> {
    this.#needs.optionCheck.check('publish', options)
    return this.#publish(sourceOfTensors(tensors), options, true)
  }

  publishFrom(source: TensorSource, options: api.PublishOptions & { since?: string } = {}): Promise<api.Published> {
    return this.#publish(source, options, false)
  }

  rollback(
    selector: api.VersionSelector,
    options: api.AckOptions & Pick<api.PublishOptions, 'expect'> = {},
  ): Promise<api.Published> {
    this.#needs.optionCheck.check('rollback', options)
    return this.#call(options.signal, ({ publisher }, signal) => publisher.rollback(selector, { ...options, signal }))
  }

  waitFor(selector: api.VersionSelector, options: api.WaitOptions = {}): Promise<api.Version> {
    const { tasks, changes, identity, models } = this.#needs
    this.#needs.optionCheck.check('waitFor', options)
    const check = async (): Promise<api.Version | undefined> => {
      const [live, history] = [this.#live, models.find(this.name)?.replica.history]
      return live && history && (await hasReached(history, live.version, selector))
        ? toVersion(live.version)
        : undefined
    }
    return tasks.call(options.signal, async (signal) => {
      parseSelector(selector)
      identity.requireFollowed(this.name)
      return changes.until(check, signal)
    })
  }

  read<T>(callback: (view: api.View) => T | Promise<T>, { signal }: api.WaitOptions = {}): Promise<T> {
    return this.#locked((live) => callback({ tensors: live.tensors(), version: toVersion(live.version) }), signal)
  }

  readSource<T>(
    callback: (live: Pick<OpenVersion, 'version' | 'source'>) => T | Promise<T>,
    { signal }: api.WaitOptions = {},
  ): Promise<T> {
    return this.#locked(({ version, source }) => callback({ source, version: toVersion(version) }), signal)
  }

  copyTo(tensors: TensorsInput, options: api.WaitOptions & { keepLocal?: boolean } = {}): Promise<api.Version> {
    const { clock, optionCheck } = this.#needs
    const { signal, keepLocal } = options
    optionCheck.check('copyTo', options)
    return this.#locked(async ({ version, source }) => {
      const local = keepLocal ? this.#local(source.layout) : new Set<string>()
      await copyOut(scanOf(source), tensors, local, { clock })
      return toVersion(version)
    }, signal)
  }

  async follow(tensors: TensorsInput, options: api.FollowOptions = {}): Promise<api.Follower> {
    const { clock, tasks, changes, optionCheck } = this.#needs
    optionCheck.check('follow', options)
    const needs = {
      ...this.#feed(),
      model: this,
      clock,
      changes,
      stopped: tasks.signal,
      local: (layout: Layout) => this.#local(layout),
    }
    return ArrayFollower.start(needs, tensors, options)
  }

  updates(options: api.WaitOptions = {}): AsyncIterableIterator<api.Update> {
    this.#needs.optionCheck.check('updates', options)
    return updatesOf(this.#feed(), options.signal)
  }

  draft({ signal }: api.WaitOptions = {}): Promise<api.View> {
    const pacing = { clock: this.#needs.clock, signal }
    return this.#locked(
      async ({ version, source }) => ({
        tensors: await readTensors(scanOf(source), pacing),
        version: toVersion(version),
      }),
      signal,
    )
  }

  checkout(selector?: api.VersionSelector, options: api.ProgressOptions = {}): Promise<api.Lease> {
    this.#needs.optionCheck.check('checkout', options)
    return this.#open(selector, { ...options, inMemory: true }, (leases, opened) => leases.grant(opened))
  }

  open(selector?: api.VersionSelector, options: api.ProgressOptions = {}): Promise<OpenVersion> {
    return this.#open(selector, { ...options, isLight: true }, (leases, opened) => leases.lend(opened))
  }

  pin(selector: api.VersionSelector, name: string): Promise<api.Version> {
    return this.#call(undefined, ({ replica }) => pinVersion(replica.history, selector, name))
  }

  unpin(name: string): Promise<void> {
    return this.#call(undefined, async ({ replica, retirement }) => {
      await replica.history.setPin(String(name), undefined)
      await retirement.run()
    })
  }

  log(options: { limit?: number } = {}): Promise<api.LogEntry[]> {
    const { limit = 50 } = options
    this.#needs.optionCheck.check('log', options)
    return this.#call(undefined, ({ replica }) => listVersions(replica.history, this.channels(), limit))
  }

  staleness(selector: api.VersionSelector): Promise<number | null> {
    return this.#call(undefined, (services) => stalenessOf(services, selector))
  }

  lagOf(held: api.VersionRef | undefined): number {
    return this.#needs.models.find(this.name)?.readiness.lagOf(held) ?? 0
  }

  promote(channel: string, options: api.PromoteOptions = {}): Promise<api.Promoted> {
    this.#needs.optionCheck.check('promote', options)
    return this.#call(options.signal, ({ controls }, signal) => controls.promote(channel, { ...options, signal }))
  }

  clearChannel(channel: string, options: api.WaitOptions = {}): Promise<void> {
    return this.#call(options.signal, ({ controls }, signal) => controls.clear(channel, signal))
  }

  channels(): api.Channel[] {
    return channelsOf(this.#needs.channels, this.name)
  }

  hold(options: api.WaitOptions = {}): Promise<api.Version> {
    return this.#call(options.signal, ({ target }, signal) => target.hold(signal).then(toVersion))
  }

  resume(options: api.WaitOptions = {}): Promise<boolean> {
    return this.#call(options.signal, ({ target }, signal) => target.resume(signal))
  }

  delete(options: api.WaitOptions = {}): Promise<api.Deleted> {
    return this.#call(options.signal, ({ controls }, signal) => controls.delete(signal))
  }

  async contribute(tensors: TensorsInput, options: api.ContributeOptions): Promise<api.Contribution> {
    this.#needs.optionCheck.check('contribute', options)
    return this.contributeFrom(sourceOfTensors(tensors), options)
  }

  contributeFrom(source: TensorSource, options: api.ContributeOptions): Promise<api.Contribution> {
    return this.#call(options?.signal, async ({ learner }, signal) => {
      if (options?.base === undefined)
        throw new WeightSyncError('bad_argument', 'A contribution needs `base`: the version that it was trained from.')
      return learner.contribute(source, { ...options, signal })
    })
  }

  setPolicy(changes: Partial<api.RoundPolicy>): Promise<api.RoundPolicy> {
    return this.#needs.tasks.call(undefined, () => this.#needs.policies.change(this.name, changes))
  }

  round(options: api.WaitOptions = {}): Promise<api.Round> {
    return this.#call(options.signal, ({ merger }, signal) => merger.describe(signal))
  }

  share(): MessagePort {
    const { tasks, isShared } = this.#needs
    tasks.signal.throwIfAborted()
    if (isShared) return shareModel(this, () => this.#live, tasks.signal)
    throw new WeightSyncError(
      'bad_argument',
      'Threads can share a model only if the node was created with `sharedMemory: true`.',
    )
  }

  attach(options?: { isDaemons?: boolean }): AttachedClient {
    const { services, release } = this.#needs.models.acquire(this.name)
    const { close, ...client } = services.clients.attach(options)
    return {
      ...client,
      close: () => {
        close()
        release()
      },
    }
  }

  override addEventListener(type: keyof api.ModelEvents, listener: unknown, options?: object | boolean): void {
    super.addEventListener(type, listener as null, options)
    this.#needs.onListeners(true)
  }

  override removeEventListener(type: keyof api.ModelEvents, listener?: unknown, options?: object | boolean): void {
    super.removeEventListener(type, listener as null, options)
    this.#needs.onListeners(EVENTS.some((type) => this.listenerCount(type) > 0))
  }

  get #live(): Loaded | undefined {
    return this.#needs.models.find(this.name)?.serving.live
  }

  #local(layout: Layout): ReadonlySet<string> {
    return excludedOwners(layout, this.#needs.policies.of(this.name).exclude)
  }

  #feed(): Feed {
    const { clock, tasks, changes, identity } = this.#needs
    identity.requireFollowed(this.name)
    const isOther = (held: api.Version | undefined): true | undefined =>
      (this.#live && idOf(this.#live.version) !== held?.id) || undefined
    return {
      model: this,
      clock,
      next: (held, callers) => tasks.call(callers, (signal) => changes.until(() => isOther(held), signal)),
    }
  }

  #call<T>(
    callers: AbortSignal | undefined,
    work: (services: ModelServices, signal: AbortSignal) => Promise<T>,
  ): Promise<T> {
    const { tasks, models } = this.#needs
    return tasks.call(callers, (signal) => models.use(this.name, (services) => work(services, signal)))
  }

  #open<T>(
    selector: api.VersionSelector | undefined,
    options: api.ProgressOptions & Pick<OpenOptions, 'inMemory' | 'isLight'>,
    handOut: (leases: Leases, opened: Opened) => T,
  ): Promise<T> {
    return this.#call(options.signal, async ({ replica, leases }, signal) => {
      const onBytes = (done: number, total: number): void => options.onProgress?.({ phase: 'rebuild', done, total })
      const { inMemory, isLight } = options
      const version = selector === undefined ? undefined : await replica.history.branch.resolve(selector)
      return handOut(leases, await replica.open(version, { signal, onBytes, inMemory, isLight }))
    })
  }

  #publish(source: TensorSource, options: api.PublishOptions, rereadable: boolean): Promise<api.Published> {
    const { tasks, models } = this.#needs
    return tasks.call(options.signal, (signal) =>
      models.useToPublish(this.name, ({ publisher }) => publisher.publish(source, { ...options, signal }, rereadable)),
    )
  }

  /** The callback's own errors pass through as they are, and stopping the node does not wait for it. */
  #locked<T>(callback: (live: Loaded) => T | Promise<T>, signal: AbortSignal | undefined): Promise<T> {
    return this.#needs.models.use(this.name, async ({ readers, replica }) => {
      const leave = await readers.enter(signal)
      try {
        return await callback(replica.requireLive())
      } finally {
        leave()
      }
    })
  }
}
