import { hasCode, quote, WeightSyncError } from '../../errors.js'
import { type Based, mergeSource } from '../../history/content/merge-source.js'
import { storedPieces } from '../../history/content/replay.js'
import { type ContributionRecord, refOf } from '../../history/records/model-records.js'
import { idOf, sortBy } from '../../history/records/record.js'
import type { Answer } from '../mesh/messages.js'
import type { Network } from '../network.js'
import type { Publisher } from '../publish/publisher.js'
import type { Held, Live, Replica } from '../replica/replica.js'
import { Chore } from '../runtime/waiting.js'
import type { OpenRound } from './open-round.js'
import { policyOf, writersOf } from './policies.js'
import { tally } from './rules.js'

/** After a restart, learners get this long to be seen online before a quorum is counted. */
const GRACE_MS = 3000
const RETRY_MS = 3000

/** Merges the open round, once it has closed and this writer's turn has come. */
export class Merger {
  readonly #network: Network
  readonly #replica: Replica
  readonly #publisher: Publisher
  readonly #round: OpenRound
  readonly #closing: Chore
  readonly #notBefore: number

  constructor(network: Network, replica: Replica, publisher: Publisher, round: OpenRound) {
    this.#network = network
    this.#replica = replica
    this.#publisher = publisher
    this.#round = round
    this.#closing = new Chore(network.core, () => this.#round.serial.run(() => this.#close()))
    this.#notBefore = this.#round.queued().length > 0 ? Date.now() + GRACE_MS : 0
  }

  /** Call it when the head, the policy or who is online may have changed. */
  review(): void {
    if (this.#round.queued().length > 0) this.#closing.now()
  }

  view(): Answer<'round'> {
    const { head } = this.#replica.history
    const { missing, quorum, closesAt } = tally(
      this.#round.state(),
      policyOf(this.#network, this.#replica.model),
      Date.now(),
    )
    const contributions = this.#round.queued().map(({ record }) => ({
      id: idOf(record),
      learner: record.author,
      samples: record.samples,
    }))
    return { base: head ? refOf(head) : null, quorum, contributions, missing, closesAt }
  }

  async #close(): Promise<void> {
    const { core } = this.#network
    const { model, history, live } = this.#replica
    await this.#round.sweep()
    const policy = policyOf(this.#network, model)
    const now = Date.now()
    const { closed, closesAt } = tally(this.#round.state(), policy, now)
    const turn = writersOf(this.#network, model).indexOf(core.peer)
    if (closesAt === null || turn < 0 || !live || !history.head) return
    this.#round.closedAt = closed ? (this.#round.closedAt ?? now) : undefined
    const mergeAt = Math.max(
      this.#notBefore,
      this.#round.closedAt === undefined ? closesAt : this.#round.closedAt + turn * policy.takeover,
    )
    if (mergeAt > now) return this.#closing.within(mergeAt - now)
    try {
      await this.#merge(this.#round.sweptAt as string)
    } catch (error) {
      if (!hasCode(error, 'head_moved')) core.report(error, { model })
      this.#closing.within(RETRY_MS)
    }
    await this.#round.sweep()
  }

  async #merge(expect: string): Promise<void> {
    const { signal, store } = this.#network.core
    const { model, history } = this.#replica
    const { strategy, trim, exclude } = policyOf(this.#network, model)
    const records = sortBy(
      this.#round.queued().map(({ record }) => record),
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
