// What the owner has decided about each peer and ticket, and how rosters that disagree are reconciled.
//
// An owner that is restored from a backup signs rosters that lack its later decisions. So a roster lists, in `ext`, a
// tag for every decision that led to it. It replaces another only if it knows all that the other does.
import { z } from 'zod'
import { matchSchema } from '../../match-schema.js'
import { ROLES, type Role, type RosterRecord } from './member-records.js'
import { countField, hashField, idOf, sortBy } from './record.js'

const extSchema = z.object({
  /** The counter of the last roster without tags that this one builds on. */
  base: countField,
  subjects: z.record(
    z.string(),
    z.object({
      tags: z.array(z.string()),
      open: z.boolean().optional(),
      snapshots: z.array(hashField).optional(),
      /** Further cut-offs of a model, since `retired` has room for one. */
      more: z.array(z.object({ model: z.string(), seq: countField, id: hashField })).optional(),
    }),
  ),
})

type RosterExt = z.infer<typeof extSchema>

export type Cutoff = RosterRecord['retired'][number]['heads'][number]

/** What stays good of a former writer's work. */
export interface Retirement {
  heads: Cutoff[]
  /** The owner may not have known of every model. One that `heads` lacks is left as its followers have it. */
  open?: boolean
  /** The ids of its snapshots that joiners may still use. */
  snapshots?: string[]
}

/** The owner's word on one peer or ticket. */
export interface Standing {
  role: Role | 'revoked'
  retirement?: Retirement
  base: number
  tags: readonly string[]
}

export type Standings = ReadonlyMap<string, Standing>

function extOf(roster: RosterRecord): RosterExt {
  return matchSchema(extSchema, roster.ext.decisions).data ?? { base: roster.counter, subjects: {} }
}

function standingsOf(roster: RosterRecord): Standings {
  const { base, subjects } = extOf(roster)
  const retired = new Map(roster.retired.map(({ subject, heads }) => [subject, heads]))
  const roles = [
    ...roster.allowed.map(({ peer, role }) => [peer, role] as const),
    ...roster.revoked.map((subject) => [subject, 'revoked'] as const),
  ]
  return new Map(
    roles.map(([subject, role]) => {
      const { tags = [], more = [], ...rest } = subjects[subject] ?? {}
      const heads = retired.get(subject)
      return [subject, { role, base, tags, retirement: heads && { heads: [...heads, ...more], ...rest } }]
    }),
  )
}

/** Whether whoever decided `a` knew of `b`. */
function knows(a: Standing | undefined, b: Standing): boolean {
  return a !== undefined && a.base >= b.base && b.tags.every((tag) => a.tags.includes(tag))
}

const trust = ({ role }: Standing): number => (ROLES as readonly string[]).indexOf(role)

/** Of two decisions that were made unaware of each other, the one that trusts less stands. */
function reconcile(a: Standing, b: Standing): Standing {
  if (knows(a, b)) return a
  if (knows(b, a)) return b
  const [stands, other] = trust(b) < trust(a) ? [b, a] : [a, b]
  // Whoever decided against a writer without knowing that it was one has named no cut-offs.
  const unnamed = other.role === 'writer' && stands.role !== 'writer' ? { heads: [], open: true } : undefined
  return {
    role: stands.role,
    retirement: stands.retirement ?? other.retirement ?? unnamed,
    base: Math.max(a.base, b.base),
    tags: [...new Set([...a.tags, ...b.tags])].sort(),
  }
}

function covers(a: RosterRecord, b: RosterRecord): boolean {
  const standings = standingsOf(a)
  // An owner of the first release cannot reconcile, so between two of its rosters the counter decides.
  if (!a.ext.decisions && !b.ext.decisions) return a.counter >= b.counter
  return (
    a.counter >= b.counter &&
    [...standingsOf(b)].every(([subject, standing]) => knows(standings.get(subject), standing))
  )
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
  for (const [subject, standing] of rosters.flatMap((roster) => [...standingsOf(roster)])) {
    const other = all.get(subject)
    all.set(subject, other ? reconcile(other, standing) : standing)
  }
  return all
}

const isFirst = (head: Cutoff, index: number, heads: Cutoff[]): boolean =>
  heads.findIndex(({ model }) => model === head.model) === index

const unlessEmpty = <T>(list: T[] | undefined): T[] | undefined => (list?.length ? list : undefined)

/** The content of the roster that follows `before`, and says `standings`. */
export function rosterAfter(
  before: readonly RosterRecord[],
  standings: Standings,
): Pick<RosterRecord, 'counter' | 'allowed' | 'revoked' | 'retired' | 'ext'> {
  const sorted = sortBy(standings, ([subject]) => subject)
  const subjects = sorted
    .filter(([, { tags }]) => tags.length > 0)
    .map(([subject, { tags, retirement }]) => [
      subject,
      {
        tags: [...tags],
        open: retirement?.open || undefined,
        snapshots: unlessEmpty(retirement?.snapshots),
        more: unlessEmpty(retirement?.heads.filter((...each) => !isFirst(...each))),
      },
    ])
  const decisions: RosterExt = {
    base: Math.max(0, ...before.map((roster) => extOf(roster).base)),
    subjects: Object.fromEntries(subjects),
  }
  return {
    counter: Math.max(0, ...before.map(({ counter }) => counter)) + 1,
    allowed: sorted.flatMap(([peer, { role }]) => (role === 'revoked' ? [] : { peer, role })),
    revoked: sorted.flatMap(([subject, { role }]) => (role === 'revoked' ? subject : [])),
    retired: sorted.flatMap(([subject, { retirement }]) =>
      retirement ? { subject, heads: sortBy(retirement.heads.filter(isFirst), ({ model }) => model) } : [],
    ),
    ext: { decisions },
  }
}
