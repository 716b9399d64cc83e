// The members from which one transfer draws, and what it knows of each.
import type { EventLoopUtilization } from 'node:perf_hooks'
import type { Link } from '../mesh/link.js'
import type { Network } from '../network.js'

/** Requests in flight start few, so that a slow source holds little up, and grow as it delivers. */
const SLOTS = { first: 2, most: 6 }
/** On a slower link, and with time to spare, compressing a whole copy wins more than it costs. */
const COMPRESS_BELOW_BYTES_PER_S = 80e6
const BUSY_LOOP = 0.6
/** Decompressing is work too, so once it has begun only a loop with no time left stops it. */
const FULL_LOOP = 0.95
const POLL_MS = { first: 15, most: 250 }
/** Members that are no neighbours cost those in between too. */
const FAR_SOURCES = 2
/** How long a neighbour that another has outrun is asked last, by any transfer. */
const OUTRUN_MS = 60_000

const outrunAt = new WeakMap<Link, number>()

export interface Supply {
  model: string
  /** The members that should have all the pieces. */
  suppliers(): string[]
  /** Whose upload to spare, by taking from others what it has handed out already. */
  author?: string
  /** Set when no neighbour is expected to come by the pieces. */
  direct?: boolean
}

export class Source {
  readonly peer: string
  /** Its head says that it should have all the pieces. */
  supplies = false
  /** Wanted pieces that it has said it holds, or does not. */
  readonly holds = new Set<string>()
  readonly lacks = new Set<string>()
  /** It is after pieces of the same model, so it may have more soon. */
  fetching = false
  dropped = false
  inFlight = 0
  slots = SLOTS.first
  restsUntil = 0
  polling = false
  polledAt = -Infinity
  /** Polls in a row that brought nothing new. */
  idlePolls = 0
  compress = false
  #window: { since: number; bytes: number; loop: EventLoopUtilization } | undefined

  constructor(peer: string) {
    this.peer = peer
  }

  has(hash: string): boolean {
    return this.holds.has(hash) || (this.supplies && !this.lacks.has(hash))
  }

  /** When it may next be asked what it holds. */
  get pollsAt(): number {
    return this.polledAt + Math.min(POLL_MS.most, POLL_MS.first * 1.5 ** this.idlePolls)
  }

  asked(): void {
    if (this.inFlight++ === 0)
      this.#window = { since: performance.now(), bytes: 0, loop: performance.eventLoopUtilization() }
  }

  delivered(wireBytes: number): void {
    this.slots = Math.min(SLOTS.most, this.slots + 1)
    const window = this.#window
    if (!window) return
    window.bytes += wireBytes
    const seconds = (performance.now() - window.since) / 1000
    if (seconds < 0.15) return
    const waiting = performance.eventLoopUtilization(window.loop).utilization < (this.compress ? FULL_LOOP : BUSY_LOOP)
    this.compress = waiting && window.bytes / seconds < COMPRESS_BELOW_BYTES_PER_S
    this.#window = { since: performance.now(), bytes: 0, loop: performance.eventLoopUtilization() }
  }
}

export class Sources {
  readonly #network: Network
  readonly #supply: Supply
  readonly #known = new Map<string, Source>()

  constructor(network: Network, supply: Supply) {
    this.#network = network
    this.#supply = supply
  }

  /**
   * Those to draw from now, in the order to ask them, and whether far ones are held in reserve. Unless the transfer
   * `reachesOut`, a far member is used only when the first step toward it will not bring the pieces by itself.
   */
  choose(reachesOut: boolean): { sources: Source[]; hasReserve: boolean } {
    const { board, exchange } = this.#network
    const { model, author, direct } = this.#supply
    const suppliers = new Set(this.#supply.suppliers())
    const usable = (peers: Iterable<string>): Source[] =>
      [...peers].map((peer) => this.#source(peer, suppliers.has(peer))).filter(({ dropped }) => !dropped)
    const near = usable(exchange.links.keys()).filter(
      ({ peer, supplies }) => supplies || (!direct && board.follows(peer, model)),
    )
    const far = usable(suppliers).filter(({ peer }) => !exchange.links.has(peer) && exchange.nextHop(peer))
    const nearSupplier = near.some(({ supplies }) => supplies)
    const reached = far.filter(
      ({ peer }) => reachesOut || (!nearSupplier && !board.follows(exchange.nextHop(peer)?.peer ?? '', model)),
    )
    const rank = ({ peer }: Source): number => (this.#wasOutrun(peer) ? 2 : Number(peer === author))
    return {
      sources: [...near, ...reached.slice(0, FAR_SOURCES)].sort((a, b) => rank(a) - rank(b)),
      hasReserve: far.length > reached.length,
    }
  }

  /** Whether a member that should have had the piece has said that it has not. */
  isGone(hash: string): boolean {
    return [...this.#known.values()].some(({ supplies, lacks }) => supplies && lacks.has(hash))
  }

  /** Another has delivered a piece that this one was asked for first. */
  outrun(source: Source): void {
    source.slots = 1
    const link = this.#network.exchange.links.get(source.peer)
    if (link) outrunAt.set(link, performance.now())
  }

  /** Asks which of these it holds, and says whether any. It never rejects. */
  async poll(source: Source, hashes: string[]): Promise<boolean> {
    source.polling = true
    try {
      const { body } = await this.#network.exchange.request(source.peer, 'holds', { model: this.#supply.model, hashes })
      const found = hashes.filter((_, index) => body.held[index] === '1')
      for (const hash of found) source.holds.add(hash)
      source.fetching = body.fetching
      source.idlePolls = found.length > 0 ? 0 : source.idlePolls + 1
    } catch {
      source.fetching = false
      source.idlePolls += 4
    }
    source.polling = false
    source.polledAt = performance.now()
    return source.idlePolls === 0
  }

  #source(peer: string, supplies: boolean): Source {
    const source = this.#known.get(peer) ?? new Source(peer)
    source.supplies = supplies
    this.#known.set(peer, source)
    return source
  }

  #wasOutrun(peer: string): boolean {
    const link = this.#network.exchange.links.get(peer)
    return link !== undefined && performance.now() - (outrunAt.get(link) ?? -Infinity) < OUTRUN_MS
  }
}
