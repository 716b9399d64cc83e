import { toWeightSyncError, WeightSyncError } from '../../errors.js'
import type { PieceReader } from '../../history/content/payload.js'
import type { PieceRef } from '../../history/records/model-records.js'
import { isPiece } from '../../history/store/piece-store.js'
import type { Reservation } from '../../history/store/reservation.js'
import { release, share } from '../../weights/buffers.js'
import { decompressPiece } from '../../weights/link-codec.js'
import type { Network } from '../network.js'
import { raceSignal } from '../runtime/waiting.js'
import { type Source, Sources, type Supply } from './piece-sources.js'

/** Pieces are drawn at random from the next so many, so that neighbours get different ones and can trade. */
const WINDOW = 128
const MAX_IN_FLIGHT = 24
/** With this many pieces waiting for the disk, no more are asked for: a crash would lose them all. */
const MAX_WRITES = 4
/** Below this, sparing the author is not worth a round trip. */
const SHARE_FROM_BYTES = 256 * 1024
const TICK_MS = { least: 15, most: 100 }
/** How long a transfer may stand still before it presses the author, turns to far members, and gives up. */
const STILL_MS = { insist: 1500, reachOut: 4000, giveUp: 15_000 }
/** A piece that takes so many times the usual is asked of a second source too, so a slow one holds nothing up. */
const OVERDUE = { times: 8, leastMs: 3000, firstMs: 15_000 }

export interface TransferPlan extends Supply {
  /** In the order in which they will be read. */
  pieces: readonly PieceRef[]
  /** Pieces of a whole copy, which a slow link may compress. */
  raw?: ReadonlySet<string>
  /** Counts what is in the store, and would survive a restart. */
  onBytes?: (done: number, total: number) => void
}

interface Wanted {
  piece: PieceRef
  state: 'waiting' | 'asked' | 'arrived'
  /** Who is being asked for it, and since when. */
  asking: Source[]
  askedAt: number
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
  readonly #sources: Sources
  readonly #writes = new Set<Promise<void>>()
  #timer: NodeJS.Timeout | undefined
  #total = 0
  #done = 0
  #progressAt = performance.now()
  /** Times in a row that only pressing the author has moved things on. */
  #insisted = 0
  /** A running mean of the time from asking for a piece to having it. */
  #usualMs: number | undefined
  #reachesOut: boolean
  #closed = false

  constructor(network: Network, plan: TransferPlan, reservation: Reservation, signal: AbortSignal) {
    this.#network = network
    this.#plan = plan
    this.#reservation = reservation
    this.#signal = signal
    this.#sources = new Sources(network, plan)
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
    return raceSignal(wanted.arrival.promise.then(share), this.#signal)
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
      asking: [],
      askedAt: 0,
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
    wanted.arrival.resolve(share(bytes))
    this.fetchedBytes += wireBytes
    this.#progressAt = performance.now()
    const write: Promise<void> = this.#reservation
      .put(wanted.piece.hash, bytes)
      .then(
        () => {
          this.#wanted.delete(wanted.piece.hash)
          wanted.storing.resolve()
          this.#done += bytes.length
          this.#plan.onBytes?.(this.#done, this.#total)
        },
        (error: unknown) => {
          for (const other of this.#wanted.values())
            if (other === wanted || other.state !== 'arrived') this.#fail(other, toWeightSyncError(error))
        },
      )
      .finally(() => {
        this.#writes.delete(write)
        release(bytes)
      })
    this.#writes.add(write)
    return write
  }

  #pump(): void {
    clearTimeout(this.#timer)
    if (this.#closed || this.#signal.aborted) return
    const { fetching, neighbours } = this.#network
    const window: Wanted[] = []
    const asked: Wanted[] = []
    for (const wanted of this.#wanted.values()) {
      if (wanted.state === 'asked') asked.push(wanted)
      if (wanted.state === 'waiting' && window.push(wanted) === WINDOW) break
    }
    if (this.#wanted.size === 0) fetching.delete(this)
    else fetching.set(this, this.#plan.model)
    if (window.length + asked.length === 0) return

    const now = performance.now()
    const still = now - this.#progressAt
    let busy = this.#writes.size + asked.length
    const tick = window.length === 0 ? TICK_MS.most : Math.min(TICK_MS.most, Math.max(TICK_MS.least, still / 4))
    this.#timer = setTimeout(() => this.#pump(), tick)
    this.#reachesOut ||= still > STILL_MS.reachOut && busy === 0
    const { sources, hasReserve } = this.#sources.choose(this.#reachesOut)
    const mayShare =
      this.#total >= SHARE_FROM_BYTES && this.#insisted < 2 && (sources.length > 1 || neighbours.isDialling)
    const insists = mayShare && busy === 0 && still > STILL_MS.insist
    if (insists) this.#insisted++
    const overdue = this.#hedge(asked, sources, now)
    for (const source of sources) {
      if (now < source.restsUntil || this.#writes.size >= MAX_WRITES) continue
      const patient = mayShare && !insists && source.peer === this.#plan.author
      busy += this.#assign(source, window, patient ? sources : undefined, MAX_IN_FLIGHT - busy)
    }

    const waiting = window.filter(({ state }) => state === 'waiting')
    for (const source of sources) {
      if (now < source.pollsAt || source.polling || source.inFlight > 0) continue
      const unknown = [...overdue, ...waiting].map(({ piece }) => piece.hash).filter((hash) => !source.has(hash))
      if (unknown.length > 0)
        void this.#sources.poll(source, unknown.slice(0, WINDOW)).then((any) => any && this.#pump())
    }

    // A piece is given up when nobody can have it, or when those who might have gone quiet.
    const hopeful = hasReserve || sources.some((each) => each.fetching || each.polling || each.polledAt === -Infinity)
    if (busy === 0 && still >= STILL_MS.giveUp) this.#giveUp(waiting)
    else if (!hopeful) this.#giveUp(waiting.filter(({ piece }) => !sources.some((source) => source.has(piece.hash))))
  }

  /** Fills the source's slots, and says how many. Given its `rivals`, it asks patiently, first for what they lack. */
  #assign(source: Source, window: Wanted[], rivals: Source[] | undefined, limit: number): number {
    const room = Math.min(limit, source.slots - source.inFlight)
    if (room <= 0) return 0
    const patient = rivals !== undefined
    const held = window.filter(
      ({ state, piece, elsewhere }) => state === 'waiting' && source.has(piece.hash) && !(patient && elsewhere),
    )
    const rare = rivals
      ? held.filter(({ piece }) => !rivals.some((each) => each !== source && each.has(piece.hash)))
      : []
    const choices = rare.length > 0 ? rare : held
    const count = Math.min(room, choices.length)
    for (let left = count; left > 0; left--) {
      const [wanted] = choices.splice(patient ? Math.floor(Math.random() * choices.length) : 0, 1)
      void this.#ask(source, wanted, patient)
    }
    return count
  }

  /** Returns the overdue pieces, after asking an idle source for one of them, if no such request is under way. */
  #hedge(asked: Wanted[], sources: Source[], now: number): Wanted[] {
    const patience = this.#usualMs ? Math.max(OVERDUE.leastMs, OVERDUE.times * this.#usualMs) : OVERDUE.firstMs
    const overdue = asked.filter(({ askedAt }) => now - askedAt > patience)
    if (asked.some(({ asking }) => asking.length > 1)) return overdue
    for (const wanted of overdue) {
      const idle = sources.find((each) => each.inFlight === 0 && now >= each.restsUntil && each.has(wanted.piece.hash))
      if (!idle) continue
      void this.#ask(idle, wanted, false)
      break
    }
    return overdue
  }

  #giveUp(lost: Wanted[]): void {
    for (const wanted of lost) {
      const { hash } = wanted.piece
      const gone = this.#sources.isGone(hash)
      const message = `${gone ? 'Members have reclaimed' : 'No member that is online can supply'} piece ${hash.slice(0, 12)}.`
      this.#fail(wanted, new WeightSyncError(gone ? 'gone' : 'unavailable', message, { details: { hash } }))
    }
  }

  async #ask(source: Source, wanted: Wanted, patient: boolean): Promise<void> {
    const { hash, size } = wanted.piece
    const compress = source.compress && (this.#plan.raw?.has(hash) ?? false)
    const askedAt = performance.now()
    if (wanted.asking.push(source) === 1) Object.assign(wanted, { state: 'asked', askedAt })
    source.asked()
    try {
      const { body, tail } = await this.#network.exchange.request(source.peer, 'piece', { hash, patient, compress })
      if (body.answer === 'raw' || body.answer === 'compressed') {
        const bytes = body.answer === 'raw' ? tail : decompressPiece(tail, size)
        if (bytes.length !== size || !isPiece(bytes, hash)) {
          throw new WeightSyncError('bad_hash', `It sent a piece that does not match its hash, ${hash.slice(0, 12)}.`)
        }
        if (wanted.state === 'asked' && this.#wanted.get(hash) === wanted) {
          const took = performance.now() - askedAt
          this.#usualMs = 0.8 * (this.#usualMs ?? took) + 0.2 * took
          source.delivered(tail.length)
          if (wanted.asking[0] !== source) this.#sources.outrun(wanted.asking[0])
          if (source.peer !== this.#plan.author) this.#insisted = 0
          void this.#accept(wanted, bytes, tail.length).then(() => this.#pump())
        }
        if (bytes !== tail) release(bytes)
        release(tail)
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
      if (!source.dropped && !this.#signal.aborted) this.#network.blame(source.peer, this.#plan.model, error)
      source.dropped = true
      this.#progressAt = performance.now()
    }
    wanted.asking = wanted.asking.filter((other) => other !== source)
    if (wanted.state === 'asked' && wanted.asking.length === 0) wanted.state = 'waiting'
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
