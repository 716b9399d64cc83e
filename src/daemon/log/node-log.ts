import { formatBytes, quote } from '../../errors.js'
import type { ModelStatus, WeightSync } from '../../node/api.js'
import { nameVersion } from '../../node/sinks/sink.js'
import type { Log } from './log.js'
import { labelPeer, namesOf, type PeerNames, withNames } from './peer-names.js'
import type { ProblemLog } from './problem-log.js'

/** A status reads every member's report, which is too much for each line. */
const LOOK_GAP_MS = 1000

/** Gives a function that logs which models have moved between memory and disk: now, or within a second. */
function watchPlaces(node: WeightSync, log: Log): () => void {
  let places = new Map<string, ModelStatus['held']>()
  let resting: NodeJS.Timeout | undefined
  let isDue = false
  function look(): void {
    isDue = resting !== undefined
    if (isDue) return
    resting = setTimeout(() => {
      resting = undefined
      if (isDue) look()
    }, LOOK_GAP_MS).unref()
    const before = places
    places = new Map(Object.entries(node.status().models).map(([model, { held }]) => [model, held]))
    for (const [model, held] of places) {
      if (held === null || held === (before.get(model) ?? 'memory')) continue
      const where = held === 'disk' ? 'on disk, since --max-memory has no room for it' : 'in memory again'
      log('info', 'held', `${quote(model)} is held ${where}.`, { model, held })
    }
  }
  return look
}

export function logNodeEvents(node: WeightSync, log: Log, problems: ProblemLog): void {
  let known: PeerNames = namesOf(node.status())
  let readAt = performance.now()
  /** A member that has just been revoked is in no status any more, so a parting keeps the names as they were. */
  function names(maxAge = LOOK_GAP_MS): PeerNames {
    if (performance.now() - readAt >= maxAge) [known, readAt] = [namesOf(node.status()), performance.now()]
    return known
  }
  const logPlaces = watchPlaces(node, log)

  node.addEventListener('version', ({ detail: { version, changed, forked, lockMs, fetchedBytes } }) => {
    const { model, seq, id, kind, step, author, bytes, checksum } = version
    const authorName = (known.has(author) ? known : names()).get(author)
    const isOwn = author === node.peer
    const facts = [
      step !== undefined && `step ${step}`,
      kind !== 'publish' && `a ${kind}`,
      !isOwn && authorName && `by ${authorName}`,
      isOwn ? `${formatBytes(bytes)} to send` : `fetched ${formatBytes(fetchedBytes)}`,
      forked && 'on another branch',
    ]
    const fields = { model, seq, id, kind, step, author, authorName, bytes, checksum, fetchedBytes, lockMs, forked }
    log('info', 'version', `${quote(model)} is at ${nameVersion(version)}: ${facts.filter(Boolean).join(', ')}.`, {
      ...fields,
      changed: changed.length,
    })
    logPlaces()
  })
  node.addEventListener('superseded', ({ detail: { lost, head } }) => {
    const message = `${quote(head.model)}: this node's ${lost.map(nameVersion).join(', ')} lost to the branch of ${labelPeer(head.author, names())}, now at ${nameVersion(head)}.`
    log('warn', 'superseded', message, {
      model: head.model,
      lost: lost.map(({ seq, id }) => ({ seq, id })),
      head: { seq: head.seq, id: head.id },
    })
  })
  node.addEventListener('deleted', ({ detail: { model } }) => {
    log('info', 'deleted', `${quote(model)} has been deleted from the mesh.`, { model })
  })
  node.addEventListener('archived', ({ detail: { version } }) => {
    const { model, seq, id } = version
    log('info', 'archived', `The archive has ${nameVersion(version)} of ${quote(model)}.`, { model, seq, id })
  })
  node.addEventListener('member', ({ detail }) => {
    const { peer, role, connected } = detail
    const label = labelPeer(peer, connected ? names(0) : known)
    const message = `${connected ? 'Connected to' : 'Disconnected from'} ${role} ${label}.`
    log('info', 'member', message, { ...detail, name: known.get(peer) })
  })
  node.addEventListener('ack', ({ detail: ack }) => {
    const message = `Acked ${formatBytes(ack.bytes_received)} from ${labelPeer(ack.from, known)}: ${ack.code}.`
    log('debug', 'ack', message, { ack })
  })
  node.addEventListener('problem', ({ detail }) => {
    const message = withNames(detail.message, names())
    problems.add({ ...detail, message, name: detail.peer && known.get(detail.peer) })
  })
  logPlaces()
}
