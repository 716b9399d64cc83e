import { hasCode, quote, toWeightSyncError, WeightSyncError } from '../errors.js'
import { atLeast } from '../history/authority.js'
import type { KeptContribution } from '../history/contribution-box.js'
import { type Based, measureContribution, mergeSource } from '../history/merge-source.js'
import {
  type ContributionRecord,
  describe,
  type ReceiptRecord,
  refOf,
  sizeOf,
  type VersionRecord,
} from '../history/model-records.js'
import { idOf, sortBy } from '../history/record.js'
import { storedPieces } from '../history/replay.js'
import { Serial } from '../history/serial.js'
import type { Answer } from './messages.js'
import type { Network } from './network.js'
import type { Publisher } from './publisher.js'
import type { Held, Live, Replica } from './replica.js'
import { type RoundState, tally } from './round-rules.js'
import { mergeOf, policyOf, writersOf } from './rounds.js'
import { withTransfer } from './transfer.js'
import { Chore } from './waiting.js'

export const MAX_QUEUED = 256
const MAX_KEPT_MERGED = 512
/** Contributions are taken in two at a time, so that memory does not grow with the number of learners. */
const INTAKES = 2
/** After a restart, learners get this long to be seen online before a quorum is counted. */
const GRACE_MS = 3000
const RETRY_MS = 3000

/** The writer's side of rounds: takes contributions in, and merges them when the round closes and its turn comes. */
export class Merger {
  readonly #network: Network
  readonly #replica: Replica
  readonly #publisher: Publisher
  readonly #deliver: (learner: string, receipt: ReceiptRecord) => Promise<void>
  /** Whatever reads or changes the round takes its turn here. */
  readonly #serial = new Serial()
  readonly #intakes = Array.from({ length: INTAKES }, () => new Serial())
  readonly #arriving = new Set<string>()
  readonly #refusals = new Map<string, ReceiptRecord>()
  readonly #excused = new Set<string>()
  readonly #closing: Chore
  readonly #notBefore: number
  #offers = 0
  #sweptAt: string | undefined
  #closedAt: number | undefined

  constructor(
    network: Network,
    replica: Replica,
    publisher: Publisher,
    deliver: (learner: string, receipt: ReceiptRecord) => Promise<void>,
  ) {
    this.#network = network
    this.#replica = replica
    this.#publisher = publisher
    this.#deliver = deliver
    this.#closing = new Chore(network.core, () => this.#serial.run(() => this.#close()))
    this.#notBefore = this.#queued().length > 0 ? Date.now() + GRACE_MS : 0
  }

  /** Call it when the head, the policy or who is online may have changed. */
  review(): void {
    if (this.#queued().length > 0) this.#closing.now()
  }

  view(): Answer<'round'> {
    const { head } = this.#replica.history
    const { missing, quorum, closesAt } = tally(this.#state(), policyOf(this.#network, this.#replica.model), Date.now())
    const contributions = this.#queued().map(({ record }) => ({
      id: idOf(record),
      learner: record.author,
      samples: record.samples,
    }))
    return { base: head ? refOf(head) : null, quorum, contributions, missing, closesAt }
  }

  /** Answers at once. `null` means that there is no verdict yet: one is sent when there is. */
  async offer(record: ContributionRecord, attempt: number): Promise<ReceiptRecord | null> {
    const { core } = this.#network
    core.requireRole('writer', 'take contributions')
    await core.authority.authenticate(record)
    const id = idOf(record)
    const refusal = this.#refusals.get(id)
    if (refusal?.attempt === attempt) return refusal
    if (this.#isQueued(id) || (await mergeOf(this.#replica.history, record))) return this.#receipt(record, attempt)
    if (this.#arriving.has(id)) return null
    if (this.#arriving.size + this.#queued().length >= MAX_QUEUED) {
      return this.#receipt(
        record,
        attempt,
        new WeightSyncError(
          'queue_full',
          `The round holds its limit of ${MAX_QUEUED} contributions. Contribute to the next.`,
        ),
      )
    }
    this.#arriving.add(id)
    const intake = this.#intakes[this.#offers++ % INTAKES].run(() => this.#takeIn(record, attempt), core.signal)
    core.spawn(intake.finally(() => this.#arriving.delete(id)))
    return null
  }

  #queued(): (KeptContribution & { queuedAt: number })[] {
    return this.#replica.history.contributions
      .all()
      .filter((kept): kept is KeptContribution & { queuedAt: number } => kept.queuedAt !== null)
  }

  #isQueued(id: string): boolean {
    return (this.#replica.history.contributions.get(id)?.queuedAt ?? null) !== null
  }

  #state(): RoundState {
    const { board } = this.#network
    const online = board.followers(this.#replica.model).map(({ peer }) => peer)
    return {
      queued: this.#queued().map(({ record, queuedAt }) => ({ learner: record.author, queuedAt })),
      expected: online.filter((peer) => board.roleOf(peer) === 'learner' && !this.#excused.has(peer)),
    }
  }

  async #receipt(record: ContributionRecord, attempt: number | null, error?: WeightSyncError): Promise<ReceiptRecord> {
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
  async #answer(record: ContributionRecord, attempt: number | null, error?: WeightSyncError): Promise<void> {
    const receipt = await this.#receipt(record, attempt, error)
    this.#network.core.spawn(this.#deliver(record.author, receipt).catch(() => {}))
  }

  /** Its base, if it may be merged into the head. Nothing, if this node is behind the learner and cannot tell. */
  async #baseOf(record: ContributionRecord): Promise<VersionRecord | undefined> {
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

  /** The checks that need only the record. Call it in the serial. */
  async #screen(record: ContributionRecord): Promise<VersionRecord | undefined> {
    await this.#sweep()
    if (await mergeOf(this.#replica.history, record)) return undefined
    const base = await this.#baseOf(record)
    if (base && this.#queued().some((kept) => kept.record.author === record.author)) {
      throw new WeightSyncError(
        'already_contributed',
        'A learner counts once a round, and it has contributed to this one. Wait for the merge.',
      )
    }
    if (base && sizeOf(record.pieces) > 2 * base.modelBytes + 2 ** 21)
      throw new WeightSyncError('too_large', 'It is larger than the model.')
    return base
  }

  async #takeIn(record: ContributionRecord, attempt: number): Promise<void> {
    const { core } = this.#network
    const { model, history } = this.#replica
    const { signal } = core
    let held: Held | undefined
    try {
      const base = await this.#serial.run(() => this.#screen(record))
      if (!base) return
      const plan = {
        model,
        pieces: record.pieces,
        suppliers: () => [record.author],
        direct: true,
        purpose: 'Storing it',
      }
      await withTransfer(this.#network, plan, signal, async (transfer) => {
        await transfer.stored(record.pieces)
        held = await this.#replica.hold(base, { signal })
        const norm = await measureContribution({ record, base: held.weights }, transfer.read, { signal })
        held.release()
        const { maxNorm } = policyOf(this.#network, model)
        if (maxNorm !== null && norm > maxNorm) {
          throw new WeightSyncError(
            'norm_exceeded',
            `It moves the weights by ${norm.toPrecision(4)}, and --max-norm is ${maxNorm}.`,
          )
        }
        await this.#serial.run(async () => {
          if (!(await this.#screen(record))) return
          await history.contributions.keep(record, { queuedAt: Date.now() })
          await this.#answer(record, attempt)
        })
      })
    } catch (cause) {
      const error = toWeightSyncError(cause)
      // When the learner is out of reach, it will offer again.
      if (signal.aborted || hasCode(error, 'unavailable', 'gone', 'unreachable', 'stalled', 'busy')) return
      if (!hasCode(cause, 'stale_base', 'already_contributed')) this.#excused.add(record.author)
      await this.#answer(record, attempt, error)
    } finally {
      held?.release()
    }
    this.review()
  }

  /** Settles what the head, the policy or the roster has overtaken. */
  async #sweep(): Promise<void> {
    const { history } = this.#replica
    const head = history.head && idOf(history.head)
    if (head !== this.#sweptAt) {
      this.#sweptAt = head
      this.#closedAt = undefined
      this.#excused.clear()
    }
    for (const { record } of this.#queued()) {
      const merge = await mergeOf(history, record)
      const fault = merge ? undefined : await this.#baseOf(record).then(() => undefined, toWeightSyncError)
      // With a piece lost, it is dropped unanswered, and the learner's next offer brings it back.
      const damaged = record.pieces.some(({ hash }) => !this.#network.core.store.pieces.has(hash))
      if (merge || fault || damaged)
        await history.contributions.keep(record, { queuedAt: null, mergedInto: merge?.seq ?? null })
      if (fault) await this.#answer(record, null, fault)
    }
    const merged = history.contributions.all().filter(({ mergedInto, outgoing }) => mergedInto !== null && !outgoing)
    merged.sort((a, b) => (b.mergedInto ?? 0) - (a.mergedInto ?? 0))
    for (const { record } of merged.slice(MAX_KEPT_MERGED)) await history.contributions.drop(idOf(record))
  }

  async #close(): Promise<void> {
    const { core } = this.#network
    const { model, history, live } = this.#replica
    await this.#sweep()
    const policy = policyOf(this.#network, model)
    const now = Date.now()
    const { closed, closesAt } = tally(this.#state(), policy, now)
    const turn = writersOf(this.#network, model).indexOf(core.peer)
    if (closesAt === null || turn < 0 || !live || !history.head) return
    this.#closedAt = closed ? (this.#closedAt ?? now) : undefined
    const mergeAt = Math.max(
      this.#notBefore,
      this.#closedAt === undefined ? closesAt : this.#closedAt + turn * policy.takeover,
    )
    if (mergeAt > now) return this.#closing.within(mergeAt - now)
    try {
      await this.#merge(this.#sweptAt as string)
    } catch (error) {
      if (!hasCode(error, 'head_moved')) core.report(error, { model })
      this.#closing.within(RETRY_MS)
    }
    await this.#sweep()
  }

  async #merge(expect: string): Promise<void> {
    const { signal, store } = this.#network.core
    const { model, history } = this.#replica
    const { strategy, trim, exclude } = policyOf(this.#network, model)
    const records = sortBy(
      this.#queued().map(({ record }) => record),
      idOf,
    )
    const holds = new Map<string, Held>()
    const weightsAt = async ({ base }: ContributionRecord, live: Live): Promise<Based['base']> => {
      if (base.id === idOf(live.version)) return live.weights
      const held = holds.get(base.id) ?? (await this.#replica.hold(await history.branch.resolve(base), { signal }))
      holds.set(base.id, held)
      return held.weights
    }
    try {
      await this.#publisher.publish(
        async (live) => {
          if (!live) throw new WeightSyncError('damaged', `Model ${quote(model)} has no live weights to merge into.`)
          const based: Based[] = []
          for (const record of records) based.push({ record, base: await weightsAt(record, live) })
          const source = mergeSource(live.weights, based, { strategy, trim, exclude }, storedPieces(store.pieces))
          const contributors = records.map((record) => ({
            id: idOf(record),
            learner: record.author,
            samples: record.samples,
          }))
          return {
            source,
            allowNonFinite: true,
            facts: () => ({ kind: 'merge', merge: { strategy, trim, exclude, contributors, ...source.totals() } }),
          }
        },
        { signal, expect, rereadable: true },
      )
    } finally {
      for (const held of holds.values()) held.release()
    }
  }
}
