// When a round closes and who merges it, as pure functions.
import type { RoundPolicy } from '../api.js'

/** The writers after the first keep the round too, so that they can take over. */
export const WRITERS_OFFERED = 3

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
  minimum: 1,
  grace: 0,
  staleWeight: 1,
  topK: null,
  topKDecay: 0.85,
  outerLr: 1,
  outerMomentum: 0,
  outerWarmup: 0,
  buffers: ['*running_mean', '*running_var', '*moving_mean', '*moving_variance'],
}

export const hasOuterStep = ({ outerLr, outerMomentum }: RoundPolicy): boolean => outerLr !== 1 || outerMomentum > 0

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
  /** Those of them that came online after the round had opened. */
  late?: readonly string[]
  /** The other learners that are online. They are missing only if the quorum needs them. */
  excused?: readonly string[]
}

export function tally(
  { queued, expected, late = [], excused = [] }: RoundState,
  policy: RoundPolicy,
  now: number,
): { missing: string[]; quorum: number; closesAt: number | null; closed: boolean } {
  const absent = expected.filter((peer) => !queued.some(({ learner }) => learner === peer))
  const counted = absent.filter((peer) => !late.includes(peer))
  const quorum = Math.max(policy.minimum, policy.quorum ?? queued.length + counted.length)
  const awaited = queued.length < quorum && policy.quorum === null && counted.length > 0 ? counted : absent
  const missing = queued.length + absent.length < quorum ? [...absent, ...excused] : awaited
  if (queued.length === 0) return { missing, quorum, closesAt: null, closed: false }
  const times = queued.map(({ queuedAt }) => queuedAt).sort((a, b) => a - b)
  const deadline = times[0] + policy.deadline
  const graceEnds = queued.length < quorum ? Infinity : times[quorum - 1] + (absent.length > 0 ? policy.grace : 0)
  const closesAt = Math.min(deadline, graceEnds)
  return { missing, quorum, closesAt, closed: queued.length >= policy.minimum && now >= closesAt }
}
