import type { NodeStatus } from './api.js'
import type { Assembled } from './assemble.js'
import { memberStatusOf, unseenMembers } from './member-status.js'

export function statusOf(sources: Assembled & { addresses: string[] }): NodeStatus {
  const { problems, memory, store, working, authority, identity, noticeboard, links, addresses, archive } = sources
  const followed = sources.models.followed()
  const newest = new Map([...store.histories].map(([model, { head }]) => [model, head?.seq ?? 0]))
  for (const { positions } of noticeboard.others().filter((member) => noticeboard.isOnline(member))) {
    for (const [model, { position }] of positions)
      newest.set(model, Math.max(newest.get(model) ?? 0, position.head?.seq ?? 0))
  }
  for (const model of archive?.models() ?? [])
    newest.set(model, Math.max(newest.get(model) ?? 0, archive?.headOf(model)?.seq ?? 0))
  // A deleted model has no head on any member, and may have pins.
  const shown = followed.filter(
    ({ replica: { model, history } }) => (newest.get(model) ?? 0) > 0 || history.pins.size > 0,
  )
  const models = shown.map(({ replica, readiness }) => {
    // A model that is only on its way here is nothing that anybody is being served.
    const required = identity.models !== null || readiness.isOwed
    return [replica.model, { ...readiness.status(), required }] as const
  })

  const standing = { ...sources, newest, shown: models.map(([name]) => name) }
  const peers = noticeboard.others().map((member) => memberStatusOf(member, standing))

  const isHeld = (model: string): boolean => models.some(([name]) => name === model)
  const counted = models.filter(([, { required }]) => required)
  return {
    peer: identity.peer,
    name: identity.name ?? null,
    channel: identity.channel ?? null,
    mesh: authority.mesh,
    role: identity.role,
    addresses,
    ready: counted.length > 0 && counted.every(([, { ready }]) => ready) && (identity.models?.every(isHeld) ?? true),
    contacting: !sources.neighbours.settled || !!archive?.isStarting,
    alone: sources.neighbours.search.alone,
    shutOut: sources.neighbours.shutOut,
    archive: archive?.status() ?? null,
    follows: identity.models && [...identity.models],
    models: Object.fromEntries(models),
    peers: [...peers, ...unseenMembers(authority, noticeboard)],
    memory: { used: memory.used, budget: memory.budget },
    disk: { used: store.used + working.bytes, reserved: store.reserved - working.bytes, budget: store.budget },
    traffic: { ...links.traffic },
    problems: [...problems.recent],
  }
}
