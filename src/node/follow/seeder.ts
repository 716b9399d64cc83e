import { toWeightSyncError, type WeightSyncError } from '../../errors.js'
import { alignedTo, samplesOf } from '../../history/content/aligned.js'
import { checksumIn } from '../../history/content/checks.js'
import { BASE_SAMPLES, type Base } from '../../history/records/base.js'
import { refOf, sizeOf, type VersionRecord, type VersionRef } from '../../history/records/model-records.js'
import { idOf } from '../../history/records/record.js'
import type { Layout } from '../../weights/tensors/layout.js'
import type { TensorSource } from '../../weights/tensors/source.js'
import type { Replica } from '../replica/replica.js'

export interface SeedOutcome {
  /** The whole copy from which the node has started, its size, and how much of it the seed gave. */
  copy: VersionRef
  copyBytes: number
  bytes: number
  /** The base that the seed stood in for, if it did. */
  base: Base | undefined
}

/** Weights at hand, from which a node that has no version of a model may make pieces in place of fetching them. */
export interface Seed {
  /** They are open for as long as `work` runs. `layout` is the model's. */
  use<T>(layout: Layout, signal: AbortSignal, work: (source: TensorSource) => Promise<T>): Promise<T>
  failed(error: WeightSyncError): void
  /** Called when the model's first version is stored, if the seed was read for it. */
  gave(outcome: SeedOutcome): void
}

/** What a model's seed has turned out to be, so that it is read only once for each layout. */
export class Seeder {
  readonly #seed: Seed
  readonly #replica: Replica
  readonly #stopped: AbortSignal
  readonly #made = new Set<string>()
  #read: { layout: string; samples?: string[] } | undefined
  #base: Base | undefined

  constructor(seed: Seed, replica: Replica, stopped: AbortSignal) {
    this.#seed = seed
    this.#replica = replica
    this.#stopped = stopped
    replica.once('stored', (head) => this.#report(head))
  }

  /** Whether it has been read, and the model has no version here yet. */
  get isInUse(): boolean {
    return this.#read?.samples !== undefined
  }

  isUnread(version: VersionRecord): boolean {
    return !this.#replica.history.head && this.#read?.layout !== version.layout.hash
  }

  /** About what share of the seed is the base that `version` names. */
  likeness(version: VersionRecord, base: Base): number {
    const { layout, samples } = this.#read ?? {}
    if (!samples || layout !== version.layout.hash) return 0
    return base.samples.filter((sample, at) => sample === samples[at]).length / BASE_SAMPLES
  }

  /** `make` is given the seed in the version's layout, and says which pieces it has stored. A failure is only told. */
  async read(
    version: VersionRecord,
    layout: Layout,
    make: (aligned: TensorSource) => Promise<string[]>,
    asBase?: Base,
  ): Promise<void> {
    this.#read = { layout: version.layout.hash }
    try {
      await this.#seed.use(layout, this.#stopped, async (source) => {
        const aligned = alignedTo(layout, source)
        const made = await make(aligned)
        for (const hash of made) this.#made.add(hash)
        if (made.length > 0) this.#base = asBase
        this.#read = { layout: version.layout.hash, samples: await samplesOf(aligned, checksumIn(version)) }
      })
    } catch (error) {
      this.#stopped.throwIfAborted()
      this.#seed.failed(toWeightSyncError(error))
    }
  }

  #report(head: VersionRecord): void {
    const route = this.#replica.history.route(idOf(head))
    if (route && this.isInUse) {
      const { pieces } = route.snapshot ?? route.base
      const bytes = sizeOf(this.#replica.history.expand(pieces).filter(({ hash }) => this.#made.has(hash)))
      const base = route.snapshot ? undefined : this.#base
      this.#seed.gave({ copy: refOf(route.base), copyBytes: sizeOf(pieces), bytes, base })
    }
    this.#read = undefined
    this.#made.clear()
  }
}
