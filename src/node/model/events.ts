import { makeAck } from '../../framing/ack.js'
import type { ModelEvents, NodeEvents } from '../api.js'
import type { Copier } from '../archive/copier.js'
import type { Retirement } from '../channels/retirement.js'
import type { Following } from '../follow/following.js'
import { changedBy, toVersion } from '../replica/public-version.js'

export type EmitNode = <K extends keyof NodeEvents>(type: K, detail: NodeEvents[K]['detail']) => void
export type EmitModel = <K extends keyof ModelEvents>(type: K, detail: ModelEvents[K]['detail']) => void

interface EventsNeeds extends Following {
  retirement: Retirement
  copier: Copier | undefined
  emitModel: EmitModel
  emitNode: EmitNode
}

/** Turns what happens to a model into the events that callers listen for. */
export function forwardEvents({
  peer,
  replica,
  serving,
  retirement,
  copier,
  follower,
  emitModel,
  emitNode,
}: EventsNeeds): void {
  follower.on('progress', (done, total) => emitModel('progress', { phase: 'fetch', done, total }))

  replica.on('problem', (problem) => {
    const about = (problem.code === 'pending' && replica.headRef) || follower.best
    if (!about) return
    const version = { model: replica.model, ...about }
    emitNode('ack', makeAck({ from: peer, bytesReceived: 0, validFormat: true, error: problem, version }))
  })

  copier?.on('copied', (head) => emitNode('archived', { version: toVersion(head) }))

  retirement.on('deleted', () => {
    emitModel('deleted', { model: replica.model })
    emitNode('deleted', { model: replica.model })
  })

  serving.on('applied', (applied) => {
    const { live, forked, lockMs, fetchedBytes } = applied
    const version = toVersion(live.version)
    const event = { version, changed: changedBy(applied), forked }
    emitModel('version', event)
    emitNode('version', { ...event, lockMs, fetchedBytes })
    if (version.author !== peer)
      emitNode('ack', makeAck({ from: version.author, bytesReceived: fetchedBytes, validFormat: true, version }))
  })

  replica.on('settled', (head, left) => {
    const lost = left.filter(({ author }) => author === peer).map(toVersion)
    if (lost.length === 0) return
    const version = toVersion(head)
    emitModel('superseded', { lost, head: version })
    emitNode('superseded', { lost, head: version })
  })
}
