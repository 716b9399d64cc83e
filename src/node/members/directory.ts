import { z } from 'zod'
import { WeightSyncError } from '../../errors.js'
import type { Rules } from '../../history/folder/data-folder.js'
import {
  type CardRecord,
  cardSchema,
  MAX_LOST,
  MAX_MODELS,
  type PolicyRecord,
  type Position,
  policySchema,
  type ReportRecord,
  type Role,
  type RosterRecord,
  reportSchema,
  rosterSchema,
} from '../../history/records/member-records.js'
import { checkForm, checkSignature, idOf } from '../../history/records/record.js'
import { Serial } from '../../job-queue.js'
import type { Core } from '../core.js'
import { Chore } from '../runtime/waiting.js'
import { isReportFresh, type Member, newMember, noteDoubt, seemsOnline } from './member.js'

export const MAX_MEMBERS = 2048
/** Counted only while this node runs, so that a mesh which was switched off does not forget itself. */
export const FORGET_AFTER_MS = 7 * 86_400_000

const noticeSchema = z.discriminatedUnion('type', [rosterSchema, cardSchema, reportSchema, policySchema])

/** A record that replaces an earlier one, and that every member holds. */
export type Notice = RosterRecord | CardRecord | ReportRecord | PolicyRecord

/** The file `members`. */
type StoredMembers = { card: CardRecord; absentMs: number }[]

export function keyOf(notice: Notice): string {
  if (notice.type === 'roster') return 'roster'
  return `${notice.type}/${notice.type === 'policy' ? notice.model : notice.author}`
}

/** What this node knows of the mesh: the roster, the merge policies, and each member's card and report. */
export class Board {
  readonly members = new Map<string, Member>()
  readonly policies = new Map<string, PolicyRecord>()
  /** Told of each notice that is news, once it is in effect. */
  onNotice: (notice: Notice) => void = () => {}
  readonly #core: Core
  readonly #isLinked: (peer: string) => boolean
  /** In order of change. */
  readonly #notices = new Map<string, { notice: Notice; change: number }>()
  readonly #saving = new Serial()
  readonly #saveMembers: Chore
  #changes = 0

  constructor(core: Core, isLinked: (peer: string) => boolean) {
    this.#core = core
    this.#isLinked = isLinked
    this.#saveMembers = new Chore(core, () => this.saveMembers())
  }

  async load(): Promise<void> {
    const { files } = this.#core.store
    const rules = await files.readSealed<Rules>('rules')
    if (rules?.roster) await this.#core.authority.adopt(rules.roster)
    for (const notice of [rules?.roster ?? [], rules?.policies ?? []].flat()) this.#put(notice, 0)
    const stored = await files
      .readSealed<StoredMembers>('members')
      .catch((error: unknown) => void this.#core.report(error))
    for (const { card, absentMs } of stored ?? []) if (this.#mayPost(card)) this.#put(card, absentMs)
  }

  saveMembers(): Promise<void> {
    if (!this.#core.store.files.volume.durable) return Promise.resolve()
    return this.#saving.run(() => {
      // The file has no reports, so one that has left for good would look as if it had only vanished.
      const lasting = this.others().filter(({ card, report }) => !card.ephemeral || report?.next !== 0)
      const stored: StoredMembers = lasting.map((member) => ({
        card: member.card,
        absentMs: Math.round(this.#absence(member)),
      }))
      return this.#core.store.files.writeSealed('members', stored)
    })
  }

  others(): Member[] {
    return [...this.members.values()].filter(({ peer }) => peer !== this.#core.peer)
  }

  roleOf(peer: string): Role | undefined {
    return this.#core.authority.roleOf(peer, this.members.get(peer)?.card.credential)
  }

  isOnline(member: Member): boolean {
    const { peer, card, report } = member
    if (peer === this.#core.peer) return true
    // A goodbye counts before the link has closed, and until a restart brings a newer card.
    if (report?.next === 0 && report.counter > card.counter) return false
    return this.#isLinked(peer) || seemsOnline(member, this.members.size)
  }

  /** Former neighbours that have been silent since their link broke, and that others may still take for online. */
  lost(): ReportRecord['lost'] {
    return this.others()
      .filter((member) => member.lostAt > member.reportedAt && !this.#isLinked(member.peer) && isReportFresh(member))
      .slice(0, MAX_LOST)
      .map(({ peer, report }) => ({ peer, counter: report?.counter ?? 0 }))
  }

  follows(peer: string, model: string): boolean {
    return this.members.get(peer)?.card.models?.includes(model) ?? true
  }

  /** The other members that are online and follow the model. */
  followers(model: string): Member[] {
    return this.others().filter((member) => this.isOnline(member) && this.follows(member.peer, model))
  }

  /** Checks a notice and keeps it if it is news. `same` means that this very one is held already. */
  async post(value: unknown, arrival: { age?: number; via?: string } = {}): Promise<'news' | 'same' | 'old'> {
    const notice = checkForm<Notice>(noticeSchema, value, 'A notice')
    const standing = (): 'news' | 'same' | 'old' => {
      const held = this.#notices.get(keyOf(notice))?.notice
      if (!held || notice.counter > held.counter) return 'news'
      if (notice.counter === held.counter && notice.signature === held.signature && idOf(notice) === idOf(held))
        return 'same'
      return notice.type === 'policy' && notice.counter === held.counter && idOf(notice) > idOf(held) ? 'news' : 'old'
    }
    if (standing() !== 'news') return standing()
    const { authority } = this.#core
    if (notice.type === 'roster') await authority.adopt(notice)
    else if (notice.type === 'report') await checkSignature(notice, authority.mesh)
    else await authority.authenticate(notice)
    if (standing() !== 'news') return standing()
    const age = arrival.age ?? 0
    if (!this.#mayPost(notice) || (notice.type === 'card' && age > FORGET_AFTER_MS)) return 'old'

    this.#put(notice, age, arrival.via)
    if (notice.type === 'roster') this.#dropRevoked()
    if (notice.type === 'card' && notice.author !== this.#core.peer) this.#saveMembers.within(50)
    try {
      if (notice.type === 'roster' || notice.type === 'policy') await this.#saveRules()
    } finally {
      this.onNotice(notice)
      this.#core.changes.notify()
    }
    return 'news'
  }

  /** A position can come in a report, or straight from a neighbour. Both count by one counter. */
  place(member: Member, position: Position, counter: number): void {
    const held = member.positions.get(position.model)
    if (held ? counter > held.counter : member.positions.size < MAX_MODELS)
      member.positions.set(position.model, { counter, position })
  }

  changedSince(cursor: number): { cursor: number; changed: [string, number][] } {
    const changed = [...this.#notices].filter(([, { change }]) => change > cursor)
    return { cursor: this.#changes, changed: changed.map(([key, { notice }]) => [key, notice.counter]) }
  }

  get(key: string): { record: Notice; age: number } | undefined {
    const record = this.#notices.get(key)?.notice
    const member = record && this.members.get(record.author)
    if (!record || !member) return record && { record, age: 0 }
    return { record, age: record.type === 'report' ? performance.now() - member.reportedAt : this.#absence(member) }
  }

  forgetAbsent(): void {
    const byAbsence = this.others()
      .filter(({ peer }) => peer !== this.#core.authority.mesh)
      .sort((a, b) => this.#absence(a) - this.#absence(b))
    for (const [rank, member] of byAbsence.entries()) {
      // One that keeps nothing, and has said that it stops, comes back only as a new peer.
      const limit = member.card.ephemeral ? (member.report?.next === 0 ? 60_000 : 86_400_000) : FORGET_AFTER_MS
      if (this.#absence(member) > limit || (rank >= MAX_MEMBERS - 64 && !this.isOnline(member)))
        this.#forget(member.peer)
    }
  }

  #absence(member: Member): number {
    return this.#isLinked(member.peer) || member.peer === this.#core.peer ? 0 : performance.now() - member.seenAt
  }

  #mayPost(notice: Notice): boolean {
    const { authority } = this.#core
    if (notice.type === 'roster') return true
    if (notice.type === 'report') return this.members.has(notice.author)
    if (notice.type === 'policy')
      return authority.isWriter(notice) && (this.policies.size < MAX_MODELS || this.policies.has(notice.model))
    if (this.members.size >= MAX_MEMBERS && !this.members.has(notice.author)) {
      throw new WeightSyncError('busy', `The mesh has its limit of ${MAX_MEMBERS} members.`)
    }
    return notice.author === this.#core.peer || authority.roleOf(notice.author, notice.credential) !== undefined
  }

  #put(notice: Notice, age: number, via?: string): void {
    this.#notices.delete(keyOf(notice))
    this.#notices.set(keyOf(notice), { notice, change: ++this.#changes })
    const at = performance.now() - age
    const peer = notice.author
    const member = this.members.get(peer)
    if (notice.type === 'policy') this.policies.set(notice.model, notice)
    if (notice.type === 'card') {
      if (member) Object.assign(member, { card: notice, seenAt: Math.max(at, member.seenAt) })
      else this.members.set(peer, newMember(notice, at))
    }
    if (notice.type === 'report' && member) {
      Object.assign(member, { report: notice, reportedAt: at, seenAt: Math.max(at, member.seenAt), via })
      for (const [model, { counter }] of member.positions) if (counter < notice.counter) member.positions.delete(model)
      for (const position of notice.positions) this.place(member, position, notice.counter)
      for (const lost of notice.lost) {
        const doubted = this.members.get(lost.peer)
        if (doubted) noteDoubt(doubted, lost.counter, at)
      }
    }
  }

  #forget(peer: string): void {
    this.members.delete(peer)
    this.#notices.delete(`card/${peer}`)
    this.#notices.delete(`report/${peer}`)
    this.#saveMembers.within(1000)
  }

  #dropRevoked(): void {
    for (const { peer } of this.others()) if (!this.roleOf(peer)) this.#forget(peer)
    for (const policy of this.policies.values()) {
      if (this.#core.authority.isWriter(policy)) continue
      this.policies.delete(policy.model)
      this.#notices.delete(keyOf(policy))
    }
  }

  #saveRules(): Promise<void> {
    return this.#saving.run(() => {
      const rules: Rules = { roster: this.#core.authority.roster, policies: [...this.policies.values()] }
      return this.#core.store.files.writeSealed('rules', rules)
    })
  }
}
