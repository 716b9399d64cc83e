import { formatBytes, invariant, quote, WeightSyncError } from '../../errors.js'
import type { PieceReader } from '../../history/content/payload.js'
import type { ArrivingRoute } from '../../history/content/replay.js'
import type { VersionRecord } from '../../history/records/model-records.js'
import { idOf } from '../../history/records/record.js'
import { endOf, type Path, type WholeRoute } from '../../history/records/route.js'
import { filePath, fileRoute } from '../../history/working/file-route.js'
import type { FiledWeights } from '../../history/working/filed-weights.js'
import { Filing } from '../../history/working/filing.js'
import type { MemoryLedger } from '../../weights/memory/ledger.js'
import type { Coding } from '../../weights/patch/jobs.js'
import type { Layout } from '../../weights/tensors/layout.js'
import type { Loaded, Lock, Opened, OpenOptions, Staged, Staging } from './holder.js'
import { KeptStep } from './kept-step.js'
import type { WorkingFiles } from './working-files.js'

export interface DiskHolderNeeds {
  coding: Coding
  working: WorkingFiles
  memory: MemoryLedger
  /** Whether somebody will ask for the patches of the next version. */
  wantsStep(): boolean
  /** Called in the tick in which a version goes live here. */
  onLive(): void
  /** A read of the live version has failed. */
  onDamage(): void
}

interface OnDisk extends Opened {
  readonly source: FiledWeights
}

/** It takes over from the first user of `source`. */
function onDisk(version: VersionRecord, source: FiledWeights): OnDisk {
  const release = source.use()
  source.release()
  const tensors = (): never => {
    throw new WeightSyncError(
      'not_in_memory',
      `Model ${quote(version.model)} (${formatBytes(version.modelBytes)}) is held on disk, since the memory budget had no room for it. ` +
        'Raise maxMemory, or use copyTo for the tensors that you need.',
    )
  }
  return { version, source, place: 'disk', tensors, release }
}

/** Keeps the live version in a working file. It has the parts of a `Holder` that do not concern memory. */
export class DiskHolder {
  readonly #needs: DiskHolderNeeds
  #live: OnDisk | undefined
  #step: KeptStep | undefined

  constructor(needs: DiskHolderNeeds) {
    this.#needs = needs
  }

  get live(): Loaded | undefined {
    return this.#live
  }

  open(): OnDisk {
    invariant(this.#live, 'only a live version is opened')
    return { ...this.#live, step: this.#step?.step, release: this.#live.source.use() }
  }

  async openAlong(path: Path, read: PieceReader, options: OpenOptions): Promise<Opened> {
    const base = this.open()
    return onDisk(
      path.to,
      await filePath(base, path, read, { ...this.#needs.coding, ...options }).finally(base.release),
    )
  }

  async rebuild(route: WholeRoute, read: PieceReader, options: OpenOptions, purpose: string): Promise<Opened> {
    return onDisk(endOf(route), await this.#file(route, read, purpose, options))
  }

  async stageDelta(): Promise<Staging> {
    const base = this.#live
    invariant(base, 'a delta is staged on a live version')
    const staging = this.#staging(new Filing(base.source.placement.file, base.source))
    const { memory, wantsStep } = this.#needs
    let kept = wantsStep() ? new KeptStep(idOf(base.version), memory) : undefined
    return {
      prepare: staging.prepare,
      put: (run, patch) => {
        kept?.add(run, patch)
        return staging.put(run, patch)
      },
      commit: async (version, lock) => {
        invariant(this.#live === base, 'a delta goes only onto its base')
        const lockMs = await staging.commit(version, lock)
        ;[this.#step, kept] = [kept, undefined]
        return lockMs
      },
      discard: () => {
        kept?.forget()
        staging.discard()
      },
    }
  }

  async stageWhole(layout: Layout, purpose: string): Promise<Staging> {
    return this.#staging(new Filing(await this.#needs.working.open(layout, purpose), layout))
  }

  async stageRoute(route: ArrivingRoute, read: PieceReader, purpose: string): Promise<Staged> {
    const staged = [await this.#file(route, read, purpose)]
    return {
      commit: (version, lock) => this.#switchTo(version, () => staged.pop() as FiledWeights, lock),
      discard: () => staged.pop()?.release(),
    }
  }

  forgetStep(): void {
    this.#step?.forget()
  }

  vacate(): void {
    this.forgetStep()
    this.#live?.source.watchers.delete(this.#needs.onDamage)
    this.#live?.release()
    this.#live = undefined
  }

  #file(route: ArrivingRoute, read: PieceReader, purpose: string, options?: OpenOptions): Promise<FiledWeights> {
    const { coding, working } = this.#needs
    return fileRoute(route, read, { ...coding, ...options }, (layout) => working.open(layout, purpose))
  }

  #staging(filing: Filing): Staging {
    return {
      put: (run, patch) => filing.put(run, patch),
      prepare: (sums) => filing.flush(sums),
      commit: (version, lock) => this.#switchTo(version, () => filing.finish(), lock),
      discard: () => filing.discard(),
    }
  }

  async #switchTo(version: VersionRecord, take: () => FiledWeights, lock: Lock): Promise<number> {
    const { coding, onLive, onDamage } = this.#needs
    const unlock = await lock()
    const began = coding.clock.now()
    try {
      const live = onDisk(version, take())
      this.vacate()
      this.#live = live
      live.source.watchers.add(onDamage)
      onLive()
      return coding.clock.now() - began
    } finally {
      unlock()
    }
  }
}
