import { type ErrorCode, toWeightSyncError, WeightSyncError } from '../../errors.js'
import { atLeast } from '../../history/records/authority.js'
import {
  type ContributionRecord,
  describe,
  keepsWeights,
  type ReceiptRecord,
  refOf,
  type VersionRecord,
  type VersionRef,
} from '../../history/records/model-records.js'
import { idOf } from '../../history/records/record.js'
import { MAX_STALENESS } from '../../history/records/rules.js'
import { JobQueue } from '../../job-queue.js'
import type { Round } from '../api.js'
import { targetOf } from '../members/names.js'
import { knownCode, problemOf } from '../runtime/problems.js'
import { mergeOf } from './merge-of.js'
import type { Receipts } from './receipts.js'
import type { RoundNeeds } from './rounds.js'
import type { RoundState } from './rules.js'

export const MAX_KEPT_MERGED = 512
const MAX_NAMED_REFUSALS = 256
/** After a restart, learners get this long to be seen online before a quorum is counted. */
const RESUME_MS = 3000

interface OpenRoundNeeds extends RoundNeeds {
  receipts: Receipts
}

/** The contributions that a writer keeps for the next merge. Its times are by the monotonic clock. */
export class OpenRound {
  /** Whatever reads or changes the round takes its turn here. */
  readonly queue = new JobQueue()
  /** Each learner's last refusal. The round does not wait for one that it `excuses`. */
  readonly #refusals = new Map<string, { code: ErrorCode; message: string; excuses: boolean }>()
  /** The head that the round builds on. */
  sweptAt: string | undefined
  closedAt: number | undefined
  /** Until then a round that has outlived a restart is not merged. */
  readonly resumesAt: number
  /** The learners that were online when the round opened. */
  #present = new Set<string>()
  readonly #stalenesses = new Map<string, number>()
  readonly #needs: OpenRoundNeeds
  readonly #arrivals = new Map<string, number>()

  constructor(needs: OpenRoundNeeds) {
    this.#needs = needs
    const { clock, history } = needs
    // Only the date outlives a restart. If it has gone back, the deadline starts afresh.
    for (const { record, queuedAt } of history.contributions.all())
      if (queuedAt !== null) this.#arrivals.set(idOf(record), clock.now() - Math.max(0, clock.date() - queuedAt))
    this.resumesAt = this.#arrivals.size > 0 ? clock.now() + RESUME_MS : -Infinity
  }

  queued(): ContributionRecord[] {
    return this.#needs.history.contributions.all().flatMap(({ record, queuedAt }) => (queuedAt === null ? [] : record))
  }

  async add(record: ContributionRecord): Promise<void> {
    const { clock, history } = this.#needs
    if (this.queued().length === 0) this.#present = new Set(this.#learners())
    this.#stalenesses.set(idOf(record), await this.stalenessOf(record))
    this.#arrivals.set(idOf(record), clock.now())
    this.#refusals.delete(record.author)
    await history.contributions.keep(record, { queuedAt: clock.date() })
  }

  refuse(learner: string, { code, message }: WeightSyncError, { excuses = false } = {}): void {
    if (this.queued().some(({ author }) => author === learner)) return
    excuses ||= this.#refusals.get(learner)?.excuses ?? false
    this.#refusals.set(learner, { code, message: problemOf(code, message, 0, {}).message, excuses })
  }

  /** A learner's own word that its work did not fit the model. */
  async hearOf({ author, refusal }: ReceiptRecord): Promise<void> {
    const { problems, noticeboard, replica } = this.#needs
    if (!refusal || refusal.head?.id !== replica.headRef?.id || !atLeast(noticeboard.roleOf(author), 'learner')) return
    const code = knownCode(refusal.code)
    const message = `${author} refused its own contribution: ${refusal.message}`
    problems.report(new WeightSyncError(code, message), { model: replica.model, peer: author })
    await this.queue.run(async () => {
      await this.sweep()
      if (refusal.head?.id === this.sweptAt) this.refuse(author, new WeightSyncError(code, refusal.message))
    })
  }

  refused(): Round['refused'] {
    const isCurrent = this.sweptAt === this.#needs.replica.headRef?.id
    const all = isCurrent ? [...this.#refusals].slice(-MAX_NAMED_REFUSALS) : []
    return all.map(([learner, { code, message }]) => ({ learner, code, message }))
  }

  state(): RoundState {
    const online = this.#learners()
    if (this.#needs.clock.now() <= this.resumesAt) for (const peer of online) this.#present.add(peer)
    const expected = online.filter((peer) => !this.#refusals.get(peer)?.excuses)
    return {
      queued: this.queued().map((record) => ({
        learner: record.author,
        queuedAt: this.#arrivals.get(idOf(record)) ?? 0,
      })),
      expected,
      excused: online.filter((peer) => !expected.includes(peer)),
      late: this.queued().length > 0 ? expected.filter((peer) => !this.#present.has(peer)) : [],
    }
  }

  /** How many versions with other weights have come after its base. */
  async stalenessOf({ base }: ContributionRecord): Promise<number> {
    let staleness = 0
    for await (const version of this.#needs.history.branch.walk()) {
      if (version.seq <= base.seq) break
      if (!keepsWeights(version)) staleness++
    }
    return staleness
  }

  /** Whether a rollback has left its base out of the versions that the head's weights come from. */
  async #isUndone({ base }: ContributionRecord): Promise<boolean> {
    let source: VersionRef | undefined
    for await (const version of this.#needs.history.branch.walk()) {
      if (version.seq <= base.seq) break
      if (version.restores && !keepsWeights(version) && version.seq <= (source?.seq ?? Infinity))
        source = version.restores
    }
    return !!source && source.seq <= base.seq && source.id !== base.id
  }

  /** As of the last sweep. */
  knownStalenessOf(record: ContributionRecord): number | undefined {
    return this.#stalenesses.get(idOf(record))
  }

  /** One that is on hold or on a channel does not get the head, and so is not waited for. */
  #learners(): string[] {
    const { noticeboard, channels, history } = this.#needs
    return noticeboard
      .followers(history.model)
      .filter((member) => targetOf(member, history.model, channels) === 'head')
      .flatMap(({ peer }) => (noticeboard.roleOf(peer) === 'learner' ? peer : []))
  }

  /** Its base, if it may be merged into the head. Nothing, if this node is behind the learner and cannot tell. */
  async baseOf(record: ContributionRecord): Promise<VersionRecord | undefined> {
    const { authority, policies, history } = this.#needs
    const { model, head } = history
    if (!atLeast(authority.roleOf(record.author, record.credential), 'learner'))
      throw new WeightSyncError('forbidden', 'It does not have the learner role.')
    if (!head || record.base.seq > head.seq || (record.base.seq === head.seq && record.base.id < idOf(head)))
      return undefined
    const base = await history.branch.at(record.base.seq)
    const isNear = base && idOf(base) === record.base.id && head.seq - base.seq <= MAX_STALENESS
    const isFresh = isNear && (await this.stalenessOf(record)) <= policies.of(model).maxStaleness
    const isUndone = isNear && (await this.#isUndone(record))
    if (!isFresh || isUndone || !history.baseOf(record.base.id)) {
      const start = `Its base is version ${record.base.seq} (${record.base.id.slice(0, 12)}), and the head is ${describe(model, refOf(head))}.`
      const remedy = isUndone
        ? 'That base was rolled back. Start again from the head.'
        : 'Start again from the head, or raise --max-staleness.'
      throw new WeightSyncError('stale_base', `${start} ${remedy}`)
    }
    if (base.layout.hash !== head.layout.hash)
      throw new WeightSyncError('layout_mismatch', 'The layout has changed since its base. Start again from the head.')
    return base
  }

  /** Settles what the head, the policy or the roster has overtaken. */
  async sweep(): Promise<void> {
    const { pieces, history, receipts } = this.#needs
    const head = history.head && idOf(history.head)
    if (head !== this.sweptAt) {
      this.sweptAt = head
      this.closedAt = undefined
      this.#refusals.clear()
    }
    for (const record of this.queued()) {
      const merge = await mergeOf(history, record)
      const base = merge ? undefined : await this.baseOf(record).catch(toWeightSyncError)
      const fault = base instanceof WeightSyncError ? base : undefined
      if (fault?.code === 'io_error') throw fault
      // With a piece lost, or a head that has stepped back below its base, it is dropped unanswered, and
      // the learner's next offer brings it back.
      if (base && !fault && pieces.hasAll(record.pieces)) {
        this.#stalenesses.set(idOf(record), await this.stalenessOf(record))
        continue
      }
      await history.contributions.keep(record, { queuedAt: null, mergedInto: merge?.seq ?? null })
      this.#arrivals.delete(idOf(record))
      this.#stalenesses.delete(idOf(record))
      if (fault) this.refuse(record.author, fault)
      if (fault) await receipts.send(record, null, fault)
    }
    const merged = history.contributions
      .all()
      .filter(({ mergedInto, outgoing, queuedAt }) => mergedInto !== null && !outgoing && queuedAt === null)
    merged.sort((a, b) => (b.mergedInto ?? 0) - (a.mergedInto ?? 0))
    for (const { record } of merged.slice(MAX_KEPT_MERGED)) await history.contributions.drop(idOf(record))
  }
}
