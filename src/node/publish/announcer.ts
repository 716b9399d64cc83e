import { setTimeout as delay } from 'node:timers/promises'
import type { Position } from '../../history/records/member-records.js'
import { beats, refOf, sizeOf, type VersionRecord } from '../../history/records/model-records.js'
import type { Link } from '../mesh/link.js'
import type { Request } from '../mesh/messages.js'
import type { Network } from '../network.js'
import type { Replica } from '../replica/replica.js'

/** A delta this small rides along with its announcement, which saves a round trip. */
const INLINE_BYTES = 16 * 1024
/** Changed elements that take a millisecond or more to scatter. */
const SLOW_TO_APPLY = 200_000

/** Tells neighbours where this node stands with a model, as soon as that changes. It doubles as the ack. */
export class Announcer {
  readonly #network: Network
  readonly #replica: Replica
  readonly #position: () => Position
  /** The links with an announcement in flight, and whether another must follow. */
  readonly #sending = new Map<Link, { again: boolean }>()
  readonly #told = new WeakMap<Link, string>()
  #scheduled = false

  constructor(network: Network, replica: Replica, position: () => Position) {
    this.#network = network
    this.#replica = replica
    this.#position = position
  }

  /** Changes within one run of promises go out together, and in one write with the reply that led to them. */
  soon(): void {
    if (this.#scheduled) return
    this.#scheduled = true
    process.nextTick(() => {
      this.#scheduled = false
      this.#now()
    })
  }

  /** An author lets word of a large change go out before it applies that, so that others fetch meanwhile. */
  async stored({ author, delta }: VersionRecord): Promise<void> {
    if (author !== this.#network.core.peer) return this.soon()
    this.#now()
    if ((delta?.changed ?? 0) > SLOW_TO_APPLY) await delay(1)
  }

  #now(): void {
    const { core, exchange, presence } = this.#network
    if (core.signal.aborted) return
    for (const link of exchange.links.values()) this.tell(link)
    presence.changed()
  }

  tell(link: Link): void {
    const sending = this.#sending.get(link)
    if (sending) sending.again = true
    else this.#network.core.spawn(this.#send(link))
  }

  async #send(link: Link): Promise<void> {
    const state = { again: true }
    this.#sending.set(link, state)
    try {
      while (state.again) {
        state.again = false
        const first = this.#position()
        if (this.#told.get(link) === JSON.stringify(first) || (!first.head && !first.problem)) continue
        const { tail, ...attached } = await this.#attachments(link)
        // The author has usually applied the version by now, and saying so here saves a second announcement.
        const latest = this.#position()
        const isSameHead = latest.head?.id === first.head?.id
        const position = isSameHead ? latest : first
        const counter = this.#network.presence.nextCounter()
        await this.#network.exchange.request(link.peer, 'head', { counter, position, ...attached }, tail)
        this.#told.set(link, JSON.stringify(position))
      }
    } catch {
      // The next report tells it the same.
    } finally {
      this.#sending.delete(link)
    }
  }

  /** Only the author sends more than was asked for, so that nothing arrives twice. */
  async #attachments(link: Link): Promise<Pick<Request<'head'>, 'version' | 'pieces'> & { tail?: Uint8Array[] }> {
    const { core, board } = this.#network
    const { model, history } = this.#replica
    const version = history.head
    const theirs = board.members.get(link.peer)?.positions.get(model)?.position.head
    if (version?.author !== core.peer || !board.follows(link.peer, model) || !beats(refOf(version), theirs)) return {}
    if (theirs?.id !== version.parent || sizeOf(version.pieces) > INLINE_BYTES) return { version }
    const tail = await Promise.all(version.pieces.map(({ hash }) => core.store.pieces.get(hash)))
    return tail.every((bytes) => bytes !== undefined) ? { version, pieces: version.pieces, tail } : { version }
  }
}
