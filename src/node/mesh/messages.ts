// The JSON of each message and of its reply. Unknown keys are ignored here, though never inside a record.
import { z } from 'zod'
import type { MessageName } from '../../framing/frames.js'
import { cardSchema, positionSchema, reportSchema, rosterSchema } from '../../history/records/member-records.js'
import {
  contributionSchema,
  contributorField,
  pieceField,
  receiptSchema,
  snapshotSchema,
  versionSchema,
} from '../../history/records/model-records.js'
import {
  countField,
  hashField,
  nameField,
  peerField,
  timeField,
  versionRefField,
} from '../../history/records/record.js'

export const MAX_HOPS = 48
export const MAX_KEYS = 256
export const MAX_VERSIONS = 256
/** All that a stranger may send. A longer message counts against the memory budget. */
export const SMALL_MESSAGE_BYTES = 64 * 1024

const nothing = z.object({})
const greeting = z.object({
  /** The version of the messages. Format 1 did not say. */
  format: countField.optional(),
  card: cardSchema.nullable(),
  roster: rosterSchema.nullable(),
  degree: countField,
})
/** Milliseconds since the author was last heard of. */
const age = z.number().nonnegative()
const changed = z.array(z.tuple([z.string(), countField]))
const questionId = z.string().max(16)

export const MESSAGES = {
  hello: { request: greeting, reply: greeting },
  bye: { request: z.object({ stopping: z.boolean(), report: reportSchema.optional() }), reply: nothing },
  sync: {
    request: z.object({ since: countField }),
    reply: z.object({ cursor: countField, degree: countField, changed }),
  },
  news: { request: z.object({ changed }), reply: nothing },
  notices: {
    request: z.object({ keys: z.array(z.string()).max(MAX_KEYS) }),
    reply: z.object({ notices: z.array(z.object({ record: z.unknown(), age })) }),
  },
  head: {
    request: z.object({
      counter: countField,
      position: positionSchema,
      /** Whether the sender has no other neighbour. */
      isLeaf: z.boolean().optional(),
      version: versionSchema.optional(),
      /** The pieces that follow the JSON. */
      pieces: z.array(pieceField).optional(),
    }),
    reply: nothing,
  },
  versions: {
    request: z.object({ model: nameField, from: versionRefField, count: z.int().min(1).max(MAX_VERSIONS) }),
    reply: z.object({ versions: z.array(versionSchema).max(MAX_VERSIONS) }),
  },
  snapshots: {
    request: z.object({ model: nameField, upTo: countField.optional() }),
    reply: z.object({ snapshots: z.array(snapshotSchema).max(8) }),
  },
  holds: {
    request: z.object({ model: nameField, hashes: z.array(hashField).max(MAX_KEYS) }),
    reply: z.object({ held: z.string(), fetching: z.boolean() }),
  },
  piece: {
    request: z.object({ hash: hashField, patient: z.boolean(), compress: z.boolean() }),
    reply: z.object({ answer: z.enum(['raw', 'compressed', 'gone', 'elsewhere', 'busy']) }),
  },
  offer: {
    request: z.object({ contribution: contributionSchema, attempt: countField }),
    reply: z.object({ receipt: receiptSchema.nullable() }),
  },
  receipt: { request: z.object({ receipt: receiptSchema }), reply: nothing },
  round: {
    request: z.object({ model: nameField }),
    reply: z.object({
      base: versionRefField.nullable(),
      quorum: countField,
      contributions: z.array(contributorField),
      missing: z.array(peerField),
      refused: z.array(z.object({ learner: peerField, code: z.string().max(64), message: z.string().max(4000) })),
      closesAt: timeField.nullable(),
    }),
  },
  preview: {
    request: z.object({
      model: nameField,
      /** Its author's head. */
      parent: hashField.nullable(),
      /** What a delta shares with its parent, and a whole copy has to tell. */
      whole: z.object({ layout: pieceField, modelBytes: countField }).nullable(),
      /** Tells its author's previews apart. */
      preview: countField,
      /** How many of its pieces come before these. */
      from: countField,
      pieces: z.array(pieceField).max(MAX_KEYS),
      abandoned: z.boolean(),
    }),
    reply: z.object({ wanted: z.boolean() }),
  },
  ask: {
    request: z.object({ id: questionId, asker: peerField, model: nameField.nullable() }),
    reply: z.object({ isBelow: z.boolean() }),
  },
  /** The records follow the JSON, one to a line, deflated. */
  answers: { request: z.object({ id: questionId, state: z.enum(['open', 'whole', 'broken']) }), reply: nothing },
  /** The inner request follows the JSON, and the reply is the inner reply. */
  forward: {
    request: z.object({
      from: peerField.optional(),
      to: peerField,
      hops: z.int().min(1).max(MAX_HOPS),
      type: countField,
    }),
    reply: nothing,
  },
} satisfies Record<MessageName, { request: z.ZodType; reply: z.ZodType }>

export type Request<N extends MessageName> = z.infer<(typeof MESSAGES)[N]['request']>
export type Answer<N extends MessageName> = z.infer<(typeof MESSAGES)[N]['reply']>

/** Those that mean the same whoever sent them, and so may pass through other members. */
export const FORWARDED: readonly MessageName[] = [
  'versions',
  'snapshots',
  'holds',
  'piece',
  'offer',
  'receipt',
  'round',
]
