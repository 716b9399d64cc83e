// Another member as this node sees it, and how to tell whether one that is no neighbour is still there.
import type { CardRecord, Position, ReportRecord } from '../../history/records/member-records.js'
import type { Problem } from '../api.js'

const MISSED_REPORTS = 3
/** A member that a neighbour has lost gets this long to report again: reports are slower in a large mesh. */
const DOUBT_MS = { least: 3000, perMember: 100 }

/** Times are by this node's monotonic clock, so that no two clocks are ever compared. */
export interface Member {
  readonly peer: string
  card: CardRecord
  report?: ReportRecord
  reportedAt: number
  /** The last sign of it, of any kind. */
  seenAt: number
  /** When this node's own link to it broke. */
  lostAt: number
  /** A neighbour of its own has lost it, and had this report of it then. */
  doubt?: { counter: number; at: number }
  /** The neighbour that brought its newest report. */
  via?: string
  readonly positions: Map<string, { counter: number; position: Position }>
  /** What this node last held against it. */
  blame?: Problem
}

export function newMember(card: CardRecord, seenAt: number): Member {
  return { peer: card.author, card, seenAt, reportedAt: -Infinity, lostAt: -Infinity, positions: new Map() }
}

export function isDoubted({ doubt, report }: Member): boolean {
  return doubt !== undefined && doubt.counter === report?.counter
}

/** The first word counts, so that repeating it does not extend the member's time. */
export function noteDoubt(member: Member, counter: number, at: number): void {
  if (!isDoubted(member)) member.doubt = { counter, at }
}

/** Whether its last report has yet to run out. */
export function isReportFresh({ report, reportedAt }: Member, now: number): boolean {
  return report !== undefined && now - reportedAt < MISSED_REPORTS * report.next
}

export function seemsOnline(member: Member, meshSize: number, now: number): boolean {
  if (!isReportFresh(member, now) || member.reportedAt <= member.lostAt) return false
  const doubtedFor = now - (member.doubt?.at ?? 0)
  return !isDoubted(member) || doubtedFor < DOUBT_MS.least + DOUBT_MS.perMember * meshSize
}
