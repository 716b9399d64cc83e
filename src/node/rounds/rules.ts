// When a round closes and who merges it, as pure functions.
import type { RoundPolicy } from '../api.js'

export const DEFAULT_POLICY: RoundPolicy = {
  quorum: null,
  deadline: 600_000,
  strategy: 'contributor-mean',
  trim: 0.2,
  maxStaleness: 0,
  maxNorm: null,
  exclude: [],
  writers: [],
  takeover: 30_000,
}

/** Those that the policy names come first, then the owner, then the rest by peer id. */
export function orderWriters(online: readonly string[], { writers }: RoundPolicy, owner: string): string[] {
  const rank = (peer: string): number =>
    writers.includes(peer) ? writers.indexOf(peer) : writers.length + (peer === owner ? 0 : 1)
  return online.toSorted((a, b) => rank(a) - rank(b) || (a < b ? -1 : 1))
}

export interface RoundState {
  /** One for each learner. */
  queued: readonly { learner: string; queuedAt: number }[]
  /** The learners that are online, but for those whose work for this round was refused. */
  expected: readonly string[]
}

export function tally(
  { queued, expected }: RoundState,
  policy: RoundPolicy,
  now: number,
): { missing: string[]; quorum: number; closesAt: number | null; closed: boolean } {
  const missing = expected.filter((peer) => !queued.some(({ learner }) => learner === peer))
  const quorum = policy.quorum ?? Math.max(1, queued.length + missing.length)
  const closesAt = queued.length === 0 ? null : Math.min(...queued.map(({ queuedAt }) => queuedAt)) + policy.deadline
  return { missing, quorum, closesAt, closed: closesAt !== null && (queued.length >= quorum || now >= closesAt) }
}
