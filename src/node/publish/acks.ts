import { type ErrorCode, printable, quote, WeightSyncError } from '../../errors.js'
import { makeAck } from '../../framing/ack.js'
import { nameOf, refOf, type VersionRecord, type VersionRef } from '../../history/records/model-records.js'
import { idOf } from '../../history/records/record.js'
import type { AckOptions, FollowerAck, Laggard } from '../api.js'
import { parsePeer } from '../members/addresses.js'
import { hasLeft, isCalled, isDoubted, type Member } from '../members/member.js'
import { isNodeName, labelOf, targetOf } from '../members/names.js'
import type { Holding } from '../replica/holding.js'
import { toVersion } from '../replica/public-version.js'
import { knownCode } from '../runtime/problems.js'
import { checkPositive, withSignals } from '../runtime/waiting.js'
import { lineOf } from './training-line.js'

const DEFAULT_WAIT_MS = 300_000
/** An engine or a client gets a few more tries before its failure ends the wait. */
const FAILING_MS = 8000
/** A member that only dials out is back within this, once it can reach a writer that has restarted. */
const REDIAL_MS = 30_000
/** A neighbour's ack says if nobody is behind it, which spares the question. */
const LEAF_MS = 100
const NAMED_LAGGARDS = 10
/** Laggards with these are named first. */
const URGENT: ErrorCode[] = ['not_serving', 'unsupported_version']

/** Whom a call waits for: so many followers, those with these names or peer ids, or else all. */
export interface Audience {
  count?: number
  names?: string[]
  /** That of a promotion. */
  channel?: string
  /** By how many versions they may be behind. */
  maxLag: number
  /** Whether this node's own clients are among them. */
  hasOwn: boolean
  /** The members that were there when the call began. Those that answer join them, and those that leave are let go. */
  present: Set<string>
  /** All that this node has known since then. Neither time nor a goodbye makes a wait forget one. */
  known: Map<string, Member>
}

function strangerCalled(name: string): Laggard {
  const reason = 'No other member that this node knows has that name or id. `status` lists them.'
  return { peer: name, name: null, seq: 0, code: 'not_a_member', reason }
}

interface AcksNeeds extends Holding {
  target: { readonly reached: number | undefined }
}

/** Who has a version: the followers' answers, read as acks. */
export class Acks {
  readonly #needs: AcksNeeds

  constructor(needs: AcksNeeds) {
    this.#needs = needs
  }

  /** Call it when the publish or the promotion begins. */
  audienceOf({ wait, waitFor, timeout }: AckOptions, channel?: string, maxLag?: number): Audience | undefined {
    const { noticeboard, links, peer: own } = this.#needs
    checkPositive(timeout, 'timeout')
    const isChosen = !!waitFor || waitFor === 0
    const hasOwn = wait || (maxLag !== undefined && !isChosen)
    if (!hasOwn && !isChosen) return undefined
    // One that its neighbour has lost is there only if it answers.
    const there = noticeboard.online().filter((member) => links.has(member.peer) || !isDoubted(member))
    const known = new Map(noticeboard.withVanished().map((member) => [member.peer, member]))
    const audience = { channel, maxLag: maxLag ?? 0, hasOwn, known, present: new Set(there.map(({ peer }) => peer)) }
    if (typeof waitFor !== 'number') {
      const names = waitFor?.map(String).map((text) => (isNodeName(text) ? text : parsePeer(text)))
      return { ...audience, names: names?.filter((name) => name !== own) }
    }
    if (Number.isSafeInteger(waitFor) && waitFor >= 0) return { ...audience, count: waitFor }
    throw new WeightSyncError('bad_argument', '`waitFor` must be a whole number of followers, or a list of them.')
  }

  async waitFor(version: VersionRecord, audience: Audience, options: AckOptions): Promise<FollowerAck[]> {
    const { clock, changes, noticeboard, links, rollCall, history, clients, target, serving, peer: own } = this.#needs
    const { model, leaps } = history
    const { count, names, channel, maxLag, present } = audience
    const [ref, began] = [refOf(version), clock.now()]
    const promotion = (channel && this.#needs.channels.get(model, channel)?.counter) || 0
    /** The earlier versions that will do. */
    const near = new Set<string>()
    if (maxLag > 0) for await (const each of lineOf(this.#needs, version, ref.seq - maxLag)) near.add(idOf(each))
    const mayBeSpared = !channel && maxLag === 0 && links.all().every(({ leafAt }) => leafAt !== undefined)
    const roll = rollCall.open(model, mayBeSpared ? LEAF_MS : 0)
    const acks = new Map<string, FollowerAck>()
    const failingSince = new Map<string, number>()
    const ackers: Member[] = []
    let owed: Member[] = []
    /** All that were there have answered, and those that come now are not waited for. */
    let isClosed = false
    const isWhole = (): boolean =>
      isClosed || roll.isWhole() || (!channel && links.all().every(({ leafAt }) => leafAt === ref.id))
    const unheard = (): string[] => names?.filter((name) => !ackers.some((member) => isCalled(member, name))) ?? []
    const isOnward = async (applied: VersionRef | null | undefined): Promise<boolean> =>
      applied?.id === ref.id || (!!applied && applied.seq >= ref.seq && (await history.branch.includes(applied)))
    let isOwnOnward = false
    const ownClientsHaveIt = (): boolean =>
      !audience.hasOwn ||
      channel !== this.#needs.channel ||
      serving.isHeld ||
      (channel
        ? clients.slowest?.id === ref.id && (target.reached ?? 0) >= promotion
        : isOwnOnward || near.has(clients.slowest?.id ?? ''))
    const failure = (code: ErrorCode, when = ''): WeightSyncError => {
      const [members, lacking] = [this.#members(audience), unheard()]
      const isLacking = (member: Member): boolean =>
        count !== undefined ||
        acks.size + owed.length === 0 ||
        owed.includes(member) ||
        lacking.some((name) => isCalled(member, name))
      const laggards = [
        ...members.flatMap((member) =>
          !acks.has(member.peer) && isLacking(member) ? this.#laggard(member, channel) : [],
        ),
        ...lacking.flatMap((name) => (members.some((member) => isCalled(member, name)) ? [] : strangerCalled(name))),
      ]
      const wanted = count ?? acks.size + laggards.length
      const lack = [
        acks.size < wanted &&
          `only ${acks.size} of ${wanted} followers ${maxLag ? `are within ${maxLag} of` : 'have'} it`,
        !ownClientsHaveIt() && 'this node does not serve it',
        isWhole() ? `no other member serves ${channel ? 'that channel' : 'it'}` : 'not all members have answered',
      ].find(Boolean)
      if (!ownClientsHaveIt()) laggards.push(this.#ownLaggard(ref))
      laggards.sort((a, b) => Number(URGENT.includes(b.code)) - Number(URGENT.includes(a.code)))
      const named = laggards
        .slice(0, NAMED_LAGGARDS)
        .map(({ peer, reason }) => ` ${labelOf(noticeboard, peer)}: ${reason}`)
      const more = laggards.length > NAMED_LAGGARDS ? ` And ${laggards.length - NAMED_LAGGARDS} more.` : ''
      const done = channel ? `Promoted ${nameOf(version)} to ${quote(channel)}` : `Published ${nameOf(version)}`
      return new WeightSyncError(code, `${done}, but ${when}${lack}.${named.join('')}${more}`, {
        details: { ...ref, bytes: toVersion(version).bytes, acks: [...acks.values()], laggards },
      })
    }
    const ackOf = (peer: string, bytesReceived: number, held = ref): FollowerAck => ({
      ...makeAck({ from: version.author, bytesReceived, validFormat: true, version: { model, ...held } }),
      peer,
    })
    const isOwed = (member: Member): boolean => {
      const { peer } = member
      if (!isClosed && roll.answered.has(peer)) present.add(peer)
      if (hasLeft(member)) present.delete(peer)
      const isExcused = !names && roll.answered.has(peer) && this.#isAtOtherTarget(member, channel)
      return !acks.has(peer) && (present.has(peer) ? !isExcused : noticeboard.otherReleaseOf(member) !== null)
    }
    const check = async (): Promise<FollowerAck[] | undefined> => {
      await this.#requireStillWanted(version, channel, leaps)
      isOwnOnward = await isOnward(clients.slowest)
      const members = this.#members(audience)
      for (const member of members.filter(({ peer }) => !acks.has(peer))) {
        const { applied, bytes = 0, promotion: reached = 0 } = noticeboard.positionOf(member.peer, model) ?? {}
        const hasIt = channel ? applied?.id === ref.id && reached >= promotion : await isOnward(applied)
        // Word of an earlier version may be older than this call, so only an answer counts.
        const earlier =
          !hasIt && applied && near.has(applied.id) && roll.answered.has(member.peer) ? applied : undefined
        if (!hasIt && !earlier) continue
        acks.set(member.peer, ackOf(member.peer, bytes, earlier))
        ackers.push(member)
      }
      owed = members.filter(isOwed)
      const total = count ?? acks.size + Math.max(owed.length, unheard().length)
      isClosed = isWhole() && (isClosed || (count === undefined && total > 0 && unheard().length === 0))
      options.onProgress?.({ phase: 'wait', done: Math.min(acks.size, total), total })
      // Whoever else there may be, none has one of these ids.
      const isSure = isWhole() || count !== undefined || names?.every((name) => acks.has(name))
      if (isSure && ownClientsHaveIt()) {
        const due = members.filter(({ card }) => channel || !card.channel)
        const mayComeBack =
          clock.now() - began < REDIAL_MS && due.some((each) => !present.has(each.peer) && !hasLeft(each))
        const needsNone = count === 0 || (!channel && !names && due.length === 0)
        if (acks.size >= total && (acks.size > 0 || needsNone)) return [...acks.values()]
        if (channel && channel === this.#needs.channel && total + due.length === 0 && !names && !serving.isHeld)
          return [ackOf(own, 0)]
        if (total === 0 && !mayComeBack) throw failure('not_serving')
        if (isWhole() && owed.length > 0 && owed.every((member) => noticeboard.otherReleaseOf(member)))
          throw failure('unsupported_version')
      }
      const failing = owed.flatMap(({ peer }) => (count === undefined && this.#failsWith(peer, ref) ? peer : []))
      if (!ownClientsHaveIt() && clients.failure) failing.push(own)
      for (const peer of failingSince.keys()) if (!failing.includes(peer)) failingSince.delete(peer)
      for (const peer of failing) if (!failingSince.has(peer)) failingSince.set(peer, clock.now())
      if (clock.now() - Math.min(...failingSince.values()) >= FAILING_MS) throw failure('not_serving')
      return undefined
    }
    const ms = options.timeout ?? DEFAULT_WAIT_MS
    const error = (): Error => failure('timeout', `after ${ms / 1000} s `)
    const waiting = withSignals([options.signal], (signal) => changes.until(check, signal), { clock, ms, error })
    return waiting.finally(roll.close)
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

  /** Those named. Or else all who follow the model, and with a channel, serve that. */
  #members({ names, channel, known }: Audience): Member[] {
    const { noticeboard, history } = this.#needs
    for (const member of noticeboard.others()) known.set(member.peer, member)
    const follows = ({ card }: Member): boolean =>
      (card.models?.includes(history.model) ?? true) && (!channel || card.channel === channel)
    const counts = ({ peer, card }: Member): boolean => noticeboard.members.has(peer) || !noticeboard.isPutOut(card)
    return [...known.values()]
      .filter(counts)
      .filter((member) => names?.some((name) => isCalled(member, name)) ?? follows(member))
  }

  #isAtOtherTarget(member: Member, channel: string | undefined): boolean {
    const { noticeboard, channels, history } = this.#needs
    const target = targetOf(member, history.model, channels)
    if (target === 'head' || (channel && target !== 'held')) return false
    return typeof target !== 'object' || noticeboard.positionOf(member.peer, history.model)?.applied?.id === target.id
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

  #laggard(member: Member, awaited: string | undefined): Laggard {
    const { noticeboard, history } = this.#needs
    const [{ model }, { peer }, { name, channel }] = [history, member, member.card]
    const position = noticeboard.positionOf(peer, model)
    const seq = position?.applied?.seq ?? 0
    const because = (code: ErrorCode, reason: string): Laggard => ({ peer, name, seq, code, reason })
    if (!noticeboard.follows(peer, model)) return because('not_found', `It does not follow ${quote(model)}.`)
    const release = noticeboard.otherReleaseOf(member)
    if (release)
      return because(
        'unsupported_version',
        `It runs ${release === 'older' ? 'an older release. Upgrade weightsync on it' : 'a newer release. Upgrade weightsync on this node'}.`,
      )
    if (!noticeboard.isOnline(member)) return because('unreachable', 'It is offline.')
    if (position?.problem) return because(knownCode(position.problem.code), printable(position.problem.message))
    if (position?.held) return because('pending', `It is held at version ${seq}, until \`resume\`.`)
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
