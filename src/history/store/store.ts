import { formatBytes, WeightSyncError } from '../../errors.js'
import { JobQueue } from '../../job-queue.js'
import type { Workers } from '../../weights/patch/jobs.js'
import { type Files, footprint, isDiskFull, sealedBytes } from '../folder/files.js'
import { type PieceRef, payloadOf, sizeOf, type VersionRecord } from '../records/model-records.js'
import { LISTING, type Listing } from '../records/piece-list.js'
import type { Demand } from './inventory.js'
import { ModelHistory } from './model-history.js'
import { PieceStore } from './piece-store.js'
import { Reclaimer } from './reclaimer.js'
import { Reservation } from './reservation.js'
import { type Inventory, type Plan, planReclaim, planTrim, spareBytes } from './retention.js'

export const MAX_RETAINED_VERSIONS = 1024
const DEFAULT_BUDGET_IN_MODELS = 6
/** Weights leave this much free, for the small files that are rewritten in passing. */
export const BOOKKEEPING_BYTES = 64 * 1024
/** The share of the budget that old version records may take. */
const LOG_SHARE = 1 / 4
/** A smaller write is simply tried: asking the file system first would cost as much, until one has failed. */
const CHECK_DISK_FROM = 2 ** 20
/** Taking stock of a store with many pieces is slow, so it is done once for each such share of the budget. */
const STRIDE = { share: 1 / 32, fromPieces: 1000 }

export interface StoreOptions {
  /** A hard limit. Without one, the budget follows the models' size, and yields when what must be kept exceeds it. */
  maxBytes?: number
  /** For a store in memory, which may take a third of this budget by default, and never more than it has left. */
  memory?: { readonly budget: number; readonly free: number }
  demand?: Demand
  listing?: Listing
  /** They check the pieces that are read. */
  workers?: Workers
}

export interface ReservationOptions {
  /** A version that is on its way, so that the default budget has room for it. */
  incoming?: { model: string; modelBytes: number }
  /** Runs around each growth of the reservation. */
  around?: (bytes: number, grow: () => Promise<void>) => Promise<void>
}

/** Every model's history and the pieces that they share, within a budget. */
export class Store {
  readonly files: Files
  readonly pieces: PieceStore
  readonly #histories = new Map<string, ModelHistory>()
  readonly #options: StoreOptions
  readonly #reclaimer: Reclaimer
  readonly #reservations = new Map<Reservation, ReservationOptions>()
  readonly #queue = new JobQueue()
  /** The default budget was found to be too small for what must be kept, and is not looked at again below this. */
  #yieldsUpTo = 0

  private constructor(files: Files, options: StoreOptions) {
    const { demand = { wasServedLately: () => false, isVouched: () => true } } = options
    this.files = files
    this.pieces = new PieceStore(files, options.workers)
    this.#options = options
    this.#reclaimer = new Reclaimer(files, this.pieces, this.#histories, demand)
  }

  static async open(files: Files, options: StoreOptions = {}): Promise<Store> {
    await files.scan()
    const store = new Store(files, options)
    if (!files.readOnly) {
      await files.volume.makeFolder('pieces')
      await files.volume.syncFolder('.')
    }
    for (const path of files.under('models').filter((file) => /^models\/[^/]+\/head$/.test(file))) {
      const history = await ModelHistory.load(path, files, store.pieces)
      store.#histories.set(history.model, history)
    }
    await store.pieces.readLists()
    return store
  }

  get histories(): ReadonlyMap<string, ModelHistory> {
    return this.#histories
  }

  history(model: string): ModelHistory {
    const history = this.#histories.get(model) ?? new ModelHistory(model, this.files, this.pieces)
    this.#histories.set(model, history)
    return history
  }

  /** Forgets a model of which nothing was ever written. */
  dropIfBlank(history: ModelHistory): void {
    if (!history.head && history.log.bytes === 0) this.#histories.delete(history.model)
  }

  get used(): number {
    return this.files.used
  }

  get reserved(): number {
    return [...this.#reservations.keys()].reduce((sum, { bytes }) => sum + bytes, 0)
  }

  get budget(): number {
    const { maxBytes, memory } = this.#options
    if (maxBytes !== undefined) return maxBytes
    const incoming = new Map([...this.#reservations.values()].map(({ incoming }) => [incoming?.model, incoming]))
    let bytes = 0
    for (const { model, head, contributions } of this.#histories.values()) {
      bytes += DEFAULT_BUDGET_IN_MODELS * Math.max(head?.modelBytes ?? 0, incoming.get(model)?.modelBytes ?? 0)
      for (const { record, mergedInto } of contributions.all()) if (mergedInto === null) bytes += sizeOf(record.pieces)
      // The next round writes its own beside what it was left.
      bytes += 2 * sizeOf(contributions.carried.needed())
    }
    return Math.min((memory?.budget ?? Infinity) / 3, Math.max(bytes, this.files.volume.durable ? 2 ** 30 : 2 ** 26))
  }

  /** How much more could be reserved, with every spare version reclaimed. Above `enough` it may be too low. */
  async room(enough: number): Promise<number> {
    const onVolume = await this.#freeOnVolume(enough)
    const inBudget = (this.#options.maxBytes ?? Infinity) - this.used - this.reserved
    if (Math.min(onVolume, inBudget) - BOOKKEEPING_BYTES >= enough)
      return Math.min(onVolume, inBudget) - BOOKKEEPING_BYTES
    const spare = spareBytes(this.#reclaimer.inventory())
    return Math.min(onVolume, inBudget + this.#reclaimer.spareLogBytes()) + spare - BOOKKEEPING_BYTES
  }

  /** Throws unless a disk, or a hard budget, would have room for so much more. */
  async requireRoom(bytes: number, purpose: string): Promise<void> {
    const shortfall = bytes - (await this.room(bytes))
    const inBudget = (this.#options.maxBytes ?? Infinity) - this.used - this.reserved
    const isBudget = inBudget <= (await this.#freeOnVolume(Infinity))
    if (shortfall > 0 && (isBudget || !this.#options.memory))
      throw this.#refusal(isBudget ? 'disk' : 'volume', shortfall, purpose)
  }

  /** Release it when the work ends, either way. */
  reservation(purpose: string, options: ReservationOptions = {}): Reservation {
    const { around = (_, grow) => grow() } = options
    const reservation: Reservation = new Reservation(this.files, this.pieces, {
      makeRoom: (bytes, grant) =>
        around(bytes, () => this.#queue.run(() => this.#makeRoom(bytes + BOOKKEEPING_BYTES, purpose).then(grant))),
      listing: this.#options.listing ?? LISTING,
      released: () => this.#reservations.delete(reservation),
    })
    this.#reservations.set(reservation, options)
    return reservation
  }

  /** Replaces one of the folder's own files, within the budget. Spare versions make way for it. */
  writeSealed(path: string, value: unknown, purpose: string): Promise<void> {
    return this.#queue.run(async () => {
      const bytes = footprint(this.files.volume, sealedBytes(value))
      const growth = bytes - footprint(this.files.volume, this.files.sizeOf(path) ?? 0)
      if (growth > 0) await this.#makeRoom(growth, purpose)
      await this.files.writeSealed(path, value).catch(async (error: unknown) => {
        if (!isDiskFull(error) || (await this.#freeDisk(bytes)) === 0) throw error
        await this.files.writeSealed(path, value)
      })
    })
  }

  /** Reclaims until the disk has this much free for something else, as far as it can. */
  async freeDisk(bytes: number): Promise<void> {
    await this.#queue.run(() => this.#freeDisk(bytes))
  }

  /** Pieces of retained versions that are not there; by default, of every model. */
  missing(only?: ModelHistory): { version: VersionRecord; pieces: PieceRef[] }[] {
    return (only ? [only] : [...this.#histories.values()])
      .flatMap(({ retained }) => [...retained.values()])
      .map(({ version, payload, snapshot }) => ({
        version,
        pieces: this.pieces.missing(
          payloadOf(version, [...(payload ? version.pieces : []), ...(snapshot?.record.pieces ?? [])]),
        ),
      }))
      .filter(({ pieces }) => pieces.length > 0)
  }

  /** By default the target is the budget, or less if the disk has no room left for a copy of the largest model. */
  collect(target: number | undefined, dryRun: boolean): Promise<Plan> {
    return this.#queue.run(async () => {
      const overDisk = target === undefined ? this.largestModelBytes - (await this.#freeOnVolume(Infinity)) : 0
      const inventory = this.#reclaimer.inventory()
      const plan = planReclaim(inventory, Math.max(overDisk, this.used + this.reserved - (target ?? this.budget)))
      if (!dryRun) await this.#reclaimer.carryOut(plan, inventory)
      return plan
    })
  }

  get largestModelBytes(): number {
    return Math.max(0, ...[...this.#histories.values()].map(({ head }) => head?.modelBytes ?? 0))
  }

  /** Bounds how many versions of a model are retained, however small they are. */
  async trim(history: ModelHistory): Promise<void> {
    if (history.retained.size <= MAX_RETAINED_VERSIONS) return
    await this.#queue.run(() => {
      const inventory = this.#reclaimer.inventory()
      return this.#reclaimer.carryOut(planTrim(inventory, history.model, (MAX_RETAINED_VERSIONS * 3) / 4), inventory)
    })
  }

  /** Reclaims all that is not needed of these versions. Says whether something other than a pin still keeps any. */
  dropSpare(history: ModelHistory, isUnwanted: (version: VersionRecord) => boolean): Promise<boolean> {
    const isKept = (id: string): boolean => {
      const version = history.retained.get(id)?.version
      return version !== undefined && isUnwanted(version)
    }
    return this.#queue.run(async () => {
      if (await this.#reclaimer.dropSpare(history, isKept)) await history.squeezeLog()
      const pinned = [...history.pins.values()].map(({ id }) => id)
      return [...history.protectedIds()].some((id) => isKept(id) && !pinned.includes(id))
    })
  }

  async idle(): Promise<void> {
    await this.#queue.idle()
    for (const history of this.#histories.values()) await history.idle()
  }

  /** Less what is promised. The disk is not asked about a small write. */
  async #freeOnVolume(bytes: number): Promise<number> {
    const asksDisk = bytes >= CHECK_DISK_FROM || this.files.ranOutOfSpace
    const free = this.#options.memory?.free ?? (asksDisk ? await this.files.volume.freeBytes() : Infinity)
    return [...this.#reservations.keys()].reduce((left, { unwritten }) => left - unwritten, free)
  }

  async #freeDisk(bytes: number): Promise<number> {
    const shortfall = bytes + BOOKKEEPING_BYTES - (await this.#freeOnVolume(Infinity))
    if (shortfall <= 0) return 0
    const inventory = this.#reclaimer.inventory()
    const plan = planReclaim(inventory, shortfall)
    await this.#reclaimer.carryOut(plan, inventory)
    return plan.freed
  }

  async #makeRoom(bytes: number, purpose: string): Promise<void> {
    const isHard = this.#options.maxBytes !== undefined
    const wanted = (): number => this.used + this.reserved + bytes
    const overBudget = (): number => wanted() - this.budget
    const overVolume = bytes - (await this.#freeOnVolume(bytes))
    if (overVolume <= 0 && (overBudget() <= 0 || wanted() <= this.#yieldsUpTo)) return
    await this.#reclaimer.shortenLogs(this.budget * LOG_SHARE)
    if (overVolume <= 0 && overBudget() <= 0) return

    const inventory = this.#reclaimer.inventory()
    const spare = spareBytes(inventory)
    if (overVolume > spare) throw this.#refusal(this.#options.memory ? 'memory' : 'volume', overVolume - spare, purpose)
    const shortfall = overBudget() - spare - (overBudget() > spare ? this.#reclaimer.spareLogBytes() : 0)
    if (isHard && shortfall > 0) throw this.#refusal('disk', shortfall, purpose)
    await this.#reclaimer.carryOut(this.#planFor(inventory, Math.max(overBudget(), overVolume)), inventory)
    // Old records give up their share too, if that is enough to let the work in.
    if (shortfall <= 0) await this.#reclaimer.squeezeLogs(overBudget)
    if (isHard && overBudget() > 0) throw this.#refusal('disk', overBudget(), purpose)
    this.#yieldsUpTo = overBudget() > 0 ? wanted() + this.budget * STRIDE.share : 0
  }

  /** In a large store it frees a stride more than is needed, unless peers want that. */
  #planFor(inventory: Inventory, bytes: number): Plan {
    const isLarge = inventory.pieces.size >= STRIDE.fromPieces
    const ahead = isLarge ? planReclaim(inventory, bytes + this.budget * STRIDE.share) : undefined
    return ahead?.steps.every(({ items }) => items.every(({ wanted }) => !wanted))
      ? ahead
      : planReclaim(inventory, bytes)
  }

  #refusal(limit: 'volume' | 'disk' | 'memory', shortfall: number, purpose: string): WeightSyncError {
    const [what, remedy] = {
      volume: ['the disk has free', 'Free some space.'],
      disk: [`the disk budget of ${formatBytes(this.budget)} has left`, 'Unpin versions, or raise --max-disk.'],
      memory: [
        `the memory budget of ${formatBytes(this.#options.memory?.budget ?? 0)} has left for the store`,
        'Give the node a data folder, or raise --max-memory.',
      ],
    }[limit]
    return new WeightSyncError(
      limit === 'volume' ? 'disk_full' : 'over_budget',
      `${purpose} needs ${formatBytes(shortfall)} more than ${what}, even with every spare version reclaimed. ${remedy}`,
      { details: { shortfall, budget: 'disk' } },
    )
  }
}
