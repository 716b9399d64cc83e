import { JobQueue } from '../../job-queue.js'
import { type Files, footprint, sealedBytes } from '../folder/files.js'
import type { ContributionRecord, PieceRef } from '../records/model-records.js'
import type { PieceStore } from './piece-store.js'

/** The momentum and remainders that a merge left. */
export interface MergeState {
  /** Of the merge. */
  seq: number
  hash: string
  pieces: PieceRef[]
}

/** The changes that a learner has yet to send. */
export interface Unsent {
  /** The hash of the layout. */
  layout: string
  pieces: PieceRef[]
  /** What was taken out of it, and comes back if it is refused. `work` is a hash of what the call was given. */
  sent: { record: ContributionRecord; work: string }[]
}

type Carried = MergeState | Unsent

const UNSENT = 'unsent'

export const keyOfState = ({ seq, hash }: Pick<MergeState, 'seq' | 'hash'>): string => `${seq}-${hash}`

const keyOf = (carried: Carried): string => ('sent' in carried ? UNSENT : keyOfState(carried))

const piecesOf = (carried: Carried): PieceRef[] =>
  'sent' in carried ? [...carried.pieces, ...carried.sent.flatMap(({ record }) => record.pieces)] : carried.pieces

/** What a node carries from one of a model's rounds to the next. */
export class CarryBox {
  /** The states of earlier merges than this serve only to check the merges after them. */
  neededFrom = 0
  readonly #files: Files
  readonly #pieces: PieceStore
  readonly #folder: string
  readonly #queue = new JobQueue()
  readonly #kept = new Map<string, { carried: Carried; release: () => void }>()

  constructor(files: Files, pieces: PieceStore, modelFolder: string) {
    this.#files = files
    this.#pieces = pieces
    this.#folder = `${modelFolder}/carried`
  }

  async load(onDamage: (error: unknown) => void): Promise<void> {
    for (const path of this.#files.in(this.#folder)) {
      const carried = await this.#files.readSealed<Carried>(path).catch(onDamage)
      if (carried) this.#kept.set(keyOf(carried), { carried, release: this.#pieces.claim(piecesOf(carried)) })
    }
  }

  get unsent(): Unsent | undefined {
    return this.#kept.get(UNSENT)?.carried as Unsent | undefined
  }

  state(of: Pick<MergeState, 'seq' | 'hash'>): MergeState | undefined {
    return this.#kept.get(keyOfState(of))?.carried as MergeState | undefined
  }

  states(): MergeState[] {
    return [...this.#kept.values()].flatMap(({ carried }) => ('sent' in carried ? [] : carried))
  }

  /** The pieces that the next round needs. */
  needed(): PieceRef[] {
    const states = this.states().filter(({ seq }) => seq >= this.neededFrom)
    return [...states, ...(this.unsent ? [this.unsent] : [])].flatMap(piecesOf)
  }

  /** What keeping it adds to the store, beside its pieces. */
  bytesOf(carried: Carried): number {
    return footprint(this.#files.volume, sealedBytes(carried))
  }

  /** Durable. The caller claims the pieces meanwhile. What was unsent before is replaced, and its pieces go. */
  keep(carried: Carried): Promise<void> {
    return this.#queue.run(async () => {
      const key = keyOf(carried)
      await this.#pieces.sync()
      await this.#files.writeSealed(`${this.#folder}/${key}`, carried)
      const before = this.#kept.get(key)
      this.#kept.set(key, { carried, release: this.#pieces.claim(piecesOf(carried)) })
      const replaced = this.#pieces.expand(before?.carried.pieces ?? [])
      before?.release()
      await this.#pieces.removeOrphans(replaced.map(({ hash }) => hash))
    })
  }

  /** By default what is unsent. Its pieces are orphans from this tick on. */
  async drop(key = UNSENT): Promise<void> {
    const kept = this.#kept.get(key)
    if (!kept) return
    kept.release()
    this.#kept.delete(key)
    await this.#queue.run(async () => {
      if (!this.#kept.has(key)) await this.#files.removeForGood(`${this.#folder}/${key}`)
    })
  }
}
