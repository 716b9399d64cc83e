// Which machines serve which version of a model, this one among them.
import type { NodeStatus, VersionRef } from '../node/api.js'
import type { Rollback } from './observer.js'

export interface Server {
  peer: string
  channel: string | null
  onHold: boolean
  /** What its engines, clients and mirror all have. */
  version: VersionRef | null
}

/** Those that are online, and serve the model or should. */
export function serversOf(model: string, status: NodeStatus): Server[] {
  const { onHold, clients } = status.models[model]
  const others = status.peers.flatMap(({ peer, online, channel, holds, models, behind }) => {
    const version = Object.hasOwn(models, model) ? models[model] : null
    const isServer = online && (version || behind.some((lag) => lag.model === model))
    return isServer ? { peer, channel, onHold: holds.includes(model), version } : []
  })
  return [{ peer: status.peer, channel: status.channel, onHold, version: clients.serving }, ...others]
}

/** The rollback that has left this version out of those that the head's weights come from. */
export function undoerOf(seq: number, newestFirst: Rollback[]): Rollback | undefined {
  let [weights, source] = [seq, Infinity]
  for (const rollback of newestFirst) if (rollback.seq === weights) weights = rollback.restores
  for (const rollback of newestFirst) {
    if (rollback.seq > source) continue
    if (weights > rollback.restores && weights < rollback.seq) return rollback
    source = rollback.restores
  }
  return undefined
}
