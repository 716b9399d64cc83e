import { MANIFEST_FILE } from '../checkpoints/tree/manifest.js'
import { ticketOf } from '../history/records/authority.js'
import { LARGE_MODEL_BYTES } from '../history/records/piece-list.js'
import { fileOf, MAIN } from '../weights/file-names.js'
import type { MemberStatus, NodeStatus, Problem, VersionRef } from './api.js'
import type { Assembled } from './assemble.js'
import type { Member } from './members/member.js'
import { channelOfMember, holdsOfMember, nameOfMember, targetOf } from './members/names.js'
import type { Loaded } from './replica/holder.js'
import { knownCode, problemOf } from './runtime/problems.js'

type Sources = Pick<
  Assembled,
  | 'problems'
  | 'memory'
  | 'store'
  | 'working'
  | 'authority'
  | 'identity'
  | 'directory'
  | 'directives'
  | 'links'
  | 'models'
>

const FIRST_MAX_TENSORS = 200_000

function lastErrorOf({ positions, blame, peer }: Member): Problem | null {
  const own = [...positions.values()].flatMap(({ position: { model, problem } }) =>
    problem ? problemOf(knownCode(problem.code), problem.message, problem.time, { model, peer }) : [],
  )
  return own[0] ?? blame ?? null
}

/** Whether its folder is more than a `model.safetensors` with companions. */
const isTree = ({ version, source }: Loaded): boolean =>
  version.files.some(({ name }) => name === MANIFEST_FILE) ||
  source.layout.tensors.some(({ name }) => fileOf(name) !== MAIN)

const isPastFirstLimits = ({ source: { layout } }: Loaded): boolean =>
  layout.bytes > LARGE_MODEL_BYTES || layout.tensors.length > FIRST_MAX_TENSORS

function lagOf(applied: VersionRef, target: ReturnType<typeof targetOf>, newest = 0): number {
  if (target === 'head') return Math.max(0, newest - applied.seq)
  return typeof target === 'object' && target.id !== applied.id ? Math.max(1, Math.abs(target.seq - applied.seq)) : 0
}

export function statusOf(sources: Sources & { addresses: string[] }): NodeStatus {
  const { problems, memory, store, working, authority, identity, directory, directives, links, addresses } = sources
  const followed = sources.models.followed()
  const newest = new Map([...store.histories].map(([model, { head }]) => [model, head?.seq ?? 0]))
  for (const { positions } of directory.others().filter((member) => directory.isOnline(member))) {
    for (const [model, { position }] of positions)
      newest.set(model, Math.max(newest.get(model) ?? 0, position.head?.seq ?? 0))
  }
  // Some member may still report a model that has been deleted.
  const shown = followed.filter(({ replica: { model, history, problem }, follower }) =>
    directives.deletionOf(model)
      ? history.head || history.pins.size > 0 || follower.transfer || (problem && follower.best)
      : (newest.get(model) ?? 0) > 0,
  )
  const models = shown.map(({ replica, readiness }) => [replica.model, readiness.status()] as const)

  const needNewer = followed.flatMap(({ replica: { model, live } }) =>
    live && (isTree(live) || isPastFirstLimits(live)) ? model : [],
  )
  const peers = directory.others().map((member): MemberStatus => {
    const { peer, card, positions } = member
    const held = [...positions].flatMap(([model, { position }]) => {
      const { applied } = position
      return applied
        ? [
            [
              model,
              { ...applied, lag: lagOf(applied, targetOf(member, model, directives), newest.get(model)) },
            ] as const,
          ]
        : []
    })
    // Only the first release names no run in its card.
    const tooOldFor =
      card.ext.run === undefined ? needNewer.filter((model) => card.models?.includes(model) ?? true) : []
    return {
      peer,
      name: nameOfMember(member),
      channel: channelOfMember(member),
      holds: holdsOfMember(member),
      role: directory.roleOf(peer) ?? 'reader',
      ticket: ticketOf(card.credential),
      online: directory.isOnline(member),
      connected: links.has(peer),
      addresses: [...card.addresses],
      models: Object.fromEntries(held),
      lastError: lastErrorOf(member),
      ...(tooOldFor.length > 0 && { tooOldFor }),
    }
  })
  for (const { peer, role } of authority.roster?.allowed ?? []) {
    if (!directory.members.has(peer))
      peers.push({
        peer,
        name: null,
        channel: null,
        holds: [],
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
  // A model that is only on its way here is nothing that anybody is being served.
  const counted = models.filter(([name]) => identity.models || sources.models.find(name)?.readiness.isOwed)
  return {
    peer: identity.peer,
    name: identity.name ?? null,
    channel: identity.channel ?? null,
    mesh: authority.mesh,
    role: identity.role,
    addresses,
    ready: counted.length > 0 && counted.every(([, { ready }]) => ready) && (identity.models?.every(isHeld) ?? true),
    models: Object.fromEntries(models),
    peers,
    memory: { used: memory.used, budget: memory.budget },
    disk: { used: store.used + working.bytes, reserved: store.reserved - working.bytes, budget: store.budget },
    traffic: { ...links.traffic },
    problems: [...problems.recent],
  }
}
