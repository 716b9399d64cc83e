import { EventEmitter } from 'node:events'
import { LRUCache } from 'lru-cache'
import { WeightSyncError } from '../../errors.js'
import type { ContributionRecord, ReceiptRecord } from '../../history/records/model-records.js'
import { idOf } from '../../history/records/record.js'
import { problemOf } from '../runtime/problems.js'
import type { RoundNeeds } from './rounds.js'
import { WRITERS_OFFERED } from './rules.js'

const REMEMBERED_REFUSALS = 256
/** In a receipt that a learner signs for work which it has refused itself. */
export const NO_CONTRIBUTION = '0'.repeat(64)

/** A writer's verdicts on contributions. One on this node's own is an event. */
export class Receipts extends EventEmitter<{ own: [ReceiptRecord] }> {
  readonly #needs: RoundNeeds
  readonly #refusals = new LRUCache<string, ReceiptRecord>({ maxSize: REMEMBERED_REFUSALS, sizeCalculation: () => 1 })

  constructor(needs: RoundNeeds) {
    super()
    this.#needs = needs
  }

  refusalOf(id: string): ReceiptRecord | undefined {
    return this.#refusals.get(id)
  }

  async sign(record: ContributionRecord, attempt: number | null, error?: WeightSyncError): Promise<ReceiptRecord> {
    const { problems, replica } = this.#needs
    const { model } = replica
    const contribution = idOf(record)
    const about = `Refused contribution ${contribution.slice(0, 12)} from ${record.author}`
    const problem =
      error &&
      problems.report(new WeightSyncError(error.code, `${about}: ${error.message}`), { model, peer: record.author })
    const refusal = problem ? { code: problem.code, message: problem.message, head: replica.headRef ?? null } : null
    const receipt = await replica.sign<ReceiptRecord>({ type: 'receipt', model, contribution, attempt, refusal })
    if (refusal) this.#refusals.set(contribution, receipt)
    return receipt
  }

  /** Tells the writers why this learner's work never left it, for their round to show. */
  async confess({ code, message }: WeightSyncError): Promise<void> {
    const { tasks, peer, requests, policies, replica } = this.#needs
    const { model, headRef: head } = replica
    if (!head) return
    const refusal = { code, message: problemOf(code, message, 0, {}).message, head }
    const receipt = await replica.sign<ReceiptRecord>({
      type: 'receipt',
      model,
      contribution: NO_CONTRIBUTION,
      attempt: null,
      refusal,
    })
    for (const writer of policies.writers(model).slice(0, WRITERS_OFFERED))
      if (writer !== peer) tasks.spawn(requests.ask(writer, 'receipt', { receipt }).catch(() => {}))
  }

  /** One that is lost on the way is given again at the learner's next offer. */
  async send(record: ContributionRecord, attempt: number | null, error?: WeightSyncError): Promise<void> {
    const { tasks, peer, requests } = this.#needs
    const receipt = await this.sign(record, attempt, error)
    if (record.author === peer) this.emit('own', receipt)
    else tasks.spawn(requests.ask(record.author, 'receipt', { receipt }).catch(() => {}))
  }
}
