import { deflateRawSync, inflateRawSync } from 'node:zlib'
import { peerIdFromPrivateKey } from '@libp2p/peer-id'
import { z } from 'zod'
import { WeightSyncError } from '../../errors.js'
import { parseStrictJson } from '../../framing/strict-json.js'
import { readForm } from '../../history/format-1/records.js'
import { keyFromSeed } from '../../history/records/keys.js'
import {
  type AdmissionRecord,
  type Credential,
  type GrantRecord,
  grantSchema,
  type Role,
  type RosterRecord,
  rosterSchema,
} from '../../history/records/member-records.js'
import { idOf, RECORD_FORMAT, Signer } from '../../history/records/record.js'
import type { Env } from '../runtime/env.js'
import { checkPositive } from '../runtime/waiting.js'

/** It ends in its grant's format, so that an earlier release can say what is wrong. */
const PREFIX = `wst${RECORD_FORMAT}`
const MAX_TICKET_BYTES = 64 * 1024
const MAX_ROSTER_BYTES = 16 * 1024
const LATEST_DATE = 8.64e15

const ticketSchema = z.object({
  grant: grantSchema,
  seed: z.base64url().length(43),
  addresses: z.array(z.string()).max(64),
  roster: rosterSchema.optional(),
})

export type Ticket = z.infer<typeof ticketSchema>

export const looksLikeTicket = (text: string): boolean => /^wst\d/.test(text.trim())

/** It carries a roster that revokes, so that its holders keep those out even if no member that knew of it is left. */
export async function makeTicket(
  owner: Signer,
  env: Env,
  terms: { role: Role; expires: number | 'never'; addresses: string[]; roster?: RosterRecord | null },
): Promise<string> {
  const { role, expires: ms, addresses, roster } = terms
  if (ms !== 'never') checkPositive(ms, 'expires')
  const expires = ms === 'never' ? null : Math.min(LATEST_DATE, Math.ceil(env.date() + ms))
  const seed = env.randomBytes(32)
  const key = peerIdFromPrivateKey(keyFromSeed(seed)).toString()
  const grant = await owner.sign<GrantRecord>({ type: 'grant', key, role, expires })
  const ticket: Ticket = { grant, seed: seed.toString('base64url'), addresses }
  if (roster?.standings.some(({ role }) => role === 'revoked') && JSON.stringify(roster).length <= MAX_ROSTER_BYTES)
    ticket.roster = roster
  return PREFIX + deflateRawSync(JSON.stringify(ticket)).toString('base64url')
}

/** Takes a ticket as it comes out of a mail or a file: wrapped, or in quotes. No message repeats any of it. */
export function parseTicket(given: string): Ticket {
  const text = String(given).replace(/[\s"'\u200b]/g, '')
  const refuse = (fault: string): WeightSyncError =>
    new WeightSyncError(
      'bad_ticket',
      `The ticket ${fault}. Copy the whole line that \`weightsync invite\` prints on the owner's node.`,
    )
  if (text === '') throw refuse('is empty')
  if (!looksLikeTicket(text)) throw refuse(`does not start with ${PREFIX}`)
  if (Number(text[3]) > RECORD_FORMAT) throw refuse('is from a later release')
  try {
    const json = inflateRawSync(Buffer.from(text.slice(PREFIX.length), 'base64url'), {
      maxOutputLength: MAX_TICKET_BYTES,
    })
    return readForm(ticketSchema, parseStrictJson(json, 'A ticket'), 'A ticket')
  } catch {
    throw refuse('is cut short or damaged')
  }
}

export function describeTicket(text: string): { id: string; role: Role; expires: string | null; addresses: string[] } {
  const { grant, addresses } = parseTicket(text)
  return {
    id: idOf(grant),
    role: grant.role,
    expires: grant.expires === null ? null : new Date(grant.expires).toISOString(),
    addresses,
  }
}

/** Signs, with the ticket's key, that `peer` joins with it. The ticket is not needed after this. */
export async function redeem({ grant, seed }: Ticket, peer: string, time: number): Promise<Credential> {
  if (time > (grant.expires ?? Infinity)) {
    throw new WeightSyncError(
      'ticket_expired',
      `The ticket expired at ${new Date(grant.expires ?? 0).toISOString()}. Ask the owner for a new one (\`weightsync invite\`).`,
    )
  }
  const key = keyFromSeed(Buffer.from(seed, 'base64url'))
  return {
    grant,
    admission: await new Signer(key, grant.mesh).sign<AdmissionRecord>({ type: 'admission', peer, time }),
  }
}
