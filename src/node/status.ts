import { MANIFEST_FILE } from '../checkpoints/tree/manifest.js'
import { LARGE_MODEL_BYTES } from '../history/records/piece-list.js'
import { isFirstRelease } from '../history/records/round-facts.js'
import { fileOf, MAIN } from '../weights/tensors/file-names.js'
import type { MemberStatus, NodeStatus } from './api.js'
import type { Assembled } from './assemble.js'
import type { Host } from './host.js'
import { memberStatusOf, unseenMembers } from './member-status.js'
import type { Loaded } from './replica/holder.js'

type Sources = Pick<
  Assembled,
  | 'problems'
  | 'memory'
  | 'store'
  | 'working'
  | 'authority'
  | 'identity'
  | 'noticeboard'
  | 'directives'
  | 'links'
  | 'neighbours'
  | 'models'
  | 'policies'
>

const FIRST_MAX_TENSORS = 200_000

/** Whether its folder is more than a `model.safetensors` with companions. */
const isTree = ({ version, source }: Loaded): boolean =>
  version.files.some(({ name }) => name === MANIFEST_FILE) ||
  source.layout.tensors.some(({ name }) => fileOf(name) !== MAIN)

const isPastFirstLimits = ({ source: { layout } }: Loaded): boolean =>
  layout.bytes > LARGE_MODEL_BYTES || layout.tensors.length > FIRST_MAX_TENSORS

export function statusOf(sources: Sources & { host: Host; addresses: string[] }): NodeStatus {
  const { problems, memory, store, working, authority, identity, noticeboard, directives, links, addresses } = sources
  const followed = sources.models.followed()
  const newest = new Map([...store.histories].map(([model, { head }]) => [model, head?.seq ?? 0]))
  for (const { positions } of noticeboard.others().filter((member) => noticeboard.isOnline(member))) {
    for (const [model, { position }] of positions)
      newest.set(model, Math.max(newest.get(model) ?? 0, position.head?.seq ?? 0))
  }
  // Some member may still report a model that has been deleted.
  const shown = followed.filter(({ replica: { model, history, problem }, follower }) =>
    directives.deletionOf(model)
      ? history.head || history.pins.size > 0 || follower.transfer || (problem && follower.best)
      : (newest.get(model) ?? 0) > 0,
  )
  const models = shown.map(({ replica, readiness }) => {
    // A model that is only on its way here is nothing that anybody is being served.
    const required = identity.models !== null || readiness.isOwed
    return [replica.model, { ...readiness.status(), required }] as const
  })

  const needNewer = followed.flatMap(({ replica: { model, live } }) =>
    live && (isTree(live) || isPastFirstLimits(live)) ? model : [],
  )
  const standing = { ...sources, clock: sources.host.env, newest, shown: models.map(([name]) => name) }
  const peers = noticeboard.others().map((member): MemberStatus => {
    const { peer, card } = member
    const tooOldFor = (isFirstRelease(card) ? followed : [])
      .filter(
        ({ replica }) =>
          needNewer.includes(replica.model) ||
          directives.deletionOf(replica.model) ||
          sources.policies.isBeyondFirstRelease(replica, peer),
      )
      .map(({ replica }) => replica.model)
      .filter((model) => card.models?.includes(model) ?? true)
    return {
      ...memberStatusOf(member, standing),
      ...(tooOldFor.length > 0 && { tooOldFor }),
    }
  })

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
    contacting: !sources.neighbours.settled,
    shutOut: sources.neighbours.shutOut,
    follows: identity.models && [...identity.models],
    models: Object.fromEntries(models),
    peers: [...peers, ...unseenMembers(authority, noticeboard)],
    memory: { used: memory.used, budget: memory.budget },
    disk: { used: store.used + working.bytes, reserved: store.reserved - working.bytes, budget: store.budget },
    traffic: { ...links.traffic },
    problems: [...problems.recent],
  }
}
