// Where the other members stand, for `status()`.
import type { Clock } from '../clock.js'
import { type Authority, ticketOf } from '../history/records/authority.js'
import type { Absence, MemberLag, MemberStatus, Problem, VersionRef } from './api.js'
import { dateOf, lastSeenOf } from './members/absence.js'
import type { Member } from './members/member.js'
import { targetOf } from './members/names.js'
import type { Noticeboard } from './members/noticeboard.js'
import type { Mesh } from './mesh/mesh.js'
import type { Models } from './model/models.js'
import { knownCode, problemOf } from './runtime/problems.js'

interface Sources extends Mesh {
  models: Models
  /** The best head of each model, here or on a member that is online. */
  newest: Map<string, number>
  /** The models that this node shows. */
  shown: string[]
}

function lagOf(applied: VersionRef | null, target: ReturnType<typeof targetOf>, newest = 0): number {
  const seq = applied?.seq ?? 0
  if (target === 'head') return Math.max(0, newest - seq)
  return typeof target === 'object' && target.id !== applied?.id ? Math.max(1, Math.abs(target.seq - seq)) : 0
}

function faultsOf({ positions, peer }: Member): Problem[] {
  return [...positions.values()].flatMap(({ position: { model, problem } }) =>
    problem ? problemOf(knownCode(problem.code), problem.message, problem.time, { model, peer }) : [],
  )
}

function behindOf(member: Member, { clock, noticeboard, channels, models, newest, shown }: Sources): MemberLag[] {
  const serving = [...member.positions].flatMap(([model, { position }]) => (position.applied ? model : []))
  const owed = new Set([...shown.filter((model) => noticeboard.follows(member.peer, model)), ...serving])
  return [...owed].flatMap((model) => {
    const { position, movedAt = member.knownAt } = member.positions.get(model) ?? {}
    const { applied = null, head = null } = position ?? {}
    const target = targetOf(member, model, channels)
    const lag = lagOf(applied, target, newest.get(model))
    if (lag === 0) return []
    const channel = member.card.channel ?? undefined
    const seq = applied?.seq ?? 0
    const wanted = typeof target === 'object' ? target.seq : seq + lag
    const dueAt = models.find(model)?.readiness.dueSince(seq, channel) ?? movedAt
    const since = new Date(dateOf(clock, Math.max(movedAt, dueAt))).toISOString()
    return { model, seq, target: wanted, lag, isStored: (head?.seq ?? 0) >= wanted, since }
  })
}

function absenceOf(member: Member, clock: Clock): Absence {
  const { date, cause, versions } = lastSeenOf(member, clock)
  const models = Object.fromEntries(versions.map(({ model, ...version }) => [model, version]))
  return { since: new Date(date).toISOString(), cause, models }
}

export function memberStatusOf(member: Member, sources: Sources): MemberStatus {
  const { clock, noticeboard, channels, links, newest } = sources
  const { peer, card, positions, blame } = member
  const held = [...positions].flatMap(([model, { position }]) => {
    const { applied } = position
    if (!applied) return []
    const lag = lagOf(applied, targetOf(member, model, channels), newest.get(model))
    return [[model, { ...applied, lag }] as const]
  })
  const online = noticeboard.isOnline(member)
  const [faults, silentAt] = [faultsOf(member), noticeboard.silentSince(member)]
  return {
    peer,
    name: card.name,
    channel: card.channel,
    holds: [...positions].flatMap(([model, { position }]) => (position.held ? model : [])),
    role: noticeboard.roleOf(peer) ?? 'reader',
    ticket: ticketOf(card.credential),
    ephemeral: card.brief ?? false,
    online,
    connected: links.has(peer),
    silentSince: silentAt === undefined ? null : new Date(dateOf(clock, silentAt)).toISOString(),
    otherRelease: noticeboard.otherReleaseOf(member),
    absence: online ? null : absenceOf(member, clock),
    addresses: [...card.addresses],
    models: Object.fromEntries(held),
    behind: online ? behindOf(member, sources) : [],
    faults,
    lastError: faults[0] ?? blame ?? null,
  }
}

/** Peers that the owner has allowed by id, and of which this node has no card. */
export function unseenMembers({ standings }: Authority, noticeboard: Noticeboard): MemberStatus[] {
  return [...standings.values()]
    .flatMap(({ subject: peer, role }) => (role === 'revoked' || noticeboard.members.has(peer) ? [] : { peer, role }))
    .map(({ peer, role }) => ({
      peer,
      name: null,
      channel: null,
      holds: [],
      role,
      ticket: null,
      ephemeral: false,
      online: false,
      connected: false,
      silentSince: null,
      otherRelease: null,
      absence: null,
      addresses: [],
      models: {},
      behind: [],
      faults: [],
      lastError: null,
    }))
}
