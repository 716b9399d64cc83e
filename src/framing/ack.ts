import { z } from 'zod'
import { type ErrorCode, isErrorCode, printable, WeightSyncError } from '../errors.js'
import { matchSchema } from '../match-schema.js'

const MAX_ACK_BYTES = 1024 * 1024

/** The reply to a frame, and a follower's report on a version. The first seven fields are those of SPFC 1's users. */
export interface Ack {
  type: 'weight_sync_ack'
  /** The payload's length. */
  bytes_received: number
  /** Whether the frame was of type 0x07 and its payload began with `SPFC`. */
  valid_format: boolean
  /** Whether the live model now holds it. */
  applied: boolean
  /** The cause, whenever `applied` is false. */
  error: string | null
  /** The peer id of the frame's sender. */
  from: string
  /** `accepted` is a failure too: the format was recognised, but nothing was applied. */
  status: 'applied' | 'accepted' | 'rejected'
  code: ErrorCode | 'applied'
  /** Whether the same frame may be applied if it is sent again later. */
  retryable: boolean
  version: { model: string; seq: number; id: string } | null
}

/** The ack says `applied` exactly when there is no `error`. */
export function makeAck(facts: {
  from: string
  bytesReceived: number
  validFormat: boolean
  error?: { code: ErrorCode; message: string }
  version?: Ack['version']
}): Ack {
  const { from, bytesReceived, validFormat, error, version } = facts
  const failure = validFormat ? 'accepted' : 'rejected'
  return {
    type: 'weight_sync_ack',
    bytes_received: bytesReceived,
    valid_format: validFormat,
    applied: !error,
    error: error ? error.message || error.code : null,
    from,
    status: error ? failure : 'applied',
    code: error?.code ?? 'applied',
    retryable: error ? new WeightSyncError(error.code, '').retryable : false,
    version: version ? { model: version.model, seq: version.seq, id: version.id } : null,
  }
}

export function encodeAck(ack: Ack): Uint8Array {
  return new TextEncoder().encode(JSON.stringify(ack))
}

const text = z.string().transform(printable)

const wireAck = z
  .object({
    type: z.literal('weight_sync_ack'),
    bytes_received: z.int().nonnegative(),
    valid_format: z.boolean(),
    applied: z.boolean(),
    error: text.nullable(),
    from: text,
    status: z.enum(['applied', 'accepted', 'rejected']),
    code: z.string().nullish(),
    retryable: z.boolean().nullish(),
    version: z.object({ model: z.string(), seq: z.int().nonnegative(), id: text }).nullish(),
  })
  .refine((ack) => ack.applied === (ack.status === 'applied'), { path: ['status'], error: 'it contradicts `applied`' })

function parseJson(bytes: Uint8Array): unknown {
  try {
    return JSON.parse(new TextDecoder('utf-8', { fatal: true }).decode(bytes))
  } catch (cause) {
    throw new WeightSyncError('malformed', 'The reply is not JSON, so it is no ack. Check what the peer runs.', {
      cause,
    })
  }
}

/**
 * Reads the payload of a reply frame. A failure whose code is absent or unknown gets `bad_magic` if the format was
 * not recognised, and `internal` otherwise. Control characters in `error` are escaped, so that it is safe to print.
 */
export function decodeAck(bytes: Uint8Array): Ack {
  if (bytes.length > MAX_ACK_BYTES) {
    throw new WeightSyncError('too_large', `The reply has ${bytes.length} bytes, and an ack at most ${MAX_ACK_BYTES}.`)
  }
  const parsed = matchSchema(wireAck, parseJson(bytes))
  if (parsed.issue) {
    const { path, message } = parsed.issue
    const where = path.length > 0 ? ` at ${path.join('.')}` : ''
    throw new WeightSyncError(
      'malformed',
      `The reply is not a valid ack${where} (${message}). Check what the peer runs.`,
    )
  }
  const { code, retryable, version, ...ack } = parsed.data
  if (ack.applied) return { ...ack, code: 'applied', retryable: false, version: version ?? null }
  const fallback = ack.valid_format ? 'internal' : 'bad_magic'
  const known = isErrorCode(code) ? code : fallback
  return {
    ...ack,
    error: ack.error || 'The peer did not apply the frame, and gave no reason.',
    code: known,
    retryable: retryable ?? new WeightSyncError(known, '').retryable,
    version: version ?? null,
  }
}
