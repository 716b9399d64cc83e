import { raceSignal } from 'race-signal'
import type { Clock } from '../../clock.js'
import { hasCode, quote, WeightSyncError } from '../../errors.js'
import { type BasedContribution, mergeSource } from '../../history/content/merge-source.js'
import { storedPieces } from '../../history/content/replay.js'
import { idOf, sortBy } from '../../history/records/record.js'
import type { PieceStore } from '../../history/store/piece-store.js'
import type { Round } from '../api.js'
import type { Answer } from '../mesh/messages.js'
import type { Requests } from '../mesh/requests.js'
import type { Propose } from '../publish/proposal.js'
import type { VersionMaker } from '../publish/version-maker.js'
import type { Opened } from '../replica/holder.js'
import type { Replica } from '../replica/replica.js'
import type { Problems } from '../runtime/problems.js'
import type { BackgroundJob, Spawner } from '../runtime/tasks.js'
import type { OpenRound } from './open-round.js'
import type { Policies } from './policies.js'
import { tally } from './rules.js'

/** After a restart, learners get this long to be seen online before a quorum is counted. */
const GRACE_MS = 3000
const RETRY_MS = 3000

interface MergerNeeds {
  clock: Clock
  tasks: Spawner
  problems: Problems
  peer: string
  pieces: PieceStore
  requests: Requests
  policies: Policies
  replica: Replica
  maker: VersionMaker
  round: OpenRound
}

/** Merges the open round, once it has closed and this writer's turn has come. */
export class Merger {
  readonly #needs: MergerNeeds
  readonly #closing: BackgroundJob
  #notBefore: number

  constructor(needs: MergerNeeds) {
    this.#needs = needs
    const { clock, tasks, replica, round } = needs
    this.#closing = tasks.job(() => round.queue.run(() => this.#close()))
    this.#notBefore = round.queued().length > 0 ? clock.now() + GRACE_MS : -Infinity
    replica.on('applied', () => this.closeIfDue())
  }

  /** Call it when the policy or who is online may have changed. */
  closeIfDue(): void {
    if (this.#needs.round.queued().length > 0) this.#closing.now()
  }

  answerRound(): Answer<'round'> {
    const { clock, policies, replica, round } = this.#needs
    const now = clock.now()
    const { missing, quorum, closesAt } = tally(round.state(), policies.of(replica.model), now)
    return {
      base: replica.headRef ?? null,
      quorum,
      contributions: round
        .queued()
        .map((record) => ({ id: idOf(record), learner: record.author, samples: record.samples })),
      missing,
      closesAt: closesAt === null ? null : Math.max(0, Math.round(clock.date() + closesAt - now)),
    }
  }

  /** The round as the writer whose turn is first sees it. */
  async describe(signal: AbortSignal): Promise<Round> {
    const {
      peer,
      requests,
      policies,
      replica: { model },
    } = this.#needs
    const [first = null] = policies.writers(model)
    const isHere = first === null || first === peer
    // The policy is known here, even when the writer has only just gone out of reach.
    const answer = isHere
      ? undefined
      : await raceSignal(
          requests.ask(first, 'round', { model }).catch(() => undefined),
          signal,
        )
    const { base, quorum, contributions, missing, closesAt } = answer ?? this.answerRound()
    return {
      policy: structuredClone(policies.of(model)),
      writer: isHere || answer ? first : null,
      ...{ base, quorum, contributions, missing },
      closesAt: closesAt === null ? null : new Date(closesAt).toISOString(),
    }
  }

  async #close(): Promise<void> {
    const { clock, problems, peer, policies, replica, round } = this.#needs
    const { model } = replica
    await round.sweep()
    const policy = policies.of(model)
    const now = clock.now()
    const { closed, closesAt } = tally(round.state(), policy, now)
    const turn = policies.writers(model).indexOf(peer)
    if (closesAt === null || turn < 0 || !replica.live) return
    round.closedAt = closed ? (round.closedAt ?? now) : undefined
    const mergeAt = Math.max(
      this.#notBefore,
      round.closedAt === undefined ? closesAt : round.closedAt + turn * policy.takeover,
    )
    if (mergeAt > now) return this.#closing.within(mergeAt - now)
    try {
      await this.#merge(round.sweptAt as string)
    } catch (error) {
      if (!hasCode(error, 'head_moved')) {
        problems.report(error, { model })
        this.#notBefore = clock.now() + RETRY_MS
      }
      this.#closing.within(RETRY_MS)
    }
    await round.sweep()
  }

  async #merge(expect: string): Promise<void> {
    const {
      tasks: { signal },
      pieces,
      policies,
      replica,
      maker,
      round,
    } = this.#needs
    const { model, history } = replica
    const { strategy, trim, exclude } = policies.of(model)
    const records = sortBy(round.queued(), idOf)
    const older = new Map<string, Opened>()
    const propose: Propose = async (head) => {
      if (!head) throw new WeightSyncError('damaged', `Model ${quote(model)} has no live weights to merge into.`)
      const based: BasedContribution[] = []
      for (const record of records) {
        const { id } = record.base
        if (id !== idOf(head.version) && !older.has(id))
          older.set(id, await replica.open(await history.branch.resolve(record.base), { signal }))
        based.push({ record, base: (older.get(id) ?? head).source })
      }
      const source = mergeSource(head.source, based, { strategy, trim, exclude }, storedPieces(pieces))
      const contributors = records.map((record) => ({
        id: idOf(record),
        learner: record.author,
        samples: record.samples,
      }))
      return {
        source,
        allowNonFinite: true,
        freesRoom: true,
        facts: () => ({ kind: 'merge', merge: { strategy, trim, exclude, contributors, ...source.totals() } }),
      }
    }
    await maker.make(propose, { signal, expect, rereadable: true }).finally(() => {
      for (const opened of older.values()) opened.release()
    })
  }
}
