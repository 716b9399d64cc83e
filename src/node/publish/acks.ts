import { type ErrorCode, printable, quote, WeightSyncError } from '../../errors.js'
import { makeAck } from '../../framing/ack.js'
import { nameOf, refOf, type VersionRecord, type VersionRef } from '../../history/records/model-records.js'
import type { AckOptions, FollowerAck, Laggard } from '../api.js'
import type { Member } from '../members/member.js'
import { labelOf, peersCalled, targetOf } from '../members/names.js'
import type { Holding } from '../replica/holding.js'
import { toVersion } from '../replica/public-version.js'
import { knownCode } from '../runtime/problems.js'
import { checkPositive, withSignals } from '../runtime/waiting.js'

const DEFAULT_WAIT_MS = 300_000
/** An engine or a client gets a few more tries before its failure ends the wait. */
const FAILING_MS = 8000
const NAMED_LAGGARDS = 10
/** Laggards with these are named first. */
const URGENT: ErrorCode[] = ['not_serving', 'unsupported_version']

/** Whom a call waits for. `peers` is absent when any `count` followers will do. */
export interface Audience {
  peers?: string[]
  count: number
  /** The peers were not named, so one with another target need only be at that. */
  byOwnTarget?: boolean
  /** That of a promotion. */
  channel?: string
}

interface AcksNeeds extends Holding {
  target: { readonly reached: number | undefined }
}

/** Who has a version: followers' reports, read as acks. */
export class Acks {
  readonly #needs: AcksNeeds

  constructor(needs: AcksNeeds) {
    this.#needs = needs
  }

  /** Call it when the publish or the promotion begins. */
  audienceOf({ wait, waitFor, timeout }: AckOptions, channel?: string): Audience | undefined {
    const { noticeboard, peer: own } = this.#needs
    checkPositive(timeout, 'timeout')
    if (typeof waitFor === 'number') {
      if (Number.isSafeInteger(waitFor) && waitFor >= 0) return { count: waitFor, channel }
      throw new WeightSyncError('bad_argument', '`waitFor` must be a whole number of followers, or a list of them.')
    }
    if (!waitFor && !wait) return undefined
    const named = waitFor?.flatMap((text) => peersCalled(noticeboard, String(text))) ?? this.#followers(channel)
    const peers = [...new Set(named)].filter((peer) => peer !== own)
    return { peers, count: peers.length, byOwnTarget: !waitFor, channel }
  }

  waitFor(version: VersionRecord, audience: Audience, options: AckOptions): Promise<FollowerAck[]> {
    const { clock, changes, noticeboard, history, clients, target, serving, peer: own } = this.#needs
    const { model, leaps } = history
    const { channel } = audience
    const ref = refOf(version)
    const promotion = (channel && this.#needs.channels.get(model, channel)?.counter) || 0
    const acks = new Map<string, FollowerAck>()
    const excused = new Set<string>()
    const failingSince = new Map<string, number>()
    const isOwed = (peer: string): boolean => !acks.has(peer) && !excused.has(peer)
    const ownClientsHaveIt = (): boolean =>
      !options.wait ||
      channel !== this.#needs.channel ||
      serving.isHeld ||
      (channel
        ? clients.slowest?.id === ref.id && (target.reached ?? 0) >= promotion
        : (clients.slowest?.seq ?? 0) >= ref.seq)
    const failure = (code: ErrorCode, when: string): WeightSyncError => {
      const asked = audience.peers ?? this.#members(channel).map(({ peer }) => peer)
      const laggards = asked.filter(isOwed).map((peer) => this.#laggard(peer, channel))
      if (!ownClientsHaveIt()) laggards.push(this.#ownLaggard(ref))
      laggards.sort((a, b) => Number(URGENT.includes(b.code)) - Number(URGENT.includes(a.code)))
      const named = laggards
        .slice(0, NAMED_LAGGARDS)
        .map(({ peer, reason }) => ` ${labelOf(noticeboard, peer)}: ${reason}`)
      const more = laggards.length > NAMED_LAGGARDS ? ` And ${laggards.length - NAMED_LAGGARDS} more.` : ''
      const done = channel ? `Promoted ${nameOf(version)} to ${quote(channel)}` : `Published ${nameOf(version)}`
      const wanted = audience.count - excused.size
      const lack =
        acks.size < wanted ? `only ${acks.size} of ${wanted} followers have it` : 'this node does not serve it'
      return new WeightSyncError(code, `${done}, but ${when}${lack}.${named.join('')}${more}`, {
        details: { ...ref, bytes: toVersion(version).bytes, acks: [...acks.values()], laggards },
      })
    }
    const check = async (): Promise<FollowerAck[] | undefined> => {
      await this.#requireStillWanted(version, channel, leaps)
      const asked = audience.peers ?? this.#followers(channel)
      for (const peer of asked.filter(isOwed)) {
        const { applied, bytes = 0, promotion: reached = 0 } = noticeboard.positionOf(peer, model) ?? {}
        const hasIt = channel
          ? applied?.id === ref.id && reached >= promotion
          : applied?.id === ref.id || (applied && applied.seq >= ref.seq && (await history.branch.includes(applied)))
        const facts = { from: version.author, bytesReceived: bytes, validFormat: true, version: { model, ...ref } }
        if (hasIt) acks.set(peer, { ...makeAck(facts), peer })
        else if (audience.byOwnTarget && this.#isAtOtherTarget(peer, channel)) excused.add(peer)
      }
      const done = acks.size + excused.size
      options.onProgress?.({ phase: 'wait', done: Math.min(done, audience.count), total: audience.count })
      if (done >= audience.count && ownClientsHaveIt()) return [...acks.values()]
      const owed = asked.filter(isOwed).map((peer) => noticeboard.members.get(peer))
      if (owed.length > 0 && ownClientsHaveIt() && owed.every((member) => member && noticeboard.otherReleaseOf(member)))
        throw failure('unsupported_version', '')
      const failing = (audience.peers ?? []).filter((peer) => isOwed(peer) && this.#failsWith(peer, ref))
      if (!ownClientsHaveIt() && clients.failure) failing.push(own)
      for (const peer of failingSince.keys()) if (!failing.includes(peer)) failingSince.delete(peer)
      for (const peer of failing) if (!failingSince.has(peer)) failingSince.set(peer, clock.now())
      if (clock.now() - Math.min(...failingSince.values()) >= FAILING_MS) throw failure('not_serving', '')
      return undefined
    }
    const ms = options.timeout ?? DEFAULT_WAIT_MS
    const error = (): Error => failure('timeout', `after ${ms / 1000} s `)
    return withSignals([options.signal], (signal) => changes.until(check, signal), { clock, ms, error })
  }

  async #requireStillWanted(version: VersionRecord, channel: string | undefined, leaps: number): Promise<void> {
    const { channels, deletions, history } = this.#needs
    const { branch } = history
    const ref = refOf(version)
    const moved = (message: string): WeightSyncError => new WeightSyncError('head_moved', message, { details: ref })
    if (deletions.covers(version)) throw moved(`The model has been deleted, with ${nameOf(version)}.`)
    if (channel) {
      if (channels.versionOn(version.model, channel)?.id === ref.id) return
      throw moved(`The channel ${quote(channel)} has been moved on from ${nameOf(version)}. \`log\` shows by whom.`)
    }
    if (ref.seq >= branch.floor && !(await branch.includes(ref)))
      throw moved(`Another writer's branch has replaced ${nameOf(version)}. Publish again to build on it.`)
    if (ref.seq < branch.floor && history.leaps > leaps)
      throw moved(
        `This node has skipped ahead to another writer's version, which may not build on ${nameOf(version)}. Publish again to be sure.`,
      )
  }

  /** All who follow the model, or with a channel, those of them that serve it. */
  #members(channel: string | undefined): Member[] {
    const { noticeboard, history } = this.#needs
    return noticeboard
      .others()
      .filter(({ peer, card }) => noticeboard.follows(peer, history.model) && (!channel || card.channel === channel))
  }

  /** Those of them that run, if only another release. */
  #followers(channel: string | undefined): string[] {
    const { noticeboard } = this.#needs
    return this.#members(channel).flatMap((member) =>
      noticeboard.isOnline(member) || noticeboard.otherReleaseOf(member) ? member.peer : [],
    )
  }

  #targetOf(peer: string): ReturnType<typeof targetOf> {
    const { noticeboard, channels, history } = this.#needs
    return targetOf(noticeboard.members.get(peer), history.model, channels)
  }

  #isAtOtherTarget(peer: string, channel: string | undefined): boolean {
    const target = this.#targetOf(peer)
    if (target === 'head' || (channel && target !== 'held')) return false
    const { applied } = this.#needs.noticeboard.positionOf(peer, this.#needs.history.model) ?? {}
    return typeof target !== 'object' || applied?.id === target.id
  }

  /** Whether an engine or a client of its has failed to load what it is to serve now. */
  #failsWith(peer: string, { seq }: VersionRef): boolean {
    const { problem, head } = this.#needs.noticeboard.positionOf(peer, this.#needs.history.model) ?? {}
    return problem?.code === 'not_serving' && (head?.seq ?? 0) >= seq
  }

  #ownLaggard({ seq }: VersionRef): Laggard {
    const { peer, noticeboard, clients } = this.#needs
    const { code, message } = clients.failure ?? {
      code: 'pending',
      message: "One of this node's own clients has yet to apply it.",
    }
    return { peer, name: noticeboard.members.get(peer)?.card.name ?? null, seq: seq - 1, code, reason: message }
  }

  #laggard(peer: string, awaited: string | undefined): Laggard {
    const {
      noticeboard,
      history: { model },
    } = this.#needs
    const member = noticeboard.members.get(peer)
    const position = noticeboard.positionOf(peer, model)
    const [seq, channel] = [position?.applied?.seq ?? 0, member?.card.channel ?? null]
    const because = (code: ErrorCode, reason: string): Laggard => ({
      peer,
      name: member?.card.name ?? null,
      seq,
      code,
      reason,
    })
    if (!member) return because('not_a_member', 'It is not a member that this node knows.')
    if (!noticeboard.follows(peer, model)) return because('not_found', `It does not follow ${quote(model)}.`)
    const release = noticeboard.otherReleaseOf(member)
    if (release)
      return because(
        'unsupported_version',
        `It runs ${release === 'older' ? 'an older release. Upgrade weightsync on it' : 'a newer release. Upgrade weightsync on this node'}.`,
      )
    if (!noticeboard.isOnline(member)) return because('unreachable', 'It is offline.')
    if (position?.problem) return because(knownCode(position.problem.code), printable(position.problem.message))
    if (this.#targetOf(peer) === 'held') return because('pending', `It is held at version ${seq}, until \`resume\`.`)
    if (channel !== (awaited ?? null))
      return because(
        'pending',
        `It serves ${channel ? `the channel ${quote(channel)}` : 'the head'}, and is at version ${seq}.`,
      )
    if ((position?.head?.seq ?? 0) > seq)
      return because('pending', 'It has stored a newer version, but it or one of its clients has yet to apply it.')
    return because('timeout', `It is still at version ${seq}, and reports no fault.`)
  }
}
