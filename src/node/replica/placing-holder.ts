import { hasCode } from '../../errors.js'
import type { PieceReader } from '../../history/content/payload.js'
import type { ArrivingRoute } from '../../history/content/replay.js'
import { sizeOf } from '../../history/records/model-records.js'
import type { Route, WholeRoute } from '../../history/records/route.js'
import { lacksMemory } from '../../weights/memory/ledger.js'
import type { Layout } from '../../weights/tensors/layout.js'
import { DiskHolder, type DiskHolderNeeds } from './disk-holder.js'
import type { DeltaOptions, Holder, Loaded, Lock, Opened, RebuildOptions, Staged, Staging, Switch } from './holder.js'
import { MemoryHolder, type MemoryHolderNeeds } from './memory-holder.js'
import { restaged, spilling } from './restage.js'

/**
 * A model on disk returns to memory once there is room for so many times its size: enough for any step, or after a run
 * of sparse steps, for those. With less, it would only be sent back.
 */
const RETURN = { anyStep: 2, sparseSteps: 1.25, afterSparse: 16 }
/** The share of its size, in the store, up to which a step counts as sparse. */
const SPARSE_SHARE = 1 / 50

interface PlacingHolderNeeds extends Omit<MemoryHolderNeeds & DiskHolderNeeds, 'onLive'> {
  /** Without it, a model that is in memory stays there, since callers may be reading its arrays. */
  mayMoveToDisk: boolean
  /** The holder that serves the model in this one's place, if any. Nobody reads this one's arrays then. */
  servedBy(): Pick<Holder, 'live'> | undefined
}

/** Holds a model in memory while the budget allows, and otherwise on disk. */
export class PlacingHolder implements Holder {
  readonly #needs: PlacingHolderNeeds
  readonly #memory: MemoryHolder
  readonly #disk: DiskHolder
  #sparseSteps = 0

  constructor(needs: PlacingHolderNeeds) {
    this.#needs = needs
    this.#memory = new MemoryHolder({ ...needs, onLive: () => this.#disk.vacate() })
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

  open(options?: { brief: boolean }): Opened {
    return this.#disk.live ? this.#disk.open() : this.#memory.open(options)
  }

  rebuild(route: WholeRoute, read: PieceReader, options: RebuildOptions, purpose: string): Promise<Opened> {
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

  async stageDelta(purpose: string, options: DeltaOptions = {}): Promise<Staging> {
    const { clock, stopped } = this.#needs
    const base = this.live as Loaded
    const { layout } = base.source
    if (base.place === 'disk') {
      const room =
        this.#sparseSteps >= RETURN.afterSparse && !this.#needs.servedBy() ? RETURN.sparseSteps : RETURN.anyStep
      if (!this.#memory.fitsBeside(room * layout.bytes)) return this.#watched(await this.#disk.stageDelta(options))
      return this.#watched(restaged(base, await this.#stageWhole(layout, purpose)))
    }
    const elsewhere = (): Promise<Staging> | undefined =>
      this.#mayUseDisk && !(options.canOverwrite && this.mayOverwrite)
        ? this.#disk.stageWhole(layout, purpose)
        : undefined
    return this.#watched(
      spilling(base, await this.#memory.stageDelta(purpose, options), elsewhere, { clock, signal: stopped }),
    )
  }

  async stageWhole(layout: Layout, purpose: string): Promise<Staging> {
    return this.#watched(await this.#stageWhole(layout, purpose))
  }

  async stageRoute(route: ArrivingRoute, read: PieceReader, purpose: string): Promise<Staged> {
    if (this.#givesWay(route.base.modelBytes)) return this.#watched(await this.#disk.stageRoute(route, read, purpose))
    return this.#watched(
      await orElse(this.#memory.stageRoute(route, read, purpose), () =>
        this.#mayUseDisk && !this.#memory.fitsInPlace(route.base.modelBytes)
          ? this.#disk.stageRoute(route, read, purpose)
          : undefined,
      ),
    )
  }

  overwrite(route: Route, read: PieceReader, lock: Lock, purpose: string): Promise<Switch> {
    return this.#memory.overwrite(route, read, lock, purpose)
  }

  adopt(loaded: Loaded): void {
    if (loaded.place === 'memory') this.#memory.adopt(loaded)
    else this.#disk.adopt(loaded)
  }

  vacate(): void {
    this.#memory.vacate()
    this.#disk.vacate()
  }

  /** What is served has the first claim on memory. */
  #givesWay(bytes: number): boolean {
    const served = this.#needs.servedBy()
    return served !== undefined && !served.live && this.#mayUseDisk && !this.#memory.fitsBeside(2 * bytes)
  }

  get #mayUseDisk(): boolean {
    return (
      this.#needs.working.arePossible && (this.#needs.mayMoveToDisk || !!this.#needs.servedBy() || !this.#memory.live)
    )
  }

  #stageWhole(layout: Layout, purpose: string): Promise<Staging> {
    if (this.#givesWay(layout.bytes)) return this.#disk.stageWhole(layout, purpose)
    return orElse(this.#memory.stageWhole(layout, purpose), () =>
      this.#mayUseDisk ? this.#disk.stageWhole(layout, purpose) : undefined,
    )
  }

  /** A holder knows only of the version that it had itself. */
  #watched<T extends Staged>(staged: T): T {
    const { commit } = staged
    staged.commit = async (version, lock) => {
      const before = this.live && { version: this.live.version, hashes: this.live.source.hashes }
      const done = await commit(version, lock)
      const isSparse = version.delta && sizeOf(version.pieces) <= version.modelBytes * SPARSE_SHARE
      this.#sparseSteps = isSparse && done.before ? this.#sparseSteps + 1 : 0
      return { ...done, before: done.before ?? before }
    }
    return staged
  }
}

/** The first, or if that lacks memory, what `instead` gives, if anything. */
function orElse<T>(first: Promise<T>, instead: () => Promise<T> | undefined): Promise<T> {
  return first.catch((error: unknown) => (lacksMemory(error) && instead()) || Promise.reject(error))
}
