import type { Connection, PeerStore } from '@libp2p/interface'
import type { ConnectionManager } from '@libp2p/interface-internal'
import { peerIdFromString } from '@libp2p/peer-id'
import { toWeightSyncError, WeightSyncError } from '../../errors.js'
import type { Gossip } from '../../streams/gossip.js'
import type { Core } from '../core.js'
import { dialAny, peerOfAddress } from '../members/addresses.js'
import { admit, greeting, sayHello, strangerError } from '../members/admission.js'
import type { Board } from '../members/directory.js'
import { Chore, raceSignal } from '../runtime/waiting.js'
import { Link } from './link.js'
import type { Presence } from './presence.js'
import type { Exchange } from './requests.js'

/** A node dials until it has `wanted` neighbours, and past `ample` parts from those that have `spare` others. */
const LINKS = { wanted: 6, ample: 12, spare: 5, most: 128 }
const REDIAL_MS = { first: 250, most: 20_000, longAbsent: 300_000, afterParting: 60_000 }
/** A node that has neighbours tries an absent member again after a tenth of its absence, and only so many a second. */
const PROBES = { connected: 2, alone: 8, gapMs: 400, shareOfAbsence: 0.1 }

export interface NeighbourParts {
  core: Core
  board: Board
  exchange: Exchange
  presence: Presence
  gossip: Gossip
  connectionManager: ConnectionManager
  peerStore: PeerStore
  /** Addresses from the ticket. */
  contacts: string[]
  onLink(link: Link): void
}

/** Keeps a bounded number of links, and for ever tries the members that seem to be away, in case the mesh has split. */
export class Neighbours {
  /** Whether this node has heard from a neighbour, or tried its first choices in vain. */
  settled = false
  readonly #parts: NeighbourParts
  readonly #links: Map<string, Link>
  readonly #dialling = new Map<string, Promise<void>>()
  /** Those being dialled although they seem to be away. Dials to others must not crowd these out. */
  readonly #probing = new Set<string>()
  readonly #greetings = new Map<string, Promise<void>>()
  readonly #retries = new Map<string, { failures: number; after: number; refusal?: string }>()
  readonly #tending: Chore
  #probedAt = -Infinity
  #started = false

  constructor(parts: NeighbourParts) {
    this.#parts = parts
    const { core, board, exchange, presence } = parts
    this.#links = exchange.links
    this.#tending = new Chore(core, async () => this.#tend())
    exchange.handle('hello', async (hello, { from, connection }) => {
      if (this.#links.size >= LINKS.most && !this.#links.has(from)) {
        throw new WeightSyncError('busy', `${core.peer} has its limit of ${LINKS.most} neighbours.`)
      }
      // A peer that was allowed by id first comes with no card, to learn which mesh this is.
      if (hello.card) await admit(core, board, from, hello, false)
      else if (!board.roleOf(from)) throw strangerError(from, core.authority.isRevoked(from, null))
      const body = greeting(core, await presence.card(), this.#links.size, false)
      if (hello.card) this.#link(connection, hello.degree)
      return { body }
    })
    exchange.handle('bye', async ({ stopping, report }, { from }) => {
      const link = this.#links.get(from)
      if (link && !stopping) link.parting = true
      this.#retries.set(from, {
        failures: 1,
        after: performance.now() + (stopping ? REDIAL_MS.first : REDIAL_MS.afterParting),
      })
      // This is the last chance to take from its board what gossip has not brought.
      if (link && stopping) await presence.compare(link)
      if (report) await presence.spread(report)
      return { body: {} }
    })
  }

  get isDialling(): boolean {
    return this.#dialling.size > 0
  }

  /** The other side may open streams before its answer to our greeting has been read. Those wait for this. */
  greetingOf(peer: string): Promise<void> | undefined {
    return this.#greetings.get(peer)
  }

  start(): void {
    this.#started = true
    this.#tending.now()
  }

  /** Call it when the board or the connections have changed. */
  review(): void {
    if (this.#started) this.#tending.within(10)
  }

  /** The peer may be worth another try at once: it has a new card, or was seen on the local network. */
  rediscovered(peer: string): void {
    if (!this.#retries.get(peer)?.refusal) this.#retries.delete(peer)
    this.review()
  }

  connectionClosed({ remotePeer }: Connection): void {
    const link = this.#links.get(remotePeer.toString())
    if (link && !link.connection) this.#unlink(link)
  }

  /** Closes every connection of a peer that is no longer a member. */
  dropRevoked(): void {
    const { core, board, connectionManager } = this.#parts
    for (const connection of connectionManager.getConnections()) {
      const peer = connection.remotePeer.toString()
      const wasMember = this.#links.has(peer) || core.authority.isRevoked(peer, null)
      if (wasMember && !board.roleOf(peer))
        connection.abort(new WeightSyncError('revoked', `${peer} has been revoked.`))
    }
  }

  /** Resolves once the two have greeted each other, and this node has read the other's board. */
  connect(peer: string): Promise<void> {
    const ended = (): void => {
      this.#dialling.delete(peer)
      this.#probing.delete(peer)
    }
    const dialling = this.#dialling.get(peer) ?? this.#greet(peer).finally(ended)
    this.#dialling.set(peer, dialling)
    return dialling
  }

  /** Tells the neighbours, as far as they listen within a moment. */
  async leave(): Promise<void> {
    this.#started = false
    const { core, board, exchange } = this.#parts
    const bye = { stopping: true, report: board.members.get(core.peer)?.report }
    const byes = [...this.#links.keys()].map((peer) => exchange.request(peer, 'bye', bye))
    await raceSignal(Promise.allSettled(byes), AbortSignal.timeout(1000)).catch(() => {})
  }

  close(): void {
    for (const link of this.#links.values()) link.close(this.#parts.core.signal.reason)
  }

  async #greet(peer: string): Promise<void> {
    const { core, board, exchange, presence, connectionManager, peerStore, contacts } = this.#parts
    const discovered = await peerStore.get(peerIdFromString(peer)).catch(() => undefined)
    const addresses = [
      ...contacts.filter((address) => peerOfAddress(address) === peer),
      ...(board.members.get(peer)?.card.addresses ?? []),
      ...(discovered?.addresses.map(({ multiaddr }) => multiaddr.toString()) ?? []),
    ]
    const connection = await dialAny(connectionManager, peer, addresses, core.signal)
    let link: Link
    const greeted = Promise.withResolvers<void>()
    this.#greetings.set(peer, greeted.promise)
    try {
      const hello = greeting(core, await presence.card(), this.#links.size, true)
      const reply = await raceSignal(sayHello(connection, exchange.meter(peer), hello), core.signal)
      await admit(core, board, peer, reply, true)
      link = this.#link(connection, reply.degree)
    } catch (error) {
      if (!this.#links.has(peer) && connection.direction === 'outbound') connection.abort(error as Error)
      throw error
    } finally {
      this.#greetings.delete(peer)
      greeted.resolve()
    }
    await presence.compare(link)
  }

  #link(connection: Connection, degree: number): Link {
    const { core, board, exchange, presence, gossip, onLink } = this.#parts
    core.signal.throwIfAborted()
    const peer = connection.remotePeer.toString()
    if (connection.status !== 'open') throw new WeightSyncError('unreachable', `${peer} closed the connection.`)
    const known = this.#links.get(peer)
    const link = known ?? new Link(connection.remotePeer, exchange.meter(peer))
    // A second greeting may mean that it has restarted, with a board that counts from the start.
    Object.assign(link, { degree, cursor: 0, parting: false })
    link.add(connection)
    this.#links.set(peer, link)
    this.#retries.delete(peer)
    if (!known) core.emit('member', { peer, role: board.roleOf(peer) ?? 'reader', connected: true })
    gossip.add(connection)
    // A report costs every member something, and one more link changes nothing that they rely on.
    if (known || this.#links.size === 1) presence.changed()
    void presence.compare(link).then(() => this.#settle())
    onLink(link)
    this.review()
    core.changes.notify()
    return link
  }

  #unlink(link: Link): void {
    const { core, board, presence, gossip } = this.#parts
    const { peer } = link
    this.#links.delete(peer)
    link.close(new WeightSyncError('unreachable', `The connection to ${peer} has closed.`))
    gossip.remove(link.peerId)
    const member = board.members.get(peer)
    if (member)
      Object.assign(member, { seenAt: performance.now(), lostAt: link.parting ? member.lostAt : performance.now() })
    if (core.signal.aborted) return
    core.emit('member', { peer, role: board.roleOf(peer) ?? 'reader', connected: false })
    presence.changed()
    this.review()
    core.changes.notify()
  }

  #settle(): void {
    if (this.settled) return
    this.settled = true
    this.#parts.core.changes.notify()
  }

  #tend(): void {
    if (!this.#started) return
    this.#tending.within(500)
    const { core, board, contacts } = this.#parts
    const now = performance.now()
    const known = new Set(contacts.map(peerOfAddress))
    const isFree = (peer: string): boolean =>
      peer !== core.peer &&
      !this.#links.has(peer) &&
      !this.#dialling.has(peer) &&
      now >= (this.#retries.get(peer)?.after ?? 0)
    const reachable = board
      .others()
      .filter(({ peer, card }) => isFree(peer) && (card.addresses.length > 0 || known.has(peer)))
      .filter(({ card, report }) => !(card.ephemeral && report?.next === 0))
    const online = reachable.filter((member) => board.isOnline(member))
    for (
      let wanted = LINKS.wanted - this.#links.size - (this.#dialling.size - this.#probing.size);
      wanted > 0 && online.length > 0;
      wanted--
    ) {
      this.#try(online.splice(Math.floor(Math.random() * online.length), 1)[0].peer, REDIAL_MS.most)
    }

    const alone = this.#links.size === 0
    const dueAt = (peer: string): number => this.#retries.get(peer)?.after ?? 0
    const away = [
      ...reachable
        .filter((member) => !board.isOnline(member))
        .sort((a, b) => dueAt(a.peer) - dueAt(b.peer) || b.seenAt - a.seenAt),
      ...[...known]
        .filter((peer) => alone && !board.members.has(peer) && !core.authority.isRevoked(peer, null) && isFree(peer))
        .map((peer) => ({ peer, seenAt: now })),
    ]
    const pace = alone ? Infinity : Math.floor((now - this.#probedAt) / PROBES.gapMs)
    const probes = Math.min(pace, (alone ? PROBES.alone : PROBES.connected) - this.#probing.size)
    for (const { peer, seenAt } of away.slice(0, Math.max(0, probes))) {
      const wait = alone ? 0 : Math.min(REDIAL_MS.longAbsent, PROBES.shareOfAbsence * (now - seenAt))
      this.#probing.add(peer)
      this.#probedAt = now
      this.#try(peer, Math.max(REDIAL_MS.most, wait))
    }
    if (alone && [...this.#dialling.keys()].every((peer) => this.#retries.has(peer))) this.#settle()

    for (const peer of this.#retries.keys()) if (!board.members.has(peer) && !known.has(peer)) this.#forget(peer)
    const staying = [...this.#links.values()].filter(({ parting }) => !parting)
    const spare = staying
      .filter(({ degree, since }) => degree >= LINKS.spare && now - since > 1000)
      .sort((a, b) => b.degree - a.degree)
    for (const link of spare.slice(0, Math.max(0, staying.length - LINKS.ample))) core.spawn(this.#part(link))
  }

  /** libp2p notes each failed dial in its peer store, and would keep that for every member that there ever was. */
  #forget(peer: string): void {
    const { core, connectionManager, peerStore } = this.#parts
    const id = peerIdFromString(peer)
    this.#retries.delete(peer)
    const dropNote = async (): Promise<void> => {
      const { addresses, tags } = await peerStore.get(id)
      if (addresses.length + tags.size + connectionManager.getConnections(id).length === 0) await peerStore.delete(id)
    }
    core.spawn(dropNote().catch(() => {}))
  }

  #try(peer: string, longestWait: number): void {
    const { core } = this.#parts
    const failed = (cause: unknown): void => {
      const error = toWeightSyncError(cause, 'unreachable')
      const { failures = 0, refusal } = this.#retries.get(peer) ?? {}
      const wait = Math.min(longestWait, REDIAL_MS.first * 2 ** failures) * (0.75 + Math.random() / 2)
      this.#retries.set(peer, {
        failures: failures + 1,
        after: performance.now() + wait,
        refusal: error.retryable ? undefined : error.code,
      })
      if (!error.retryable && error.code !== refusal) core.report(error, { peer })
    }
    core.spawn(
      this.connect(peer)
        .catch(failed)
        .then(() => this.review()),
    )
  }

  async #part(link: Link): Promise<void> {
    link.parting = true
    this.#retries.set(link.peer, { failures: 1, after: performance.now() + REDIAL_MS.afterParting })
    await this.#parts.exchange.request(link.peer, 'bye', { stopping: false }).catch(() => {})
    for (let open = link.connection; open; open = link.connection)
      open.abort(new Error('This node has enough neighbours.'))
  }
}
