import { raceSignal } from 'race-signal'
import { hasCode } from '../../errors.js'
import { contributorOf } from '../../history/records/model-records.js'
import type { Round } from '../api.js'
import type { Answer } from '../mesh/messages.js'
import { knownCode } from '../runtime/problems.js'
import type { BackgroundJob } from '../runtime/tasks.js'
import type { MergeMaker } from './merge-maker.js'
import type { OpenRound } from './open-round.js'
import type { RoundNeeds } from './rounds.js'
import { tally } from './rules.js'

const RETRY_MS = 3000

interface MergerNeeds extends RoundNeeds {
  merges: MergeMaker
  round: OpenRound
}

/** Merges the open round, once it has closed and this writer's turn has come. */
export class Merger {
  readonly #needs: MergerNeeds
  readonly #closing: BackgroundJob
  #notBefore: number

  constructor(needs: MergerNeeds) {
    this.#needs = needs
    const { tasks, replica, round } = needs
    this.#closing = tasks.job(() => round.queue.run(() => this.#close()))
    this.#notBefore = round.resumesAt
    replica.on('settled', () => this.closeIfDue())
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
      contributions: round.queued().map((record) => contributorOf(record, round.knownStalenessOf(record))),
      missing,
      refused: round.refused(),
      closesAt: closesAt === null ? null : Math.max(0, Math.round(clock.date() + closesAt - now)),
    }
  }

  /** The round as the writer whose turn is first sees it. */
  async describe(signal: AbortSignal): Promise<Round> {
    const { peer, requests, policies, history } = this.#needs
    const { model } = history
    const [first = null] = policies.writers(model)
    const isHere = first === null || first === peer
    // The policy is known here, even when the writer has only just gone out of reach.
    const answer = isHere
      ? undefined
      : await raceSignal(
          requests.ask(first, 'round', { model }).catch(() => undefined),
          signal,
        )
    const { base, quorum, contributions, missing, refused, closesAt } = answer ?? this.answerRound()
    return {
      policy: structuredClone(policies.of(model)),
      writer: isHere || answer ? first : null,
      ...{ base, quorum, contributions, missing },
      refused: refused.map((each) => ({ ...each, code: knownCode(each.code) })),
      closesAt: closesAt === null ? null : new Date(closesAt).toISOString(),
    }
  }

  async #close(): Promise<void> {
    const { clock, problems, peer, policies, replica, follower, round } = this.#needs
    const { model } = replica
    await round.sweep()
    const policy = policies.of(model)
    const now = clock.now()
    const { closed, closesAt } = tally(round.state(), policy, now)
    const turn = policies.writers(model).indexOf(peer)
    if (closesAt === null || turn < 0 || !replica.settled) return
    round.closedAt = closed ? (round.closedAt ?? now) : undefined
    if (round.queued().length < policy.minimum) return
    const mergeAt = Math.max(
      this.#notBefore,
      round.closedAt === undefined ? closesAt : round.closedAt + turn * policy.takeover,
    )
    if (mergeAt > now) return this.#closing.within(mergeAt - now)
    // A merge would lose to a member's higher head. The model's problem says why that cannot be fetched.
    if (follower.ahead.length > 0 && follower.best?.seq === follower.ahead.at(-1)?.seq)
      return this.#closing.within(RETRY_MS)
    try {
      await this.#needs.merges.make(round.sweptAt as string)
    } catch (error) {
      if (!hasCode(error, 'head_moved')) {
        problems.report(error, { model })
        this.#notBefore = clock.now() + RETRY_MS
      }
      this.#closing.within(RETRY_MS)
    }
    await round.sweep()
  }
}
