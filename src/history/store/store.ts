import { formatBytes, WeightSyncError } from '../../errors.js'
import { Serial } from '../../job-queue.js'
import { type Files, footprint, unlessDiskFull } from '../folder/files.js'
import { type PieceRef, payloadOf, sizeOf, type VersionRecord } from '../records/model-records.js'
import { type Demand, idsOfKind, inventoryOf } from './inventory.js'
import { ModelHistory } from './model-history.js'
import { PieceStore } from './piece-store.js'
import { Reservation } from './reservation.js'
import { type Inventory, isStillSafe, type Plan, planReclaim, planTrim, spareBytes } from './retention.js'

export const MAX_RETAINED_VERSIONS = 1024
const DEFAULT_BUDGET_IN_MODELS = 6
/** Room for the records and the head file that go with any version. */
const BOOKKEEPING_BYTES = 64 * 1024
/** The share of the budget that old version records may take. */
const LOG_SHARE = 1 / 4
/** A smaller write is simply tried: asking the file system first would cost as much, until one has failed. */
const CHECK_DISK_FROM = 2 ** 20

export interface StoreOptions {
  /** A hard limit. Without one, the budget follows the models' size, and yields when what must be kept exceeds it. */
  maxBytes?: number
  /** A ceiling for the default budget. */
  defaultAtMost?: number
}

/** Every model's history and the pieces that they share, within a budget. */
export class Store {
  readonly files: Files
  readonly pieces: PieceStore
  readonly histories = new Map<string, ModelHistory>()
  demand: Demand = { wasServedLately: () => false, isVouched: () => true }
  readonly #options: StoreOptions
  readonly #reservations = new Set<Reservation>()
  readonly #serial = new Serial()

  private constructor(files: Files, options: StoreOptions) {
    this.files = files
    this.pieces = new PieceStore(files)
    this.#options = options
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
      store.histories.set(history.model, history)
    }
    return store
  }

  history(model: string): ModelHistory {
    const history = this.histories.get(model) ?? new ModelHistory(model, this.files, this.pieces)
    this.histories.set(model, history)
    return history
  }

  get used(): number {
    return this.files.used
  }

  get reserved(): number {
    return [...this.#reservations].reduce((sum, { bytes }) => sum + bytes, 0)
  }

  get budget(): number {
    const { maxBytes, defaultAtMost = Infinity } = this.#options
    if (maxBytes !== undefined) return maxBytes
    let bytes = 0
    for (const { head, expectedBytes, contributions } of this.histories.values()) {
      bytes += DEFAULT_BUDGET_IN_MODELS * Math.max(head?.modelBytes ?? 0, expectedBytes)
      for (const { record, mergedInto } of contributions.all()) if (mergedInto === null) bytes += sizeOf(record.pieces)
    }
    return Math.min(defaultAtMost, Math.max(bytes, this.files.volume.durable ? 2 ** 30 : 2 ** 26))
  }

  /** Whether a hard limit would refuse this many more bytes, with every spare version reclaimed. */
  lacksRoomFor(bytes: number): boolean {
    if (this.#options.maxBytes === undefined) return false
    return this.used - spareBytes(this.#inventory()) + this.reserved + bytes + BOOKKEEPING_BYTES > this.budget
  }

  /** Release it when the work ends, either way. */
  reservation(purpose: string): Reservation {
    const reservation: Reservation = new Reservation(this.files, this.pieces, {
      makeRoom: (bytes, grant) => this.#serial.run(() => this.#makeRoom(bytes, purpose).then(grant)),
      released: () => this.#reservations.delete(reservation),
    })
    this.#reservations.add(reservation)
    return reservation
  }

  /** Pieces of retained versions that are not there; by default, of every model. */
  missing(only?: ModelHistory): { version: VersionRecord; pieces: PieceRef[] }[] {
    return (only ? [only] : [...this.histories.values()])
      .flatMap(({ retained }) => [...retained.values()])
      .map(({ version, payload, snapshot }) => ({
        version,
        pieces: payloadOf(version, [...(payload ? version.pieces : []), ...(snapshot?.record.pieces ?? [])]).filter(
          ({ hash }) => !this.pieces.has(hash),
        ),
      }))
      .filter(({ pieces }) => pieces.length > 0)
  }

  collect(target: number, dryRun: boolean): Promise<Plan> {
    return this.#serial.run(async () => {
      const plan = planReclaim(this.#inventory(), this.used + this.reserved - target)
      if (!dryRun) await this.#carryOut(plan)
      return plan
    })
  }

  /** Bounds how many versions of a model are retained, however small they are. */
  trim(history: ModelHistory): Promise<void> {
    return this.#serial.run(async () => {
      if (history.retained.size <= MAX_RETAINED_VERSIONS) return
      await this.#carryOut(planTrim(this.#inventory(), history.model, (MAX_RETAINED_VERSIONS * 3) / 4))
    })
  }

  async idle(): Promise<void> {
    await this.#serial.idle()
    for (const history of this.histories.values()) await history.idle()
  }

  async #makeRoom(bytes: number, purpose: string): Promise<void> {
    const wanted = bytes + BOOKKEEPING_BYTES
    const overBudget = (): number => this.used + this.reserved + wanted - this.budget
    const asksDisk = bytes >= CHECK_DISK_FROM || this.files.ranOutOfSpace
    const overDisk = asksDisk ? this.reserved + wanted - (await this.files.volume.freeBytes()) : 0
    if (overBudget() <= 0 && overDisk <= 0) return
    await this.#pruneLogs(this.budget * LOG_SHARE)
    const shortfall = overBudget() - spareBytes(this.#inventory())
    // Old records give up their share too, if that is enough to let the work in.
    const logBytes = shortfall > 0 ? this.#logBytes() : 0
    if (shortfall > 0 && shortfall < logBytes) await this.#pruneLogs(logBytes - shortfall)

    const excess = overBudget()
    const plan = planReclaim(this.#inventory(), Math.max(excess, overDisk))
    const refusal = (
      code: 'disk_full' | 'over_budget',
      shortfall: number,
      limit: string,
      remedy: string,
    ): WeightSyncError =>
      new WeightSyncError(
        code,
        `${purpose} needs ${formatBytes(shortfall)} more than ${limit}, even with every spare version reclaimed. ${remedy}`,
        { details: { shortfall } },
      )
    if (overDisk > plan.freed)
      throw refusal('disk_full', overDisk - plan.freed, 'the disk has free', 'Free some space.')
    if (excess > plan.freed && this.#options.maxBytes !== undefined) {
      const limit = `the disk budget of ${formatBytes(this.budget)} has left`
      throw refusal('over_budget', excess - plan.freed, limit, 'Unpin versions, or raise --max-disk.')
    }
    await this.#carryOut(plan)
  }

  #logBytes(): number {
    return [...this.histories.values()].flatMap(({ log }) => log.segments()).reduce((sum, { size }) => sum + size, 0)
  }

  async #pruneLogs(bytes: number): Promise<void> {
    for (const history of this.histories.values())
      await history.pruneLog(bytes / this.histories.size).catch(unlessDiskFull)
  }

  #inventory(): Inventory {
    const parts = [...this.histories.values()].map((history) => inventoryOf(history, this.demand))
    return {
      versions: parts.flatMap(({ versions }) => versions),
      contributions: parts.flatMap(({ contributions }) => contributions),
      pieces: new Map(
        this.pieces
          .all()
          .map(({ hash, size }) => [
            hash,
            { bytes: footprint(this.files.volume, size), holds: this.pieces.holds(hash) },
          ]),
      ),
    }
  }

  async #carryOut(plan: Plan): Promise<void> {
    if (!isStillSafe(plan, this.#inventory())) {
      throw new WeightSyncError('busy', 'A version that was to be reclaimed has come into use. Try again.')
    }
    const items = plan.steps.flatMap((step) => step.items)
    // Nothing is awaited between the check and the letting go, and no piece is removed while a file still lists it.
    const unsaved = new Set<ModelHistory>()
    await Promise.all(
      [...this.histories.values()].flatMap((history) => {
        const own = items.filter(({ model }) => model === history.model)
        return [
          history.forget(idsOfKind(own, 'payload'), idsOfKind(own, 'snapshot')),
          ...idsOfKind(own, 'contribution').map((id) => history.contributions.drop(id)),
        ].map((forgetting) =>
          forgetting.catch((error: unknown) => {
            unlessDiskFull(error)
            unsaved.add(history)
          }),
        )
      }),
    )
    await this.pieces.removeOrphans(plan.steps.flatMap(({ hashes }) => hashes))
    // On a full disk the lists cannot be rewritten until pieces go. A crash just here has those reported as missing.
    for (const history of unsaved) await history.saveAgain().catch(unlessDiskFull)
  }
}
