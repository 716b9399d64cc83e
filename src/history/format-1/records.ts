// Reads the records of format 1, which kept their later fields in `ext`.
//
// A signed record cannot be rewritten. So it is given today's shape, and stays as it was wherever it is turned into
// JSON: for its id and signature, on disk, and on the wire. Today's schemas then check its form.
import type { z } from 'zod'
import { checkForm, type Envelope, sortBy } from '../records/record.js'

// biome-ignore lint/suspicious/noExplicitAny: nothing is checked yet. What has another shape throws, or fails its schema.
type Json = any

const FIRST_POLICY = {
  ...{ minimum: 1, grace: 0, staleWeight: 1, topK: null, topKDecay: 0.85, outerLr: 1, outerMomentum: 0 },
  ...{ outerWarmup: 0, buffers: ['*running_mean', '*running_var', '*moving_mean', '*moving_variance'] },
}
const FIRST_MERGE = { number: 0, staleWeight: 1, outer: null, from: null, state: null }

function roster({ allowed, revoked, retired, ...record }: Json, { decisions }: Json): Json {
  const cutoffs = new Map<string, Json>(retired.map(({ subject, heads }: Json) => [subject, heads]))
  const roles = [...allowed, ...revoked.map((peer: string) => ({ peer, role: 'revoked' }))]
  const standings = roles.map(({ peer: subject, role }) => {
    const { tags = [], open = false, snapshots = [], more = [] } = decisions?.subjects[subject] ?? {}
    const heads = cutoffs.get(subject)
    return { subject, role, tags, retirement: heads ? { heads: [...heads, ...more], open, records: snapshots } : null }
  })
  return { ...record, standings: sortBy(standings, ({ subject }) => subject) }
}

/** A channel or a deletion was the policy of a model that did not exist. */
function policy({ policy, ...record }: Json, ext: Json): Json {
  if (!ext.directive) return { ...record, policy: { ...FIRST_POLICY, ...policy, ...ext.policy } }
  const { kind: type, model, channel, after, promotions, last, time } = ext.directive
  if (type === 'channel') return { ...record, type, model, channel, after, promotions }
  return { ...record, type: 'deletion', model, last, time }
}

function version(record: Json, { base = null, after = 0, round = FIRST_MERGE }: Json): Json {
  const { roundsToNearest: _, contributors: facts, ...rule } = round
  const contributors = record.merge?.contributors.map((listed: Json, at: number) => ({ ...facts?.[at], ...listed }))
  return { ...record, base, after, merge: record.merge && { ...rule, ...record.merge, contributors } }
}

function card(record: Json, { run = '', seen = [], twin = false, name = null, channel = null }: Json): Json {
  return { ...record, run, seen, twin, name, channel }
}

function contribution(record: Json, { metrics, lossy }: Json): Json {
  return { ...record, ...(metrics && { metrics }), ...(lossy && { lossy }) }
}

const READERS = new Map(Object.entries({ roster, policy, version, card, contribution }))

/** Takes JSON that has just been parsed, and gives today's shape to each record of format 1 in it, in place. */
export function upgraded<T>(value: T): T {
  const json: Json = value
  if (typeof json !== 'object' || json === null) return value
  for (const key of Array.isArray(json) ? json.keys() : Object.keys(json)) json[key] = upgraded(json[key])
  if (json.format !== 1 || !json.ext || typeof json.signature !== 'string') return value
  try {
    const { ext, ...record } = json
    const read = READERS.get(record.type)?.(record, ext) ?? record
    return Object.defineProperty(read, 'toJSON', { value: () => json, enumerable: false })
  } catch {
    // No schema takes it with its `ext`.
    return value
  }
}

/** As `checkForm`, for JSON that may hold records of format 1. */
export const readForm = <T>(schema: z.ZodType<T>, value: unknown, what: string): T =>
  checkForm(schema, upgraded(value), what)

/** Whether a merge rounded to the nearest value and kept no remainders, as all of the first release's did. */
export function roundsToNearest({ toJSON }: Envelope): boolean {
  return toJSON !== undefined && ((toJSON() as Json).ext.round?.roundsToNearest ?? true)
}

/** The file `rules` was no list yet. */
export const upgradedRules = <T>(file: T[]): T[] =>
  Array.isArray(file) ? file : Object.values<T>(file).flatMap((part) => part ?? [])
