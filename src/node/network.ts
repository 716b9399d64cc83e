import type { Connection } from '@libp2p/interface'
import { toWeightSyncError, WeightSyncError } from '../errors.js'
import { PROTOCOL } from '../framing/frames.js'
import type { Position } from '../history/records/member-records.js'
import { Gossip } from '../streams/gossip.js'
import type { Responder } from '../streams/handler.js'
import type { Core } from './core.js'
import type { Components } from './libp2p/start.js'
import { Board, type Notice } from './members/directory.js'
import { Gate } from './mesh/gate.js'
import type { Link } from './mesh/link.js'
import { Neighbours } from './mesh/neighbours.js'
import { Presence } from './mesh/presence.js'
import { Exchange } from './mesh/requests.js'
import { raceSignal } from './runtime/waiting.js'
import { Supplier } from './transfer/piece-server.js'

export interface NetworkHooks {
  contacts: string[]
  ephemeral: boolean
  positions(): Position[]
  push(payload: Uint8Array, from: string): ReturnType<Responder['push']>
  onNotice(notice: Notice): void
  onLink(link: Link): void
}

/** Wires this node's parts of the mesh to one another and to libp2p. */
export class Network {
  readonly core: Core
  readonly board: Board
  readonly exchange: Exchange
  readonly presence: Presence
  readonly neighbours: Neighbours
  readonly supplier: Supplier
  /** The transfers under way, with their models. */
  readonly fetching = new Map<object, string>()
  readonly #components: Components
  readonly #gossip: Gossip
  readonly #gate: Gate
  readonly #hooks: NetworkHooks

  constructor(core: Core, components: Components, hooks: NetworkHooks) {
    const links = new Map<string, Link>()
    const board = new Board(core, (peer) => links.has(peer))
    const exchange = new Exchange(core, board, links)
    const gossip = new Gossip(components, core.authority.mesh, {
      isMember: async (peer) => {
        await this.neighbours.greetingOf(peer)
        return links.has(peer)
      },
      receive: (bytes, via) => this.presence.hear(bytes, via),
    })
    const presence = new Presence(core, board, exchange, gossip, { ...hooks, addresses: () => this.addresses })
    const { connectionManager, peerStore } = components
    this.core = core
    this.board = board
    this.exchange = exchange
    this.presence = presence
    this.neighbours = new Neighbours({
      ...hooks,
      core,
      board,
      exchange,
      presence,
      gossip,
      connectionManager,
      peerStore,
    })
    this.supplier = new Supplier(core, exchange, (model) => [...this.fetching.values()].includes(model))
    this.#components = components
    this.#gossip = gossip
    this.#gate = new Gate(core, board, exchange, hooks.push)
    this.#hooks = hooks
    core.store.demand = this.supplier
  }

  get addresses(): string[] {
    return this.#components.addressManager.getAddresses().map(String)
  }

  /** Answers others from now on. It dials nobody until `neighbours.start()`. */
  async open(): Promise<void> {
    const { core, board, neighbours, presence } = this
    const { registrar, events } = this.#components
    board.onNotice = (notice) => {
      if (notice.type === 'roster') neighbours.dropRevoked()
      if (notice.type === 'card') neighbours.rediscovered(notice.author)
      this.#hooks.onNotice(notice)
    }
    const closed = ({ detail }: CustomEvent<Connection>): void => neighbours.connectionClosed(detail)
    const discovered = ({ detail }: CustomEvent<{ id: object }>): void => neighbours.rediscovered(String(detail.id))
    const moved = (): void => presence.changed()
    events.addEventListener('connection:close', closed)
    events.addEventListener('peer:discovery', discovered)
    events.addEventListener('self:peer:update', moved)
    core.signal.addEventListener('abort', () => {
      events.removeEventListener('connection:close', closed)
      events.removeEventListener('peer:discovery', discovered)
      events.removeEventListener('self:peer:update', moved)
      neighbours.close()
      this.#gate.close()
    })
    await this.#gossip.start()
    await presence.report()
    await registrar.handle(
      PROTOCOL,
      async (stream, connection) => {
        const peer = connection.remotePeer.toString()
        // A known member does not wait: it may be greeting this node at the same time.
        if (!board.roleOf(peer))
          await raceSignal(neighbours.greetingOf(peer) ?? Promise.resolve(), AbortSignal.timeout(2000)).catch(() => {})
        await this.#gate.serve(stream, connection)
      },
      { maxInboundStreams: 64, maxOutboundStreams: 64 },
    )
  }

  /** Call it before the core stops. */
  async leave(): Promise<void> {
    await this.presence.report(true)
    await this.neighbours.leave()
  }

  /** Call it after the core has stopped. */
  async close(): Promise<void> {
    await this.#components.registrar.unhandle(PROTOCOL)
    await this.#gossip.stop()
  }

  /** Names a source that failed, in the status. One that merely left is not to blame. */
  blame(peer: string, model: string, cause: unknown): void {
    const { code, message } = toWeightSyncError(cause)
    const member = this.board.members.get(peer)
    if (!member || code === 'unreachable' || code === 'stopped') return
    member.blame = this.core.report(new WeightSyncError(code, `Dropped ${peer} as a source: ${message}`), {
      peer,
      model,
    })
  }
}
