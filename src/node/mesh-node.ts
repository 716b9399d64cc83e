import { resolve } from 'node:path'
import { TypedEventEmitter } from '@libp2p/interface'
import { toWeightSyncError, WeightSyncError } from '../errors.js'
import type { Ack } from '../framing/ack.js'
import { MAX_MODELS } from '../history/records/member-records.js'
import { checkName } from '../history/records/names.js'
import { parseProxy } from '../proxy.js'
import type { PushPayload } from '../streams/client.js'
import type * as api from './api.js'
import { DEFAULT_LAST_COPY_MS } from './archive/last-copy.js'
import { type Assembled, assemble } from './assemble.js'
import type { HostedModel, HostedNode, UploadRoom } from './daemon-api.js'
import type { Host } from './host.js'
import { findMesh, start, stop } from './life-cycle.js'
import { parseVia, peerOfAddress } from './members/addresses.js'
import { type Invitation, parseInvitation } from './members/joining.js'
import { checkChannel, checkNodeName } from './members/names.js'
import { MAX_THREADS } from './runtime/thread-pool.js'
import { checkPositive, onAbort } from './runtime/waiting.js'
import { Deliveries } from './sinks/deliveries.js'
import { statusOf } from './status.js'

const POSITIVE_OPTIONS = [
  'joinTimeout',
  'archiveTimeout',
  'maxMemory',
  'maxDisk',
  'maxFrameBytes',
  'maxUploads',
  'maxUploadRate',
  'lockTimeout',
] as const

/** The public face of a node. */
export class MeshNode extends TypedEventEmitter<api.NodeEvents> implements HostedNode {
  readonly #options: api.ServiceOptions
  readonly #invitation: Invitation | undefined
  #running: (Assembled & { host: Host }) | undefined
  #deliveries: Deliveries | undefined
  #stopping: Promise<void> | undefined
  #isOpen = false

  /** Checks the options, and does no I/O. */
  constructor(options: api.ServiceOptions) {
    super()
    for (const name of POSITIVE_OPTIONS) checkPositive(options[name], name)
    const { threads = 1 } = options
    if (!Number.isInteger(threads) || threads < 1 || threads > MAX_THREADS)
      throw new WeightSyncError('bad_argument', `--threads (threads) must be a whole number from 1 to ${MAX_THREADS}.`)
    for (const model of options.models ?? []) checkName(model, 'model')
    if ((options.models?.length ?? 0) > MAX_MODELS)
      throw new WeightSyncError(
        'too_large',
        `A node can follow ${MAX_MODELS} models by name. Leave the list out to follow all.`,
      )
    if (options.name !== undefined) checkNodeName(options.name)
    if (options.channel !== undefined) checkChannel(options.channel)
    const { mirror } = options
    if (mirror !== undefined && (typeof mirror !== 'string' || mirror === ''))
      throw new WeightSyncError('bad_argument', '`mirror` must be the path of a folder.')
    const via = [options.via ?? []].flat()
    via.forEach(parseVia)
    if (options.proxy !== undefined) parseProxy(options.proxy, '`proxy`')
    this.#invitation = parseInvitation(options.join)
    this.#options = { ...options, via, join: undefined, mirror: mirror && resolve(mirror) }
  }

  /** After a failure the host has been closed. */
  async open(host: Host, signal?: AbortSignal): Promise<void> {
    const { mirror, via = [], ephemeral, joinTimeout } = this.#options
    const options = { clock: host.env, via, ephemeral, joinTimeout, signal }
    this.#running = undefined
    this.#stopping = undefined
    this.#isOpen = false
    try {
      const joining = await findMesh(host, this.#invitation, options)
      const node = await assemble(
        mirror ? { ...host, awaitsDaemon: true } : host,
        this.#options,
        joining.membership,
        (type, detail) => this.safeDispatchEvent(type, { detail }),
      )
      this.#running = { ...node, host }
      const { lost } = host.folder
      if (lost) onAbort(lost, () => this.#abandon(lost.reason))
      await start(host, node, joining, options)
      if (mirror) {
        this.#deliveries = new Deliveries(this, this.#options)
        await this.#deliveries.start()
        node.daemonAttached()
      }
      this.#isOpen = true
      node.optionCheck.check('createNode', this.#options)
      this.#tellLate([...node.problems.recent].reverse())
    } catch (error) {
      await (this.#running ? this.stop() : host.close())
      throw signal?.aborted ? signal.reason : toWeightSyncError(error)
    }
  }

  get peer(): string {
    return this.#node.identity.peer
  }

  get mesh(): string {
    return this.#node.authority.mesh
  }

  get role(): api.Role {
    return this.#node.identity.role
  }

  get addresses(): string[] {
    return this.#node.host.transport.addresses()
  }

  get folderLost(): AbortSignal | undefined {
    return this.#node.host.folder.lost
  }

  isMember(peer: string): boolean {
    return this.#running?.noticeboard.roleOf(peer) !== undefined
  }

  model(name: string): HostedModel {
    return this.#node.handles.get(name)
  }

  async mirrored(model: string, { signal }: api.WaitOptions = {}): Promise<api.Mirrored> {
    const deliveries = this.#deliveries
    if (!deliveries) throw new WeightSyncError('bad_argument', 'This node has no mirror. Create it with `mirror`.')
    return this.#node.tasks.call(signal, (waiting) => deliveries.mirrored(model, waiting))
  }

  async invite(options: { role?: api.Role; expires?: number | 'never' } = {}): Promise<string> {
    this.#node.optionCheck.check('invite', options)
    return this.#node.tasks.call(undefined, () => this.#node.owner.invite(options))
  }

  async allow(
    peer: { toString(): string },
    given: api.Role | ({ role?: api.Role } & api.CutoffOptions) = {},
  ): Promise<void> {
    const { role = 'reader', onCutoff } = typeof given === 'string' ? { role: given, onCutoff: undefined } : given
    for (const cutoff of await this.#node.tasks.call(undefined, () => this.#node.owner.allow(String(peer), role)))
      onCutoff?.(cutoff)
  }

  async revoke(peerOrTicket: { toString(): string }, { onCutoff }: api.CutoffOptions = {}): Promise<void> {
    for (const cutoff of await this.#node.tasks.call(undefined, () => this.#node.owner.revoke(String(peerOrTicket))))
      onCutoff?.(cutoff)
  }

  async forget(whom: { toString(): string } | { offline: number }): Promise<api.Forgotten[]> {
    const given = typeof whom === 'object' && whom && 'offline' in whom ? whom : String(whom)
    return this.#node.tasks.call(undefined, () => this.#node.dismisser.forget(given))
  }

  async push(address: { toString(): string }, payload: Uint8Array, options: api.ProgressOptions = {}): Promise<Ack> {
    if (!(payload instanceof Uint8Array))
      throw new WeightSyncError('bad_argument', 'A payload must be a Uint8Array, as `encodeCheckpoint` gives.')
    return this.#push(String(address), { length: payload.length, chunks: [payload] }, options)
  }

  pushFrom(
    address: string,
    length: number,
    chunks: AsyncIterable<Uint8Array>,
    options: api.ProgressOptions = {},
  ): Promise<Ack> {
    return this.#push(address, { length, chunks }, options)
  }

  status(): api.NodeStatus {
    return statusOf({ ...this.#node, addresses: this.addresses })
  }

  async survey(): Promise<api.NodeStatus> {
    await this.#node.rollCall.survey({ mayShare: true })
    return this.status()
  }

  async gc(options: { dryRun?: boolean; target?: number } = {}): Promise<api.ReclaimReport> {
    const { tasks, store, optionCheck } = this.#node
    const { dryRun = false, target } = options
    optionCheck.check('gc', options)
    if (target !== undefined && !(target >= 0))
      throw new WeightSyncError('bad_argument', '`target` must be a number of bytes.')
    const { freed, steps } = await tasks.call(undefined, () => store.collect(target, dryRun))
    return {
      freed,
      steps: steps.map(({ items: [item], bytes, versionsLost }) => ({
        model: item?.model ?? null,
        what: item?.what ?? 'orphans',
        seq: item?.seq ?? null,
        bytes,
        versionsLost,
      })),
    }
  }

  freeDisk(bytes: number): Promise<void> {
    return this.#node.tasks.call(undefined, () => this.#node.store.freeDisk(bytes))
  }

  daemonAttached(): void {
    this.#node.daemonAttached()
  }

  daemonStopping(): void {
    this.#node.daemonStopping()
  }

  report(error: unknown, about?: { model?: string }): void {
    this.#node.problems.report(error, about)
  }

  recall(earlier: api.Problem[]): api.Problem[] {
    return this.#node.problems.recall(earlier)
  }

  uploadRoom(signal: AbortSignal): UploadRoom {
    const { uploads, store } = this.#node
    const reservation = store.reservation('Putting an upload in order')
    let giveBack = (): void => {}
    return {
      takeMemory: async (bytes) => {
        giveBack = await uploads.takeInTurn(bytes, "Reading the upload's header and companion files", signal)
      },
      takeDisk: (bytes) => reservation.spill(bytes),
      release: () => {
        giveBack()
        return reservation.release()
      },
    }
  }

  stop(): Promise<void> {
    this.#stopping ??= this.#running ? this.#stop(this.#running) : Promise.resolve()
    return this.#stopping
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.stop()
  }

  get #node(): Assembled & { host: Host } {
    if (this.#running) return this.#running
    throw new WeightSyncError('stopped', 'The node has not started. Start its libp2p node first.')
  }

  async #stop(node: Assembled & { host: Host }): Promise<void> {
    if (this.#deliveries) {
      node.daemonStopping()
      await this.#deliveries.close()
    }
    return stop(node.host, node, this.#isOpen ? (this.#options.archiveTimeout ?? DEFAULT_LAST_COPY_MS) : 0)
  }

  /** Those who call `createNode` can listen only once it has resolved. */
  #tellLate(problems: api.Problem[]): void {
    if (problems.length === 0 || this.listenerCount('problem') > 0) return
    this.#node.tasks
      .job(() => {
        for (const detail of problems) this.safeDispatchEvent('problem', { detail })
      })
      .within(1)
  }

  /** Whoever calls `stop` later hears how that went. */
  #abandon(reason: unknown): void {
    this.#node.problems.report(reason)
    this.stop().catch(() => {})
  }

  #push(address: string, payload: PushPayload, { signal: callers, onProgress }: api.ProgressOptions): Promise<Ack> {
    const { host, tasks, links } = this.#node
    const meter = links.meter(peerOfAddress(address))
    const onBytes = (done: number): void => onProgress?.({ phase: 'write', done, total: payload.length })
    return tasks.call(callers, (signal) => host.transport.push(address, payload, { signal, meter, onBytes }))
  }
}
