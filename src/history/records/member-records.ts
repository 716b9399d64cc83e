// The records that say who is in a mesh, and what each member tells the others.
import { z } from 'zod'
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
export const MAX_MEMBERS = 2048
export const MAX_ADDRESSES = 16
export const MAX_LOST = 128
export const MAX_OTHER_RUNS = 8

export const channelField = z.string().regex(/^\w[\w.-]{0,63}$/)
/** It must fit a list of names with commas or spaces, and not look like a count. */
export const nodeNameField = z.string().regex(/^(?!\d+$)[^\p{C}\p{Z},]{1,64}$/u)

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

/** What stays good of a former writer's work. */
const retirementField = z.strictObject({
  /** Its cut-offs: the best head of each model when it lost the role. */
  heads: z.array(versionRefField.extend({ model: nameField })),
  /** The owner may not have known of every model. One that `heads` lacks is left as its followers have it. */
  open: z.boolean(),
  /** The ids of its snapshots that joiners may still use, and of its channels, deletions and policies that stand. */
  records: z.array(hashField),
})

/** The owner's word on one peer or ticket. */
const standingField = z.strictObject({
  /** A peer id, or a ticket's id. */
  subject: z.union([peerField, hashField]),
  role: z.enum([...ROLES, 'revoked']),
  /** One for each decision that led here. */
  tags: z.array(z.string()),
  retirement: retirementField.nullable(),
})

/** By the owner. */
export const rosterSchema = z.strictObject({
  ...envelope('roster'),
  counter: countField,
  standings: sortedList(standingField, ({ subject }) => subject),
})

const runField = z.string().max(16)

/** They tell a second node with the same key from this one's past. */
const runFields = {
  /** A random name for this run of the node. */
  run: runField,
  /** The other runs with its key that it has heard of. */
  seen: z.array(runField).max(MAX_OTHER_RUNS),
  /** One of those has heard of this one, so both are alive. */
  twin: z.boolean(),
}

/** By a member: why it is one, and where to reach it. */
export const cardSchema = z.strictObject({
  ...envelope('card'),
  ...runFields,
  counter: countField,
  credential: credentialSchema.nullable(),
  addresses: z.array(z.string().max(512)).max(MAX_ADDRESSES),
  /** Whether it is not expected back once it stops, as when its key is lost then. */
  ephemeral: z.boolean(),
  /** It was started as ephemeral, and so asks to be forgotten soon. */
  brief: z.literal(true).optional(),
  /** The models that it follows; `null` for all. */
  models: z.array(nameField).max(MAX_MODELS).nullable(),
  name: nodeNameField.nullable(),
  /** What it serves in place of the heads. */
  channel: channelField.nullable(),
})

/** By a writer: these members are forgotten, unless they have a card with a greater counter. */
export const dismissalSchema = z.strictObject({
  ...envelope('dismissal'),
  counter: countField,
  credential: credentialSchema.nullable(),
  cards: z.array(z.tuple([peerField, countField])).max(MAX_MEMBERS),
})

const problemField = z.strictObject({ code: z.string().max(64), message: z.string().max(2000), time: timeField })

export const positionSchema = z.strictObject({
  model: nameField,
  /** The stored head, which it can supply. */
  head: versionRefField.nullable(),
  /** The head's `after`, by which others can tell that it has been deleted. */
  after: countField,
  /** What it and its attached clients hold live, and the bytes fetched for it. */
  applied: versionRefField.nullable(),
  bytes: countField,
  /** Whether `hold` keeps it where it is. */
  held: z.boolean(),
  /** The counter of the last promotion that it has carried out, or 0. */
  promotion: countField,
  /** The `seq` of its newest snapshot that a writer signed. */
  snapshot: countField,
  /** Why it has not applied a newer version. */
  problem: problemField.nullable(),
})

/** By a member, at intervals, and when it has something that concerns all. */
export const reportSchema = z.strictObject({
  ...envelope('report'),
  ...runFields,
  counter: countField,
  /** Milliseconds until the next one at the latest; 0 when it is stopping. */
  next: countField.max(3_600_000),
  positions: z.array(positionSchema).max(MAX_MODELS),
  /** Neighbours whose link broke, with the counter of the last report that each had made. */
  lost: z.array(z.strictObject({ peer: peerField, counter: countField })).max(MAX_LOST),
  /** Members that it has lately found to run an older release. */
  outdated: z.array(peerField).max(MAX_LOST),
})

/** By a member, for the one that has asked. */
export const answerSchema = z.strictObject({
  ...envelope('answer'),
  question: z.string().max(16),
  counter: countField,
  /** The counter of its card. */
  card: countField,
  positions: z.array(positionSchema).max(MAX_MODELS),
})

export type AnswerRecord = z.infer<typeof answerSchema>
export type GrantRecord = z.infer<typeof grantSchema>
export type AdmissionRecord = z.infer<typeof admissionSchema>
export type Credential = z.infer<typeof credentialSchema>
export type RosterRecord = z.infer<typeof rosterSchema>
export type Standing = z.infer<typeof standingField>
export type Retirement = z.infer<typeof retirementField>
export type CardRecord = z.infer<typeof cardSchema>
export type DismissalRecord = z.infer<typeof dismissalSchema>
export type Position = z.infer<typeof positionSchema>
export type ReportRecord = z.infer<typeof reportSchema>
