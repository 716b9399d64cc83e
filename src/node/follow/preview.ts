import { raceSignal } from 'race-signal'
import { quote, WeightSyncError } from '../../errors.js'
import { eachPatch } from '../../history/content/delta.js'
import { EntryCursor } from '../../history/content/payload.js'
import { wholeBytes } from '../../history/content/write-payload.js'
import { type PieceRef, sizeOf, type VersionRecord } from '../../history/records/model-records.js'
import { idOf } from '../../history/records/record.js'
import { checksumOf } from '../../weights/codecs/checksum.js'
import type { Loaded, Staged, Staging } from '../replica/holder.js'
import { sharedController, withSignals } from '../runtime/waiting.js'
import type { Transfer } from '../transfer/transfer.js'
import type { FollowNeeds } from './following.js'

/** What a preview has done toward its version. Its pieces are in the store. */
export interface Previewed {
  base: Loaded
  /** Proved to give the version's weights. There is none if memory was short. */
  staged: Staged | undefined
  fetchedBytes: number
}

/** Who else may have the pieces of a signed version, and who wants to hear how the fetch goes. */
export interface Adoption {
  suppliers(): string[]
  onBytes(done: number, total: number): void
}

/**
 * A delta that its author has yet to sign, fetched and staged as its pieces are told of. It commits nothing, and takes
 * only room that is to spare. If it fails, the version is followed as any other.
 */
export class Preview {
  /** Resolves once it has given all its room back. */
  readonly ended: Promise<void>
  readonly author: string
  readonly #needs: FollowNeeds
  readonly #base: Loaded
  readonly #stop = sharedController()
  readonly #outcome = Promise.withResolvers<Previewed | undefined>()
  readonly #told: PieceRef[] = []
  /** Those of them that are being fetched. */
  readonly #admitted: PieceRef[] = []
  #news = Promise.withResolvers<void>()
  #signed: (Adoption & { version: VersionRecord }) | undefined

  constructor(needs: FollowNeeds, base: Loaded, author: string) {
    this.#needs = needs
    this.#base = base
    this.author = author
    this.ended = withSignals([needs.stopped, this.#stop.signal], (signal) => this.#run(signal))
      .catch(() => this.drop())
      // Those of a version that was signed are wanted anyway.
      .then(() => (this.#signed ? undefined : needs.pieces.removeOrphans(this.#admitted.map(({ hash }) => hash))))
  }

  get isDropped(): boolean {
    return this.#stop.signal.aborted
  }

  get isSigned(): boolean {
    return this.#signed !== undefined
  }

  /** A delta is never larger than its model, nor has more pieces than that has blocks. */
  extend(from: number, pieces: readonly PieceRef[]): void {
    const { layout } = this.#base.source
    const all = [...this.#told, ...pieces]
    if (from !== this.#told.length || all.length > layout.blocks.length || sizeOf(all) > wholeBytes(layout)) this.drop()
    else this.#tell(pieces)
  }

  /** For a version whose signature has been checked. Nothing, if this is not its preview, or has failed. */
  complete(version: VersionRecord, adoption: Adoption): Promise<Previewed | undefined> {
    const base = this.#base.version
    const isItsPreview =
      version.delta &&
      version.parent === idOf(base) &&
      version.layout.hash === base.layout.hash &&
      version.modelBytes === base.modelBytes &&
      this.#told.every(({ hash, size }, at) => version.pieces[at]?.hash === hash && version.pieces[at].size === size)
    if (!isItsPreview || this.#signed) {
      this.drop()
      return this.ended.then(() => undefined)
    }
    this.#signed = { ...adoption, version }
    this.#tell(version.pieces.slice(this.#told.length))
    return Promise.race([this.#outcome.promise, this.ended.then(() => undefined)])
  }

  /** Also for one that has served its purpose. */
  drop(): void {
    this.#stop.abort(new WeightSyncError('aborted', 'The preview was dropped.'))
  }

  #tell(pieces: readonly PieceRef[]): void {
    for (const piece of pieces) this.#told.push(piece)
    this.#notify()
  }

  #notify(): void {
    this.#news.resolve()
    this.#news = Promise.withResolvers()
  }

  async #run(signal: AbortSignal): Promise<void> {
    const { room, transfers, holder } = this.#needs
    const { model, modelBytes } = this.#base.version
    const purpose = `Fetching a preview of ${quote(model)}`
    const plan = {
      ...{ model, pieces: [], author: this.author },
      suppliers: () => this.#signed?.suppliers() ?? [this.author],
      onBytes: (done: number, total: number) => this.#signed?.onBytes(done, total),
    }
    const work = async (transfer: Transfer): Promise<void> => {
      // Even the densest step then leaves room for another.
      const mayStage = holder.fitsBeside(2 * modelBytes)
      const staging = mayStage && holder.live === this.#base ? await holder.stageDelta(purpose) : undefined
      const orDrop = (part: Promise<void>): Promise<void> => part.catch(() => this.drop())
      try {
        await Promise.all([
          orDrop(this.#fetch(transfer, signal)),
          staging && orDrop(this.#stage(transfer, staging, signal)),
        ])
        signal.throwIfAborted()
        this.#outcome.resolve({ base: this.#base, staged: staging, fetchedBytes: transfer.takeCount() })
        // Its claim on the pieces, and what it has staged, last until it is dropped.
        await raceSignal(new Promise(() => {}), signal)
      } finally {
        staging?.discard()
      }
    }
    await transfers.run(plan, room.reservation({ purpose, needsSnapshot: true }), work, signal)
  }

  get #isAllAdmitted(): boolean {
    return this.isSigned && this.#admitted.length === this.#told.length
  }

  async #fetch(transfer: Transfer, signal: AbortSignal): Promise<void> {
    const { room, pieces } = this.#needs
    while (!this.#isAllAdmitted) {
      const more = this.#told.slice(this.#admitted.length)
      if (more.length === 0) await raceSignal(this.#news.promise, signal)
      else {
        if (!(await room.fits(pieces.roomFor(more), this.#base.version.modelBytes))) return this.drop()
        await transfer.fetch(more)
        for (const piece of more) this.#admitted.push(piece)
        this.#notify()
      }
    }
    await transfer.stored(this.#admitted)
  }

  async #stage(transfer: Transfer, staging: Staging, signal: AbortSignal): Promise<void> {
    const { clock, workers } = this.#needs
    const coding = { clock, workers, signal }
    const more = async (): Promise<void> => {
      const { length } = this.#admitted
      while (this.#admitted.length === length && !this.#isAllAdmitted) await raceSignal(this.#news.promise, signal)
    }
    const entries = new EntryCursor(this.#admitted, transfer.read, true, more)
    const sums = await eachPatch(this.#base.source, [{ entries }], coding, staging.put)
    if (checksumOf(sums) === this.#signed?.version.checksum) await staging.prepare(sums)
    else this.drop()
  }
}
