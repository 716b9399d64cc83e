// Which head to go after, as pure functions.
import { beats, type VersionRef } from '../../history/records/model-records.js'

export interface OwnHead {
  head: VersionRef | undefined
  /** It cannot be loaded, so it is worth fetching again. */
  isStranded: boolean
  /** Its author has lost the role, so any other head is better, and at worst the newest ancestor that stays good. */
  cutOff?: { fallback: VersionRef | undefined }
}

/** Whether a version may take the place of this node's head. */
export function improves(version: VersionRef, { head, isStranded, cutOff }: OwnHead): boolean {
  if (version.id === head?.id) return isStranded && !cutOff
  return cutOff !== undefined || beats(version, head)
}

export function bestFirst(heads: readonly VersionRef[]): VersionRef[] {
  return [...new Map(heads.map((head) => [head.id, head])).values()].sort((a, b) => (beats(a, b) ? -1 : 1))
}

/** The heads worth having, best first. */
export function candidates(reported: readonly VersionRef[], own: OwnHead): VersionRef[] {
  const fallback = own.cutOff?.fallback
  return bestFirst(fallback ? [...reported, fallback] : reported).filter((head) => improves(head, own))
}

/** The best candidate that is not waiting out a failure, so that one which cannot be had blocks no other. */
export function chooseHead(
  heads: readonly VersionRef[],
  retryAt: (head: VersionRef) => number,
  now: number,
): { head: VersionRef } | { waitMs: number } | undefined {
  const head = heads.find((candidate) => retryAt(candidate) <= now)
  if (head) return { head }
  return heads.length > 0 ? { waitMs: Math.min(...heads.map(retryAt)) - now } : undefined
}
