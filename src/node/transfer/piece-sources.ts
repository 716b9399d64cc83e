// The members from which one transfer draws, and what it knows of each.
import type { Noticeboard } from '../members/noticeboard.js'
import type { Links } from '../mesh/links.js'
import type { Requests } from '../mesh/requests.js'
import type { Env } from '../runtime/env.js'
import { type SourceState, STILL_MS } from './schedule.js'
import { ARCHIVE } from './suppliers.js'

/**
 * Requests in flight start few, so that a slow source holds little up, and grow as it delivers. They grow past the
 * usual only while no queue builds up, which is so on a link that is both fast and long.
 */
const SLOTS = { first: 2, usual: 6, most: 64 }
/** Enough are kept in flight for a piece to take so many times as long as the quickest. */
const QUEUED = 2
const POLL_MS = { first: 15, most: 250 }
/** Members that are no neighbours cost those in between too. */
const FAR_SOURCES = 2
/** How long a neighbour that another has outrun is asked last, by any transfer. */
const OUTRUN_MS = 60_000
/**
 * Of the members that want the same, the one with the least id reads the archive, and the others take it from that one.
 * Each turns to the archive itself once its transfer has stood still, and the later the more come before it.
 */
const ARCHIVE_TURN_MS = { step: 2000, most: 10_000 }

export interface Supply {
  model: string
  /** The members that should have all the pieces. */
  suppliers(): string[]
  /** Whose upload to spare, by taking from others what it has handed out already. */
  author?: string
  /** Set when no neighbour is expected to come by the pieces. */
  direct?: boolean
}

export interface SourcesNeeds {
  env: Env
  peer: string
  noticeboard: Noticeboard
  links: Links
  requests: Requests
}

export class Source implements SourceState {
  readonly peer: string
  /** Its head says that it should have all the pieces. */
  supplies = false
  /** Wanted pieces that it has said it has, or has not. */
  readonly offers = new Set<string>()
  readonly lacks = new Set<string>()
  fetching = false
  dropped = false
  inFlight = 0
  slots = SLOTS.first
  restsUntil = -Infinity
  polling = false
  polledAt = -Infinity
  /** Polls in a row that brought nothing new. */
  idlePolls = 0
  #quickestMs = Infinity

  constructor(peer: string) {
    this.peer = peer
  }

  has(hash: string): boolean {
    return this.offers.has(hash) || (this.supplies && !this.lacks.has(hash))
  }

  get pollsAt(): number {
    return this.polledAt + Math.min(POLL_MS.most, POLL_MS.first * 1.5 ** this.idlePolls)
  }

  /** `among` is how many were in flight when it was asked for. Judging by `slots`, which has moved since, overshoots. */
  delivered(tookMs: number, among: number): void {
    this.#quickestMs = Math.min(this.#quickestMs, tookMs)
    const hasRoom = this.slots * tookMs < QUEUED * among * this.#quickestMs
    if (this.slots < SLOTS.usual || hasRoom) this.slots = Math.min(SLOTS.most, this.slots + 1)
    else this.slots = Math.max(SLOTS.usual, this.slots - 1)
  }
}

/** It is asked only for what no member has, and is never polled. */
class ArchiveSource extends Source {
  override supplies = true
  override polledAt = Infinity
  members: readonly Source[] = []

  override has(hash: string): boolean {
    return super.has(hash) && !this.members.some((member) => member.has(hash))
  }
}

export class Sources {
  readonly #needs: SourcesNeeds
  readonly #supply: Supply
  readonly #archive = new ArchiveSource(ARCHIVE)
  readonly #known = new Map<string, Source>([[ARCHIVE, this.#archive]])
  /** The longest that the transfer has stood still. */
  #stillMs = 0

  constructor(needs: SourcesNeeds, supply: Supply) {
    this.#needs = needs
    this.#supply = supply
  }

  /**
   * Those to draw from now, in the order to ask them, and whether others are in reserve. Until the transfer has stood
   * still, a far member is used only when the first step toward it will not bring the pieces by itself.
   */
  choose(stillMs: number): { sources: Source[]; hasReserve: boolean } {
    const { env, noticeboard, links, requests } = this.#needs
    const { model, author, direct } = this.#supply
    const suppliers = new Set(this.#supply.suppliers())
    const hasArchive = suppliers.delete(ARCHIVE) && !this.#archive.dropped
    this.#stillMs = Math.max(this.#stillMs, stillMs)
    const reachesOut = direct || this.#stillMs > STILL_MS.reachOut
    const usable = (peers: string[]): Source[] =>
      peers.map((peer) => this.#source(peer, suppliers.has(peer))).filter(({ dropped }) => !dropped)
    const near = usable(links.all().map(({ peer }) => peer)).filter(
      ({ peer, supplies }) => supplies || (!direct && noticeboard.follows(peer, model)),
    )
    const far = usable([...suppliers]).filter(({ peer }) => !links.has(peer) && requests.nextHop(peer))
    const nearSupplier = near.some(({ supplies }) => supplies)
    const reached = far
      .filter(
        ({ peer }) => reachesOut || (!nearSupplier && !noticeboard.follows(requests.nextHop(peer)?.peer ?? '', model)),
      )
      // One that has reclaimed what is wanted makes way for the next.
      .sort((a, b) => a.lacks.size - b.lacks.size)
    const wasOutrun = (peer: string): boolean => env.now() - (links.get(peer)?.outrunAt ?? -Infinity) < OUTRUN_MS
    const rank = ({ peer }: Source): number => (wasOutrun(peer) ? 2 : Number(peer === author))
    const sources = [...near, ...reached.slice(0, FAR_SOURCES)].sort((a, b) => rank(a) - rank(b))
    const hasFarReserve = far.length > reached.length
    this.#archive.members = sources
    if (hasArchive && !hasFarReserve && this.#stillMs >= this.#archiveTurnMs())
      return { sources: [...sources, this.#archive], hasReserve: false }
    return { sources, hasReserve: hasFarReserve || hasArchive }
  }

  /** Whether a member that should have had the piece has said that it has not. */
  isGone(hash: string): boolean {
    return [...this.#known.values()].some(({ supplies, lacks }) => supplies && lacks.has(hash))
  }

  /** Another has delivered a piece that this one was asked for first. */
  outrun(source: Source): void {
    source.slots = 1
    const link = this.#needs.links.get(source.peer)
    if (link) link.outrunAt = this.#needs.env.now()
  }

  /** Asks which of these it has, and says whether any. It never rejects. */
  async poll(source: Source, hashes: string[]): Promise<boolean> {
    source.polling = true
    try {
      const { held, fetching } = await this.#needs.requests.ask(source.peer, 'holds', {
        model: this.#supply.model,
        hashes,
      })
      const found = hashes.filter((_, index) => held[index] === '1')
      for (const hash of found) source.offers.add(hash)
      source.fetching = fetching
      source.idlePolls = found.length > 0 ? 0 : source.idlePolls + 1
    } catch {
      source.fetching = false
      source.idlePolls += 4
    }
    source.polling = false
    source.polledAt = this.#needs.env.now()
    return source.idlePolls === 0
  }

  #archiveTurnMs(): number {
    const { peer: own, noticeboard } = this.#needs
    const before = noticeboard.followers(this.#supply.model).filter(({ peer }) => peer < own).length
    return Math.min(ARCHIVE_TURN_MS.most, ARCHIVE_TURN_MS.step * Math.log2(1 + before))
  }

  #source(peer: string, supplies: boolean): Source {
    const source = this.#known.get(peer) ?? new Source(peer)
    source.supplies = supplies
    this.#known.set(peer, source)
    return source
  }
}
