import { hasCode } from '../../errors.js'
import type { PieceReader } from '../../history/content/payload.js'
import type { ArrivingRoute } from '../../history/content/replay.js'
import { sizeOf } from '../../history/records/model-records.js'
import type { Path, WholeRoute } from '../../history/records/route.js'
import { lacksMemory } from '../../weights/memory/ledger.js'
import type { Layout } from '../../weights/tensors/layout.js'
import { DiskHolder, type DiskHolderNeeds } from './disk-holder.js'
import type { Holder, Loaded, Lock, Opened, OpenOptions, Staged, Staging } from './holder.js'
import type { HoldingNeeds } from './holding.js'
import { MemoryHolder, type MemoryHolderNeeds } from './memory-holder.js'
import { restaged, spilling } from './restage.js'

/**
 * A model on disk returns to memory once there is room for so many times its size: enough for any step, or after a run
 * of sparse steps, for those. With less, it would only be sent back.
 */
const RETURN = { anyStep: 2, sparseSteps: 1.25, afterSparse: 16 }
/** The share of its size, in the store, up to which a step counts as sparse. */
const SPARSE_SHARE = 1 / 50

type PlacingHolderNeeds = HoldingNeeds & Omit<MemoryHolderNeeds & DiskHolderNeeds, 'onLive'>

/** Holds a model in memory while the budget allows, and otherwise on disk. */
export class PlacingHolder implements Holder {
  readonly #needs: PlacingHolderNeeds
  readonly #memory: MemoryHolder
  readonly #disk: DiskHolder
  #sparseSteps = 0

  constructor(needs: PlacingHolderNeeds) {
    this.#needs = needs
    this.#memory = new MemoryHolder({ ...needs, onLive: () => this.#leaveDisk() })
    this.#disk = new DiskHolder({ ...needs, onLive: () => this.#memory.vacate() })
  }

  get live(): Loaded | undefined {
    return this.#memory.live ?? this.#disk.live
  }

  get isWhole(): boolean {
    return this.#memory.isWhole
  }

  get mayOverwrite(): boolean {
    return this.#memory.mayOverwrite
  }

  fitsBeside(modelBytes: number): boolean {
    return this.#disk.live !== undefined || this.#memory.fitsBeside(modelBytes)
  }

  requireRoom(modelBytes: number, purpose: string): void {
    if (!this.#mayUseDisk) this.#memory.requireRoom(modelBytes, purpose)
  }

  open(options?: OpenOptions): Opened {
    return this.#disk.live ? this.#disk.open() : this.#memory.open(options)
  }

  openAlong(path: Path, read: PieceReader, options: OpenOptions, purpose: string): Promise<Opened> {
    return (this.#disk.live ? this.#disk : this.#memory).openAlong(path, read, options, purpose)
  }

  rebuild(route: WholeRoute, read: PieceReader, options: OpenOptions, purpose: string): Promise<Opened> {
    const { inMemory, leavesFree } = options
    const onDisk = (): Promise<Opened> | undefined =>
      !inMemory && this.#needs.working.arePossible ? this.#disk.rebuild(route, read, options, purpose) : undefined
    const crowds = leavesFree !== undefined && !this.#memory.fitsBeside(route.base.modelBytes + leavesFree)
    const inArrays = (): Promise<Opened> => this.#memory.rebuild(route, read, options, purpose)
    const spared = crowds ? onDisk() : undefined
    if (!spared) return orElse(inArrays(), onDisk)
    return spared.catch((error: unknown) =>
      hasCode(error, 'over_budget', 'disk_full') ? inArrays() : Promise.reject(error),
    )
  }

  async stageDelta(purpose: string, { canOverwrite } = { canOverwrite: false }): Promise<Staging> {
    const { coding } = this.#needs
    const base = this.live as Loaded
    const { layout } = base.source
    if (base.place === 'disk') {
      const room = this.#sparseSteps >= RETURN.afterSparse ? RETURN.sparseSteps : RETURN.anyStep
      if (!this.#memory.fitsBeside(room * layout.bytes)) return this.#counted(await this.#disk.stageDelta())
      return restaged(base, await this.stageWhole(layout, purpose), coding)
    }
    const elsewhere = (): Promise<Staging> | undefined =>
      this.#mayUseDisk && !(canOverwrite && this.mayOverwrite) ? this.#disk.stageWhole(layout, purpose) : undefined
    return spilling(base, await this.#memory.stageDelta(purpose), elsewhere, coding)
  }

  stageWhole(layout: Layout, purpose: string): Promise<Staging> {
    return orElse(this.#memory.stageWhole(layout, purpose), () =>
      this.#mayUseDisk ? this.#disk.stageWhole(layout, purpose) : undefined,
    )
  }

  stageRoute(route: ArrivingRoute, read: PieceReader, purpose: string): Promise<Staged> {
    return orElse(this.#memory.stageRoute(route, read, purpose), () =>
      this.#mayUseDisk && !this.#memory.fitsInPlace(route.base.modelBytes)
        ? this.#disk.stageRoute(route, read, purpose)
        : undefined,
    )
  }

  overwrite(way: WholeRoute | Path, read: PieceReader, lock: Lock, purpose: string): Promise<number> {
    return this.#memory.overwrite(way, read, lock, purpose)
  }

  forgetStep(): void {
    this.#memory.forgetStep()
    this.#disk.forgetStep()
  }

  vacate(): void {
    this.#memory.vacate()
    this.#disk.vacate()
  }

  #leaveDisk(): void {
    this.#disk.vacate()
    this.#sparseSteps = 0
  }

  get #mayUseDisk(): boolean {
    return this.#needs.working.arePossible && (this.#needs.mayMoveToDisk || !this.#memory.live)
  }

  /** Counts the sparse steps in a row on disk. */
  #counted(staging: Staging): Staging {
    const commit: Staged['commit'] = (version, lock) => {
      const isSparse = version.delta && sizeOf(version.pieces) <= version.modelBytes * SPARSE_SHARE
      this.#sparseSteps = isSparse ? this.#sparseSteps + 1 : 0
      return staging.commit(version, lock)
    }
    return { ...staging, commit }
  }
}

/** The first, or if that lacks memory, what `instead` gives, if anything. */
function orElse<T>(first: Promise<T>, instead: () => Promise<T> | undefined): Promise<T> {
  return first.catch((error: unknown) => (lacksMemory(error) && instead()) || Promise.reject(error))
}
