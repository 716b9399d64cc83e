// Why a node is ready or not, in sentences, for /readyz, `status` and the page.
import { formatBytes, printable, quote } from '../errors.js'
import type { ArchiveStatus, ModelStatus, NodeStatus, Problem } from '../node/api.js'

const NAMES_SHOWN = 10

export const plural = (count: number, noun: string): string => `${count} ${noun}${count === 1 ? '' : 's'}`

export const stateProblem = ({ code, message }: Pick<Problem, 'code' | 'message'>): string =>
  `${code}: ${printable(message)}`

/** Where the archive is, and what it lacks of what this node has. */
export function describeArchive({
  location,
  lookedAt,
  models,
  lackingRules,
  pendingBytes,
  problem,
}: ArchiveStatus): string {
  const lagging = Object.entries(models).filter(([, { lag }]) => lag > 0)
  const states = [
    ...lagging.slice(0, NAMES_SHOWN).map(([name, { lag }]) => `${plural(lag, 'version')} behind on ${quote(name)}`),
    lackingRules > 0 && `lacks ${plural(lackingRules, 'rule')}`,
    pendingBytes > 0 && `${formatBytes(pendingBytes)} to copy`,
    problem && 'has a problem',
  ]
  const rest = !lookedAt ? 'not read yet' : Object.keys(models).length > 0 ? 'up to date' : 'has no model of this mesh'
  return `${printable(location)} (${states.filter(Boolean).join(', ') || rest})`
}

/** The version that the node's channel names. */
export function promotedOf({ channels }: ModelStatus, channel: string | null): number | undefined {
  return channel !== null && Object.hasOwn(channels, channel) ? channels[channel].seq : undefined
}

/** For a model whose live version has not reached all the local engines, clients and mirror. */
export const describeServed = ({ clients: { serving } }: ModelStatus): string =>
  serving ? `still serves version ${serving.seq}` : 'serves no version'

function positionOf(model: ModelStatus, channel: string | null): string {
  const { seq, lag, onHold, clients } = model
  if (clients.failure) return `could not be moved to version ${seq}, and ${describeServed(model)}`
  const promoted = onHold ? undefined : promotedOf(model, channel)
  const here = seq === 0 ? 'has no version here yet' : `is at version ${seq}`
  if (lag > 0 && promoted !== undefined)
    return `${here}, and the channel ${quote(channel ?? '')} names version ${promoted}`
  if (seq > 0 && lag > 0) return `is ${plural(lag, 'version')} behind`
  return onHold && seq > 0 ? `is on hold at version ${seq}` : here
}

/** Where the model stands, and all that keeps it from being ready. */
export function explainModel(name: string, { models, channel, contacting }: NodeStatus): string {
  const model = models[name]
  const { transfer, problem, clients } = model
  const { lacking, behind, failure } = clients
  const sentences = [
    `${quote(name)} ${positionOf(model, channel)}.`,
    transfer && `Version ${transfer.seq} is being fetched.`,
    contacting && 'The node is still contacting members.',
    lacking > 0 && `It needs ${plural(lacking, 'more local client')} (--min-clients).`,
    behind && !failure && 'A local client, an engine or the mirror has yet to load that version.',
    failure && failure.message !== problem?.message && stateProblem(failure),
    problem && stateProblem(problem),
  ]
  return sentences.filter(Boolean).join(' ')
}

/** Those named with --model of which no member is known to have a version. */
export function explainAbsent({ follows, models, peers }: NodeStatus): string[] {
  const absent = (follows ?? []).filter((name) => !Object.hasOwn(models, name))
  if (absent.length === 0) return []
  const others = [...new Set(peers.flatMap((peer) => Object.keys(peer.models)))]
    .filter((name) => !follows?.includes(name))
    .sort()
  const more = others.length > NAMES_SHOWN ? ` and ${others.length - NAMES_SHOWN} more` : ''
  const hint =
    others.length > 0 ? ` Other members have ${others.slice(0, NAMES_SHOWN).map(quote).join(', ')}${more}.` : ''
  return absent.map(
    (name) => `${quote(name)} is named with --model, but no member that is online has a version of it.${hint}`,
  )
}

/** One line for each cause. Empty exactly when the node is ready. */
export function whyNotReady(status: NodeStatus): string[] {
  if (status.ready) return []
  const all = Object.entries(status.models)
  const required = all.filter(([, model]) => model.required)
  const unready = (required.length > 0 ? required : all).filter(([, model]) => !model.ready)
  const reasons = [...explainAbsent(status), ...unready.map(([name]) => explainModel(name, status))]
  const causes = [status.alone, status.archive?.problem].flatMap((problem) => problem?.message ?? [])
  return [reasons.length > 0 ? reasons : 'This node holds no model yet.', causes].flat()
}

/** Why a model that is ready may not be at its head. */
export function whyApart({ models, channel }: NodeStatus): string[] {
  return Object.entries(models).flatMap(([name, { ready, seq, head, onHold }]) => {
    if (!ready || (!onHold && channel === null)) return []
    const where = onHold
      ? `is on hold at version ${seq}, until \`weightsync resume\``
      : `is at version ${seq}, on the channel ${quote(channel ?? '')}`
    return `${quote(name)} ${where}.${head ? ` The head is version ${head.seq}.` : ''}`
  })
}
