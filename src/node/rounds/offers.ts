import { EventEmitter } from 'node:events'
import { printable, WeightSyncError } from '../../errors.js'
import {
  type ContributionRecord,
  nameOf,
  type ReceiptRecord,
  type VersionRecord,
} from '../../history/records/model-records.js'
import { checkSignature, idOf } from '../../history/records/record.js'
import { MAX_STALENESS } from '../../history/records/rules.js'
import { knownCode } from '../runtime/problems.js'
import type { BackgroundJob } from '../runtime/tasks.js'
import type { Intake } from './intake.js'
import { mergeOf } from './merge-of.js'
import type { OpenRound } from './open-round.js'
import { NO_CONTRIBUTION, type Receipts } from './receipts.js'
import type { RoundNeeds } from './rounds.js'
import { WRITERS_OFFERED } from './rules.js'

const OFFER_EVERY_MS = 2000
/** For a writer that has it. A record is a good part of a sparse upload, and a round may last for minutes. */
const REMIND_EVERY_MS = 30_000

interface OfferEvents {
  received: [id: string]
  refused: [id: string, error: WeightSyncError]
}

interface OffersNeeds extends RoundNeeds {
  /** This node's own, for when it is a writer too. */
  intake: Pick<Intake, 'offer'>
  receipts: Receipts
  round: OpenRound
}

/** Offers each of this node's contributions until a version of its branch has merged it, or a writer refuses it. */
export class Offers extends EventEmitter<OfferEvents> {
  readonly #needs: OffersNeeds
  readonly #attempts = new Map<string, number>()
  readonly #inFlight = new Set<string>()
  /** By contribution and writer: when it last said that it has it, and how things stood then. */
  readonly #received = new Map<string, Map<string, { at: number; setting: string }>>()
  readonly #offering: BackgroundJob
  /** Versions that have left the branch. At first it is not known whether any did before a crash. */
  #undone: VersionRecord[] | undefined = []

  constructor(needs: OffersNeeds) {
    super()
    this.#needs = needs
    const { tasks, replica, receipts } = needs
    this.#offering = tasks.job(() => this.#offerAll())
    receipts.on('own', (receipt) => tasks.spawn(this.take(receipt)))
    replica.on('settled', (_, left) => {
      if (left.length > 0) this.#undone = [...(this.#undone ?? []), ...left]
      this.offerNow()
    })
  }

  outgoing(): ContributionRecord[] {
    return this.#needs.replica.history.contributions.all().flatMap(({ outgoing, record }) => (outgoing ? record : []))
  }

  /** Call it when the writers may have changed. */
  offerNow(): void {
    if (this.#undone || this.outgoing().length > 0) this.#offering.now()
  }

  /** For a call that waits to hear of it, even if the writers have answered before. */
  offerAnew(id: string): void {
    this.#received.delete(id)
    this.offerNow()
  }

  /** Only the writer whose turn is first can refuse: one that is further back may see another head. */
  async take(receipt: ReceiptRecord): Promise<void> {
    const { problems, peer, authority, noticeboard, policies, history } = this.#needs
    const { model } = history
    const { author, contribution: id, attempt, refusal } = receipt
    await checkSignature(receipt, authority.mesh)
    if (id === NO_CONTRIBUTION) return this.#needs.round.hearOf(receipt)
    if (noticeboard.roleOf(author) !== 'writer')
      throw new WeightSyncError('forbidden', `${author} is no writer, so its receipt counts for nothing.`)
    if (!refusal) this.emit('received', id)
    const kept = history.contributions.get(id)
    if (refusal) this.#received.get(id)?.delete(author)
    else this.#received.get(id)?.set(author, { at: this.#needs.env.now(), setting: this.#settingOf(author) })
    if (!kept?.outgoing || ![null, this.#attempts.get(id)].includes(attempt) || author !== policies.writers(model)[0])
      return
    // No round can still take it, so the writer knows of its merge, which this node's log has skipped.
    const isLongMerged = !refusal && history.branch.floor > kept.record.base.seq + MAX_STALENESS
    if (!refusal && !isLongMerged) return
    await history.contributions.keep(kept.record, { outgoing: false })
    this.#forget(id)
    if (!refusal) return
    const details = { id, head: refusal.head }
    const error = new WeightSyncError(knownCode(refusal.code), printable(refusal.message), { details })
    this.emit('refused', id, error)
    if (author !== peer) problems.report(error, { model })
  }

  /** If any of this changes, a writer may have let a contribution go, or come to be the one that can refuse it. */
  #settingOf(writer: string): string {
    const { noticeboard, policies, replica } = this.#needs
    const { model, headRef } = replica
    const theirs = noticeboard.positionOf(writer, model)?.head
    const counters = [noticeboard.members.get(writer)?.card.counter, noticeboard.rule('policy', model)?.counter]
    return String([headRef?.id, theirs?.id, policies.writers(model)[0], ...counters])
  }

  #forget(id: string): void {
    this.#attempts.delete(id)
    this.#received.delete(id)
  }

  /** Contributions whose merge has lost a fork are on offer again. */
  async #takeBack(undone: VersionRecord[]): Promise<void> {
    const { problems, peer, history } = this.#needs
    const { model } = history
    for (const { record, mergedInto } of history.contributions.all()) {
      if (record.author !== peer || mergedInto === null || mergedInto < history.branch.floor) continue
      if (!(await mergeOf(history, record)))
        await history.contributions.keep(record, { outgoing: true, mergedInto: null })
    }
    for (const version of undone) {
      for (const { id } of version.merge?.contributors.filter(({ learner }) => learner === peer) ?? []) {
        if (history.contributions.get(id)) continue
        const message = `Contribution ${id.slice(0, 12)} was merged into ${nameOf(version)}, which another branch has replaced, and it is no longer stored here. Contribute again from the head.`
        problems.report(new WeightSyncError('head_moved', message), { model })
      }
    }
  }

  async #offerAll(): Promise<void> {
    const { tasks, deletions, policies, history } = this.#needs
    const { model } = history
    const undone = this.#undone
    if (undone || this.outgoing().length > 0) this.#offering.within(OFFER_EVERY_MS)
    if (undone) await this.#takeBack(undone)
    if (this.#undone === undone) this.#undone = undefined
    for (const record of this.outgoing()) {
      const merge = await mergeOf(history, record)
      if (merge || record.base.seq <= (deletions.of(model)?.last.seq ?? 0)) {
        await history.contributions.keep(record, { outgoing: false, mergedInto: merge?.seq ?? null })
        this.#forget(idOf(record))
      } else
        for (const writer of policies.writers(model).slice(0, WRITERS_OFFERED)) tasks.spawn(this.#offer(writer, record))
    }
  }

  async #offer(writer: string, contribution: ContributionRecord): Promise<void> {
    const { env, peer, requests, intake } = this.#needs
    const id = idOf(contribution)
    const key = `${writer}/${id}`
    if (!this.#received.has(id)) this.#received.set(id, new Map())
    const known = this.#received.get(id)?.get(writer)
    if (
      this.#inFlight.has(key) ||
      (known?.setting === this.#settingOf(writer) && env.now() < known.at + REMIND_EVERY_MS)
    )
      return
    this.#inFlight.add(key)
    const attempt = this.#attempts.get(id) ?? env.randomBytes(6).readUIntBE(0, 6)
    this.#attempts.set(id, attempt)
    const offering =
      writer === peer
        ? intake.offer(contribution, attempt)
        : requests.ask(writer, 'offer', { contribution, attempt }).then(({ receipt }) => receipt)
    // A writer that cannot answer now is asked again.
    await offering
      .then(
        (receipt) => receipt && this.take(receipt),
        () => {},
      )
      .finally(() => this.#inFlight.delete(key))
  }
}
