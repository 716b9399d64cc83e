import { raceSignal } from 'race-signal'
import { toWeightSyncError, WeightSyncError } from '../../errors.js'
import type { PieceReader } from '../../history/content/payload.js'
import type { PieceRef } from '../../history/records/model-records.js'
import { bare, isList } from '../../history/records/piece-list.js'
import { isPiece, type PieceStore } from '../../history/store/piece-store.js'
import type { Reservation } from '../../history/store/reservation.js'
import { release, share } from '../../weights/memory/buffers.js'
import type { MemoryPool } from '../../weights/memory/ledger.js'
import type { Workers } from '../../weights/patch/jobs.js'
import { decompressed, digestOf } from '../../weights/patch/whole-jobs.js'
import type { Neighbours } from '../mesh/neighbours.js'
import { type Source, Sources, type SourcesNeeds, type Supply } from './piece-sources.js'
import { type PieceState, STILL_MS, schedule, WINDOW } from './schedule.js'
import { ARCHIVE, type Suppliers } from './suppliers.js'

/** Below this, sparing the author is not worth a round trip. */
const SHARE_FROM_BYTES = 256 * 1024
const TICK_MS = { least: 15, most: 100 }
const REST_MS = 50

export interface TransferPlan extends Supply {
  /** In the order in which they will be read. */
  pieces: readonly PieceRef[]
  /** Pieces that came unasked, not yet checked. */
  given?: ReadonlyMap<string, Uint8Array>
  /** Pieces of a whole copy, which are asked for compressed. That costs about what sending the difference would. */
  raw?: Pick<ReadonlySet<string>, 'has'>
  /** What an earlier transfer has fetched toward the same version. */
  fetchedBytes?: number
  /** Counts what is in the store, and would survive a restart. */
  onBytes?: (done: number, total: number) => void
}

export interface TransferNeeds extends SourcesNeeds {
  workers: Workers
  pieces: PieceStore
  inTransit: MemoryPool
  suppliers: Suppliers
  neighbours: Pick<Neighbours, 'isDialling'>
}

interface Wanted extends PieceState {
  state: 'waiting' | 'asked' | 'arrived'
  asking: Source[]
  askedAt: number
  elsewhere: boolean
  arrival: PromiseWithResolvers<Uint8Array>
  storing: PromiseWithResolvers<void>
}

/** Fetches pieces into the store, from every member that has some, and hands each on as soon as it is verified. */
export class Transfer {
  readonly model: string
  readonly #needs: TransferNeeds
  readonly #plan: TransferPlan
  readonly #reservation: Reservation
  readonly #signal: AbortSignal
  readonly #wanted = new Map<string, Wanted>()
  readonly #failed = new Map<string, WeightSyncError>()
  /** Plans speak of a listed piece by its list. */
  readonly #listOf = new Map<string, string>()
  readonly #claims: (() => void)[] = []
  readonly #sources: Sources
  readonly #writes = new Set<Promise<void>>()
  #cancelTick: (() => void) | undefined
  #uncounted: number
  #total = 0
  #done = 0
  #progressAt: number
  /** Times in a row that only pressing the author has moved things on. */
  #insisted = 0
  #usualMs: number | undefined
  #closed = false

  constructor(needs: TransferNeeds, plan: TransferPlan, reservation: Reservation, signal: AbortSignal) {
    this.model = plan.model
    this.#needs = needs
    this.#plan = plan
    this.#reservation = reservation
    this.#signal = signal
    this.#uncounted = plan.fetchedBytes ?? 0
    this.#sources = new Sources(needs, plan)
    this.#progressAt = needs.env.now()
  }

  get isFetching(): boolean {
    return this.#wanted.size > 0
  }

  /** The bytes that have come over the wire since the last call. */
  takeCount(): number {
    const bytes = this.#uncounted
    this.#uncounted = 0
    return bytes
  }

  /** Reserves the space, or refuses, before any of them is fetched. By default they are the plan's. */
  async fetch(named = this.#plan.pieces): Promise<void> {
    const { given } = this.#plan
    const pieces = named.some(isList) ? await this.expand(named) : named
    await this.#reservation.expect(pieces)
    for (const piece of pieces) {
      if (this.#needs.pieces.has(piece.hash) || this.#wanted.has(piece.hash)) continue
      const wanted = this.#want(piece)
      const bytes = given?.get(piece.hash)
      if (bytes?.length === piece.size && isPiece(bytes, piece.hash)) void this.#accept(wanted, bytes, bytes.length)
    }
    this.#pump()
  }

  /** Fetches only the lists among these. They are known, and their pieces claimed, until the transfer ends. */
  async expand(named: readonly PieceRef[]): Promise<readonly PieceRef[]> {
    const { pieces } = this.#needs
    const lists = named.filter(isList)
    this.#claims.push(pieces.claim(lists))
    await this.fetch(lists.map(bare))
    for (const list of lists) {
      const bytes = await this.read(bare(list))
      pieces.learnList(list, bytes)
      release(bytes)
      for (const { hash } of pieces.expand([list])) this.#listOf.set(hash, list.hash)
    }
    return pieces.expand(named)
  }

  readonly read: PieceReader = async (piece) => {
    const failure = this.#failed.get(piece.hash)
    if (failure) throw failure
    const stored = this.#wanted.has(piece.hash) ? undefined : await this.#needs.pieces.get(piece.hash)
    if (stored) return stored
    const wanted = this.#wanted.get(piece.hash) ?? this.#want(piece)
    this.#pump()
    return raceSignal(wanted.arrival.promise.then(share), this.#signal)
  }

  /** Resolves once these are all in the store. */
  async stored(pieces: readonly PieceRef[]): Promise<void> {
    for (const { hash } of this.#needs.pieces.expand(pieces)) {
      const wanted = this.#wanted.get(hash)
      if (wanted) await raceSignal(wanted.storing.promise, this.#signal)
      if (this.#failed.has(hash)) throw this.#failed.get(hash)
    }
  }

  async close(): Promise<void> {
    this.#closed = true
    this.#cancelTick?.()
    if (this.isFetching) this.#failUnarrived(new WeightSyncError('aborted', 'The transfer has ended.'))
    await Promise.all(this.#writes)
    for (const letGo of this.#claims.splice(0)) letGo()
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
    if (this.#wanted.size === 0) this.#progressAt = this.#needs.env.now()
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

  #failUnarrived(error: WeightSyncError): void {
    for (const wanted of this.#wanted.values()) if (wanted.state !== 'arrived') this.#fail(wanted, error)
  }

  #accept(wanted: Wanted, bytes: Uint8Array, wireBytes: number): Promise<void> {
    wanted.state = 'arrived'
    wanted.arrival.resolve(share(bytes))
    this.#uncounted += wireBytes
    this.#progressAt = this.#needs.env.now()
    const stored = (): void => {
      this.#wanted.delete(wanted.piece.hash)
      wanted.storing.resolve()
      this.#done += bytes.length
      this.#plan.onBytes?.(this.#done, this.#total)
    }
    const failed = (cause: unknown): void => {
      this.#fail(wanted, toWeightSyncError(cause))
      this.#failUnarrived(toWeightSyncError(cause))
    }
    const write: Promise<void> = this.#reservation
      .put(wanted.piece.hash, bytes)
      .then(stored, failed)
      .finally(() => {
        this.#writes.delete(write)
        release(bytes)
      })
    this.#writes.add(write)
    return write
  }

  #pump(): void {
    this.#cancelTick?.()
    if (this.#closed || this.#signal.aborted) return
    const { env, inTransit, neighbours } = this.#needs
    const waiting: Wanted[] = []
    const asked: Wanted[] = []
    for (const wanted of this.#wanted.values()) {
      if (wanted.state === 'asked') asked.push(wanted)
      if (wanted.state === 'waiting' && waiting.push(wanted) === WINDOW) break
    }
    if (waiting.length + asked.length === 0) return
    const now = env.now()
    const stillMs = now - this.#progressAt
    const writes = this.#writes.size
    const tick = waiting.length === 0 ? TICK_MS.most : Math.min(TICK_MS.most, Math.max(TICK_MS.least, stillMs / 4))
    this.#cancelTick = env.after(tick, () => this.#pump())
    const { sources, hasReserve } = this.#sources.choose(writes + asked.length === 0 ? stillMs : 0)
    const hasOthers = sources.filter(({ peer }) => peer !== ARCHIVE).length > 1 || neighbours.isDialling
    const mayShare = this.#total >= SHARE_FROM_BYTES && this.#insisted < 2 && hasOthers
    const { asks, polls, lost, insists } = schedule({
      ...{ now, waiting, asked, writes, sources, hasReserve, stillMs },
      // With nothing to wait for, a piece that does not fit is asked for, and so refused with the reason.
      freeBytes: inTransit.isInUse ? inTransit.free : Math.max(inTransit.free, waiting[0]?.piece.size ?? 0),
      spared: mayShare ? this.#plan.author : undefined,
      usualMs: this.#usualMs,
      random: env.random,
    })
    if (insists) this.#insisted++
    for (const { source, wanted, patient } of asks) this.#begin(source, wanted, patient)
    for (const { source, hashes } of polls) void this.#sources.poll(source, hashes).then((any) => any && this.#pump())
    for (const wanted of lost) this.#fail(wanted, this.#lossOf(wanted.piece))
  }

  #lossOf({ hash }: PieceRef): WeightSyncError {
    const gone = this.#sources.isGone(hash)
    const message = `${gone ? 'Members have reclaimed' : 'No member that is online can supply'} piece ${hash.slice(0, 12)}.`
    return new WeightSyncError(gone ? 'gone' : 'unavailable', message, {
      details: { hash: this.#listOf.get(hash) ?? hash },
    })
  }

  #begin(source: Source, wanted: Wanted, patient: boolean): void {
    const { hash, size } = wanted.piece
    try {
      const giveBack = this.#needs.inTransit.take(size, `Receiving piece ${hash.slice(0, 12)}`)
      void this.#ask(source, wanted, patient).then(() => {
        giveBack()
        this.#pump()
      })
    } catch (error) {
      this.#failUnarrived(toWeightSyncError(error))
    }
  }

  /** Resolves once the piece is stored, or did not come. It never rejects. */
  async #ask(source: Source, wanted: Wanted, patient: boolean): Promise<void> {
    const { env, workers, suppliers } = this.#needs
    const { hash, size } = wanted.piece
    const compress = this.#plan.raw?.has(this.#listOf.get(hash) ?? hash) ?? false
    const askedAt = env.now()
    let storing: Promise<void> | undefined
    if (wanted.asking.push(source) === 1) Object.assign(wanted, { state: 'asked', askedAt })
    const among = ++source.inFlight
    try {
      const { body, tail } = await suppliers.askForPiece(source.peer, this.model, { hash, size, patient, compress })
      if (body.answer === 'gone') {
        source.offers.delete(hash)
        source.lacks.add(hash)
      } else if (body.answer === 'elsewhere') wanted.elsewhere = true
      else if (body.answer === 'busy') this.#rest(source)
      else {
        const [bytes, digest] =
          body.answer === 'raw' ? [tail, await digestOf(workers, tail)] : await decompressed(workers, tail, size)
        if (bytes.length !== size || digest !== hash)
          throw new WeightSyncError('bad_hash', `It sent a piece that does not match its hash, ${hash.slice(0, 12)}.`)
        if (wanted.state === 'asked' && this.#wanted.get(hash) === wanted) {
          this.#credit(source, wanted, env.now() - askedAt, among)
          storing = this.#accept(wanted, bytes, tail.length)
        }
        if (bytes !== tail) release(bytes)
        release(tail)
      }
    } catch (error) {
      if (!source.dropped && !this.#signal.aborted) suppliers.blame(source.peer, this.model, error)
      if (!source.dropped) this.#progressAt = env.now()
      source.dropped = true
    }
    wanted.asking = wanted.asking.filter((other) => other !== source)
    if (wanted.state === 'asked' && wanted.asking.length === 0) wanted.state = 'waiting'
    source.inFlight--
    if (!storing) return
    this.#pump()
    await storing
  }

  /** It is alive and sending to others, which is no progress here. */
  #rest(source: Source): void {
    const now = this.#needs.env.now()
    source.restsUntil = now + REST_MS
    if (now - this.#progressAt < STILL_MS.whileBusy) return
    throw new WeightSyncError(
      'busy',
      `It has been busy for ${STILL_MS.whileBusy / 1000} s. Raise its --max-uploads or --max-upload-rate.`,
    )
  }

  #credit(source: Source, wanted: Wanted, tookMs: number, among: number): void {
    this.#usualMs = 0.8 * (this.#usualMs ?? tookMs) + 0.2 * tookMs
    source.delivered(tookMs, among)
    if (wanted.asking[0] !== source) this.#sources.outrun(wanted.asking[0])
    if (source.peer !== this.#plan.author) this.#insisted = 0
  }
}
