// What all signed records share: canonical bytes, ids, signing, and a reader that fails closed.
import { hash } from 'node:crypto'
import type { PrivateKey } from '@libp2p/interface'
import { peerIdFromPrivateKey } from '@libp2p/peer-id'
import canonicalize from 'canonicalize'
import { z } from 'zod'
import { printable, WeightSyncError } from '../../errors.js'
import { matchSchema } from '../../match-schema.js'
import { signerOf, verifierOf } from './keys.js'
import { isName } from './names.js'

/** Of the records that this release signs, and of its messages. */
export const RECORD_FORMAT = 2
/** More than any record has. */
const MOST_FIELDS = 64

export const hashField = z.string().regex(/^[0-9a-f]{64}$/)
export const peerField = z.string().regex(/^[1-9A-HJ-NP-Za-km-z]{40,64}$/)
export const nameField = z.string().refine(isName, 'must be a name')
export const countField = z.int().nonnegative()
/** Milliseconds since 1970, within what a `Date` holds. */
export const timeField = countField.max(8.64e15)
export const versionRefField = z.strictObject({ seq: z.int().positive(), id: hashField })

/** A list in strictly ascending order of its keys, so that it has one spelling and no repeats. */
export function sortedList<T extends z.ZodType>(item: T, key: (item: z.infer<T>) => string) {
  return z
    .array(item)
    .refine(
      (items) => items.every((next, i) => i === 0 || key(items[i - 1]) < key(next)),
      'must be sorted, without repeats',
    )
}

export function sortBy<T>(items: Iterable<T>, key: (item: T) => string): T[] {
  return [...items].sort((a, b) => (key(a) < key(b) ? -1 : key(a) > key(b) ? 1 : 0))
}

export interface Envelope {
  type: string
  format: number
  mesh: string
  author: string
  signature: string
  /** Only a record of an earlier format has it, and gives itself as it was signed. So a record is never copied. */
  toJSON?: () => object
}

export function envelope<T extends string>(type: T) {
  return {
    type: z.literal(type),
    format: z.literal([1, RECORD_FORMAT]),
    mesh: peerField,
    author: peerField,
    signature: z
      .string()
      .max(128)
      .refine((text) => Buffer.from(text, 'base64url').toString('base64url') === text, 'must be base64url'),
  }
}

export type Body<R extends Envelope> = Omit<R, Exclude<keyof Envelope, 'type'>>

export function sha256(bytes: Uint8Array | string): string {
  return hash('sha256', bytes)
}

/** RFC 8785. */
export function canonicalBytes(value: unknown): Buffer {
  try {
    return Buffer.from(canonicalize(value) as string)
  } catch (cause) {
    throw new WeightSyncError('bad_record', `A record has no canonical form: ${(cause as Error).message}.`, { cause })
  }
}

const ids = new WeakMap<object, string>()
const signedBytes = (record: Partial<Envelope>): Buffer =>
  canonicalBytes({ ...(record.toJSON?.() ?? record), signature: undefined })

/** The SHA-256 of the bytes that are signed. Records are never changed once made. */
export function idOf(record: Envelope): string {
  const id = ids.get(record) ?? sha256(signedBytes(record))
  ids.set(record, id)
  return id
}

const lengths = new WeakMap<object, number>()

/** The length of its JSON, which budgets ask for several times on a version's way. */
export function jsonBytesOf(record: Envelope): number {
  const length = lengths.get(record) ?? Buffer.byteLength(JSON.stringify(record))
  lengths.set(record, length)
  return length
}

export class Signer {
  readonly peer: string
  readonly mesh: string
  readonly #sign: ReturnType<typeof signerOf>

  constructor(key: PrivateKey, mesh: string) {
    this.peer = peerIdFromPrivateKey(key).toString()
    this.mesh = mesh
    this.#sign = signerOf(key)
  }

  async sign<R extends Envelope>(body: Body<R>): Promise<R> {
    const unsigned = { ...body, format: RECORD_FORMAT, mesh: this.mesh, author: this.peer }
    const bytes = signedBytes(unsigned)
    const record = { ...unsigned, signature: Buffer.from(await this.#sign(bytes)).toString('base64url') }
    ids.set(record, sha256(bytes))
    return record as unknown as R
  }
}

const validators = new WeakMap<z.ZodType, (value: unknown) => unknown>()

/** It stops at the first fault. After one, zod's public calls go on to collect them all, and a peer can send millions. */
function isValid(schema: z.ZodType, value: unknown): boolean {
  const validator = validators.get(schema) ?? z.core.compileFn(schema, { assertOnly: true })
  validators.set(schema, validator)
  return validator(value) !== z.core.INVALID
}

/** A copy in which long lists end early, so that naming a fault costs little. */
function startOf(value: unknown, budget = { items: 20_000 }): unknown {
  if (typeof value !== 'object' || value === null) return value
  const keys = Array.isArray(value) ? value.keys() : Object.keys(value)
  const copy = (Array.isArray(value) ? [] : {}) as Record<string, unknown>
  let count = 0
  for (const key of keys) {
    if (--budget.items < 0 && ++count > (Array.isArray(value) ? 0 : MOST_FIELDS)) break
    copy[key] = startOf((value as Record<string, unknown>)[key], budget)
  }
  return copy
}

/** Checks a record's form, but not its signature. Returns the value itself, since that is what was signed. */
export function checkForm<T>(schema: z.ZodType<T>, value: unknown, what: string): T {
  const format = (value as Partial<Envelope> | null)?.format
  if (typeof format === 'number' && format !== 1 && format !== RECORD_FORMAT) {
    throw new WeightSyncError(
      'unsupported_version',
      `${what} has format ${format}, and this release reads format ${RECORD_FORMAT}. Upgrade weightsync.`,
    )
  }
  if (isValid(schema, value)) return value as T
  const { issue } = matchSchema(schema, startOf(value))
  const fault = issue
    ? `${issue.path.join('.') || 'its top level'}: ${issue.message}`.slice(0, 300)
    : 'a late item of a long list'
  throw new WeightSyncError('bad_record', `${what} is not well formed, at ${printable(fault)}.`)
}

export async function checkSignature(record: Envelope, mesh: string): Promise<void> {
  if (record.mesh !== mesh) {
    throw new WeightSyncError('wrong_mesh', `A ${record.type} record is of mesh ${record.mesh}, not of mesh ${mesh}.`)
  }
  const bytes = signedBytes(record)
  ids.set(record, sha256(bytes))
  try {
    if (await verifierOf(record.author)(bytes, Buffer.from(record.signature, 'base64url'))) return
  } catch {
    // A peer id or signature that cannot be decoded is as false as one that does not match.
  }
  throw new WeightSyncError(
    'bad_signature',
    `A ${record.type} record's signature is not that of its author, ${record.author}.`,
  )
}
