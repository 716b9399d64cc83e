// What the owner has decided about each peer and ticket, and how rosters that disagree are reconciled.
//
// An owner that is restored from a backup signs rosters that lack its later decisions. So a roster lists a tag for
// every decision that led to it. It replaces another only if it knows all that the other does.
import { type Retirement, ROLES, type RosterRecord, type Standing } from './member-records.js'
import { idOf, sortBy } from './record.js'

/** By subject. */
export type Standings = ReadonlyMap<string, Standing>

/** Of a writer whose cut-offs the owner has yet to name. */
export const UNSETTLED: Retirement = { heads: [], open: true, records: [] }

/** Whether whoever decided `a` knew of `b`. */
const knows = (a: Standing | undefined, b: Standing): boolean => !!a && b.tags.every((tag) => a.tags.includes(tag))

const trust = ({ role }: Standing): number => (ROLES as readonly string[]).indexOf(role)

export const union = (...lists: (readonly string[])[]): string[] => [...new Set(lists.flat())].sort()

/** Of two decisions that were made unaware of each other, the one that trusts less stands. */
function reconcile(a: Standing, b: Standing): Standing {
  if (knows(a, b)) return a
  if (knows(b, a)) return b
  const [stands, other] = trust(b) < trust(a) ? [b, a] : [a, b]
  // Whoever decided against a writer without knowing that it was one has named no cut-offs.
  const unnamed = other.role === 'writer' && stands.role !== 'writer' ? UNSETTLED : null
  const retirement = stands.retirement ?? other.retirement ?? unnamed
  const records = union(retirement?.records ?? [], other.retirement?.records ?? [])
  return { ...stands, retirement: retirement && { ...retirement, records }, tags: union(a.tags, b.tags) }
}

function covers(a: RosterRecord, b: RosterRecord): boolean {
  const known = standingsUnder([a])
  return a.counter >= b.counter && b.standings.every((standing) => knows(known.get(standing.subject), standing))
}

/** The rosters that count once `roster` is known too, newest first; or nothing, if it says nothing new. */
export function withRoster(known: readonly RosterRecord[], roster: RosterRecord): RosterRecord[] | undefined {
  if (known.some((other) => covers(other, roster))) return undefined
  const left = [...known.filter((other) => !covers(roster, other)), roster]
  return sortBy(left, idOf).sort((a, b) => b.counter - a.counter)
}

/** What holds under all of these rosters together. */
export function standingsUnder(rosters: readonly RosterRecord[]): Standings {
  const all = new Map<string, Standing>()
  for (const standing of rosters.flatMap(({ standings }) => standings)) {
    const other = all.get(standing.subject)
    all.set(standing.subject, other ? reconcile(other, standing) : standing)
  }
  return all
}

/** The content of the roster that follows `before`, and says `standings`. */
export function rosterAfter(
  before: readonly RosterRecord[],
  standings: Standings,
): Pick<RosterRecord, 'counter' | 'standings'> {
  return {
    counter: Math.max(0, ...before.map(({ counter }) => counter)) + 1,
    standings: sortBy(standings.values(), ({ subject }) => subject),
  }
}
