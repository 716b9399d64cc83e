// The records that say who is in a mesh, and what each member tells the others.
import { z } from 'zod'
import { MERGE_STRATEGIES } from '../../weights/merge/merge.js'
import {
  countField,
  envelope,
  hashField,
  nameField,
  peerField,
  sortedList,
  timeField,
  versionRefField,
} from './record.js'

export const ROLES = ['reader', 'learner', 'writer'] as const
export const roleField = z.enum(ROLES)
export type Role = (typeof ROLES)[number]

export const MAX_MODELS = 1024
export const MAX_ADDRESSES = 16
export const MAX_LOST = 128
export const MAX_STALENESS = 64

/** By the owner: whoever holds `key` may admit peers in this role until `expires`. Its id is the ticket's id. */
export const grantSchema = z.strictObject({
  ...envelope('grant'),
  key: peerField,
  role: roleField,
  expires: timeField.nullable(),
})

/** By a ticket's key: `peer` joined with it. */
export const admissionSchema = z.strictObject({ ...envelope('admission'), peer: peerField, time: timeField })

export const credentialSchema = z.strictObject({ grant: grantSchema, admission: admissionSchema })

/** A peer id, or a ticket's id. */
const subjectField = z.union([peerField, hashField])

/** By the owner. */
export const rosterSchema = z.strictObject({
  ...envelope('roster'),
  counter: countField,
  allowed: sortedList(z.strictObject({ peer: peerField, role: roleField }), ({ peer }) => peer),
  revoked: sortedList(subjectField, (subject) => subject),
  /** Former writers, with the owner's head of each model when they lost the role. */
  retired: sortedList(
    z.strictObject({
      subject: subjectField,
      heads: sortedList(versionRefField.extend({ model: nameField }), ({ model }) => model),
    }),
    ({ subject }) => subject,
  ),
})

/** By a member: why it is one, and where to reach it. */
export const cardSchema = z.strictObject({
  ...envelope('card'),
  counter: countField,
  credential: credentialSchema.nullable(),
  addresses: z.array(z.string().max(512)).max(MAX_ADDRESSES),
  /** Whether its key is lost when it stops. */
  ephemeral: z.boolean(),
  /** The models that it follows; `null` for all. */
  models: z.array(nameField).max(MAX_MODELS).nullable(),
})

const problemField = z.strictObject({ code: z.string().max(64), message: z.string().max(2000), time: timeField })

export const positionSchema = z.strictObject({
  model: nameField,
  /** The stored head, which it can supply. */
  head: versionRefField.nullable(),
  /** What it and its attached clients hold live, and the bytes fetched for it. */
  applied: versionRefField.nullable(),
  bytes: countField,
  /** The `seq` of its newest snapshot that a writer signed. */
  snapshot: countField,
  /** Why it has not applied a newer version. */
  problem: problemField.nullable(),
})

/** By a member, on every change and at intervals. */
export const reportSchema = z.strictObject({
  ...envelope('report'),
  counter: countField,
  /** Milliseconds until the next one at the latest; 0 when it is stopping. */
  next: countField.max(3_600_000),
  positions: z.array(positionSchema).max(MAX_MODELS),
  /** Neighbours whose link broke, with the counter of the last report that each had made. */
  lost: z.array(z.strictObject({ peer: peerField, counter: countField })).max(MAX_LOST),
})

/** Timers hold 2^31 ms, and a writer waits for the deadline and several takeovers. */
export const durationField = countField.max(14 * 86_400_000)

export const policyFields = z.strictObject({
  quorum: z.int().positive().nullable(),
  deadline: durationField.positive(),
  strategy: z.enum(MERGE_STRATEGIES),
  trim: z.number().min(0).lt(0.5),
  maxStaleness: countField.max(MAX_STALENESS),
  maxNorm: z.number().positive().nullable(),
  exclude: z.array(nameField).max(1024),
  writers: z.array(peerField).max(64),
  takeover: durationField,
})

/** By a writer. */
export const policySchema = z.strictObject({
  ...envelope('policy'),
  counter: countField,
  model: nameField,
  policy: policyFields,
  credential: credentialSchema.nullable(),
})

export type GrantRecord = z.infer<typeof grantSchema>
export type AdmissionRecord = z.infer<typeof admissionSchema>
export type Credential = z.infer<typeof credentialSchema>
export type RosterRecord = z.infer<typeof rosterSchema>
export type CardRecord = z.infer<typeof cardSchema>
export type Position = z.infer<typeof positionSchema>
export type ReportRecord = z.infer<typeof reportSchema>
export type PolicyRecord = z.infer<typeof policySchema>
