import { hasCode, quote, WeightSyncError } from '../../errors.js'
import { checkBuffers, markBuffers } from '../../history/content/buffer-marks.js'
import { type WrittenContribution, writeContribution } from '../../history/content/contribution.js'
import { writeDelta } from '../../history/content/write-payload.js'
import {
  type ContributionRecord,
  describe,
  MAX_METRICS,
  metricsField,
  refOf,
  sizeOf,
  type VersionRecord,
} from '../../history/records/model-records.js'
import { canonicalBytes, idOf, sha256 } from '../../history/records/record.js'
import type { Reservation } from '../../history/store/reservation.js'
import { JobQueue } from '../../job-queue.js'
import { matchSchema } from '../../match-schema.js'
import { checksumOf } from '../../weights/codecs/checksum.js'
import type { Pacing } from '../../weights/pacing.js'
import { blocksOf, type TensorSource } from '../../weights/tensors/source.js'
import type { ContributeOptions, Contribution } from '../api.js'
import type { Opened } from '../replica/holder.js'
import { checkPositive, withSignals } from '../runtime/waiting.js'
import { mergeOf } from './merge-of.js'
import type { Offers } from './offers.js'
import type { Receipts } from './receipts.js'
import type { RoundNeeds } from './rounds.js'
import { sharedWeights } from './shared-weights.js'
import { UnsentChanges } from './unsent-changes.js'

const MAX_OUTGOING = 64
const ACK_MS = 60_000
const MERGE_MS = 300_000

type Options = ContributeOptions & { signal: AbortSignal }

/** What a waiting call has heard of its contribution. */
interface Fate {
  id: string
  received: boolean
  refusal?: WeightSyncError
}

interface LearnerNeeds extends RoundNeeds {
  offers: Offers
  receipts: Receipts
}

/** The `contribute` call: stores a learner's change against its base, and waits to hear what becomes of it. */
export class Learner {
  readonly #needs: LearnerNeeds
  /** Each contribution starts from what the one before left unsent. */
  readonly #storing = new JobQueue()
  readonly #unsent: UnsentChanges
  readonly #fates = new Set<Fate>()

  constructor(needs: LearnerNeeds) {
    this.#needs = needs
    this.#unsent = new UnsentChanges(needs)
    const note = (id: string, news: Partial<Fate>): void => {
      for (const fate of this.#fates) if (fate.id === id) Object.assign(fate, news)
      needs.changes.notify()
    }
    needs.offers.on('received', (id) => note(id, { received: true }))
    needs.offers.on('refused', (id, refusal) => note(id, { refusal }))
  }

  async contribute(given: TensorSource, options: Options): Promise<Contribution> {
    const { identity, replica, offers, receipts } = this.#needs
    const { samples = 1, signal } = options
    identity.requireRole('learner', 'contribute')
    checkPositive(options.timeout, 'timeout')
    checkBuffers(given.layout, options.buffers)
    if (typeof samples !== 'number' || !Number.isFinite(samples) || samples <= 0) {
      throw new WeightSyncError(
        'bad_samples',
        `The sample count from ${identity.peer} is ${quote(String(samples))}. Give a positive, finite number.`,
      )
    }
    if (matchSchema(metricsField.optional(), options.metrics).issue) {
      throw new WeightSyncError(
        'bad_argument',
        `Metrics are at most ${MAX_METRICS} finite numbers. A name has up to 64 letters, digits, spaces and "_./@-", and begins with a letter or digit.`,
      )
    }
    if (offers.outgoing().length >= MAX_OUTGOING) {
      throw new WeightSyncError(
        'queue_full',
        `${identity.peer} has ${MAX_OUTGOING} contributions that no writer has answered. Check that one is online.`,
      )
    }
    const base = await this.#openBase(options)
    const record = await this.#storing
      .run(() => this.#store(given, base, { ...options, samples }), signal)
      .finally(base.release)
      .catch(async (error: unknown) => {
        if (hasCode(error, 'checksum_mismatch')) await replica.inTurn((turn) => turn.mend(), signal)
        if (hasCode(error, 'shape_mismatch', 'layout_mismatch')) await receipts.confess(error)
        throw error
      })
    const fate = { id: idOf(record), received: false }
    this.#fates.add(fate)
    offers.offerAnew(fate.id)
    return this.#await(record, base.version, fate, options).finally(() => this.#fates.delete(fate))
  }

  async #openBase({ base, signal }: Options): Promise<Opened> {
    const { identity, replica } = this.#needs
    const version = await replica.history.branch.resolve(base)
    return replica.open(version, { signal }).catch((error: unknown) => {
      const head = replica.headRef
      if (!hasCode(error, 'gone') || !head) throw error
      const message = `${identity.peer} no longer retains the base, version ${version.seq}. Start again from ${describe(replica.model, head)}.`
      throw new WeightSyncError('stale_base', message, { details: { head } })
    })
  }

  async #store(given: TensorSource, base: Opened, options: Options & { samples: number }): Promise<ContributionRecord> {
    const { clock, identity, room, policies, history, replica } = this.#needs
    const { peer, credential } = identity
    const { model, contributions } = history
    const { signal, onProgress, samples, metrics = {} } = options
    const policy = policies.of(model)
    const shared = sharedWeights(base.source, given, { ...options, peer, exclude: policy.exclude })
    const onBytes = (done: number, total: number): void => onProgress?.({ phase: 'encode', done, total })
    const pacing = { clock, signal, onBytes }
    const marks = markBuffers(base.source.layout, options.buffers ?? [])
    const feedback = await this.#unsent.open(base, policy, marks)
    const reservation = room.reservation({ purpose: `A contribution to ${quote(model)}`, needsSnapshot: true })
    try {
      const { pieces, checksum, left } =
        feedback || shared.layout !== base.source.layout
          ? await writeContribution(base.source, shared, reservation, { ...pacing, sparsity: feedback?.sparsity })
          : await this.#writeDelta(base, shared, reservation, pacing)
      // An upload counts only once it has ended as it should.
      await given.sums?.()
      await reservation.flush()
      const facts = {
        ...marks,
        ...(Object.keys(metrics).length > 0 && { metrics: { ...metrics } }),
        ...(feedback && { lossy: true as const }),
      }
      const body = { model, base: refOf(base.version), samples, checksum, pieces, credential, ...facts }
      let record = await replica.sign<ContributionRecord>({ type: 'contribution', ...body })
      if (feedback && left) {
        const work = sha256(canonicalBytes([body.base, samples, facts, left.digest]))
        record = await feedback.keep({ record, work }, left.unsent, reservation)
      }
      await reservation.forRecords(contributions.bytesOf(record), () => contributions.keep(record, { outgoing: true }))
      return record
    } finally {
      await reservation.release()
    }
  }

  async #writeDelta(
    base: Opened,
    shared: TensorSource,
    reservation: Reservation,
    pacing: Pacing,
  ): Promise<WrittenContribution> {
    const coding = { ...pacing, workers: this.#needs.workers }
    const { pieces, blockSums } = await writeDelta(base.source, blocksOf(shared), reservation, coding)
    return { pieces: await reservation.listed(pieces, base.version.modelBytes), checksum: checksumOf(blockSums) }
  }

  async #await(
    record: ContributionRecord,
    base: VersionRecord,
    fate: Fate,
    { wait, timeout, signal }: Options,
  ): Promise<Contribution> {
    const { clock, changes, deletions, neighbours, policies, replica } = this.#needs
    const { model, history } = replica
    const facts = { id: fate.id, bytes: sizeOf(record.pieces), ...(record.lossy && { lossy: true as const }) }
    const check = async (): Promise<Contribution | undefined> => {
      const merge = await mergeOf(history, record)
      if (merge && (replica.settled?.seq ?? 0) >= merge.seq)
        return { ...facts, status: 'merged', version: refOf(merge) }
      if (deletions.covers(base)) {
        const message = `Model ${quote(model)} has been deleted, and contribution ${fate.id.slice(0, 12)} with it. Contribute again once a writer has published it anew.`
        throw new WeightSyncError('not_found', message, { details: { id: fate.id } })
      }
      if (fate.refusal) throw fate.refusal
      if (wait) return undefined
      if (fate.received) return { ...facts, status: 'received' }
      return neighbours.settled && policies.writers(model).length === 0 ? { ...facts, status: 'queued' } : undefined
    }
    const ms = timeout ?? (wait ? policies.of(model).deadline + MERGE_MS : ACK_MS)
    const error = (): Error => {
      const state = fate.received
        ? 'a writer has it, but its round is still open (`round` shows who is missing)'
        : 'no writer has answered'
      const message = `After ${ms / 1000} s, contribution ${facts.id.slice(0, 12)} is not merged: ${state}. It stays on offer.`
      return new WeightSyncError('timeout', message, {
        details: { ...facts, status: fate.received ? 'received' : 'queued' },
      })
    }
    return withSignals([signal], (waiting) => changes.until(check, waiting), { clock, ms, error }).catch(
      (failure: unknown) => {
        if (!wait && hasCode(failure, 'timeout')) return { ...facts, status: 'queued' }
        throw failure
      },
    )
  }
}
