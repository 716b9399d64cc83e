import { makeAck } from '../../framing/ack.js'
import type { ModelEvents, NodeEvents } from '../api.js'
import type { Follower } from '../follow/follower.js'
import { changedBy, toVersion } from '../replica/public-version.js'
import type { Replica } from '../replica/replica.js'

export type EmitNode = <K extends keyof NodeEvents>(type: K, detail: NodeEvents[K]['detail']) => void
export type EmitModel = <K extends keyof ModelEvents>(type: K, detail: ModelEvents[K]['detail']) => void

interface EventsNeeds {
  peer: string
  replica: Replica
  follower: Follower
  emitModel: EmitModel
  emitNode: EmitNode
}

/** Turns what happens to a model into the events that callers listen for. */
export function forwardEvents({ peer, replica, follower, emitModel, emitNode }: EventsNeeds): void {
  follower.on('progress', (done, total) => emitModel('progress', { phase: 'fetch', done, total }))

  replica.on('problem', (problem) => {
    const about = (problem.code === 'pending' && replica.headRef) || follower.best
    if (!about) return
    const version = { model: replica.model, ...about }
    emitNode('ack', makeAck({ from: peer, bytesReceived: 0, validFormat: true, error: problem, version }))
  })

  replica.on('applied', (applied) => {
    const { live, left, lockMs, fetchedBytes } = applied
    const version = toVersion(live.version)
    const event = { version, changed: changedBy(applied), forked: left.length > 0 }
    emitModel('version', event)
    emitNode('version', { ...event, lockMs, fetchedBytes })
    if (version.author !== peer)
      emitNode('ack', makeAck({ from: version.author, bytesReceived: fetchedBytes, validFormat: true, version }))
    const lost = left.filter(({ author }) => author === peer).map(toVersion)
    if (lost.length === 0) return
    emitModel('superseded', { lost, head: version })
    emitNode('superseded', { lost, head: version })
  })
}
