import { isDeepStrictEqual } from 'node:util'
import { TypedEventEmitter } from '@libp2p/interface'
import { WeightSyncError } from '../errors.js'
import type { Ack } from '../framing/ack.js'
import type { DataFolder } from '../history/folder/data-folder.js'
import { checkName } from '../history/folder/paths.js'
import { Authority } from '../history/records/authority.js'
import { Signer } from '../history/records/record.js'
import { Store } from '../history/store/store.js'
import type { PushPayload } from '../streams/client.js'
import type * as api from './api.js'
import { Core, memoryBudget } from './core.js'
import type { HostedModel, HostedNode } from './daemon-api.js'
import { pushTo } from './libp2p/push-client.js'
import type { Components } from './libp2p/start.js'
import { peerOfAddress } from './members/addresses.js'
import { type Invitation, joinFirst, parseInvitation, resolveMembership } from './members/joining.js'
import { Owner } from './members/owner.js'
import { Models } from './model/models.js'
import { Network } from './network.js'
import { checkPositive } from './runtime/waiting.js'
import { statusOf } from './status.js'

/** The host of a node: whoever opened its folder and started its libp2p. */
export interface Host {
  components: Components
  folder: DataFolder
  /** Whether the node's key is lost when it stops. */
  ephemeral: boolean
  /** False for an application's. */
  ownsLibp2p: boolean
  /** Ends what the host has opened, once the node has finished with it. */
  close(): Promise<void>
}

interface Running {
  host: Host
  network: Network
  models: Models
  owner: Owner
}

/** The public face of a node, and its life from opening to stopping. */
export class MeshNode extends TypedEventEmitter<api.NodeEvents> implements HostedNode {
  readonly #options: api.ServiceOptions
  readonly #invitation: Invitation | undefined
  #running: Running | undefined
  #stopping: Promise<void> | undefined

  /** Checks the options, and does no I/O. */
  constructor(options: api.ServiceOptions) {
    super()
    for (const name of [
      'joinTimeout',
      'maxMemory',
      'maxDisk',
      'maxFrameBytes',
      'maxUploads',
      'maxUploadRate',
      'lockTimeout',
    ] as const) {
      checkPositive(options[name], name)
    }
    for (const model of options.models ?? []) checkName(model, 'model')
    this.#invitation = parseInvitation(options.join)
    this.#options = { ...options, join: undefined }
  }

  /** After a failure the host has been closed. */
  async open(host: Host, signal?: AbortSignal): Promise<void> {
    const { components, folder } = host
    const { files } = folder
    const options = this.#options
    this.#running = undefined
    this.#stopping = undefined
    try {
      const { privateKey, peerId, connectionManager } = components
      if (privateKey.type !== 'Ed25519' && privateKey.type !== 'secp256k1') {
        throw new WeightSyncError(
          'bad_argument',
          `A ${privateKey.type} key cannot be checked from its peer id alone. Use an Ed25519 key.`,
        )
      }
      const joining = { joinTimeout: options.joinTimeout, signal }
      const { membership, first } = await resolveMembership(
        { peer: peerId.toString(), files, connections: connectionManager },
        this.#invitation,
        joining,
      )
      const { mesh, credential, contacts } = membership
      const store = await Store.open(files, {
        maxBytes: options.maxDisk,
        defaultAtMost: files.volume.durable ? undefined : memoryBudget(options) / 3,
      })
      const emit: Core['emit'] = (type, detail) => this.safeDispatchEvent(type, { detail })
      const core = new Core({
        options,
        signer: new Signer(privateKey, mesh),
        authority: new Authority(mesh),
        credential,
        store,
        emit,
        ownsLibp2p: host.ownsLibp2p,
      })
      const network: Network = new Network(core, components, {
        contacts,
        ephemeral: host.ephemeral,
        positions: () => models.positions(),
        push: (payload, from) => models.push(payload, from),
        onNotice: (notice) => models.onNotice(notice),
        onLink: (link) => models.onLink(link),
      })
      const models = new Models(network)
      this.#running = { host, network, models, owner: new Owner(core, network.board, network.presence) }
      await network.board.load()
      await models.load()
      signal?.throwIfAborted()
      for (const path of files.repaired)
        core.report(
          new WeightSyncError(
            'damaged',
            `One of the two copies in the file ${path} was damaged, and has been repaired.`,
          ),
        )
      // Stored before anything is fetched, so that a folder with weights always says whose they are. If it is
      // unchanged nothing is written, so that a node can start on a full disk.
      if (!isDeepStrictEqual(await files.readSealed('membership'), membership))
        await files.writeSealed('membership', membership)
      await network.open()
      if (first) await joinFirst(network, contacts, joining)
      network.neighbours.start()
    } catch (error) {
      await (this.#running ? this.stop() : host.close())
      throw error
    }
  }

  get peer(): string {
    return this.#core.peer
  }

  get mesh(): string {
    return this.#core.authority.mesh
  }

  get role(): api.Role {
    return this.#core.role
  }

  get addresses(): string[] {
    return this.#parts.network.addresses
  }

  isMember(peer: string): boolean {
    return this.#running?.network.board.roleOf(peer) !== undefined
  }

  model(name: string): HostedModel {
    return this.#parts.models.get(name)
  }

  async invite(options: { role?: api.Role; expires?: number | 'never' } = {}): Promise<string> {
    return this.#core.call(undefined, () => this.#parts.owner.invite(options))
  }

  async allow(peer: { toString(): string }, options: api.Role | { role?: api.Role } = {}): Promise<void> {
    const role = typeof options === 'string' ? options : (options.role ?? 'reader')
    return this.#core.call(undefined, () => this.#parts.owner.allow(String(peer), role))
  }

  async revoke(peerOrTicket: { toString(): string }): Promise<void> {
    return this.#core.call(undefined, () => this.#parts.owner.revoke(String(peerOrTicket)))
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
    return statusOf(this.#parts.network, this.#parts.models.parts)
  }

  async gc({ dryRun = false, target }: { dryRun?: boolean; target?: number } = {}): Promise<api.ReclaimReport> {
    const { store } = this.#core
    if (target !== undefined && !(target >= 0))
      throw new WeightSyncError('bad_argument', '`target` must be a number of bytes.')
    const { freed, steps } = await this.#core.call(undefined, () => store.collect(target ?? store.budget, dryRun))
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

  stop(): Promise<void> {
    this.#stopping ??= this.#running ? stopRunning(this.#running) : Promise.resolve()
    return this.#stopping
  }

  get #parts(): Running {
    if (this.#running) return this.#running
    throw new WeightSyncError('stopped', 'The node has not started. Start its libp2p node first.')
  }

  get #core(): Core {
    return this.#parts.network.core
  }

  #push(address: string, payload: PushPayload, options: api.ProgressOptions): Promise<Ack> {
    const { host, network } = this.#parts
    const meter = network.exchange.meter(peerOfAddress(address))
    return this.#core.call(options.signal, (signal) =>
      pushTo(host.components.connectionManager, address, payload, { ...options, signal, meter }),
    )
  }
}

async function stopRunning({ host, network }: Running): Promise<void> {
  try {
    // Saying goodbye and noting who was seen are courtesies, and a full disk must not keep a node from stopping.
    await network.leave().catch(() => {})
    await network.core.stop()
    if (network.board.others().length > 0) await network.board.saveMembers().catch(() => {})
    await network.close()
  } finally {
    await host.close()
  }
}
