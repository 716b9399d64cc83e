import { hasCode, toWeightSyncError, WeightSyncError } from '../../errors.js'
import { measureContribution } from '../../history/content/merge-source.js'
import {
  type ContributionRecord,
  type ReceiptRecord,
  sizeOf,
  type VersionRecord,
} from '../../history/records/model-records.js'
import { idOf } from '../../history/records/record.js'
import { Serial } from '../../job-queue.js'
import type { Network } from '../network.js'
import type { Held, Replica } from '../replica/replica.js'
import { withTransfer } from '../transfer/transfer.js'
import { MAX_QUEUED, type OpenRound } from './open-round.js'
import { mergeOf, policyOf } from './policies.js'

/** Contributions are taken in two at a time, so that memory does not grow with the number of learners. */
const INTAKES = 2

/** Fetches and checks the contributions that learners offer, and puts them in the open round or refuses them. */
export class Intake {
  readonly #network: Network
  readonly #replica: Replica
  readonly #round: OpenRound
  readonly #onVerdict: () => void
  readonly #intakes = Array.from({ length: INTAKES }, () => new Serial())
  readonly #arriving = new Set<string>()
  #offers = 0

  constructor(network: Network, replica: Replica, round: OpenRound, onVerdict: () => void) {
    this.#network = network
    this.#replica = replica
    this.#round = round
    this.#onVerdict = onVerdict
  }

  /** Answers at once. `null` means that there is no verdict yet: one is sent when there is. */
  async offer(record: ContributionRecord, attempt: number): Promise<ReceiptRecord | null> {
    const { core } = this.#network
    core.requireRole('writer', 'take contributions')
    await core.authority.authenticate(record)
    const id = idOf(record)
    const refusal = this.#round.refusalOf(id)
    if (refusal?.attempt === attempt) return refusal
    if (this.#round.isQueued(id) || (await mergeOf(this.#replica.history, record)))
      return this.#round.receipt(record, attempt)
    if (this.#arriving.has(id)) return null
    if (this.#arriving.size + this.#round.queued().length >= MAX_QUEUED) {
      return this.#round.receipt(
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

  /** The checks that need only the record. Call it in the serial. */
  async #screen(record: ContributionRecord): Promise<VersionRecord | undefined> {
    await this.#round.sweep()
    if (await mergeOf(this.#replica.history, record)) return undefined
    const base = await this.#round.baseOf(record)
    if (base && this.#round.queued().some((kept) => kept.record.author === record.author)) {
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
      const base = await this.#round.serial.run(() => this.#screen(record))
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
        await this.#round.serial.run(async () => {
          if (!(await this.#screen(record))) return
          await history.contributions.keep(record, { queuedAt: Date.now() })
          await this.#round.answer(record, attempt)
        })
      })
    } catch (cause) {
      const error = toWeightSyncError(cause)
      // When the learner is out of reach, it will offer again.
      if (signal.aborted || hasCode(error, 'unavailable', 'gone', 'unreachable', 'stalled', 'busy')) return
      if (!hasCode(cause, 'stale_base', 'already_contributed')) this.#round.excused.add(record.author)
      await this.#round.answer(record, attempt, error)
    } finally {
      held?.release()
    }
    this.#onVerdict()
  }
}
