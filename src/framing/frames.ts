import { WeightSyncError } from '../errors.js'
import { parseStrictJson } from './strict-json.js'

export const PROTOCOL = '/weightsync/1.0.0'

/** type u8 | length u32 BE */
export const FRAME_HEADER_BYTES = 5
export const MAX_PAYLOAD_BYTES = 2 ** 32 - 1

/** A push, and the ack that answers it or refuses any other frame. */
export const WEIGHT_SYNC = 0x07

/** The frames that members exchange. A reply has its request's type. */
export const MESSAGE_TYPES = {
  hello: 0x10,
  bye: 0x11,
  sync: 0x12,
  notices: 0x13,
  head: 0x14,
  versions: 0x15,
  snapshots: 0x16,
  holds: 0x17,
  piece: 0x18,
  offer: 0x19,
  receipt: 0x1a,
  round: 0x1b,
  forward: 0x1c,
  preview: 0x1d,
  news: 0x1e,
  ask: 0x1f,
  answers: 0x20,
} as const

export type MessageName = keyof typeof MESSAGE_TYPES

const NAMES = new Map<number, MessageName>(
  Object.entries(MESSAGE_TYPES).map(([name, type]) => [type, name as MessageName]),
)

export function messageName(type: number): MessageName | undefined {
  return NAMES.get(type)
}

export interface FrameHeader {
  type: number
  length: number
}

export function encodeFrameHeader({ type, length }: FrameHeader): Uint8Array {
  if (length > MAX_PAYLOAD_BYTES) {
    throw new WeightSyncError(
      'too_large',
      'A frame holds less than 4 GiB. Use `publish`, which sends any size in pieces.',
    )
  }
  const header = Buffer.alloc(FRAME_HEADER_BYTES, type)
  header.writeUInt32BE(length, 1)
  return header
}

export function decodeFrameHeader(bytes: Uint8Array): FrameHeader {
  return { type: bytes[0], length: new DataView(bytes.buffer, bytes.byteOffset).getUint32(1) }
}

/** A message is `JSON length u32 BE | JSON | bytes`. The parts are returned as they are, to spare a copy. */
export function encodeMessage(body: unknown, tail: readonly Uint8Array[] = []): Uint8Array[] {
  const json = JSON.stringify(body)
  const head = Buffer.allocUnsafe(4 + Buffer.byteLength(json))
  head.writeUInt32BE(head.write(json, 4))
  return [head, ...tail]
}

export function decodeMessage(payload: Uint8Array): { body: unknown; tail: Uint8Array } {
  const end = payload.length < 4 ? Infinity : 4 + new DataView(payload.buffer, payload.byteOffset).getUint32(0)
  if (end > payload.length) throw new WeightSyncError('truncated', 'A message ends within its JSON.')
  return { body: parseStrictJson(payload.subarray(4, end), 'A message'), tail: payload.subarray(end) }
}

export function lengthOf(parts: readonly Uint8Array[]): number {
  return parts.reduce((sum, part) => sum + part.length, 0)
}
