import { toWeightSyncError, WeightSyncError } from '../../errors.js'
import { atLeast } from '../../history/records/authority.js'
import {
  type ContributionRecord,
  describe,
  type ReceiptRecord,
  refOf,
  type VersionRecord,
} from '../../history/records/model-records.js'
import { idOf } from '../../history/records/record.js'
import type { KeptContribution } from '../../history/store/contribution-box.js'
import { Serial } from '../../job-queue.js'
import type { Network } from '../network.js'
import type { Replica } from '../replica/replica.js'
import { mergeOf, policyOf } from './policies.js'
import type { RoundState } from './rules.js'

export const MAX_QUEUED = 256
const MAX_KEPT_MERGED = 512

/** The contributions that a writer holds for the next merge, and its verdicts on them. */
export class OpenRound {
  /** Whatever reads or changes the round takes its turn here. */
  readonly serial = new Serial()
  /** Learners whose contribution was refused, and whom the round does not wait for. */
  readonly excused = new Set<string>()
  /** The head that the round builds on. */
  sweptAt: string | undefined
  closedAt: number | undefined
  readonly #network: Network
  readonly #replica: Replica
  readonly #deliver: (learner: string, receipt: ReceiptRecord) => Promise<void>
  readonly #refusals = new Map<string, ReceiptRecord>()

  constructor(network: Network, replica: Replica, deliver: (learner: string, receipt: ReceiptRecord) => Promise<void>) {
    this.#network = network
    this.#replica = replica
    this.#deliver = deliver
  }

  refusalOf(id: string): ReceiptRecord | undefined {
    return this.#refusals.get(id)
  }

  queued(): (KeptContribution & { queuedAt: number })[] {
    return this.#replica.history.contributions
      .all()
      .filter((kept): kept is KeptContribution & { queuedAt: number } => kept.queuedAt !== null)
  }

  isQueued(id: string): boolean {
    return (this.#replica.history.contributions.get(id)?.queuedAt ?? null) !== null
  }

  state(): RoundState {
    const { board } = this.#network
    const online = board.followers(this.#replica.model).map(({ peer }) => peer)
    return {
      queued: this.queued().map(({ record, queuedAt }) => ({ learner: record.author, queuedAt })),
      expected: online.filter((peer) => board.roleOf(peer) === 'learner' && !this.excused.has(peer)),
    }
  }

  async receipt(record: ContributionRecord, attempt: number | null, error?: WeightSyncError): Promise<ReceiptRecord> {
    const { core } = this.#network
    const { model, history } = this.#replica
    const contribution = idOf(record)
    const about = `Refused contribution ${contribution.slice(0, 12)} from ${record.author}`
    const problem =
      error &&
      core.report(new WeightSyncError(error.code, `${about}: ${error.message}`), { model, peer: record.author })
    const refusal = problem
      ? { code: problem.code, message: problem.message, head: history.head ? refOf(history.head) : null }
      : null
    const receipt = await core.signer.sign<ReceiptRecord>({ type: 'receipt', model, contribution, attempt, refusal })
    if (refusal) this.#refusals.set(contribution, receipt)
    if (this.#refusals.size > MAX_QUEUED) this.#refusals.delete(this.#refusals.keys().next().value as string)
    return receipt
  }

  /** A receipt that is lost on the way is given again at the learner's next offer. */
  async answer(record: ContributionRecord, attempt: number | null, error?: WeightSyncError): Promise<void> {
    const receipt = await this.receipt(record, attempt, error)
    this.#network.core.spawn(this.#deliver(record.author, receipt).catch(() => {}))
  }

  /** Its base, if it may be merged into the head. Nothing, if this node is behind the learner and cannot tell. */
  async baseOf(record: ContributionRecord): Promise<VersionRecord | undefined> {
    const { model, history } = this.#replica
    const { head } = history
    if (!atLeast(this.#network.core.authority.roleOf(record.author, record.credential), 'learner')) {
      throw new WeightSyncError('forbidden', 'It does not have the learner role.')
    }
    if (!head || record.base.seq > head.seq || (record.base.seq === head.seq && record.base.id < idOf(head)))
      return undefined
    const { maxStaleness } = policyOf(this.#network, model)
    const base = await history.branch.at(record.base.seq)
    if (
      !base ||
      idOf(base) !== record.base.id ||
      head.seq - base.seq > maxStaleness ||
      !history.route(record.base.id)
    ) {
      const start = `Its base is version ${record.base.seq} (${record.base.id.slice(0, 12)}), and the head is ${describe(model, refOf(head))}.`
      throw new WeightSyncError('stale_base', `${start} Start again from the head, or raise --max-staleness.`)
    }
    if (base.layout.hash !== head.layout.hash)
      throw new WeightSyncError('layout_mismatch', 'The layout has changed since its base. Start again from the head.')
    return base
  }

  /** Settles what the head, the policy or the roster has overtaken. */
  async sweep(): Promise<void> {
    const { history } = this.#replica
    const head = history.head && idOf(history.head)
    if (head !== this.sweptAt) {
      this.sweptAt = head
      this.closedAt = undefined
      this.excused.clear()
    }
    for (const { record } of this.queued()) {
      const merge = await mergeOf(history, record)
      const fault = merge ? undefined : await this.baseOf(record).then(() => undefined, toWeightSyncError)
      // With a piece lost, it is dropped unanswered, and the learner's next offer brings it back.
      const damaged = record.pieces.some(({ hash }) => !this.#network.core.store.pieces.has(hash))
      if (merge || fault || damaged)
        await history.contributions.keep(record, { queuedAt: null, mergedInto: merge?.seq ?? null })
      if (fault) await this.answer(record, null, fault)
    }
    const merged = history.contributions.all().filter(({ mergedInto, outgoing }) => mergedInto !== null && !outgoing)
    merged.sort((a, b) => (b.mergedInto ?? 0) - (a.mergedInto ?? 0))
    for (const { record } of merged.slice(MAX_KEPT_MERGED)) await history.contributions.drop(idOf(record))
  }
}
