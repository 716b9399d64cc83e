import { raceSignal } from 'race-signal'
import { hasCode, quote, WeightSyncError } from '../../errors.js'
import { ENTRY_HEADER_BYTES } from '../../framing/entries.js'
import { EntryCursor } from '../../history/content/payload.js'
import { FILL_AHEAD } from '../../history/content/whole-copy.js'
import { type PieceRef, sizeOf, type VersionRecord } from '../../history/records/model-records.js'
import { idOf } from '../../history/records/record.js'
import { checksumOf } from '../../weights/codecs/checksum.js'
import { BLOCK_BYTES, MAX_TENSORS } from '../../weights/tensors/layout.js'
import type { Staged } from '../replica/holder.js'
import { sharedController, withSignals } from '../runtime/waiting.js'
import type { Transfer } from '../transfer/transfer.js'
import type { FollowNeeds } from './following.js'
import { type Stage, type Subject, stageFor } from './preview-stage.js'

/** What a preview has done toward its version. Its pieces are in the store. */
export interface Previewed extends Pick<Subject, 'base'> {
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
 * A version that its author has yet to sign, fetched and staged as its pieces are told of. It commits nothing, and takes
 * only room that is to spare. If it fails, the version is followed as any other.
 */
export class Preview {
  /** Resolves once it has given all its room back. */
  readonly ended: Promise<void>
  readonly author: string
  readonly #needs: FollowNeeds
  readonly #subject: Subject
  readonly #stop = sharedController()
  readonly #outcome = Promise.withResolvers<Previewed | undefined>()
  readonly #told: PieceRef[] = []
  /** Those of them that are being fetched. */
  readonly #admitted: PieceRef[] = []
  #loss: unknown
  #news = Promise.withResolvers<void>()
  #signed: (Adoption & { version: VersionRecord }) | undefined

  constructor(needs: FollowNeeds, subject: Subject, author: string) {
    this.#needs = needs
    this.#subject = subject
    this.author = author
    this.ended = withSignals([needs.stopped, this.#stop.signal], (signal) => this.#run(signal))
      .catch((error: unknown) => this.#fail(error))
      // Those of a version that was signed are wanted anyway.
      .then(() => (this.#signed ? undefined : needs.pieces.removeOrphans(this.#hashes)))
  }

  get isDropped(): boolean {
    return this.#stop.signal.aborted
  }

  get isSigned(): boolean {
    return this.#signed !== undefined
  }

  /** A delta is never larger than its model, nor has more pieces than that has blocks. A whole copy has fewer still. */
  extend(from: number, pieces: readonly PieceRef[]): void {
    const { base, modelBytes } = this.#subject
    const blocks = base?.source.layout.blocks.length ?? MAX_TENSORS + modelBytes / BLOCK_BYTES
    const all = [...this.#told, ...pieces]
    const isTooLarge = all.length > blocks || sizeOf(all) > modelBytes + blocks * ENTRY_HEADER_BYTES
    if (from !== this.#told.length || isTooLarge) this.drop()
    else this.#tell(pieces)
  }

  /** For a version whose signature has been checked. Nothing, if this is not its preview, or is of no use. */
  complete(version: VersionRecord, adoption: Adoption): Promise<Previewed | undefined> {
    const { base, layout, modelBytes } = this.#subject
    const isItsPreview =
      (base ? version.delta && version.parent === idOf(base.version) : !version.delta) &&
      version.layout.hash === layout.hash &&
      version.modelBytes === modelBytes &&
      this.#told.every(({ hash, size }, at) => version.pieces[at]?.hash === hash && version.pieces[at].size === size)
    if (!isItsPreview || this.#signed) {
      this.drop()
      return this.ended.then(() => undefined)
    }
    this.#signed = { ...adoption, version }
    this.#tell(version.pieces.slice(this.#told.length))
    const failed = this.ended.then(() => (this.#loss ? Promise.reject(this.#loss) : undefined))
    return Promise.race([this.#outcome.promise, failed])
  }

  /** Also for one that has served its purpose. */
  drop(): void {
    this.#stop.abort(new WeightSyncError('aborted', 'The preview was dropped.'))
  }

  /** Once it is signed, it has waited for all who could supply it, and another transfer would only wait as long again. */
  #fail(error: unknown): void {
    if (this.#signed && hasCode(error, 'unavailable')) this.#loss = error
    this.drop()
  }

  get #hashes(): string[] {
    return [this.#subject.layout, ...this.#admitted].map(({ hash }) => hash)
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
    const { room, transfers, holder, replica } = this.#needs
    const { model } = replica
    const { base, modelBytes } = this.#subject
    const purpose = `Fetching a preview of ${quote(model)}`
    const plan = {
      ...{ model, pieces: [], author: this.author, raw: { has: () => !base } },
      suppliers: () => this.#signed?.suppliers() ?? [this.author],
      onBytes: (done: number, total: number) => this.#signed?.onBytes(done, total),
    }
    const work = async (transfer: Transfer): Promise<void> => {
      if (!base && !(await this.#admit(transfer, [this.#subject.layout], modelBytes))) return
      const stage = await stageFor(this.#subject, holder, transfer.read, purpose)
      const orDrop = (part: Promise<void>): Promise<void> => part.catch((error: unknown) => this.#fail(error))
      try {
        await Promise.all([
          orDrop(this.#fetch(transfer, signal)),
          stage && orDrop(this.#stage(transfer, stage, signal)),
        ])
        signal.throwIfAborted()
        this.#outcome.resolve({ base, staged: stage?.staging, fetchedBytes: transfer.takeCount() })
        // Its claim on the pieces, and what it has staged, last until it is dropped.
        await raceSignal(new Promise(() => {}), signal)
      } finally {
        stage?.staging.discard()
      }
    }
    const intent = base ? { needsSnapshot: true } : { needsSnapshot: false, incoming: { model, modelBytes } }
    await transfers.run(plan, room.reservation({ purpose, ...intent }), work, signal).finally(() => this.drop())
  }

  get #isAllAdmitted(): boolean {
    return this.isSigned && this.#admitted.length === this.#told.length
  }

  /** Begins to fetch them, if there is room to spare for them and for so many bytes to come. */
  async #admit(transfer: Transfer, more: PieceRef[], toCome = 0): Promise<boolean> {
    const { room, pieces } = this.#needs
    const fits = await room.fits(pieces.roomFor(more) + toCome, this.#subject.modelBytes)
    if (fits) await transfer.fetch(more)
    return fits
  }

  async #fetch(transfer: Transfer, signal: AbortSignal): Promise<void> {
    while (!this.#isAllAdmitted) {
      const more = this.#told.slice(this.#admitted.length)
      if (more.length === 0) await raceSignal(this.#news.promise, signal)
      else {
        if (!(await this.#admit(transfer, more))) return this.drop()
        for (const piece of more) this.#admitted.push(piece)
        this.#notify()
      }
    }
    await transfer.stored([this.#subject.layout, ...this.#admitted])
  }

  async #stage(transfer: Transfer, { staging, fill }: Stage, signal: AbortSignal): Promise<void> {
    const { clock, workers } = this.#needs
    const more = async (): Promise<void> => {
      const { length } = this.#admitted
      while (this.#admitted.length === length && !this.#isAllAdmitted) await raceSignal(this.#news.promise, signal)
    }
    const entries = new EntryCursor(this.#admitted, transfer.read, FILL_AHEAD, more)
    const sums = await fill(entries, { clock, workers, signal })
    if (checksumOf(sums) === this.#signed?.version.checksum) await staging.prepare(sums)
    else this.drop()
  }
}
