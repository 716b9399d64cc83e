import type { MessagePort } from 'node:worker_threads'
import { TypedEventEmitter } from '@libp2p/interface'
import { quote, WeightSyncError } from '../../errors.js'
import type { Payload } from '../../framing/payload.js'
import { nameOf } from '../../history/content/replay.js'
import { checkName } from '../../history/folder/paths.js'
import { beats, refOf, type VersionRecord } from '../../history/records/model-records.js'
import { idOf } from '../../history/records/record.js'
import { parseSelector } from '../../history/store/branch.js'
import { type CastDType, castSource } from '../../weights/cast.js'
import type { Change } from '../../weights/change.js'
import { copyOut } from '../../weights/copy-out.js'
import { fitByName, sameTensors } from '../../weights/fit.js'
import { excludedOwners } from '../../weights/merge.js'
import type { TensorSource } from '../../weights/source.js'
import { readTensors, sourceOfTensors, type TensorsInput } from '../../weights/tensors.js'
import { sourceOfWeights, tensorsOf } from '../../weights/weights.js'
import type * as api from '../api.js'
import type { Core } from '../core.js'
import type { AttachedClient, HostedModel } from '../daemon-api.js'
import { ModelParts } from '../model-parts.js'
import type { Network } from '../network.js'
import { audienceOf, waitForAcks } from '../publish/acks.js'
import { checkMetadata, type Proposal, type Terms } from '../publish/publisher.js'
import { proposePush } from '../publish/push-proposal.js'
import { leaseOf } from '../replica/lease.js'
import { encodeStep, toVersion } from '../replica/public-version.js'
import type { Live, Replica } from '../replica/replica.js'
import { changePolicy, policyOf, writersOf } from '../rounds/policies.js'
import { raceSignal, withSignals } from '../runtime/waiting.js'
import { shareModel } from './shared-model.js'

const CATCH_UP_MS = 60_000
const SETTLE_MS = 3000
const MAX_PINS = 1024
const LAYOUT_REMEDY =
  'Pass --new-layout (newLayout) to change the layout, --partial to update some tensors, or --dtype to cast.'

function castTo(source: TensorSource, dtype: api.PublishOptions['dtype']): TensorSource {
  if (source.layout.tensors.length === 0)
    throw new WeightSyncError('bad_tensor', 'There are no tensors. Give at least one.')
  if (dtype === undefined) return source
  const upper = String(dtype).toUpperCase()
  if (['BF16', 'F16', 'F32'].includes(upper)) return castSource(source, upper as CastDType)
  throw new WeightSyncError('bad_argument', `Floats cannot be cast to ${quote(String(dtype))}. Use bf16, f16 or f32.`)
}

/** The public face of one model. */
export class MeshModel extends TypedEventEmitter<api.ModelEvents> implements HostedModel {
  readonly name: string
  readonly #parts: ModelParts
  readonly #core: Core
  readonly #replica: Replica

  /** `register` is given the parts, which callers must not reach. */
  constructor(network: Network, name: string, register: (parts: ModelParts) => void) {
    super()
    this.name = name
    this.#parts = new ModelParts(network, name, (type, detail) => this.safeDispatchEvent(type, { detail }))
    this.#core = network.core
    this.#replica = this.#parts.replica
    register(this.#parts)
  }

  get version(): api.Version | undefined {
    return this.#replica.live && toVersion(this.#replica.live.version)
  }

  async publish(tensors: TensorsInput, options: api.PublishOptions = {}): Promise<api.Published> {
    return this.#publishSource(sourceOfTensors(tensors), options, true)
  }

  publishFrom(source: TensorSource, options: api.PublishOptions = {}): Promise<api.Published> {
    return this.#publishSource(source, options, false)
  }

  takePush(payload: Payload, push: { peer: string; hash: string }): Promise<api.Published> {
    return this.#publish(async (live) => proposePush(payload, push, live), {}, true)
  }

  rollback(
    selector: api.VersionSelector,
    options: api.AckOptions & Pick<api.PublishOptions, 'expect'> = {},
  ): Promise<api.Published> {
    return this.#core.call(options.signal, async (signal) => {
      this.#core.requireRole('writer', 'roll back')
      const onBytes = (done: number, total: number): void => options.onProgress?.({ phase: 'rebuild', done, total })
      const old = await this.#replica.hold(await this.#replica.history.branch.resolve(selector), { signal, onBytes })
      const { step, metadata, files, layout, checksum } = old.version
      const propose = async (live: Live | undefined): Promise<Proposal> => ({
        source: {
          ...sourceOfWeights(old.weights),
          ...(live?.version.layout.hash === layout.hash && { layout: live.weights.layout }),
        },
        facts: () => ({ kind: 'rollback', step, metadata, restores: refOf(old.version) }),
        allowNonFinite: true,
        files,
        checksum,
      })
      return this.#publish(propose, options, true, old.release).finally(old.release)
    })
  }

  waitFor(selector: api.VersionSelector, options: api.WaitOptions = {}): Promise<api.Version> {
    return this.#core.call(options.signal, async (signal) => {
      const { seq, id } = parseSelector(selector)
      this.#requireFollowed()
      const check = async (): Promise<api.Version | undefined> => {
        const { live, history } = this.#replica
        const { branch } = history
        if (!live || live.version.seq < (seq ?? 0)) return undefined
        if (id === undefined || idOf(live.version).startsWith(id) || (seq ?? Infinity) < branch.floor)
          return toVersion(live.version)
        const wanted = await branch.find(selector)
        const isAncestor =
          wanted &&
          wanted.seq < live.version.seq &&
          (await branch.includes(refOf(wanted))) &&
          (await branch.includes(refOf(live.version)))
        return isAncestor ? toVersion(live.version) : undefined
      }
      return this.#core.changes.until(check, signal)
    })
  }

  read<T>(callback: (view: api.View) => T | Promise<T>, { signal }: api.WaitOptions = {}): Promise<T> {
    return this.#locked(
      ({ version, weights }) => callback({ tensors: tensorsOf(weights), version: toVersion(version) }),
      signal,
    )
  }

  copyTo(
    tensors: TensorsInput,
    { signal, keepLocal }: api.WaitOptions & { keepLocal?: boolean } = {},
  ): Promise<api.Version> {
    return this.#locked(async ({ version, weights }) => {
      await copyOut(
        weights,
        tensors,
        excludedOwners(weights.layout, keepLocal ? policyOf(this.#parts.network, this.name).exclude : []),
      )
      return toVersion(version)
    }, signal)
  }

  draft({ signal }: api.WaitOptions = {}): Promise<api.View> {
    return this.#locked(
      async ({ version, weights }) => ({
        tensors: await readTensors(sourceOfWeights(weights), { signal }),
        version: toVersion(version),
      }),
      signal,
    )
  }

  checkout(selector?: api.VersionSelector, options: api.ProgressOptions = {}): Promise<api.Lease> {
    return this.#core.call(options.signal, async (signal) => {
      const replica = this.#replica
      const version =
        selector === undefined ? replica.requireLive().version : await replica.history.branch.resolve(selector)
      const onBytes = (done: number, total: number): void => options.onProgress?.({ phase: 'rebuild', done, total })
      return leaseOf(replica, await replica.hold(version, { signal, onBytes }))
    })
  }

  pin(selector: api.VersionSelector, name: string): Promise<api.Version> {
    return this.#core.call(undefined, async () => {
      const { history } = this.#replica
      checkName(name, 'pin')
      if (history.pins.size >= MAX_PINS && !history.pins.has(name))
        throw new WeightSyncError('too_large', `A model can have ${MAX_PINS} pins. Unpin some.`)
      const version = await history.branch.resolve(selector)
      if (!history.route(idOf(version)))
        throw new WeightSyncError(
          'gone',
          `The weights of ${nameOf(version)} are not retained on this node, so it cannot be pinned here.`,
        )
      await history.setPin(name, refOf(version)).finally(history.protect(idOf(version)))
      return toVersion(version)
    })
  }

  unpin(name: string): Promise<void> {
    return this.#core.call(undefined, () => this.#replica.history.setPin(String(name), undefined))
  }

  log({ limit = 50 }: { limit?: number } = {}): ReturnType<api.Model['log']> {
    return this.#core.call(undefined, async () => {
      const { history } = this.#replica
      const entries: Awaited<ReturnType<api.Model['log']>> = []
      for await (const record of history.branch.walk()) {
        if (entries.length >= limit) break
        const pins = [...history.pins].filter(([, { id }]) => id === idOf(record)).map(([name]) => name)
        entries.push({ ...toVersion(record), retained: history.route(idOf(record)) !== undefined, pins })
      }
      return entries
    })
  }

  async contribute(tensors: TensorsInput, options: api.ContributeOptions): Promise<api.Contribution> {
    return this.contributeFrom(sourceOfTensors(tensors), options)
  }

  contributeFrom(source: TensorSource, options: api.ContributeOptions): Promise<api.Contribution> {
    return this.#core.call(options?.signal, async (signal) => {
      if (options?.base === undefined)
        throw new WeightSyncError('bad_argument', 'A contribution needs `base`: the version that it was trained from.')
      return this.#parts.learner.contribute(castTo(source, options.dtype), { ...options, signal })
    })
  }

  setPolicy(changes: Partial<api.RoundPolicy>): Promise<api.RoundPolicy> {
    return this.#core.call(undefined, () => changePolicy(this.#parts.network, this.name, changes))
  }

  round(options: api.WaitOptions = {}): Promise<api.Round> {
    return this.#core.call(options.signal, async (signal) => {
      const { network, merger } = this.#parts
      const [first = null] = writersOf(network, this.name)
      const isHere = first === null || first === this.#core.peer
      // The policy is known here, even when the writer has only just gone out of reach.
      const asking = isHere
        ? undefined
        : network.exchange.request(first, 'round', { model: this.name }).catch(() => undefined)
      const answer = asking && (await raceSignal(asking, signal))
      const writer = isHere || answer ? first : null
      const { base, quorum, contributions, missing, closesAt } = answer?.body ?? merger.view()
      const policy = structuredClone(policyOf(network, this.name))
      return {
        policy,
        writer,
        base,
        quorum,
        contributions,
        missing,
        closesAt: closesAt === null ? null : new Date(closesAt).toISOString(),
      }
    })
  }

  share(): MessagePort {
    this.#core.signal.throwIfAborted()
    if (this.#core.options.sharedMemory) return shareModel(this, () => this.#replica.live, this.#core.signal)
    throw new WeightSyncError(
      'bad_argument',
      'Threads can share a model only if the node was created with `sharedMemory: true`.',
    )
  }

  attach(): AttachedClient {
    return this.#parts.clients.attach()
  }

  changesBetween(fromId: string, toId: string): Map<string, Change> | undefined {
    return this.#parts.clients.changesBetween(fromId, toId)
  }

  /** The callback's own errors pass through as they are, and stopping the node does not wait for it. */
  async #locked<T>(callback: (live: Live) => T | Promise<T>, signal: AbortSignal | undefined): Promise<T> {
    const unlock = await this.#replica.lock.read(signal)
    try {
      return await callback(this.#replica.requireLive())
    } finally {
      unlock()
    }
  }

  #requireFollowed(): void {
    if (this.#core.follows(this.name)) return
    throw new WeightSyncError(
      'forbidden',
      `This node does not follow ${quote(this.name)}. Add it with --model (models).`,
    )
  }

  async #publishSource(given: TensorSource, options: api.PublishOptions, rereadable: boolean): Promise<api.Published> {
    const { metadata = {}, files, allowNonFinite, partial, ignore, newLayout } = options
    const step = encodeStep(options.step)
    const cast = castTo(given, options.dtype)
    checkMetadata(metadata)
    if (partial && newLayout)
      throw new WeightSyncError('bad_argument', 'A publish cannot be partial and have a new layout. Choose one.')
    let report = {}
    const propose = async (live: Live | undefined): Promise<Proposal> => {
      const rest = { facts: () => ({ step, metadata: { ...metadata } }), files, allowNonFinite }
      const head = partial ? this.#replica.requireLive() : live
      if (!head || (newLayout && !sameTensors(head.weights.layout, cast.layout))) return { source: cast, ...rest }
      const { source, ...names } = fitByName(sourceOfWeights(head.weights), cast, {
        partial,
        ignore,
        remedy: partial ? 'A partial publish needs the same shapes and dtypes.' : LAYOUT_REMEDY,
      })
      report = names
      return { source, ...rest }
    }
    return { ...(await this.#publish(propose, options, rereadable)), ...report }
  }

  #publish(
    propose: (live: Live | undefined) => Promise<Proposal | VersionRecord>,
    options: api.AckOptions & Pick<api.PublishOptions, 'expect'>,
    rereadable: boolean,
    afterwards?: () => void,
  ): Promise<api.Published> {
    return this.#core.call(options.signal, async (signal) => {
      const { network, publisher, clients } = this.#parts
      this.#core.requireRole('writer', 'publish')
      this.#requireFollowed()
      await this.#catchUpFirst(signal)
      const audience = audienceOf(network, this.name, options)
      const onBytes: Terms['onBytes'] =
        options.onProgress && ((done, total) => options.onProgress?.({ phase: 'encode', done, total }))
      const version = await publisher.publish(propose, { signal, expect: options.expect, rereadable, onBytes })
      afterwards?.()
      const ownClientsHold = (): boolean =>
        !options.wait || (clients.slowest(this.#parts.live)?.seq ?? 0) >= version.seq
      const acks = audience
        ? await waitForAcks(network, this.#replica.history, version, audience, { ...options, signal, ownClientsHold })
        : []
      return { ...toVersion(version), acks, missing: [], unexpected: [] }
    })
  }

  /** A version built on a head that is about to be overtaken would lose. A head that cannot be had is not waited for. */
  async #catchUpFirst(signal: AbortSignal): Promise<void> {
    const { network, follower } = this.#parts
    const wait = (ms: number, isReady: () => boolean): Promise<unknown> | undefined => {
      if (isReady()) return undefined
      const deadline = { ms, error: () => new Error('Publishing without waiting any longer.') }
      return withSignals(
        [signal],
        (waiting) => this.#core.changes.until(() => isReady() || undefined, waiting),
        deadline,
      ).catch(() => signal.throwIfAborted())
    }
    await wait(SETTLE_MS, () => network.neighbours.settled)
    const aim = follower.firstAttempt
    const { history } = this.#replica
    await wait(
      CATCH_UP_MS,
      () => !aim || follower.firstAttempt !== aim || !beats(aim, history.head && refOf(history.head)),
    )
  }
}
