import type { Clock } from '../../clock.js'
import { type ErrorCode, printable, quote, WeightSyncError } from '../../errors.js'
import { makeAck } from '../../framing/ack.js'
import { nameOf, refOf, type VersionRecord } from '../../history/records/model-records.js'
import type { ModelHistory } from '../../history/store/model-history.js'
import type { AckOptions, FollowerAck, Laggard } from '../api.js'
import { parsePeer } from '../members/addresses.js'
import type { Directory } from '../members/directory.js'
import type { AttachedClients } from '../replica/attached-clients.js'
import { toVersion } from '../replica/public-version.js'
import { knownCode } from '../runtime/problems.js'
import { type Changes, checkPositive, withSignals } from '../runtime/waiting.js'

const DEFAULT_WAIT_MS = 300_000
const NAMED_LAGGARDS = 10

/** Whom a publish waits for. `peers` is absent when any `count` followers will do. */
export interface Audience {
  peers?: string[]
  count: number
}

interface AcksNeeds {
  clock: Clock
  changes: Changes
  peer: string
  directory: Directory
  history: ModelHistory
  clients: AttachedClients
}

/** Who has a version: followers' reports, read as acks. */
export class Acks {
  readonly #needs: AcksNeeds

  constructor(needs: AcksNeeds) {
    this.#needs = needs
  }

  /** Call it when the publish begins. */
  audienceOf({ wait, waitFor, timeout }: AckOptions): Audience | undefined {
    checkPositive(timeout, 'timeout')
    if (typeof waitFor === 'number') {
      if (Number.isSafeInteger(waitFor) && waitFor >= 0) return { count: waitFor }
      throw new WeightSyncError('bad_argument', '`waitFor` must be a whole number of followers, or a list of peer ids.')
    }
    if (!waitFor && !wait) return undefined
    const named = waitFor?.map((peer) => parsePeer(String(peer))) ?? this.#followers()
    const peers = [...new Set(named)].filter((peer) => peer !== this.#needs.peer)
    return { peers, count: peers.length }
  }

  waitFor(version: VersionRecord, audience: Audience, options: AckOptions): Promise<FollowerAck[]> {
    const { clock, changes, directory, history, clients } = this.#needs
    const { model, leaps } = history
    const ref = refOf(version)
    const acks = new Map<string, FollowerAck>()
    const ownClientsHaveIt = (): boolean => !options.wait || (clients.slowest?.seq ?? 0) >= ref.seq
    const check = async (): Promise<FollowerAck[] | undefined> => {
      const { branch } = history
      if (ref.seq >= branch.floor && !(await branch.includes(ref))) {
        const message = `Another writer's branch has replaced ${nameOf(version)}. Publish again to build on it.`
        throw new WeightSyncError('head_moved', message, { details: ref })
      }
      if (ref.seq < branch.floor && history.leaps > leaps) {
        const message = `This node has skipped ahead to another writer's version, which may not build on ${nameOf(version)}. Publish again to be sure.`
        throw new WeightSyncError('head_moved', message, { details: ref })
      }
      for (const peer of (audience.peers ?? this.#followers()).filter((each) => !acks.has(each))) {
        const { applied, bytes = 0 } = directory.positionOf(peer, model) ?? {}
        if (!applied || applied.seq < ref.seq || (applied.id !== ref.id && !(await branch.includes(applied)))) continue
        const ack = makeAck({
          from: version.author,
          bytesReceived: bytes,
          validFormat: true,
          version: { model, ...ref },
        })
        acks.set(peer, { ...ack, peer })
      }
      options.onProgress?.({ phase: 'wait', done: Math.min(acks.size, audience.count), total: audience.count })
      return acks.size >= audience.count && ownClientsHaveIt() ? [...acks.values()] : undefined
    }
    const ms = options.timeout ?? DEFAULT_WAIT_MS
    const error = (): Error => {
      const asked =
        audience.peers ?? directory.others().flatMap(({ peer }) => (directory.follows(peer, model) ? peer : []))
      const laggards = asked.filter((peer) => !acks.has(peer)).map((peer) => this.#laggard(peer))
      const reason = "One of this node's own clients has yet to apply it."
      if (!ownClientsHaveIt()) laggards.push({ peer: this.#needs.peer, seq: ref.seq - 1, code: 'pending', reason })
      const named = laggards.slice(0, NAMED_LAGGARDS).map(({ peer, reason }) => ` ${peer}: ${reason}`)
      const more = laggards.length > NAMED_LAGGARDS ? ` And ${laggards.length - NAMED_LAGGARDS} more.` : ''
      return new WeightSyncError(
        'timeout',
        `Published ${nameOf(version)}, but after ${ms / 1000} s only ${acks.size} of ${audience.count} followers have it.${named.join('')}${more}`,
        { details: { ...ref, bytes: toVersion(version).bytes, acks: [...acks.values()], laggards } },
      )
    }
    return withSignals([options.signal], (signal) => changes.until(check, signal), { clock, ms, error })
  }

  #followers(): string[] {
    return this.#needs.directory.followers(this.#needs.history.model).map(({ peer }) => peer)
  }

  #laggard(peer: string): Laggard {
    const {
      directory,
      history: { model },
    } = this.#needs
    const member = directory.members.get(peer)
    const position = directory.positionOf(peer, model)
    const seq = position?.applied?.seq ?? 0
    const because = (code: ErrorCode, reason: string): Laggard => ({ peer, seq, code, reason })
    if (!member) return because('not_a_member', 'It is not a member that this node knows.')
    if (!directory.follows(peer, model)) return because('not_found', `It does not follow ${quote(model)}.`)
    if (!directory.isOnline(member)) return because('unreachable', 'It is offline.')
    if (position?.problem) return because(knownCode(position.problem.code), printable(position.problem.message))
    if ((position?.head?.seq ?? 0) > seq)
      return because('pending', 'It has stored a newer version, but it or one of its clients has yet to apply it.')
    return because('timeout', `It is still at version ${seq}, and reports no fault.`)
  }
}
