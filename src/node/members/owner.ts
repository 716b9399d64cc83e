import { quote, WeightSyncError } from '../../errors.js'
import { retirementOf, ticketOf } from '../../history/records/authority.js'
import {
  type Retirement,
  ROLES,
  type Role,
  type RosterRecord,
  type Standing,
} from '../../history/records/member-records.js'
import { idOf } from '../../history/records/record.js'
import { rosterAfter, union } from '../../history/records/roster.js'
import { isRule, type Rule } from '../../history/records/rules.js'
import { JobQueue } from '../../job-queue.js'
import type { Cutoff } from '../api.js'
import type { BackgroundJob } from '../runtime/tasks.js'
import { parsePeer } from './addresses.js'
import { Cutoffs, type CutoffsNeeds, isBy } from './cutoffs.js'
import { looksLikeTicket, makeTicket, parseTicket } from './tickets.js'

const DEFAULT_TICKET_MS = 86_400_000
/** How many other members a ticket names, so that it works while the owner is away. */
const OTHER_CONTACTS = 3
/** The reports of the other members come in a burst, and the first may be of one that lags. */
const HEAR_ALL_MS = 3000

interface OwnerNeeds extends CutoffsNeeds {
  addresses(): string[]
}

function checkRole(role: Role): Role {
  if (ROLES.includes(role)) return role
  throw new WeightSyncError('bad_argument', `${quote(String(role))} is not a role. Use one of ${ROLES.join(', ')}.`)
}

/** Inviting, allowing and revoking. */
export class Owner {
  readonly #needs: OwnerNeeds
  readonly #cutoffs: Cutoffs
  readonly #queue = new JobQueue()
  readonly #completing: BackgroundJob

  constructor(needs: OwnerNeeds) {
    this.#needs = needs
    const { tasks, noticeboard, authority, signer } = needs
    this.#cutoffs = new Cutoffs(needs)
    this.#completing = tasks.job(() => this.#queue.run(() => this.#complete()))
    if (signer.peer !== authority.mesh) return
    noticeboard.on('notice', (notice) => {
      if (authority.rosters.length > 1) this.#completing.within(notice.type === 'roster' ? 0 : HEAR_ALL_MS)
      if (isRule(notice)) return
      const retired = this.#retired()
      const lacks = (model: string): boolean => retired.some(({ before }) => this.#cutoffs.lacks(before, model))
      const mayTellMore =
        notice.type === 'report' ? notice.positions.some(({ model, head }) => head && lacks(model)) : retired.length > 0
      if (mayTellMore) this.#completing.within(HEAR_ALL_MS)
    })
  }

  async invite({
    role = 'reader',
    expires = DEFAULT_TICKET_MS,
  }: {
    role?: Role
    expires?: number | 'never'
  }): Promise<string> {
    const { env, signer, authority, noticeboard } = this.#needs
    this.#requireOwner('invite')
    const others = noticeboard
      .others()
      .filter((member) => noticeboard.isOnline(member) && member.card.addresses.length > 0)
      .sort((a, b) => Number(a.card.ephemeral) - Number(b.card.ephemeral))
      .slice(0, OTHER_CONTACTS)
    const addresses = [...this.#needs.addresses(), ...others.flatMap(({ card }) => card.addresses)]
    return makeTicket(signer, env, { role: checkRole(role), expires, addresses, roster: authority.roster })
  }

  async allow(given: string, role: Role): Promise<Cutoff[]> {
    this.#requireOwner('allow')
    return this.#decide(this.#other(parsePeer(given)), checkRole(role))
  }

  async revoke(given: string): Promise<Cutoff[]> {
    this.#requireOwner('revoke')
    return this.#decide(this.#other(this.#subjectOf(given.trim())), 'revoked')
  }

  #subjectOf(text: string): string {
    if (looksLikeTicket(text)) return idOf(parseTicket(text).grant)
    if (/^[0-9a-f]{64}$/.test(text)) return text
    if (!/^[0-9a-f]{8,}$/.test(text)) return parsePeer(text)
    const tickets = new Set(this.#needs.noticeboard.others().flatMap(({ card }) => ticketOf(card.credential) ?? []))
    const matches = [...tickets].filter((id) => id.startsWith(text))
    if (matches.length === 1) return matches[0]
    throw new WeightSyncError(
      'not_found',
      `No one ticket in use has an id that starts with ${text}. Give all 64 digits, or the ticket.`,
    )
  }

  #other(subject: string): string {
    if (subject !== this.#needs.signer.peer) return subject
    throw new WeightSyncError('bad_argument', "That is the owner's own id, and the owner is always a writer.")
  }

  #requireOwner(action: string): void {
    const { mesh } = this.#needs.authority
    if (this.#needs.signer.peer !== mesh)
      throw new WeightSyncError('forbidden', `Only the mesh's owner can ${action}. Do it on node ${mesh}.`)
  }

  #decide(subject: string, role: Standing['role']): Promise<Cutoff[]> {
    return this.#queue.run(async () => {
      const { authority, noticeboard } = this.#needs
      const rules = (): Rule[] => [...noticeboard.rules.values()]
      const theirs = (): string[] => rules().flatMap((rule) => (isBy(subject, rule) ? idOf(rule) : []))
      const retired = role === 'writer' ? null : (authority.standings.get(subject)?.retirement ?? null)
      const known = noticeboard.roleOf(subject)
      // A ticket, or a peer whose card this node has not seen, may have been a writer's too.
      const mayBeWriter = known ? known === 'writer' : role === 'revoked' || theirs().length > 0
      if (role === 'writer' || retired || !mayBeWriter)
        return this.#enact([{ subject, role, retirement: retired }]).then(() => [])
      const settled = await this.#cutoffs.settle(subject)
      const described = this.#cutoffs.describe(settled)
      const retirement = { ...settled, records: union(settled.records, theirs()) }
      await this.#enact([{ subject, role, retirement }], rules())
      return described
    })
  }

  /** The former writers, with the cut-offs that they have so far. */
  #retired(): { subject: string; standing: Standing; before: Retirement }[] {
    const { authority, noticeboard } = this.#needs
    return [...authority.standings].flatMap(([subject, standing]) => {
      const before = retirementOf(standing, noticeboard.members.get(subject)?.card.credential)
      return before ? { subject, standing, before } : []
    })
  }

  /** Reconciles rosters that disagree, and names the cut-offs that were not known when a writer lost its role. */
  async #complete(): Promise<void> {
    const { authority } = this.#needs
    const changes: Standing[] = []
    for (const { subject, standing, before } of this.#retired()) {
      const retirement = await this.#cutoffs.settle(subject, before)
      // A roster that came meanwhile may have more to say of it.
      if (authority.standings.get(subject) !== standing) return this.#completing.within(HEAR_ALL_MS)
      if (retirement.heads.length > before.heads.length) changes.push({ ...standing, retirement })
    }
    if (changes.length > 0 || authority.rosters.length > 1) await this.#enact(changes)
  }

  async #enact(changes: Omit<Standing, 'tags'>[], standing?: Rule[]): Promise<void> {
    const { env, authority, signer, rules } = this.#needs
    const standings = new Map(authority.standings)
    for (const change of changes) {
      const tags = [...(standings.get(change.subject)?.tags ?? []), env.randomBytes(6).toString('base64url')]
      standings.set(change.subject, { ...change, tags })
    }
    const roster = await signer.sign<RosterRecord>({ type: 'roster', ...rosterAfter(authority.rosters, standings) })
    await rules.enact(roster, standing)
  }
}
