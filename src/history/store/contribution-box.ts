import { JobQueue } from '../../job-queue.js'
import { type Files, footprint, sealedBytes } from '../folder/files.js'
import type { ContributionRecord } from '../records/model-records.js'
import { idOf } from '../records/record.js'
import { CarryBox, keyOfState } from './carry-box.js'
import type { PieceStore } from './piece-store.js'

/** Why a contribution is kept. A node that is learner and writer can have several reasons at once. */
export interface Keeping {
  /** This node made it, and offers it until its fate is known. */
  outgoing: boolean
  /** The date at which it entered this writer's round. */
  queuedAt: number | null
  /** The `seq` of the version that merged it. */
  mergedInto: number | null
}

export interface KeptContribution extends Keeping {
  record: ContributionRecord
}

const UNKEPT: Keeping = { outgoing: false, queuedAt: null, mergedInto: null }

/** A model's contributions on this node, and what is carried between its rounds. */
export class ContributionBox {
  readonly carried: CarryBox
  readonly #files: Files
  readonly #pieces: PieceStore
  readonly #folder: string
  readonly #queue = new JobQueue()
  readonly #kept = new Map<string, KeptContribution & { release: () => void }>()

  constructor(files: Files, pieces: PieceStore, modelFolder: string) {
    this.#files = files
    this.#pieces = pieces
    this.#folder = `${modelFolder}/contributions`
    this.carried = new CarryBox(files, pieces, modelFolder)
  }

  async load(onDamage: (error: unknown) => void): Promise<void> {
    for (const path of this.#files.in(this.#folder)) {
      const kept = await this.#files.readSealed<KeptContribution>(path).catch(onDamage)
      if (kept) this.#kept.set(idOf(kept.record), { ...kept, release: this.#pieces.claim(kept.record.pieces) })
    }
    await this.carried.load(onDamage)
  }

  get(id: string): KeptContribution | undefined {
    return this.#kept.get(id)
  }

  all(): KeptContribution[] {
    return [...this.#kept.values()]
  }

  /** What keeping it adds to the store, beside its pieces. */
  bytesOf(record: ContributionRecord): number {
    return footprint(this.#files.volume, sealedBytes({ record, ...UNKEPT }) + 64)
  }

  /** Durable. The caller claims the pieces meanwhile. With no reason left, the contribution is dropped. */
  keep(record: ContributionRecord, changes: Partial<Keeping>): Promise<void> {
    return this.#queue.run(() => this.#keep(record, changes))
  }

  async #keep(record: ContributionRecord, changes: Partial<Keeping>): Promise<void> {
    const id = idOf(record)
    const before = this.#kept.get(id)
    const { outgoing, queuedAt, mergedInto } = { ...UNKEPT, ...before, ...changes }
    if (!outgoing && queuedAt === null && mergedInto === null) return this.drop(id)
    const kept = { record, outgoing, queuedAt, mergedInto }
    if (!before && record.pieces.length > 0) await this.#pieces.sync()
    await this.#files.writeSealed(`${this.#folder}/${id}`, kept)
    this.#kept.set(id, { ...kept, release: this.#kept.get(id)?.release ?? this.#pieces.claim(record.pieces) })
  }

  /** Drops them all, and what is carried, with their pieces. */
  async clear(): Promise<void> {
    const { carried } = this
    const named = [...this.all().map(({ record }) => record), ...carried.states()].flatMap(({ pieces }) => pieces)
    const hashes = this.#pieces.expand([...named, ...carried.needed()]).map(({ hash }) => hash)
    for (const id of [...this.#kept.keys()]) await this.drop(id)
    for (const key of [...carried.states().map(keyOfState), undefined]) await carried.drop(key)
    await this.#pieces.removeOrphans(hashes)
  }

  /** Its pieces are orphans from this tick on. */
  async drop(id: string): Promise<void> {
    const kept = this.#kept.get(id)
    if (!kept) return
    kept.release()
    this.#kept.delete(id)
    await this.#files.removeForGood(`${this.#folder}/${id}`)
  }
}
