import { toWeightSyncError, WeightSyncError } from '../errors.js'
import type { PieceRef } from '../history/model-records.js'
import type { PieceReader } from '../history/payload.js'
import { isPiece } from '../history/piece-store.js'
import type { Reservation } from '../history/reservation.js'
import { decompressPiece } from '../weights/link-codec.js'
import type { Network } from './network.js'
import { hasFollowerBetween, Source } from './sources.js'
import { raceSignal } from './waiting.js'

/** Pieces are drawn at random from the next so many, so that neighbours get different ones and can trade. */
const WINDOW = 128
const MAX_IN_FLIGHT = 24
/** Below this, sparing the author is not worth a round trip. */
const SHARE_FROM_BYTES = 256 * 1024
const TICK_MS = 15
/** How long a transfer may stand still before it presses the author, turns to far members, and gives up. */
const STILL_MS = { insist: 1500, reachOut: 4000, giveUp: 15_000 }

export interface TransferPlan {
  model: string
  /** In the order in which they will be read. */
  pieces: readonly PieceRef[]
  /** The members that should have them all. */
  suppliers(): string[]
  /** Whose upload to spare, by taking from others what it has handed out already. */
  author?: string
  /** Pieces of a whole copy, which a slow link may compress. */
  raw?: ReadonlySet<string>
  /** Set when no neighbour is expected to come by the pieces. */
  direct?: boolean
  onBytes?: (done: number, total: number) => void
}

interface Wanted {
  piece: PieceRef
  state: 'waiting' | 'asked' | 'arrived'
  /** The author has said that another member has it. */
  elsewhere: boolean
  arrival: PromiseWithResolvers<Uint8Array>
  storing: PromiseWithResolvers<void>
}

/** Fetches pieces into the store, from every member that has some, and hands each on as soon as it is verified. */
export class Transfer {
  fetchedBytes = 0
  readonly #network: Network
  readonly #plan: TransferPlan
  readonly #reservation: Reservation
  readonly #signal: AbortSignal
  readonly #wanted = new Map<string, Wanted>()
  readonly #failed = new Map<string, WeightSyncError>()
  readonly #sources = new Map<string, Source>()
  readonly #writes = new Set<Promise<void>>()
  #timer: NodeJS.Timeout | undefined
  #total = 0
  #done = 0
  #progressAt = performance.now()
  /** Times in a row that only pressing the author has moved things on. */
  #insisted = 0
  #reachesOut: boolean
  #closed = false

  constructor(network: Network, plan: TransferPlan, reservation: Reservation, signal: AbortSignal) {
    this.#network = network
    this.#plan = plan
    this.#reservation = reservation
    this.#signal = signal
    this.#reachesOut = plan.direct ?? false
  }

  /** Reserves the space, or refuses, before anything is fetched. `given` are pieces that came unasked. */
  async start(given: ReadonlyMap<string, Uint8Array> = new Map()): Promise<void> {
    const { pieces } = this.#network.core.store
    await this.#reservation.expect(this.#plan.pieces)
    for (const piece of this.#plan.pieces) {
      if (pieces.has(piece.hash) || this.#wanted.has(piece.hash)) continue
      const wanted = this.#want(piece)
      const bytes = given.get(piece.hash)
      if (bytes?.length === piece.size && isPiece(bytes, piece.hash)) void this.#accept(wanted, bytes, bytes.length)
    }
    this.#pump()
  }

  readonly read: PieceReader = async (piece) => {
    const failure = this.#failed.get(piece.hash)
    if (failure) throw failure
    const stored = this.#wanted.has(piece.hash) ? undefined : await this.#network.core.store.pieces.get(piece.hash)
    if (stored) return stored
    const wanted = this.#wanted.get(piece.hash) ?? this.#want(piece)
    this.#pump()
    return raceSignal(wanted.arrival.promise, this.#signal)
  }

  /** Resolves once these are all in the store. */
  async stored(pieces: readonly PieceRef[]): Promise<void> {
    for (const { hash } of pieces) {
      const wanted = this.#wanted.get(hash)
      if (wanted) await raceSignal(wanted.storing.promise, this.#signal)
      if (this.#failed.has(hash)) throw this.#failed.get(hash)
    }
  }

  async close(): Promise<void> {
    this.#closed = true
    clearTimeout(this.#timer)
    this.#network.fetching.delete(this)
    for (const wanted of this.#wanted.values()) {
      if (wanted.state !== 'arrived') this.#fail(wanted, new WeightSyncError('aborted', 'The transfer has ended.'))
    }
    await Promise.all(this.#writes)
  }

  #want(piece: PieceRef): Wanted {
    const wanted: Wanted = {
      piece,
      state: 'waiting',
      elsewhere: false,
      arrival: Promise.withResolvers(),
      storing: Promise.withResolvers(),
    }
    wanted.arrival.promise.catch(() => {})
    if (this.#wanted.size === 0) this.#progressAt = performance.now()
    this.#wanted.set(piece.hash, wanted)
    this.#total += piece.size
    if (this.#closed) this.#fail(wanted, new WeightSyncError('aborted', 'The transfer has ended.'))
    return wanted
  }

  #fail({ piece, arrival, storing }: Wanted, error: WeightSyncError): void {
    this.#wanted.delete(piece.hash)
    this.#failed.set(piece.hash, error)
    arrival.reject(error)
    storing.resolve()
  }

  #accept(wanted: Wanted, bytes: Uint8Array, wireBytes: number): Promise<void> {
    wanted.state = 'arrived'
    wanted.arrival.resolve(bytes)
    this.fetchedBytes += wireBytes
    this.#done += bytes.length
    this.#progressAt = performance.now()
    this.#plan.onBytes?.(this.#done, this.#total)
    const write: Promise<void> = this.#reservation
      .put(wanted.piece.hash, bytes)
      .then(
        () => {
          this.#wanted.delete(wanted.piece.hash)
          wanted.storing.resolve()
        },
        (error: unknown) => {
          for (const other of this.#wanted.values())
            if (other === wanted || other.state !== 'arrived') this.#fail(other, toWeightSyncError(error))
        },
      )
      .finally(() => this.#writes.delete(write))
    this.#writes.add(write)
    return write
  }

  #source(peer: string): Source {
    const source = this.#sources.get(peer) ?? new Source(peer)
    this.#sources.set(peer, source)
    return source
  }

  #pump(): void {
    clearTimeout(this.#timer)
    if (this.#closed || this.#signal.aborted) return
    const { board, exchange, fetching, neighbours } = this.#network
    const { model, author } = this.#plan
    const window: Wanted[] = []
    let busy = this.#writes.size
    for (const wanted of this.#wanted.values()) {
      if (wanted.state === 'asked') busy++
      if (wanted.state === 'waiting' && window.push(wanted) === WINDOW) break
    }
    if (this.#wanted.size === 0) fetching.delete(this)
    else fetching.set(this, model)
    if (window.length === 0) return
    this.#timer = setTimeout(() => this.#pump(), TICK_MS)

    const now = performance.now()
    const still = now - this.#progressAt
    const suppliers = new Set(this.#plan.suppliers())
    const near = [...exchange.links.keys()].filter(
      (peer) => suppliers.has(peer) || (!this.#plan.direct && board.follows(peer, model)),
    )
    const far = [...suppliers].filter((peer) => !exchange.links.has(peer) && exchange.nextHop(peer))
    this.#reachesOut ||= still > STILL_MS.reachOut && busy === 0
    const nearSupplier = near.some((peer) => suppliers.has(peer) && !this.#source(peer).dropped)
    const reached = far.filter(
      (peer) => this.#reachesOut || (!nearSupplier && !hasFollowerBetween(board, exchange, peer, model)),
    )
    const usable = (peers: string[]): Source[] =>
      peers.map((peer) => this.#source(peer)).filter(({ dropped }) => !dropped)
    const sources = [...usable(near), ...usable(reached).slice(0, 2)].sort(
      (a, b) => Number(a.peer === author) - Number(b.peer === author),
    )
    const mayShare =
      this.#total >= SHARE_FROM_BYTES && this.#insisted < 2 && (sources.length > 1 || neighbours.isDialling)
    const insists = mayShare && busy === 0 && still > STILL_MS.insist
    if (insists) this.#insisted++
    const has = (source: Source, { piece }: Wanted): boolean =>
      source.holds.has(piece.hash) || (suppliers.has(source.peer) && !source.lacks.has(piece.hash))

    for (const source of sources) {
      const patient = mayShare && !insists && source.peer === author
      let choices = window.filter(
        (wanted) => wanted.state === 'waiting' && has(source, wanted) && !(patient && wanted.elsewhere),
      )
      if (patient) {
        const rare = choices.filter((wanted) => !sources.some((other) => other !== source && has(other, wanted)))
        if (rare.length > 0) choices = rare
      }
      while (choices.length > 0 && source.inFlight < source.slots && now >= source.restsUntil && busy < MAX_IN_FLIGHT) {
        const [wanted] = choices.splice(patient ? Math.floor(Math.random() * choices.length) : 0, 1)
        void this.#ask(source, wanted, patient)
        busy++
      }
    }
    const waiting = window.filter(({ state }) => state === 'waiting')
    for (const source of sources) {
      const isDue = now - source.polledAt > Math.min(250, TICK_MS * 1.5 ** source.idlePolls)
      const unknown = waiting.filter((wanted) => !has(source, wanted))
      if (isDue && !source.polling && source.inFlight === 0 && unknown.length > 0) void this.#poll(source, unknown)
    }

    // A piece is given up when nobody can have it, or when those who might have gone quiet.
    const hopeful =
      sources.some(({ fetching, polledAt }) => fetching || polledAt === -Infinity) ||
      usable(far).length > usable(reached).length
    for (const wanted of waiting) {
      const held = sources.some((source) => has(source, wanted))
      if ((held || hopeful) && (busy > 0 || still < STILL_MS.giveUp)) continue
      if (!held && sources.some(({ polling }) => polling) && still < STILL_MS.giveUp) continue
      const { hash } = wanted.piece
      const gone = [...suppliers].some((peer) => this.#source(peer).lacks.has(hash))
      const message = `${gone ? 'Members have reclaimed' : 'No member that is online can supply'} piece ${hash.slice(0, 12)}.`
      this.#fail(wanted, new WeightSyncError(gone ? 'gone' : 'unavailable', message, { details: { hash } }))
    }
  }

  async #poll(source: Source, unknown: Wanted[]): Promise<void> {
    const hashes = unknown.map(({ piece }) => piece.hash)
    source.polling = true
    try {
      const { held, fetching } = (
        await this.#network.exchange.request(source.peer, 'holds', { model: this.#plan.model, hashes })
      ).body
      const found = hashes.filter((_, index) => held[index] === '1')
      for (const hash of found) source.holds.add(hash)
      source.fetching = fetching
      source.idlePolls = found.length > 0 ? 0 : source.idlePolls + 1
    } catch {
      source.fetching = false
      source.idlePolls += 4
    }
    source.polling = false
    source.polledAt = performance.now()
    if (source.idlePolls === 0) this.#pump()
  }

  async #ask(source: Source, wanted: Wanted, patient: boolean): Promise<void> {
    const { hash, size } = wanted.piece
    const compress = source.compress && (this.#plan.raw?.has(hash) ?? false)
    wanted.state = 'asked'
    source.asked()
    try {
      const { body, tail } = await this.#network.exchange.request(source.peer, 'piece', { hash, patient, compress })
      if (body.answer === 'raw' || body.answer === 'compressed') {
        const bytes = body.answer === 'raw' ? tail : decompressPiece(tail, size)
        if (bytes.length !== size || !isPiece(bytes, hash)) {
          throw new WeightSyncError('bad_hash', `It sent a piece that does not match its hash, ${hash.slice(0, 12)}.`)
        }
        source.delivered(tail.length)
        if (source.peer !== this.#plan.author) this.#insisted = 0
        if (this.#wanted.get(hash) === wanted) void this.#accept(wanted, bytes, tail.length).then(() => this.#pump())
      } else if (body.answer === 'gone') {
        source.holds.delete(hash)
        source.lacks.add(hash)
      } else if (body.answer === 'elsewhere') wanted.elsewhere = true
      else {
        // It is alive, and sending to others.
        source.restsUntil = performance.now() + 50
        this.#progressAt = performance.now()
      }
    } catch (error) {
      if (!source.dropped && !this.#closed) this.#network.blame(source.peer, this.#plan.model, error)
      source.dropped = true
      this.#progressAt = performance.now()
    }
    if (wanted.state === 'asked') wanted.state = 'waiting'
    source.inFlight--
    this.#pump()
  }
}

/** Runs `work` with a transfer and its reservation, and ends both however it goes. */
export async function withTransfer<T>(
  network: Network,
  plan: TransferPlan & { purpose: string; given?: ReadonlyMap<string, Uint8Array> },
  signal: AbortSignal,
  work: (transfer: Transfer) => Promise<T>,
): Promise<T> {
  const reservation = network.core.store.reservation(plan.purpose)
  const transfer = new Transfer(network, plan, reservation, signal)
  try {
    await transfer.start(plan.given)
    return await work(transfer)
  } finally {
    await transfer.close()
    await reservation.release()
  }
}
