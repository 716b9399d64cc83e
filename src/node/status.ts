import { ticketOf } from '../history/records/authority.js'
import type { MemberStatus, NodeStatus, Problem } from './api.js'
import type { Assembled } from './assemble.js'
import type { Member } from './members/member.js'
import { knownCode, problemOf } from './runtime/problems.js'

type Sources = Pick<
  Assembled,
  'problems' | 'memory' | 'store' | 'authority' | 'identity' | 'directory' | 'links' | 'models'
>

function lastErrorOf({ positions, blame, peer }: Member): Problem | null {
  const own = [...positions.values()].flatMap(({ position: { model, problem } }) =>
    problem ? problemOf(knownCode(problem.code), problem.message, problem.time, { model, peer }) : [],
  )
  return own[0] ?? blame ?? null
}

export function statusOf(sources: Sources & { addresses: string[] }): NodeStatus {
  const { problems, memory, store, authority, identity, directory, links, addresses } = sources
  const followed = sources.models.followed()
  const newest = new Map([...store.histories].map(([model, { head }]) => [model, head?.seq ?? 0]))
  for (const { positions } of directory.others().filter((member) => directory.isOnline(member))) {
    for (const [model, { position }] of positions)
      newest.set(model, Math.max(newest.get(model) ?? 0, position.head?.seq ?? 0))
  }
  const shown = followed.filter(({ replica: { model } }) => (newest.get(model) ?? 0) > 0)
  const models = shown.map(({ replica, readiness }) => [replica.model, readiness.status()] as const)

  const peers = directory.others().map((member): MemberStatus => {
    const { peer, card, positions } = member
    const held = [...positions].flatMap(([model, { position }]) => {
      const { applied } = position
      return applied ? [[model, { ...applied, lag: Math.max(0, (newest.get(model) ?? 0) - applied.seq) }] as const] : []
    })
    return {
      peer,
      role: directory.roleOf(peer) ?? 'reader',
      ticket: ticketOf(card.credential),
      online: directory.isOnline(member),
      connected: links.has(peer),
      addresses: [...card.addresses],
      models: Object.fromEntries(held),
      lastError: lastErrorOf(member),
    }
  })
  for (const { peer, role } of authority.roster?.allowed ?? []) {
    if (!directory.members.has(peer))
      peers.push({
        peer,
        role,
        ticket: null,
        online: false,
        connected: false,
        addresses: [],
        models: {},
        lastError: null,
      })
  }

  const isHeld = (model: string): boolean => models.some(([name]) => name === model)
  return {
    peer: identity.peer,
    mesh: authority.mesh,
    role: identity.role,
    addresses,
    ready: models.length > 0 && models.every(([, { ready }]) => ready) && (identity.models?.every(isHeld) ?? true),
    models: Object.fromEntries(models),
    peers,
    memory: { used: memory.used, budget: memory.budget },
    disk: { used: store.used, reserved: store.reserved, budget: store.budget },
    traffic: { ...links.traffic },
    problems: [...problems.recent],
  }
}
