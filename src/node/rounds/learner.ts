import { hasCode, printable, quote, WeightSyncError } from '../../errors.js'
import { writeDelta } from '../../history/content/payload.js'
import {
  type ContributionRecord,
  describe,
  type ReceiptRecord,
  refOf,
  sizeOf,
} from '../../history/records/model-records.js'
import { checkSignature, idOf } from '../../history/records/record.js'
import { checksumOf } from '../../weights/checksum.js'
import { fitByName } from '../../weights/fit.js'
import { excludedOwners } from '../../weights/merge.js'
import type { TensorSource } from '../../weights/source.js'
import { sourceOfWeights } from '../../weights/weights.js'
import type { ContributeOptions, Contribution } from '../api.js'
import type { Network } from '../network.js'
import { knownCode } from '../publish/acks.js'
import type { Replica } from '../replica/replica.js'
import { Chore, checkPositive, withSignals } from '../runtime/waiting.js'
import { mergeOf, policyOf, writersOf } from './policies.js'

const MAX_OUTGOING = 64
/** The writers after the first hold the round too, so that they can take over. */
const WRITERS_OFFERED = 3
const OFFER_EVERY_MS = 2000
const ACK_MS = 60_000
const MERGE_MS = 300_000

type Offer = (writer: string, record: ContributionRecord, attempt: number) => Promise<ReceiptRecord | null>

interface Fate {
  received: boolean
  refusal?: WeightSyncError
  waiters: number
}

/** The learner's side of rounds: makes contributions, and offers each until it is merged or refused. */
export class Learner {
  readonly #network: Network
  readonly #replica: Replica
  readonly #offer: Offer
  readonly #fates = new Map<string, Fate>()
  readonly #attempts = new Map<string, number>()
  readonly #inFlight = new Set<string>()
  readonly #offering: Chore

  constructor(network: Network, replica: Replica, offer: Offer) {
    this.#network = network
    this.#replica = replica
    this.#offer = offer
    this.#offering = new Chore(network.core, () => this.#offerAll())
  }

  /** Call it when the head or the writers may have changed. */
  review(): void {
    if (this.#outgoing().length > 0) this.#offering.now()
  }

  async contribute(given: TensorSource, options: ContributeOptions & { signal: AbortSignal }): Promise<Contribution> {
    const { core } = this.#network
    const { samples = 1, signal } = options
    core.requireRole('learner', 'contribute')
    checkPositive(options.timeout, 'timeout')
    if (typeof samples !== 'number' || !Number.isFinite(samples) || samples <= 0) {
      throw new WeightSyncError(
        'bad_samples',
        `The sample count from ${core.peer} is ${quote(String(samples))}. Give a positive, finite number.`,
      )
    }
    if (this.#outgoing().length >= MAX_OUTGOING) {
      throw new WeightSyncError(
        'queue_full',
        `${core.peer} has ${MAX_OUTGOING} contributions that no writer has answered. Check that one is online.`,
      )
    }
    const record = await this.#make(given, samples, options).catch(async (error: unknown) => {
      if (hasCode(error, 'checksum_mismatch')) await this.#replica.queue.run(() => this.#replica.mend(), signal)
      throw error
    })
    const id = idOf(record)
    const fate = this.#fates.get(id) ?? { received: false, waiters: 0 }
    this.#fates.set(id, fate)
    fate.waiters++
    this.#offering.now()
    try {
      return await this.#await(record, fate, options)
    } finally {
      if (--fate.waiters === 0) this.#fates.delete(id)
    }
  }

  /** Only the writer whose turn is first can refuse: one that is further back may see another head. */
  async take(receipt: ReceiptRecord): Promise<void> {
    const { core, board } = this.#network
    const { model, history } = this.#replica
    await checkSignature(receipt, core.authority.mesh)
    if (board.roleOf(receipt.author) !== 'writer')
      throw new WeightSyncError('forbidden', `${receipt.author} is no writer, so its receipt counts for nothing.`)
    const kept = history.contributions.get(receipt.contribution)
    const fate = this.#fates.get(receipt.contribution)
    const { refusal } = receipt
    if (!refusal && fate) fate.received = true
    const isCurrent = kept?.outgoing && [null, this.#attemptOf(receipt.contribution)].includes(receipt.attempt)
    if (refusal && isCurrent && receipt.author === writersOf(this.#network, model)[0]) {
      const error = new WeightSyncError(knownCode(refusal.code), printable(refusal.message), {
        details: { id: receipt.contribution, head: refusal.head },
      })
      await history.contributions.keep(kept.record, { outgoing: false })
      this.#attempts.delete(receipt.contribution)
      if (fate) fate.refusal = error
      if (receipt.author !== core.peer) core.report(error, { model })
    }
    core.changes.notify()
  }

  #attemptOf(id: string): number {
    const attempt = this.#attempts.get(id) ?? this.#network.presence.nextCounter()
    this.#attempts.set(id, attempt)
    return attempt
  }

  #outgoing(): ContributionRecord[] {
    return this.#replica.history.contributions.all().flatMap(({ outgoing, record }) => (outgoing ? record : []))
  }

  async #make(
    given: TensorSource,
    samples: number,
    options: ContributeOptions & { signal: AbortSignal },
  ): Promise<ContributionRecord> {
    const { store, signer, credential, peer } = this.#network.core
    const { model, history } = this.#replica
    const { signal, onProgress, partial } = options
    const version = await history.branch.resolve(options.base)
    const held = await this.#replica.hold(version, { signal }).catch((error: unknown) => {
      if (!hasCode(error, 'gone') || !history.head) throw error
      const head = refOf(history.head)
      throw new WeightSyncError(
        'stale_base',
        `${peer} no longer retains the base, version ${version.seq}. Start again from ${describe(model, head)}.`,
        { details: { head } },
      )
    })
    const reservation = store.reservation(`A contribution to ${quote(model)}`)
    try {
      const base = sourceOfWeights(held.weights)
      const { source } = fitByName(base, given, {
        partial,
        remedy: `A contribution from ${peer} must have its base's names, shapes and dtypes.`,
      })
      // What is excluded stays local: it never leaves this node.
      const local = excludedOwners(base.layout, policyOf(this.#network, model).exclude)
      const shared: TensorSource = {
        layout: base.layout,
        read: (name, ...range) => (local.has(name) ? base : source).read(name, ...range),
      }
      const hashes = held.weights.hashes.slice()
      const onBytes = (done: number, total: number): void => onProgress?.({ phase: 'encode', done, total })
      const pieces = await writeDelta(held.weights, shared, reservation, { signal, onBytes }, (block, _, { hash }) => {
        hashes[block.index] = hash
      })
      await reservation.flush()
      const body = {
        type: 'contribution',
        model,
        base: refOf(version),
        samples,
        checksum: checksumOf(hashes),
        pieces,
        credential,
      } as const
      const record = await signer.sign<ContributionRecord>(body)
      await history.contributions.keep(record, { outgoing: true })
      return record
    } finally {
      held.release()
      await reservation.release()
    }
  }

  async #await(
    record: ContributionRecord,
    fate: Fate,
    { wait, timeout, signal }: ContributeOptions,
  ): Promise<Contribution> {
    const { core, neighbours } = this.#network
    const { model, history } = this.#replica
    const facts = { id: idOf(record), bytes: sizeOf(record.pieces) }
    const check = async (): Promise<Contribution | undefined> => {
      const merge = await mergeOf(history, record)
      if (merge && (this.#replica.live?.version.seq ?? 0) >= merge.seq)
        return { ...facts, status: 'merged', version: refOf(merge) }
      if (fate.refusal) throw fate.refusal
      if (wait) return undefined
      if (fate.received) return { ...facts, status: 'received' }
      return neighbours.settled && writersOf(this.#network, model).length === 0
        ? { ...facts, status: 'queued' }
        : undefined
    }
    const ms = timeout ?? (wait ? policyOf(this.#network, model).deadline + MERGE_MS : ACK_MS)
    const error = (): Error => {
      const state = fate.received
        ? 'a writer has it, but its round is still open (`round` shows who is missing)'
        : 'no writer has answered'
      const details = { ...facts, status: fate.received ? 'received' : 'queued' }
      return new WeightSyncError(
        'timeout',
        `After ${ms / 1000} s, contribution ${facts.id.slice(0, 12)} is not merged: ${state}. It stays on offer.`,
        { details },
      )
    }
    return withSignals([signal], (waiting) => core.changes.until(check, waiting), { ms, error }).catch(
      (failure: unknown) => {
        if (!wait && hasCode(failure, 'timeout')) return { ...facts, status: 'queued' }
        throw failure
      },
    )
  }

  async #offerAll(): Promise<void> {
    const { core } = this.#network
    const { model, history } = this.#replica
    for (const record of this.#outgoing()) {
      const merge = await mergeOf(history, record)
      if (merge) {
        await history.contributions.keep(record, { outgoing: false, mergedInto: merge.seq })
        this.#attempts.delete(idOf(record))
        continue
      }
      this.#offering.within(OFFER_EVERY_MS)
      for (const writer of writersOf(this.#network, model).slice(0, WRITERS_OFFERED)) {
        const key = `${writer}/${idOf(record)}`
        if (this.#inFlight.has(key)) continue
        this.#inFlight.add(key)
        // A writer that cannot answer now is asked again.
        const offer = this.#offer(writer, record, this.#attemptOf(idOf(record))).then(
          (receipt) => (receipt ? this.take(receipt) : undefined),
          () => {},
        )
        core.spawn(offer.finally(() => this.#inFlight.delete(key)))
      }
    }
  }
}
