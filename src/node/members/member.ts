// Another member as this node sees it, and how to tell whether one that is no neighbour is still there.
import type { CardRecord, Position, ReportRecord } from '../../history/records/member-records.js'
import type { Absence, Problem, VersionRef } from '../api.js'

/** Counted only while this node runs, so that a mesh which was switched off does not forget itself. */
export const FORGET_MS = { lasting: 7 * 86_400_000, keyless: 86_400_000, brief: 300_000, left: 60_000 }
const MISSED_REPORTS = 3
/** A link that is dropped for its silence has had at least this much. */
const SILENT_MS = 10_000
/** A member that a neighbour has lost gets this long to report again: reports are slower in a large mesh. */
const DOUBT_MS = { least: 3000, shareOfInterval: 0.1 }

/** It outlasts this node's run, so its time is a date. That is only shown. */
export interface LastSeen {
  date: number
  cause: Absence['cause']
  versions: (VersionRef & { model: string })[]
}

/** Times are by this node's monotonic clock, so that no two clocks are ever compared. */
export interface Member {
  readonly peer: string
  card: CardRecord
  report?: ReportRecord
  reportedAt: number
  /** When this run learnt of it. */
  readonly knownAt: number
  /** The last sign of it, of any kind. */
  seenAt: number
  /** When this node's own link to it broke. */
  lostAt: number
  /** The last sign of it on that link, and whether it had stopped answering by then. */
  dropped?: { at: number; isSilent: boolean }
  /** When this node began the first of the surveys that it has left unanswered. */
  askedAt?: number
  /** From this node's last run. */
  remembered?: LastSeen
  /** A neighbour of its own has lost it, and had this report of it then. */
  doubt?: { counter: number; at: number }
  /** The neighbour that brought its newest report or request. */
  via?: string
  /** `movedAt` is when the version that it serves last changed. */
  readonly positions: Map<string, { counter: number; position: Position; movedAt: number }>
  /** This node has found it to speak another version of the messages. That counts `until` then. */
  mismatch?: { release: 'older' | 'newer'; until: number; wasDialled: boolean }
  /** What this node last held against it. */
  blame?: Problem
}

export function newMember(card: CardRecord, seenAt: number, knownAt: number): Member {
  return { peer: card.author, card, knownAt, seenAt, reportedAt: -Infinity, lostAt: -Infinity, positions: new Map() }
}

export function isDoubted({ doubt, report }: Member): boolean {
  return doubt !== undefined && doubt.counter === report?.counter
}

/** The first word counts, so that repeating it does not extend the member's time. */
export function noteDoubt(member: Member, counter: number, at: number): void {
  if (!isDoubted(member)) member.doubt = { counter, at }
}

/** A goodbye counts until a restart brings a newer card. */
export const hasLeft = ({ card, report }: Member): boolean => report?.next === 0 && report.counter > card.counter

/** By its peer id, or by the name that it gives itself. */
export const isCalled = ({ peer, card }: Member, name: string): boolean => name === peer || name === card.name

/** Its goodbye is kept for a while, or those who have yet to hear it would bring the member back. Nothing shows it. */
export const isGone = (member: Member): boolean => member.card.brief === true && hasLeft(member)

/** After how long an absence it is forgotten. */
export function patienceWith(member: Member): number {
  const { ephemeral, brief } = member.card
  return FORGET_MS[!ephemeral ? 'lasting' : hasLeft(member) ? 'left' : brief ? 'brief' : 'keyless']
}

/** Whether its last report has yet to run out. */
export function isReportFresh({ report, reportedAt }: Member, now: number): boolean {
  return report !== undefined && now - reportedAt < MISSED_REPORTS * report.next
}

/** For a link that ended with no word of parting. */
export function noteLoss(member: Member, lastHeard: number, now: number): void {
  const { report, reportedAt } = member
  const isSilent = now - lastHeard > SILENT_MS && now - reportedAt > (report?.next ?? 0)
  member.lostAt = now
  member.dropped = { at: isSilent ? lastHeard : now, isSilent }
}

export function seemsOnline(member: Member, now: number): boolean {
  if (!isReportFresh(member, now) || member.reportedAt <= member.lostAt) return false
  const patience = DOUBT_MS.least + DOUBT_MS.shareOfInterval * (member.report?.next ?? 0)
  return !isDoubted(member) || now - (member.doubt?.at ?? 0) < patience
}
