import { EventEmitter } from 'node:events'
import { type ErrorCode, hasCode, toWeightSyncError, WeightSyncError } from '../../errors.js'
import {
  beats,
  nameOf,
  refOf,
  sizeOf,
  type VersionRecord,
  type VersionRef,
} from '../../history/records/model-records.js'
import type { ModelStatus } from '../api.js'
import { backOff } from '../runtime/back-off.js'
import type { BackgroundJob } from '../runtime/tasks.js'
import { CatchUp, type CatchUpNeeds } from './catch-up.js'
import { bestFirst, candidates, chooseHead, type OwnHead } from './choose-head.js'

const RETRY_MS = { first: 200, most: 10_000 }
/** A head whose record has not come after so many tries is taken for a mere claim. */
const RECORD_TRIES = 4
/** The owner may yet name a former writer's head as its cut-off. If it is online, it does so within this. */
const NAMING_MS = 15_000
const KEPT_RECORDS = 64
/** A head that fails so is not one that this node lags behind. */
const REFUSALS: ErrorCode[] = ['revoked', 'forbidden', 'bad_signature', 'bad_record', 'wrong_mesh']

function cutOffError(version: VersionRecord): WeightSyncError {
  const message = `The author of ${nameOf(version)}, ${version.author}, is no longer a writer, and there is no other version to go back to. Have a writer publish one.`
  return new WeightSyncError('revoked', message)
}

/** Goes after the best head that members have, and never stops trying. */
export class Follower extends EventEmitter<{ progress: [done: number, total: number] }> {
  transfer: ModelStatus['transfer'] = null
  /** Stands for the fetch that is under way. */
  attempt: object | undefined
  readonly #needs: CatchUpNeeds
  readonly #following: BackgroundJob
  readonly #failures = new Map<string, { count: number; retryAt: number; refusedAt: number }>()
  #ahead: readonly VersionRecord[] = []

  constructor(needs: CatchUpNeeds) {
    super()
    this.#needs = needs
    this.#following = needs.tasks.job(() => this.#follow())
  }

  /** Call it when members' heads may have changed. */
  lookAtHeads(): void {
    this.#following.now()
  }

  /** Something has changed that may let a failed attempt succeed. */
  retry(): void {
    for (const failure of this.#failures.values()) failure.retryAt = -Infinity
    this.lookAtHeads()
  }

  /** The best head of an online member, leaving out those that this node has refused. */
  get best(): VersionRef | undefined {
    const { clock, suppliers, replica } = this.#needs
    const counts = ({ id }: VersionRef): boolean => clock.now() < (this.#failures.get(id)?.refusedAt ?? Infinity)
    return bestFirst(suppliers.heads(replica.model)).find(counts)
  }

  /** The checked records, oldest first, of the highest head that it has gone after and has not reached. */
  get ahead(): readonly VersionRecord[] {
    const { authority, deletions, history } = this.#needs
    const last = this.#ahead.at(-1)
    if (last && (last.seq <= (history.head?.seq ?? 0) || deletions.covers(last) || !authority.mayBeHead(last)))
      this.#ahead = []
    return this.#ahead
  }

  /** Whether a better head may still come by itself, or its record may. */
  get isHopeful(): boolean {
    const { best } = this
    const { headRef, isHalted } = this.#needs.replica
    if (!best || isHalted || !beats(best, headRef)) return false
    const isChecked = best.seq <= ((this.ahead.at(-1) ?? headRef)?.seq ?? 0)
    const { count = 0, refusedAt = Infinity } = this.#failures.get(best.id) ?? {}
    return refusedAt < Infinity || count < (isChecked ? 1 : RECORD_TRIES)
  }

  /** Whether there is a better head to fetch, and nothing has failed or held that up yet. */
  get isMovingOn(): boolean {
    const { problem, headRef } = this.#needs.replica
    const { best } = this
    return !problem && best !== undefined && beats(best, headRef) && !this.#failures.has(best.id)
  }

  async #ownHead(): Promise<OwnHead> {
    const {
      authority,
      replica: { history, isStranded },
    } = this.#needs
    const own = { head: history.head && refOf(history.head), isStranded }
    if (!history.head || !authority.isPastCutoff(history.head)) return own
    for await (const version of history.branch.walk())
      if (!authority.isPastCutoff(version)) return { ...own, cutOff: { fallback: refOf(version) } }
    return { ...own, cutOff: { fallback: undefined } }
  }

  async #follow(): Promise<void> {
    const { clock, peer, authority, suppliers, replica } = this.#needs
    if (replica.isHalted) return
    const own = await this.#ownHead()
    const heads = candidates(suppliers.heads(replica.model), own)
    for (const id of this.#failures.keys()) if (!heads.some((head) => head.id === id)) this.#failures.delete(id)
    const choice = chooseHead(heads, ({ id }) => this.#failures.get(id)?.retryAt ?? -Infinity, clock.now())
    const { atHand } = replica
    // The owner names no cut-off on the former writer's own word, so the others refuse what only that one has.
    const isDisowned = atHand && (own.cutOff || (atHand.author === peer && !authority.mayBeHead(atHand)))
    const disowned = isDisowned ? atHand : undefined
    if (!choice) {
      if (atHand) replica.setProblem(disowned && cutOffError(disowned))
    } else if ('waitMs' in choice) this.#following.within(choice.waitMs)
    else await this.#attempt(choice.head, disowned)
  }

  /** `disowned` is a version that the node has to leave. That is its problem, should no copy of this one be left. */
  async #attempt(version: VersionRef, disowned?: VersionRecord): Promise<void> {
    const { clock, tasks, changes, announcements, deletions, replica } = this.#needs
    const onBytes = (done: number, total: number): void => {
      this.transfer = { seq: version.seq, done, total }
      this.emit('progress', done, total)
    }
    const [before, deletion] = [replica.settled, deletions.of(replica.model)]
    let refusedAt = Infinity
    const onRecords = (records: readonly VersionRecord[]): void => {
      const last = records.at(-1)
      // The first byte may be long in coming.
      this.transfer ??= last ? { seq: version.seq, done: 0, total: sizeOf(last.pieces) } : null
      if ((last?.seq ?? 0) >= (this.ahead.at(-1)?.seq ?? 0)) this.#ahead = records.slice(-KEPT_RECORDS)
    }
    this.attempt = {}
    try {
      await new CatchUp(this.#needs, { version, given: announcements.take(version), onBytes, onRecords }).run()
    } catch (cause) {
      if (tasks.signal.aborted) return
      const error = toWeightSyncError(cause)
      if (REFUSALS.includes(error.code))
        refusedAt = Math.min(
          this.#failures.get(version.id)?.refusedAt ?? Infinity,
          clock.now() + (error.details.mayBeNamed ? NAMING_MS : 0),
        )
      // The first miss of a member that has just left, or of a route not yet learnt, is no news.
      const isNews =
        !error.details.isDeleted &&
        deletions.of(replica.model) === deletion &&
        error.code !== 'pending' &&
        (error.code !== 'unreachable' || this.#failures.has(version.id))
      if (isNews && !(replica.isStranded && version.id === replica.headRef?.id))
        replica.setProblem(disowned && hasCode(error, 'gone', 'unavailable') ? cutOffError(disowned) : error)
    } finally {
      this.attempt = undefined
      this.transfer = null
    }
    if (replica.settled === before) {
      const count = this.#failures.get(version.id)?.count ?? 0
      this.#failures.set(version.id, { count: count + 1, retryAt: clock.now() + backOff(count, RETRY_MS), refusedAt })
    }
    changes.notify()
    this.#following.now()
  }
}
