// Since when a member has been away, and why, as far as this node can tell.
import type { Clock } from '../../clock.js'
import { hasLeft, isDoubted, isReportFresh, type LastSeen, type Member } from './member.js'

/** The date of a moment on the monotonic clock, to the second so that it holds still between calls. */
export function dateOf(clock: Clock, at: number): number {
  return Math.max(0, Math.floor((clock.date() - (clock.now() - at)) / 1000) * 1000)
}

function causeOf(member: Member): LastSeen['cause'] {
  const { reportedAt, dropped, knownAt } = member
  if (hasLeft(member)) return 'stopped'
  if (dropped && member.lostAt >= reportedAt) return dropped.isSilent ? 'silent' : 'disconnected'
  if (isDoubted(member)) return 'disconnected'
  return isReportFresh(member, knownAt) ? 'silent' : 'unknown'
}

/** What this run has heard of it, or what an earlier run stored, if that is the later word. */
export function lastSeenOf(member: Member, clock: Clock): LastSeen {
  const { report, reportedAt, dropped, seenAt, positions, remembered } = member
  if (remembered && !report && !dropped) return remembered
  const date = dateOf(clock, report || dropped ? Math.max(reportedAt, dropped?.at ?? -Infinity) : seenAt)
  if (
    remembered &&
    !dropped &&
    remembered.cause !== 'unknown' &&
    reportedAt < member.knownAt &&
    date <= remembered.date
  )
    return remembered
  const versions = [...positions].flatMap(([model, { position }]) =>
    position.applied ? { model, ...position.applied } : [],
  )
  return { date, cause: causeOf(member), versions }
}
