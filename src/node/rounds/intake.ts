import { hasCode, toWeightSyncError, WeightSyncError } from '../../errors.js'
import { measureContribution } from '../../history/content/contribution.js'
import {
  type ContributionRecord,
  type ReceiptRecord,
  sizeOf,
  type VersionRecord,
} from '../../history/records/model-records.js'
import { idOf } from '../../history/records/record.js'
import { JobQueue } from '../../job-queue.js'
import type { Transfer } from '../transfer/transfer.js'
import { mergeOf } from './merge-of.js'
import type { Merger } from './merger.js'
import type { OpenRound } from './open-round.js'
import type { Receipts } from './receipts.js'
import type { RoundNeeds } from './rounds.js'

/** Contributions are taken in two at a time, so that memory does not grow with the number of learners. */
const AT_ONCE = 2
const MAX_QUEUED = 256

interface IntakeNeeds extends RoundNeeds {
  round: OpenRound
  receipts: Receipts
  merger: Pick<Merger, 'closeIfDue'>
}

/** Fetches and checks the contributions that learners offer, and puts them in the open round or refuses them. */
export class Intake {
  readonly #needs: IntakeNeeds
  readonly #queue = new JobQueue(AT_ONCE)
  readonly #arriving = new Set<string>()

  constructor(needs: IntakeNeeds) {
    this.#needs = needs
  }

  /** Answers at once. `null` means that there is no verdict yet: one is sent when there is. */
  async offer(record: ContributionRecord, attempt: number): Promise<ReceiptRecord | null> {
    const { tasks, identity, authority, pool, history, round, receipts } = this.#needs
    identity.requireRole('writer', 'take contributions')
    await authority.authenticate(record)
    const id = idOf(record)
    const refusal = receipts.refusalOf(id)
    if (refusal?.attempt === attempt) return refusal
    if (round.queued().some((queued) => idOf(queued) === id) || (await mergeOf(history, record)))
      return receipts.sign(record, attempt)
    if (this.#arriving.has(id)) return null
    if (this.#arriving.size + round.queued().length >= MAX_QUEUED) {
      const message = `The round holds its limit of ${MAX_QUEUED} contributions. Contribute to the next.`
      return receipts.sign(record, attempt, new WeightSyncError('queue_full', message))
    }
    const giveBack = pool.take(JSON.stringify(record).length, 'Taking the offer')
    this.#arriving.add(id)
    const ended = (): void => {
      giveBack()
      this.#arriving.delete(id)
    }
    tasks.spawn(this.#queue.run(() => this.#judge(record, attempt), tasks.signal).finally(ended))
    return null
  }

  /** The checks that need only the record. Call it in the round's queue. */
  async #screen(record: ContributionRecord): Promise<VersionRecord | undefined> {
    const { replica, round } = this.#needs
    await round.sweep()
    if (await mergeOf(replica.history, record)) return undefined
    const base = await round.baseOf(record)
    if (base && round.queued().some(({ author }) => author === record.author)) {
      throw new WeightSyncError(
        'already_contributed',
        'A learner counts once a round, and it has contributed to this one. Wait for the merge.',
      )
    }
    if (base && sizeOf(record.pieces) > 2.01 * base.modelBytes + 2 ** 24)
      throw new WeightSyncError('too_large', 'It is larger than the model.')
    return base
  }

  async #judge(record: ContributionRecord, attempt: number): Promise<void> {
    const { tasks, round, receipts, merger } = this.#needs
    try {
      await this.#takeIn(record, attempt)
    } catch (cause) {
      const error = toWeightSyncError(cause)
      // The learner will offer again, when it is in reach or this node's own trouble has passed.
      if (tasks.signal.aborted || hasCode(error, 'unavailable', 'gone', 'unreachable', 'stalled', 'busy', 'damaged'))
        return
      round.refuse(record.author, error, { excuses: !hasCode(cause, 'stale_base', 'already_contributed') })
      await receipts.send(record, attempt, error)
    }
    merger.closeIfDue()
  }

  async #takeIn(record: ContributionRecord, attempt: number): Promise<void> {
    const { room, transfers, history, round, receipts } = this.#needs
    const { model } = history
    const base = await round.queue.run(() => this.#screen(record))
    if (!base) return
    const reservation = room.reservation({ purpose: 'Storing it', needsSnapshot: true })
    const plan = { model, pieces: record.pieces, suppliers: () => [record.author], direct: true }
    await transfers.run(plan, reservation, async (transfer) => {
      await transfer.stored(record.pieces)
      await this.#measure(record, base, transfer)
      const enter = async (): Promise<void> => {
        if (!(await this.#screen(record))) return
        await round.add(record)
        await receipts.send(record, attempt)
      }
      await reservation.forRecords(history.contributions.bytesOf(record), () => round.queue.run(enter))
    })
  }

  async #measure(record: ContributionRecord, base: VersionRecord, transfer: Transfer): Promise<void> {
    const {
      clock,
      tasks: { signal },
      policies,
      replica,
    } = this.#needs
    const opened = await replica.open(base, { signal, leavesFree: base.modelBytes })
    const norm = await measureContribution({ record, base: opened.source }, transfer.read, { clock, signal }).finally(
      opened.release,
    )
    const { maxNorm } = policies.of(replica.model)
    if (maxNorm === null || norm <= maxNorm) return
    throw new WeightSyncError(
      'norm_exceeded',
      `It moves the weights by ${norm.toPrecision(4)}, and --max-norm is ${maxNorm}.`,
    )
  }
}
