// What writers decide about a model beside its versions: where a channel points, that the model is deleted, and how
// its rounds are merged. Each of these rules replaces the one before it that has the same key.
import { z } from 'zod'
import { MERGE_STRATEGIES } from '../../weights/merge/merge.js'
import { channelField, credentialSchema } from './member-records.js'
import { countField, envelope, nameField, peerField, timeField, versionRefField } from './record.js'

export const MAX_RULES = 1024
export const MAX_STALENESS = 64
export const REMEMBERED_PROMOTIONS = 32

const ruleFields = { counter: countField, model: nameField, credential: credentialSchema.nullable() }

export const channelSchema = z.strictObject({
  ...envelope('channel'),
  ...ruleFields,
  channel: channelField,
  /** The counter of the deletion that it came after, or 0. */
  after: countField,
  /** Newest first. The first is the author's own, and the rest are on its word. A `null` version clears the channel. */
  promotions: z
    .array(z.strictObject({ version: versionRefField.nullable(), by: peerField, time: timeField }))
    .min(1)
    .max(REMEMBERED_PROMOTIONS),
})

export const deletionSchema = z.strictObject({
  ...envelope('deletion'),
  ...ruleFields,
  /** A version that is published afterwards follows this one. */
  last: versionRefField,
  time: timeField,
})

/** Timers hold 2^31 ms, and a writer waits for the deadline and several takeovers. */
const durationField = countField.max(14 * 86_400_000)
const patternsField = z.array(nameField).max(1024)

export const policyFields = z.strictObject({
  quorum: z.int().positive().nullable(),
  deadline: durationField.positive(),
  strategy: z.enum(MERGE_STRATEGIES),
  trim: z.number().min(0).lt(0.5),
  maxStaleness: countField.max(MAX_STALENESS),
  maxNorm: z.number().positive().nullable(),
  exclude: patternsField,
  writers: z.array(peerField).max(64),
  takeover: durationField,
  minimum: z.int().min(1).max(256),
  grace: durationField,
  staleWeight: z.number().positive().max(1),
  topK: z.number().positive().max(1).nullable(),
  topKDecay: z.number().min(0).max(1),
  outerLr: z.number().positive(),
  outerMomentum: z.number().min(0).lt(1),
  outerWarmup: countField,
  buffers: patternsField,
})

export const policySchema = z.strictObject({ ...envelope('policy'), ...ruleFields, policy: policyFields })

export type ChannelRecord = z.infer<typeof channelSchema>
export type DeletionRecord = z.infer<typeof deletionSchema>
export type PolicyRecord = z.infer<typeof policySchema>
export type Rule = ChannelRecord | DeletionRecord | PolicyRecord

export const isRule = (record: { type: string }): record is Rule =>
  ['channel', 'deletion', 'policy'].includes(record.type)

export function keyOfRule({ type, model, channel = '' }: Pick<Rule, 'type' | 'model'> & { channel?: string }): string {
  return `${type}/${channel}/${model}`
}

/** There may be so many policies and channels, but for those of a model that has been deleted since. */
export function hasRoomFor(
  rule: Parameters<typeof keyOfRule>[0],
  rules: ReadonlyMap<string, Rule>,
  most: number,
): boolean {
  if (rule.type === 'deletion' || rules.size < most || rules.has(keyOfRule(rule))) return true
  return [...rules.values()].filter((each) => each.type !== 'deletion' && !isBeforeDeletion(each, rules)).length < most
}

function isBeforeDeletion(rule: Rule, rules: ReadonlyMap<string, Rule>): boolean {
  const deletion = rules.get(keyOfRule({ type: 'deletion', model: rule.model }))
  return (rule.type === 'channel' ? rule.after : rule.counter) < (deletion?.counter ?? 0)
}

/**
 * The deletions before the last `MAX_RULES`, with the channels and policies that came before them. A policy holds
 * again once its model is published again, so those that have the model keep it, and hand it on.
 */
export function spentRules(rules: ReadonlyMap<string, Rule>, hasModel: (model: string) => boolean): Rule[] {
  const deletions = [...rules.values()].filter(({ type }) => type === 'deletion')
  const spent = deletions.sort((a, b) => b.counter - a.counter || (a.model < b.model ? -1 : 1)).slice(MAX_RULES)
  const goesToo = (rule: Rule): boolean =>
    isBeforeDeletion(rule, rules) && !(rule.type === 'policy' && hasModel(rule.model))
  return spent.flatMap((old) => [
    old,
    ...[...rules.values()].filter((rule) => rule.model === old.model && goesToo(rule)),
  ])
}
