import type { Clock } from '../../clock.js'
import { formatBytes, invariant, quote, WeightSyncError } from '../../errors.js'
import type { PieceReader } from '../../history/content/payload.js'
import type { ArrivingRoute } from '../../history/content/replay.js'
import type { VersionRecord } from '../../history/records/model-records.js'
import { idOf } from '../../history/records/record.js'
import { endOf, type WholeRoute } from '../../history/records/route.js'
import { fileRoute } from '../../history/working/file-route.js'
import type { FiledWeights } from '../../history/working/filed-weights.js'
import { Filing } from '../../history/working/filing.js'
import type { Change } from '../../weights/patch/change.js'
import type { Coding, Workers } from '../../weights/patch/jobs.js'
import { elementCount, type Layout } from '../../weights/tensors/layout.js'
import type { DeltaOptions, Loaded, Lock, Opened, RebuildOptions, Staged, Staging, Switch } from './holder.js'
import type { WorkingFiles } from './working-files.js'

export interface DiskHolderNeeds {
  clock: Clock
  workers: Workers
  stopped: AbortSignal
  working: WorkingFiles
  /** Called in the tick in which a version goes live here. */
  onLive(): void
  /** A read of the live version has failed. */
  onDamage(): void
}

interface OnDisk extends Loaded {
  readonly source: FiledWeights
}

const onDisk = (version: VersionRecord, source: FiledWeights): OnDisk => ({
  version,
  source,
  place: 'disk',
  tensors: () => {
    throw new WeightSyncError(
      'not_in_memory',
      `Model ${quote(version.model)} (${formatBytes(version.modelBytes)}) is held on disk, since the memory budget had no room for it. ` +
        'Raise maxMemory, or use copyTo for the tensors that you need.',
    )
  },
})

/** Keeps the live version in a working file. It has the parts of a `Holder` that do not concern memory. */
export class DiskHolder {
  readonly #needs: DiskHolderNeeds
  readonly #coding: Coding
  #live: OnDisk | undefined
  #leave = (): void => {}

  constructor(needs: DiskHolderNeeds) {
    this.#needs = needs
    this.#coding = { clock: needs.clock, workers: needs.workers, signal: needs.stopped }
  }

  get live(): Loaded | undefined {
    return this.#live
  }

  open(): Opened {
    invariant(this.#live, 'only a live version is opened')
    return { ...this.#live, release: this.#live.source.use() }
  }

  async rebuild(route: WholeRoute, read: PieceReader, options: RebuildOptions, purpose: string): Promise<Opened> {
    const source = await fileRoute(route, read, { ...this.#coding, ...options }, this.#opener(purpose))
    const release = source.use()
    source.release()
    return { ...onDisk(endOf(route), source), release }
  }

  async stageDelta({ isJump }: DeltaOptions): Promise<Staging> {
    const base = this.#live
    invariant(base, 'a delta is staged on a live version')
    const staging = this.#staging(new Filing(base.source.placement.file, base.source))
    const commit: Staged['commit'] = async (version, lock) => {
      invariant(
        this.#live === base && (isJump || version.parent === idOf(base.version)),
        'a delta goes only onto its parent',
      )
      const done = await staging.commit(version, lock)
      const { source } = this.#live as OnDisk
      // Indices have 32 bits.
      const of = async (name: string): Promise<Change> =>
        elementCount(source.layout.get(name)?.shape ?? []) > 2 ** 32 ? 'whole' : source.changesOf(name)
      return { ...done, filedChanges: () => ({ of, release: source.use() }) }
    }
    return { ...staging, commit }
  }

  async stageWhole(layout: Layout, purpose: string): Promise<Staging> {
    return this.#staging(new Filing(await this.#opener(purpose)(layout), layout))
  }

  async stageRoute(route: ArrivingRoute, read: PieceReader, purpose: string): Promise<Staged> {
    let source: FiledWeights | undefined = await fileRoute(route, read, this.#coding, this.#opener(purpose))
    const take = (): FiledWeights | undefined => {
      const taken = source
      source = undefined
      return taken
    }
    return {
      hashes: source.hashes,
      prepare: async () => {},
      commit: (version, lock) => this.#switchTo(version, () => take() as FiledWeights, lock),
      discard: () => take()?.release(),
    }
  }

  adopt(loaded: Loaded): void {
    this.#setLive(loaded as OnDisk)
  }

  vacate(): void {
    this.#leave()
    this.#live = undefined
  }

  #setLive(live: OnDisk): void {
    const { onLive, onDamage } = this.#needs
    const release = live.source.use()
    this.vacate()
    this.#live = live
    live.source.watchers.add(onDamage)
    this.#leave = () => {
      live.source.watchers.delete(onDamage)
      release()
    }
    onLive()
  }

  #opener(purpose: string): Parameters<typeof fileRoute>[3] {
    return (layout) => this.#needs.working.open(layout, purpose)
  }

  #staging(filing: Filing): Staging {
    return {
      hashes: filing.hashes,
      put: (run, hashes, change) => filing.put(run, hashes, change),
      prepare: () => filing.flush(),
      commit: (version, lock) => filing.flush().then(() => this.#switchTo(version, () => filing.finish(), lock)),
      discard: () => filing.discard(),
    }
  }

  async #switchTo(version: VersionRecord, take: () => FiledWeights, lock: Lock): Promise<Switch> {
    const { clock } = this.#needs
    const unlock = await lock()
    const began = clock.now()
    try {
      const before = this.#live && { version: this.#live.version, hashes: this.#live.source.hashes }
      const source = take()
      this.#setLive(onDisk(version, source))
      source.release()
      return { before, lockMs: clock.now() - began, sparseChanges: () => undefined }
    } finally {
      unlock()
    }
  }
}
