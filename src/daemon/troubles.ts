// What is wrong in the mesh now, as one node sees it. The page and `status` lead with this.
import { listNames } from '../checkpoints/refusals.js'
import { quote } from '../errors.js'
import type { Absence, MemberLag, MemberStatus, NodeStatus, Problem } from '../node/api.js'
import { explainAbsent, explainModel, plural, stateProblem } from './explain-readiness.js'
import type { Activity, Observation } from './observer.js'
import { serversOf, undoerOf } from './serving-members.js'

/** Being behind for less than this, with no fault, is an ordinary update. */
export const ORDINARY_LAG_MS = 5000
const NAMED_LEARNERS = 12

/** Peers stand in the texts by their ids. */
export interface Trouble {
  /** A fault needs somebody to act. Anything else may pass by itself. */
  isFault: boolean
  what: string
  /** ISO 8601. */
  since: string | null
  why?: string
  peer?: string
  model?: string
  /** Further models with which the same machine has the same trouble. */
  alike?: string[]
}

export const ABSENCES: Record<Absence['cause'], { state: string; why: string }> = {
  stopped: { state: 'stopped', why: 'It was shut down, and said goodbye.' },
  disconnected: {
    state: 'disconnected',
    why: 'Its connection broke with no goodbye: it was killed, or the network failed.',
  },
  silent: { state: 'not answering', why: 'It stopped answering: it is paused, hung or cut off.' },
  unknown: { state: 'not heard from', why: 'This node has had no word of it since starting.' },
}

export function stateOfMember({
  online,
  absence,
  otherRelease,
  silentSince,
}: Pick<MemberStatus, 'online' | 'absence' | 'otherRelease' | 'silentSince'>): string {
  if (silentSince) return ABSENCES.silent.state
  if (otherRelease) return `${otherRelease} release`
  return online ? 'online' : absence ? ABSENCES[absence.cause].state : 'never seen'
}

export const isAnswering = ({ online, silentSince }: Pick<MemberStatus, 'online' | 'silentSince'>): boolean =>
  online && !silentSince

/** Since when every other member has been away, or none has been found. */
export function aloneSince({ peers, contacting, alone }: NodeStatus): string | undefined {
  if (contacting || peers.some(({ online }) => online)) return undefined
  return (
    peers
      .flatMap(({ absence }) => absence?.since ?? [])
      .sort()
      .at(-1) ?? alone?.time
  )
}

export const hasLasted = (since: string | null, now: number): boolean =>
  since !== null && now - Date.parse(since) >= ORDINARY_LAG_MS

/** A channel that names no version of some model may well be meant so. */
const gravityOf = (problem: Problem | null | undefined): Pick<Trouble, 'isFault'> => ({
  isFault: !!problem && problem.code !== 'not_found',
})

/** So that one machine with many models does not crowd out the others. Only the very same cause is alike. */
function gather(troubles: Trouble[]): Trouble[] {
  const firsts = new Map<string, string[]>()
  return troubles.flatMap((trouble) => {
    const { peer, what, why = what, model } = trouble
    if (model === undefined) return trouble
    const key = `${peer} ${why.replaceAll(quote(model), '')}`
    if (firsts.get(key)?.push(model)) return []
    firsts.set(key, [])
    return { ...trouble, alike: firsts.get(key) }
  })
}

export const describeAlike = ({ alike = [] }: Trouble): string | false =>
  alike.length > 0 && `Likewise with ${listNames(alike)}.`

function ofNode(status: NodeStatus): Trouble[] {
  const { shutOut } = status
  const [alone, stale] = [aloneSince(status), 'It keeps what it has, and gets no new versions.']
  if (shutOut) {
    const what = shutOut.code === 'revoked' ? 'This node has been revoked.' : 'The mesh turns this node away.'
    return [{ isFault: true, what, since: shutOut.time, why: `${stale} ${stateProblem(shutOut)}` }]
  }
  if (alone === undefined) return []
  if (status.archive && !status.archive.problem)
    return [
      { isFault: false, what: 'No other member is online.', since: alone, why: 'This node has only its archive.' },
    ]
  const cause = status.alone ? ` ${stateProblem(status.alone)}` : ''
  const why = `It hears of no new versions, and nobody gets its own.${cause}`
  // In a mesh that starts in any order, some node is the first.
  const isFirst = status.peers.length === 0 && status.alone?.code === 'unreachable'
  const what = isFirst ? 'This node has found no other member.' : 'This node is cut off: no other member is online.'
  return [{ isFault: !isFirst, what, since: alone, why }]
}

function ofArchive({ archive }: NodeStatus): Trouble[] {
  if (!archive?.problem) return []
  const { time: since, code } = archive.problem
  return [{ isFault: code !== 'busy', what: 'The archive has a problem.', since, why: stateProblem(archive.problem) }]
}

function ofModels(status: NodeStatus, now: number): Trouble[] {
  return Object.entries(status.models).flatMap(([model, { ready, required, lag, problem, behindSince, clients }]) => {
    const isWrong = problem || clients.lacking > 0 || (required && !ready) || (lag > 0 && hasLasted(behindSince, now))
    if (!isWrong) return []
    const since = behindSince ?? problem?.time ?? null
    return { ...gravityOf(problem), what: explainModel(model, status), since, model }
  })
}

function describeLag({ model, seq, target, lag }: MemberLag, channel: string | null): string {
  if (seq === 0) return `serves no version of ${quote(model)}, and should be at version ${target}`
  if (channel === null) return `is ${plural(lag, 'version')} behind on ${quote(model)}, at version ${seq}`
  return `is at version ${seq} of ${quote(model)}, and its channel ${quote(channel)} names version ${target}`
}

function ofMember(member: MemberStatus, status: NodeStatus, now: number): Trouble[] {
  const { peer, channel, absence, behind, faults, otherRelease, silentSince } = member
  if (otherRelease) {
    const [what, older] = otherRelease === 'older' ? ['an older', 'it'] : ['a newer', 'this node']
    const why = `The two cannot talk, and each keeps what it has. Upgrade weightsync on ${older}.`
    return [{ isFault: true, what: `${peer} runs ${what} release.`, since: null, why, peer }]
  }
  if (absence) {
    // A node that is shut out hears of nobody, and that says nothing about them.
    if (status.shutOut || status.contacting) return []
    const { since, cause } = absence
    const isFault = cause === 'disconnected' || cause === 'silent'
    return [{ isFault, what: `${peer} is gone.`, since, why: ABSENCES[cause].why, peer }]
  }
  if (silentSince) {
    const why = 'It is busy, paused or cut off, so what it serves now is not known.'
    return [{ isFault: false, what: `${peer} does not answer.`, since: silentSince, why, peer }]
  }
  const faultOf = new Map(faults.map((fault) => [fault.model, fault]))
  const lagging = behind.flatMap((lag): Trouble[] => {
    const { model, since, isStored } = lag
    const fault = faultOf.get(model)
    faultOf.delete(model)
    if (!fault && !hasLasted(since, now)) return []
    const waiting = isStored
      ? 'It has fetched that version, and is loading it or waiting for a local client, engine or mirror.'
      : 'It reports no fault, and may still be fetching.'
    const why = fault ? stateProblem(fault) : waiting
    return [{ ...gravityOf(fault), what: `${peer} ${describeLag(lag, channel)}.`, since, why, peer, model }]
  })
  const failing = [...faultOf].map(([model, fault]): Trouble => {
    const what = `${peer} has a problem with ${quote(model ?? '')}.`
    return { ...gravityOf(fault), what, since: fault.time, why: stateProblem(fault), peer, model }
  })
  return [...lagging, ...failing]
}

/** A refusal for a stale base is routine: the learner starts again. */
function ofRound({ model, round }: Activity, now: number): Trouble[] {
  if (!round) return []
  const { refused, missing, closesAt, contributions, quorum } = round
  const refusals = refused.flatMap(({ learner: peer, ...cause }): Trouble[] => {
    const what = `The work of ${peer} for the round of ${quote(model)} was refused.`
    return cause.code === 'stale_base'
      ? []
      : [{ isFault: true, what, since: null, why: stateProblem(cause), peer, model }]
  })
  if (!hasLasted(closesAt, now)) return refusals
  const more = missing.length > NAMED_LEARNERS ? ` and ${missing.length - NAMED_LEARNERS} more` : ''
  const lacks = missing.length > 0 ? ` It lacks ${missing.slice(0, NAMED_LEARNERS).join(', ')}${more}.` : ''
  const isShort = contributions.length < round.policy.minimum
  const cause = isShort ? `and needs at least ${round.policy.minimum}` : 'and its merge is not done'
  const why = `It has ${contributions.length} of ${plural(quorum, 'learner')}, ${cause}.${lacks}`
  return [
    { isFault: isShort, what: `The round of ${quote(model)} is overdue.`, since: closesAt, why, model },
    ...refusals,
  ]
}

/** One that follows the head and has not got there is behind, and is told of as that. */
function ofRollbacks({ model, rollbacks }: Activity, status: NodeStatus): Trouble[] {
  return serversOf(model, status).flatMap(({ peer, channel, onHold, version }) => {
    const undoer = version && (onHold || channel !== null) && undoerOf(version.seq, rollbacks)
    if (!undoer) return []
    const what = `${peer} still serves version ${version.seq} of ${quote(model)}, which was rolled back.`
    const why = onHold
      ? 'It is on hold, until `weightsync resume` is run there.'
      : `It is on the channel ${quote(channel ?? '')}, which only \`weightsync promote\` moves.`
    return { isFault: false, what, since: undoer.time, why, peer, model }
  })
}

/** This node's own come first, and then the members' faults. `only` leaves out those with other models. */
export function troublesOf(
  { status, activity }: Omit<Observation, 'names'>,
  now = Date.now(),
  only?: string,
): Trouble[] {
  const isEmpty = status.follows === null && Object.keys(status.models).length === 0
  const absent = isEmpty ? ['This node holds no model yet.'] : explainAbsent(status)
  const all: Trouble[] = [
    ...ofNode(status),
    ...ofArchive(status),
    ...absent.map((what) => ({ isFault: false, what, since: null })),
    ...ofModels(status, now),
    ...[
      ...activity.flatMap((each) => [...ofRound(each, now), ...ofRollbacks(each, status)]),
      ...status.peers.flatMap((member) => ofMember(member, status, now)),
    ].sort((a, b) => Number(b.isFault) - Number(a.isFault)),
  ]
  return gather(all.filter(({ model = only }) => only === undefined || model === only))
}
