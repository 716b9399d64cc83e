// The members from which one transfer draws, and what it knows of each.
import type { EventLoopUtilization } from 'node:perf_hooks'
import type { Board } from './board.js'
import type { Exchange } from './exchange.js'

/** Requests in flight start few, so that a slow source holds little up, and grow as it delivers. */
const SLOTS = { first: 2, most: 6 }
/** On a slower link, and with time to spare, compressing a whole copy wins more than it costs. */
const COMPRESS_BELOW_BYTES_PER_S = 80e6
const BUSY_LOOP = 0.6

export class Source {
  readonly peer: string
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
    const waiting = performance.eventLoopUtilization(window.loop).utilization < BUSY_LOOP
    this.compress = waiting && window.bytes / seconds < COMPRESS_BELOW_BYTES_PER_S
    this.#window = { since: performance.now(), bytes: 0, loop: performance.eventLoopUtilization() }
  }
}

/** Whether the first step toward a member that is no neighbour will bring the pieces by itself, by following the model. */
export function hasFollowerBetween(board: Board, exchange: Exchange, peer: string, model: string): boolean {
  const hop = exchange.nextHop(peer)
  return hop !== undefined && board.follows(hop.peer, model)
}
