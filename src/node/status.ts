import { MANIFEST_FILE } from '../checkpoints/tree/manifest.js'
import { ticketOf } from '../history/records/authority.js'
import { LARGE_MODEL_BYTES } from '../history/records/piece-list.js'
import { isFirstRelease } from '../history/records/round-facts.js'
import { fileOf, MAIN } from '../weights/file-names.js'
import type { MemberStatus, NodeStatus, Problem } from './api.js'
import type { Assembled } from './assemble.js'
import type { Member } from './members/member.js'
import type { Loaded } from './replica/holder.js'
import { knownCode, problemOf } from './runtime/problems.js'

type Sources = Pick<
  Assembled,
  'problems' | 'memory' | 'store' | 'working' | 'authority' | 'identity' | 'directory' | 'links' | 'models' | 'policies'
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

export function statusOf(sources: Sources & { addresses: string[] }): NodeStatus {
  const { problems, memory, store, working, authority, identity, directory, links, addresses } = sources
  const followed = sources.models.followed()
  const newest = new Map([...store.histories].map(([model, { head }]) => [model, head?.seq ?? 0]))
  for (const { positions } of directory.others().filter((member) => directory.isOnline(member))) {
    for (const [model, { position }] of positions)
      newest.set(model, Math.max(newest.get(model) ?? 0, position.head?.seq ?? 0))
  }
  const shown = followed.filter(({ replica: { model } }) => (newest.get(model) ?? 0) > 0)
  const models = shown.map(({ replica, readiness }) => [replica.model, readiness.status()] as const)

  const needNewer = followed.flatMap(({ replica: { model, live } }) =>
    live && (isTree(live) || isPastFirstLimits(live)) ? model : [],
  )
  const peers = directory.others().map((member): MemberStatus => {
    const { peer, card, positions } = member
    const held = [...positions].flatMap(([model, { position }]) => {
      const { applied } = position
      return applied ? [[model, { ...applied, lag: Math.max(0, (newest.get(model) ?? 0) - applied.seq) }] as const] : []
    })
    const tooOldFor = (isFirstRelease(card) ? followed : [])
      .filter(
        ({ replica }) => needNewer.includes(replica.model) || sources.policies.isBeyondFirstRelease(replica, peer),
      )
      .map(({ replica }) => replica.model)
      .filter((model) => card.models?.includes(model) ?? true)
    return {
      peer,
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
    disk: { used: store.used + working.bytes, reserved: store.reserved - working.bytes, budget: store.budget },
    traffic: { ...links.traffic },
    problems: [...problems.recent],
  }
}
