// What writers decide about a model beside its versions: where a channel points, and that the model is deleted.
//
// Each travels in the `ext` of a merge policy for a model that does not exist. The first release passes on no notice of
// a type that it does not know, but it stores and relays these, and drops them when their author loses the role.
import { z } from 'zod'
import { matchSchema } from '../../match-schema.js'
import type { PolicyRecord } from './member-records.js'
import type { VersionRecord } from './model-records.js'
import { countField, nameField, peerField, sha256, timeField, versionRefField } from './record.js'

export const REMEMBERED_PROMOTIONS = 32
export const channelField = z.string().regex(/^\w[\w.-]{0,63}$/)

/** In a report's `ext`: for each model, the counter of the last promotion that its author has carried out. */
export const promotionsSchema = z.array(z.tuple([nameField, countField]))

const promotionSchema = z.object({ version: versionRefField.nullable(), by: peerField, time: timeField })

const directiveSchema = z.discriminatedUnion('kind', [
  z.object({
    kind: z.literal('channel'),
    model: nameField,
    channel: channelField,
    /** The counter of the deletion that it came after, or 0. */
    after: countField,
    /** Newest first. The first is the author's own, and the rest are on its word. */
    promotions: z.array(promotionSchema).min(1).max(REMEMBERED_PROMOTIONS),
  }),
  z.object({
    kind: z.literal('deletion'),
    model: nameField,
    /** A version that is published afterwards follows this one. */
    last: versionRefField,
    time: timeField,
  }),
])

export type Directive = z.infer<typeof directiveSchema>
export type ChannelDirective = Extract<Directive, { kind: 'channel' }>
export type Deletion = Extract<Directive, { kind: 'deletion' }>

const UNUSED_POLICY: PolicyRecord['policy'] = {
  ...{ quorum: null, deadline: 1, strategy: 'fedavg', trim: 0, maxStaleness: 0, maxNorm: null },
  ...{ exclude: [], writers: [], takeover: 0 },
}

/** A later directive replaces an earlier one that has the same. */
export function carrierName(directive: Directive): string {
  const about = [directive.kind, directive.model, directive.kind === 'channel' ? directive.channel : null]
  return `weightsync:${sha256(JSON.stringify(about))}`
}

export function carrierOf(directive: Directive): Pick<PolicyRecord, 'model' | 'policy' | 'ext'> {
  return { model: carrierName(directive), policy: UNUSED_POLICY, ext: { directive } }
}

export function directiveIn({ model, ext }: PolicyRecord): Directive | undefined {
  const { data } = matchSchema(directiveSchema, ext.directive)
  return data && carrierName(data) === model ? data : undefined
}

/** The counter of the deletion that a version was published after, or 0. */
export const deletionBefore = ({ ext }: VersionRecord): number => (typeof ext.after === 'number' ? ext.after : 0)
