// What policies, contributions and merges say in `ext`, beyond what the first release knew of rounds.
import { z } from 'zod'
import { WeightSyncError } from '../../errors.js'
import { matchSchema } from '../../match-schema.js'
import { type CardRecord, durationField, MAX_STALENESS, policyFields } from './member-records.js'
import { type ContributionRecord, nameOf, type VersionRecord, weightsField } from './model-records.js'
import { countField, hashField } from './record.js'

export const MAX_METRICS = 16

/** Only the first release names no run in its card. */
export const isFirstRelease = (card: CardRecord): boolean => card.ext.run === undefined

export const laterPolicyFields = z.strictObject({
  minimum: z.int().min(1).max(256),
  grace: durationField,
  staleWeight: z.number().positive().max(1),
  topK: z.number().positive().max(1).nullable(),
  topKDecay: z.number().min(0).max(1),
  outerLr: z.number().positive(),
  outerMomentum: z.number().min(0).lt(1),
  outerWarmup: countField,
  buffers: policyFields.shape.exclude,
})

export const metricsField = z
  .record(z.string().regex(/^[\p{L}\p{N}][\p{L}\p{N}_./@ -]{0,63}$/u), z.number())
  .refine((metrics) => Object.keys(metrics).length <= MAX_METRICS)

const contributionFacts = z.object({ metrics: metricsField.optional(), lossy: z.literal(true).optional() })

export type ContributionFacts = z.infer<typeof contributionFacts>

/** They are only shown, so those that cannot be understood count as none. */
export function factsOf({ ext }: ContributionRecord): ContributionFacts {
  const { metrics, lossy } = matchSchema(contributionFacts, ext).data ?? {}
  return { ...(metrics && { metrics }), ...(lossy && { lossy }) }
}

const mergeFacts = z.strictObject({
  /** From 1, since weights were last published. */
  number: z.int().positive(),
  /** In the order of `merge.contributors`. */
  contributors: z.array(contributionFacts.extend({ staleness: countField.max(MAX_STALENESS) })),
  staleWeight: laterPolicyFields.shape.staleWeight,
  /** Whether it rounds as the first release does, and leaves the remainders as they are. */
  roundsToNearest: z.boolean(),
  outer: z
    .strictObject({
      lr: laterPolicyFields.shape.outerLr,
      momentum: laterPolicyFields.shape.outerMomentum,
      buffers: laterPolicyFields.shape.buffers,
    })
    .nullable(),
  /** The merge whose state it began with. */
  from: z.strictObject({ seq: z.int().positive(), hash: hashField }).nullable(),
  /** The momentum and remainders that it left, if any. */
  state: z.strictObject({ hash: hashField, pieces: weightsField }).nullable(),
})

export type MergeFacts = z.infer<typeof mergeFacts>

/** Nothing for any other version, for a merge by the first release, and for facts that cannot be understood. */
export function mergeFactsOf({ merge, ext }: VersionRecord): MergeFacts | undefined {
  const facts = merge && ext.round ? matchSchema(mergeFacts, ext.round).data : undefined
  return facts?.contributors.length === merge?.contributors.length ? facts : undefined
}

/** For computing the merge again, which facts that cannot be understood rule out. */
export function requireMergeFacts(version: VersionRecord): MergeFacts | undefined {
  const facts = mergeFactsOf(version)
  if (facts || version.ext.round === undefined) return facts
  const message = `This release does not know the rule by which ${nameOf(version)} was merged. Upgrade weightsync.`
  throw new WeightSyncError('unsupported_version', message)
}

/** Whether it only published its parent's weights again. */
export const keepsWeights = ({ kind, delta }: VersionRecord): boolean => kind !== 'merge' && delta?.changed === 0
