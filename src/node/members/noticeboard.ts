import { EventEmitter } from 'node:events'
import type { Clock } from '../../clock.js'
import { WeightSyncError } from '../../errors.js'
import type { Authority } from '../../history/records/authority.js'
import {
  type AnswerRecord,
  type CardRecord,
  type DismissalRecord,
  MAX_LOST,
  MAX_MEMBERS,
  MAX_MODELS,
  type Position,
  type ReportRecord,
  type Role,
  type RosterRecord,
} from '../../history/records/member-records.js'
import { checkSignature, idOf, RECORD_FORMAT } from '../../history/records/record.js'
import { hasRoomFor, isRule, keyOfRule, MAX_RULES, type Rule, spentRules } from '../../history/records/rules.js'
import type { Store } from '../../history/store/store.js'
import type { MemoryPool } from '../../weights/memory/ledger.js'
import { lastSeenOf } from './absence.js'
import {
  FORGET_MS,
  hasLeft,
  isGone,
  isReportFresh,
  type LastSeen,
  type Member,
  newMember,
  noteDoubt,
  noteLoss,
  patienceWith,
  seemsOnline,
} from './member.js'
import { checkNotice, keyOf, type Notice, NoticeTable, type Novelty } from './notices.js'

/** Writers keep to `MAX_RULES`, and the policy of each model that is published again comes back on top. */
const KEPT_RULES = MAX_RULES + MAX_MODELS
const KEPT_REPLACED = 3
const KEPT_VANISHED = 8

/** A member that runs dials again within this. */
const MISMATCH_MS = 400_000

export interface LinkSigns {
  has(peer: string): boolean
  get(peer: string): { lastHeard: number } | undefined
}

export interface Arrival {
  /** Milliseconds since its author was last heard of. */
  age?: number
  via?: string
  /** Its author has brought it, and so is back even if it was dismissed. */
  isFirstHand?: boolean
}

interface NoticeboardEvents {
  /** One that is news has taken effect. */
  notice: [Notice]
  /** A rule has taken effect, or has been dropped. */
  ruled: [Rule]
  forgot: [peer: string]
  /** The link to a neighbour has broken. */
  lost: [peer: string]
}

interface NoticeboardNeeds {
  clock: Clock
  peer: string
  authority: Authority
  links: LinkSigns
  store: Pick<Store, 'histories'>
  pool: MemoryPool
}

/** What this node knows of the mesh: the roster, the writers' rules, and each member's card and report. */
export class Noticeboard extends EventEmitter<NoticeboardEvents> {
  readonly members = new Map<string, Member>()
  /** The last few that were forgotten soon and with no goodbye. It may be this node that is cut off, and not they. */
  readonly vanished = new Map<string, Member>()
  readonly rules = new Map<string, Rule>()
  /** By key, the last few by other authors, oldest first. The newest holds again if a cut-off voids the one that replaced it. */
  readonly replaced = new Map<string, Rule[]>()
  readonly #needs: NoticeboardNeeds
  readonly #notices: NoticeTable
  #dismissed = new Map<string, number>()

  constructor(needs: NoticeboardNeeds) {
    super()
    this.#needs = needs
    this.#notices = new NoticeTable(needs.pool)
  }

  others(): Member[] {
    return [...this.members.values()].filter((member) => member.peer !== this.#needs.peer && !isGone(member))
  }

  withVanished(): Member[] {
    return [...this.others(), ...this.vanished.values()]
  }

  cardOf(peer: string): CardRecord | undefined {
    return (this.members.get(peer) ?? this.vanished.get(peer))?.card
  }

  get dismissal(): DismissalRecord | undefined {
    return this.#notices.get('dismissal') as DismissalRecord | undefined
  }

  /** A card of that member counts only with a greater counter. */
  dismissedAt(peer: string): number {
    return this.#dismissed.get(peer) ?? -1
  }

  /** Whether somebody has decided that it goes, by revoking it or by having it forgotten. */
  isPutOut({ author, credential, counter }: CardRecord): boolean {
    const { authority } = this.#needs
    return author !== authority.mesh && (counter <= this.dismissedAt(author) || !authority.roleOf(author, credential))
  }

  online(): Member[] {
    return this.others().filter((member) => this.isOnline(member))
  }

  /** Those of them that are no neighbours. */
  far(): Member[] {
    return this.online().filter(({ peer }) => !this.#needs.links.has(peer))
  }

  rule<T extends Rule['type']>(type: T, model: string, channel?: string): Extract<Rule, { type: T }> | undefined {
    return this.rules.get(keyOfRule({ type, model, channel })) as Extract<Rule, { type: T }> | undefined
  }

  roleOf(peer: string): Role | undefined {
    return this.#needs.authority.roleOf(peer, this.members.get(peer)?.card.credential)
  }

  isOnline(member: Member): boolean {
    const { peer, links, clock } = this.#needs
    return member.peer === peer || (!hasLeft(member) && (links.has(member.peer) || seemsOnline(member, clock.now())))
  }

  /** Since when a member that still counts as online has given no sign of life, though a survey has asked for one. */
  silentSince(member: Member): number | undefined {
    const { peer, askedAt = -Infinity, reportedAt } = member
    const heardAt = Math.max(reportedAt, this.#needs.links.get(peer)?.lastHeard ?? -Infinity)
    return askedAt > heardAt && this.isOnline(member) ? askedAt : undefined
  }

  /** Former neighbours that have been silent since their link broke, and that others may still take for online. */
  lost(): ReportRecord['lost'] {
    const { links, clock } = this.#needs
    return this.others()
      .filter(
        (member) => member.lostAt > member.reportedAt && !links.has(member.peer) && isReportFresh(member, clock.now()),
      )
      .slice(0, MAX_LOST)
      .map(({ peer, report }) => ({ peer, counter: report?.counter ?? 0 }))
  }

  /** Says whether that is news. */
  noteMismatch(peer: string, release: 'older' | 'newer', isDialled: boolean): boolean {
    const member = this.members.get(peer)
    if (!member) return false
    const before = member.mismatch
    member.seenAt = this.#needs.clock.now()
    member.mismatch = { release, until: member.seenAt + MISMATCH_MS, wasDialled: isDialled || !!before?.wasDialled }
    return before?.release !== release
  }

  /** The members that this node has itself found to run an older release. */
  outdated(): string[] {
    const older = this.others().filter((member) => this.#mismatchOf(member) === 'older')
    return older.slice(0, MAX_LOST).map(({ peer }) => peer)
  }

  /** For a member that runs, but cannot be talked to. One that reaches only others is known from their reports. */
  otherReleaseOf(member: Member): 'older' | 'newer' | null {
    const isReported = (): boolean =>
      this.others().some((other) => other.report?.outdated.includes(member.peer) && this.isOnline(other))
    return this.#mismatchOf(member) ?? (member.card.format < RECORD_FORMAT && isReported() ? 'older' : null)
  }

  follows(peer: string, model: string): boolean {
    return this.members.get(peer)?.card.models?.includes(model) ?? true
  }

  /** The other members that are online and follow the model. */
  followers(model: string): Member[] {
    return this.online().filter(({ peer }) => this.follows(peer, model))
  }

  positionOf(peer: string, model: string): Position | undefined {
    return this.members.get(peer)?.positions.get(model)?.position
  }

  absenceOf({ peer, seenAt }: Member): number {
    return this.#needs.links.has(peer) || peer === this.#needs.peer ? 0 : this.#needs.clock.now() - seenAt
  }

  /** For the next run, which cannot know why one that is online now will have gone. */
  lastSeenOf(member: Member): LastSeen {
    const { clock } = this.#needs
    const last = lastSeenOf(member, clock)
    return this.isOnline(member) ? { ...last, date: Math.max(0, clock.date()), cause: 'unknown' } : last
  }

  /** One that is `parting` has only ended the link, and is still there. */
  unlinked({ peer, parting, lastHeard }: { peer: string; parting: boolean; lastHeard: number }): void {
    const member = this.members.get(peer)
    if (!member) return
    member.seenAt = this.#needs.clock.now()
    if (parting) return
    noteLoss(member, lastHeard, member.seenAt)
    this.emit('lost', peer)
  }

  /** Checks a notice, and keeps it if it is news. */
  async post(value: unknown, arrival: Arrival = {}): Promise<Novelty> {
    const notice = checkNotice(value)
    if (notice.type === 'roster') return this.#postRoster(notice)
    if (this.#notices.noveltyOf(notice) !== 'news') return this.#notices.noveltyOf(notice)
    const { authority } = this.#needs
    await (notice.type === 'report' ? checkSignature(notice, authority.mesh) : authority.authenticate(notice))
    return this.keep(notice, arrival)
  }

  /** As `post`, for a notice that was checked before it was stored. */
  keep(notice: Exclude<Notice, RosterRecord>, { age = 0, via, isFirstHand }: Arrival = {}): Novelty {
    const novelty = this.#notices.noveltyOf(notice)
    if (novelty !== 'news') return novelty
    if (!this.#mayPost(notice)) return 'old'
    const isOwn = notice.author === this.#needs.peer
    if (notice.type === 'card' && (age > FORGET_MS.lasting || (!isOwn && !isFirstHand && this.isPutOut(notice))))
      return 'old'
    this.#notices.put(keyOf(notice), notice, !isOwn)
    const at = this.#needs.clock.now() - age
    const member = this.members.get(notice.author)
    if (isRule(notice)) this.#setRule(notice)
    else if (notice.type === 'report') this.#takeReport(member as Member, notice, at, via)
    else if (notice.type === 'dismissal') this.#dismiss(notice)
    else if (member) Object.assign(member, { card: notice, seenAt: Math.max(at, member.seenAt), mismatch: undefined })
    else this.members.set(notice.author, newMember(notice, at, at + age))
    if (notice.type === 'card') this.vanished.delete(notice.author)
    const hasModel = (model: string): boolean => this.#needs.store.histories.get(model)?.head !== undefined
    for (const rule of notice.type === 'deletion' ? spentRules(this.rules, hasModel) : []) {
      this.#dropRule(keyOf(rule))
      if (rule === notice) return 'old'
    }
    for (const { positions } of notice.type === 'deletion' ? this.members.values() : []) {
      const known = positions.get((notice as Rule).model)
      if (known) known.position = this.#lessDeleted(known.position)
    }
    this.emit('notice', notice)
    if (isRule(notice)) this.emit('ruled', notice)
    return 'news'
  }

  /** A position can come in a report, in an answer, or straight from a neighbour. All count by one counter. */
  place(member: Member, position: Position, counter: number): void {
    const known = member.positions.get(position.model)
    if (known ? counter <= known.counter : member.positions.size >= MAX_MODELS) return
    const hasMoved = known?.position.applied?.id !== position.applied?.id
    const movedAt = hasMoved ? this.#needs.clock.now() : (known?.movedAt ?? member.knownAt)
    member.positions.set(position.model, { counter, position: this.#lessDeleted(position), movedAt })
  }

  /** All that it has of one model, or of any. */
  placeAll(member: Member, { positions, counter }: ReportRecord | AnswerRecord, of: string | null): void {
    const named = new Set(positions.map(({ model }) => model))
    for (const [model, known] of member.positions)
      if (known.counter < counter && !named.has(model) && (of ?? model) === model) member.positions.delete(model)
    for (const position of positions) this.place(member, position, counter)
  }

  changedSince(cursor: number): ReturnType<NoticeTable['changedSince']> {
    return this.#notices.changedSince(cursor)
  }

  get(key: string): { record: Notice; age: number } | undefined {
    const record = this.#notices.get(key)
    const member = record && this.members.get(record.author)
    if (!record || !member) return record && { record, age: 0 }
    return {
      record,
      age: record.type === 'report' ? this.#needs.clock.now() - member.reportedAt : this.absenceOf(member),
    }
  }

  forgetAbsent(): void {
    const { clock, authority } = this.#needs
    const byAbsence = [...this.members.values()]
      .filter((member) => member.peer !== authority.mesh && !this.isOnline(member))
      .sort((a, b) => this.absenceOf(a) - this.absenceOf(b))
    const room = MAX_MEMBERS - 64 - (this.members.size - byAbsence.length)
    for (const [rank, member] of byAbsence.entries()) {
      // In a large mesh the last word of one that runs is minutes old, and its report may have yet to come.
      const isOverdue =
        this.absenceOf(member) > patienceWith(member) &&
        (!member.card.brief || clock.now() - member.knownAt > FORGET_MS.left)
      if (!isOverdue && rank < room && !this.isPutOut(member.card)) continue
      if (member.card.brief && !hasLeft(member)) this.vanished.set(member.peer, member)
      this.#forget(member.peer)
    }
    for (const member of [...this.vanished.values()])
      if (this.isPutOut(member.card) || this.absenceOf(member) > FORGET_MS.keyless) this.vanished.delete(member.peer)
    for (const peer of [...this.vanished.keys()].slice(0, -KEPT_VANISHED)) this.vanished.delete(peer)
  }

  async #postRoster(roster: RosterRecord): Promise<Novelty> {
    const { authority } = this.#needs
    const isSame = (kept: RosterRecord): boolean => kept.signature === roster.signature && idOf(kept) === idOf(roster)
    if (authority.rosters.some(isSame)) return 'same'
    if (!(await authority.adopt(roster))) return 'old'
    this.#notices.setRosters(authority.rosters)
    for (const { peer } of this.others()) if (!this.roleOf(peer)) this.#forget(peer)
    if (this.dismissal && !authority.isWriter(this.dismissal)) this.#dismiss(undefined)
    for (const [key, rule] of [...this.rules]) {
      if (authority.vouchesFor(rule)) continue
      for (const earlier of this.#dropRule(key)) this.keep(earlier)
      this.emit('ruled', rule)
    }
    this.emit('notice', roster)
    return 'news'
  }

  #dismiss(dismissal: DismissalRecord | undefined): void {
    if (!dismissal) this.#notices.delete('dismissal')
    this.#dismissed = new Map(dismissal?.cards)
    this.forgetAbsent()
  }

  #setRule(rule: Rule): void {
    const key = keyOf(rule)
    const earlier = [this.replaced.get(key) ?? [], this.rules.get(key) ?? []].flat()
    this.replaced.set(key, earlier.filter(({ author }) => author !== rule.author).slice(-KEPT_REPLACED))
    this.rules.set(key, rule)
  }

  /** Gives those that it had replaced. */
  #dropRule(key: string): Rule[] {
    const earlier = this.replaced.get(key) ?? []
    for (const table of [this.rules, this.replaced, this.#notices]) table.delete(key)
    return earlier
  }

  #mayPost(notice: Exclude<Notice, RosterRecord>): boolean {
    const { authority, peer } = this.#needs
    if (notice.type === 'report') return this.members.has(notice.author)
    if (isRule(notice)) return authority.vouchesFor(notice) && hasRoomFor(notice, this.rules, KEPT_RULES)
    if (notice.type === 'dismissal') return authority.isWriter(notice)
    if (notice.author === peer) return true
    if (this.members.size >= MAX_MEMBERS && !this.members.has(notice.author)) {
      throw new WeightSyncError('busy', `The mesh has its limit of ${MAX_MEMBERS} members.`)
    }
    return authority.roleOf(notice.author, notice.credential) !== undefined
  }

  #takeReport(member: Member, report: ReportRecord, at: number, via: string | undefined): void {
    Object.assign(member, { report, reportedAt: at, seenAt: Math.max(at, member.seenAt), via })
    this.placeAll(member, report, null)
    for (const lost of report.lost) {
      const doubted = this.members.get(lost.peer)
      if (doubted) noteDoubt(doubted, lost.counter, at)
    }
  }

  /** A member's word of its head may be older than a deletion, or the member may have yet to hear of that. */
  #lessDeleted(position: Position): Position {
    return position.after < (this.rule('deletion', position.model)?.counter ?? 0)
      ? { ...position, head: null }
      : position
  }

  #mismatchOf(member: Member): 'older' | 'newer' | undefined {
    const { mismatch } = member
    return mismatch && this.#needs.clock.now() < mismatch.until && !this.isOnline(member) ? mismatch.release : undefined
  }

  #forget(peer: string): void {
    this.members.delete(peer)
    this.#notices.delete(`card/${peer}`)
    this.#notices.delete(`report/${peer}`)
    this.emit('forgot', peer)
  }
}
