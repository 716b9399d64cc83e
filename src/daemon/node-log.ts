import { formatBytes, quote } from '../errors.js'
import type { VersionRef, WeightSync } from '../node/api.js'
import type { Log } from './log.js'
import type { ProblemLog } from './problem-log.js'

export const shortId = (id: string): string => id.slice(0, 12)

export const nameVersion = ({ seq, id }: VersionRef): string => `version ${seq} (${shortId(id)})`

export function logNodeEvents(node: WeightSync, log: Log, problems: ProblemLog): void {
  node.addEventListener('version', ({ detail: { version, changed, forked, lockMs, fetchedBytes } }) => {
    const { model, seq, id, kind, step, author, bytes, checksum } = version
    const facts = [
      step !== undefined && `step ${step}`,
      kind !== 'publish' && `a ${kind}`,
      author === node.peer ? `${formatBytes(bytes)} to send` : `fetched ${formatBytes(fetchedBytes)}`,
      forked && 'on another branch',
    ]
    const fields = { model, seq, id, kind, step, author, bytes, checksum, fetchedBytes, lockMs, forked }
    log('info', 'version', `${quote(model)} is at ${nameVersion(version)}: ${facts.filter(Boolean).join(', ')}.`, {
      ...fields,
      changed: changed.length,
    })
  })
  node.addEventListener('superseded', ({ detail: { lost, head } }) => {
    const message = `${quote(head.model)}: this node's ${lost.map(nameVersion).join(', ')} lost to another writer's branch, now at ${nameVersion(head)}.`
    log('warn', 'superseded', message, {
      model: head.model,
      lost: lost.map(({ seq, id }) => ({ seq, id })),
      head: { seq: head.seq, id: head.id },
    })
  })
  node.addEventListener('member', ({ detail }) => {
    const message = `${detail.connected ? 'Connected to' : 'Disconnected from'} ${detail.role} ${detail.peer}.`
    log('info', 'member', message, detail)
  })
  node.addEventListener('ack', ({ detail: ack }) => {
    log('debug', 'ack', `Acked ${formatBytes(ack.bytes_received)} from ${ack.from}: ${ack.code}.`, { ack })
  })
  node.addEventListener('problem', ({ detail }) => problems.add(detail))
}
