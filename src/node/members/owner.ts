import { quote, WeightSyncError } from '../../errors.js'
import { ticketOf } from '../../history/records/authority.js'
import { type PolicyRecord, ROLES, type Role, type RosterRecord } from '../../history/records/member-records.js'
import { refOf, type SnapshotRecord } from '../../history/records/model-records.js'
import { idOf, sortBy } from '../../history/records/record.js'
import { Serial } from '../../job-queue.js'
import type { Core } from '../core.js'
import type { Presence } from '../mesh/presence.js'
import { checkPositive } from '../runtime/waiting.js'
import { parsePeer } from './addresses.js'
import type { Board } from './directory.js'
import { looksLikeTicket, makeTicket, parseTicket } from './tickets.js'

const DEFAULT_TICKET_MS = 86_400_000
const LATEST_DATE = 8.64e15
/** How many other members a ticket names, so that it works while the owner is away. */
const OTHER_CONTACTS = 3

type Lists = Pick<RosterRecord, 'allowed' | 'revoked' | 'retired'>

function checkRole(role: Role): Role {
  if (ROLES.includes(role)) return role
  throw new WeightSyncError('bad_argument', `${quote(String(role))} is not a role. Use one of ${ROLES.join(', ')}.`)
}

/** Inviting, allowing and revoking. */
export class Owner {
  readonly #core: Core
  readonly #board: Board
  readonly #presence: Presence
  readonly #serial = new Serial()

  constructor(core: Core, board: Board, presence: Presence) {
    this.#core = core
    this.#board = board
    this.#presence = presence
  }

  async invite({
    role = 'reader',
    expires = DEFAULT_TICKET_MS,
  }: {
    role?: Role
    expires?: number | 'never'
  }): Promise<string> {
    this.#requireOwner('invite')
    if (expires !== 'never') checkPositive(expires, 'expires')
    const others = this.#board
      .others()
      .filter((member) => this.#board.isOnline(member) && member.card.addresses.length > 0)
      .sort((a, b) => Number(a.card.ephemeral) - Number(b.card.ephemeral))
      .slice(0, OTHER_CONTACTS)
    const addresses = [await this.#presence.card(), ...others.map(({ card }) => card)].flatMap((card) => card.addresses)
    const date = expires === 'never' ? null : Math.min(LATEST_DATE, Math.ceil(Date.now() + expires))
    return makeTicket(this.#core.signer, checkRole(role), date, addresses)
  }

  async allow(given: string, role: Role): Promise<void> {
    this.#requireOwner('allow')
    const peer = this.#other(parsePeer(given))
    checkRole(role)
    await this.#amend(peer, role !== 'writer', ({ allowed, revoked }) => ({
      allowed: [...allowed.filter((entry) => entry.peer !== peer), { peer, role }],
      revoked: revoked.filter((subject) => subject !== peer),
    }))
  }

  async revoke(given: string): Promise<void> {
    this.#requireOwner('revoke')
    const subject = this.#other(this.#subjectOf(given.trim()))
    await this.#amend(subject, true, ({ allowed, revoked }) => ({
      allowed: allowed.filter(({ peer }) => peer !== subject),
      revoked: [...new Set([...revoked, subject])],
    }))
  }

  #subjectOf(text: string): string {
    if (looksLikeTicket(text)) return idOf(parseTicket(text).grant)
    if (/^[0-9a-f]{64}$/.test(text)) return text
    if (!/^[0-9a-f]{8,}$/.test(text)) return parsePeer(text)
    const tickets = new Set(this.#board.others().flatMap(({ card }) => ticketOf(card.credential) ?? []))
    const matches = [...tickets].filter((id) => id.startsWith(text))
    if (matches.length === 1) return matches[0]
    throw new WeightSyncError(
      'not_found',
      `No one ticket in use has an id that starts with ${text}. Give all 64 digits, or the ticket.`,
    )
  }

  #other(subject: string): string {
    if (subject !== this.#core.peer) return subject
    throw new WeightSyncError('bad_argument', "That is the owner's own id, and the owner is always a writer.")
  }

  #requireOwner(action: string): void {
    const { mesh } = this.#core.authority
    if (this.#core.peer !== mesh)
      throw new WeightSyncError('forbidden', `Only the mesh's owner can ${action}. Do it on node ${mesh}.`)
  }

  #amend(subject: string, cannotWrite: boolean, change: (lists: Lists) => Omit<Lists, 'retired'>): Promise<void> {
    return this.#serial.run(async () => {
      const { authority, signer, store } = this.#core
      const before: Lists & { counter: number } = authority.roster ?? {
        counter: 0,
        allowed: [],
        revoked: [],
        retired: [],
      }
      const { allowed, revoked } = change(before)
      const retired = before.retired.filter((entry) => entry.subject !== subject)
      const isRetired = retired.length < before.retired.length
      // A ticket, or a peer whose card this node has not seen, may have been a writer's too.
      const mayHaveWritten = (this.#board.roleOf(subject) ?? 'writer') === 'writer'
      if (cannotWrite && isRetired) retired.push(...before.retired.filter((entry) => entry.subject === subject))
      else if (cannotWrite && mayHaveWritten && (revoked.includes(subject) || this.#board.roleOf(subject))) {
        const heads = [...store.histories.values()].flatMap(({ model, head }) =>
          head ? [{ model, ...refOf(head) }] : [],
        )
        retired.push({ subject, heads: sortBy(heads, ({ model }) => model) })
        await this.#takeOver(subject)
      }
      const roster = await signer.sign<RosterRecord>({
        type: 'roster',
        counter: Math.max(before.counter + 1, Date.now()),
        allowed: sortBy(allowed, ({ peer }) => peer),
        revoked: sortBy(revoked, (id) => id),
        retired: sortBy(retired, (entry) => entry.subject),
      })
      await this.#presence.spread(roster)
    })
  }

  /** Signs again the snapshots and policies that would lose their standing with their author's role. */
  async #takeOver(subject: string): Promise<void> {
    const { signer, store } = this.#core
    const isTheirs = (record: SnapshotRecord | PolicyRecord): boolean =>
      record.author === subject || ticketOf(record.credential) === subject
    for (const history of store.histories.values()) {
      for (const { snapshot } of [...history.retained.values()]) {
        if (!snapshot || !isTheirs(snapshot.record)) continue
        const { model, version, pieces } = snapshot.record
        const release = store.pieces.hold(pieces)
        await history
          .addSnapshot(
            await signer.sign<SnapshotRecord>({ type: 'snapshot', model, version, pieces, credential: null }),
          )
          .finally(release)
      }
    }
    for (const { model, policy, counter } of [...this.#board.policies.values()].filter(isTheirs)) {
      await this.#presence.spread(
        await signer.sign<PolicyRecord>({ type: 'policy', counter: counter + 1, model, policy, credential: null }),
      )
    }
  }
}
