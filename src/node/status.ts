import { ticketOf } from '../history/records/authority.js'
import type { MemberStatus, NodeStatus, Problem } from './api.js'
import { problemOf } from './core.js'
import type { Member } from './members/member.js'
import type { ModelParts } from './model-parts.js'
import type { Network } from './network.js'
import { knownCode } from './publish/acks.js'

function lastErrorOf({ positions, blame, peer }: Member): Problem | null {
  const own = [...positions.values()].flatMap(({ position: { model, problem } }) =>
    problem ? problemOf(knownCode(problem.code), problem.message, problem.time, { model, peer }) : [],
  )
  return own[0] ?? blame ?? null
}

export function statusOf(network: Network, parts: ModelParts[]): NodeStatus {
  const { core, board, exchange } = network
  const { store, memory, authority } = core
  const newest = new Map(parts.map(({ replica }) => [replica.model, replica.history.head?.seq ?? 0]))
  for (const { positions } of board.others().filter((member) => board.isOnline(member))) {
    for (const [model, { position }] of positions)
      newest.set(model, Math.max(newest.get(model) ?? 0, position.head?.seq ?? 0))
  }
  const shown = parts.filter(({ replica: { model } }) => core.follows(model) && (newest.get(model) ?? 0) > 0)
  const models = shown.map((part) => [part.replica.model, part.status()] as const)

  const peers = board.others().map((member): MemberStatus => {
    const { peer, card, positions } = member
    const held = [...positions].flatMap(
      ([
        model,
        {
          position: { applied },
        },
      ]) =>
        applied ? [[model, { ...applied, lag: Math.max(0, (newest.get(model) ?? 0) - applied.seq) }] as const] : [],
    )
    return {
      peer,
      role: board.roleOf(peer) ?? 'reader',
      ticket: ticketOf(card.credential),
      online: board.isOnline(member),
      connected: exchange.links.has(peer),
      addresses: [...card.addresses],
      models: Object.fromEntries(held),
      lastError: lastErrorOf(member),
    }
  })
  for (const { peer, role } of authority.roster?.allowed ?? []) {
    if (!board.members.has(peer))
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
    peer: core.peer,
    mesh: authority.mesh,
    role: core.role,
    addresses: network.addresses,
    ready: models.length > 0 && models.every(([, { ready }]) => ready) && (core.options.models?.every(isHeld) ?? true),
    models: Object.fromEntries(models),
    peers,
    memory: { used: memory.used, budget: memory.budget },
    disk: { used: store.used, reserved: store.reserved, budget: store.budget },
    traffic: { ...core.traffic },
    problems: [...core.problems],
  }
}
