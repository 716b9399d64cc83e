import { quote, WeightSyncError } from '../errors.js'
import type { Layout } from '../weights/tensors/layout.js'

export const MAGIC = Uint8Array.of(0x53, 0x50, 0x46, 0x43)
/** The magic and the format's version. */
export const PREAMBLE_BYTES = 8
const MAX_MODEL_ID_BYTES = 65_535

/** What an SPFC payload says of itself. */
export interface SpfcHeader {
  model: string
  step: bigint | undefined
  metadata: Record<string, string>
  layout: Layout
}

/** The same, as a caller gives it. */
export interface SpfcLabels {
  model: string
  step?: number | bigint
  metadata?: Readonly<Record<string, string>>
}

/** Yields the ranges that it wants and is sent their bytes, so that one parser serves both memory and files. */
export type Parser<T> = Generator<{ position: number; length: number }, T, Uint8Array>

export function malformed(cause: string): WeightSyncError {
  return new WeightSyncError('malformed', `The SPFC data is malformed: ${cause}. Encode it again from its source.`)
}

/** Throws `truncated` unless `length` bytes are left at `position`. */
export function checkRoom(size: number, position: number, length: number, what: string): void {
  if (length <= size - position) return
  throw new WeightSyncError(
    'truncated',
    `The SPFC data is truncated: ${length} bytes are needed for ${what}, and ${size - position} are left. Send or copy all of it again.`,
  )
}

export function* readRange(size: number, position: number, length: number, what: string): Parser<Uint8Array> {
  checkRoom(size, position, length, what)
  return yield { position, length }
}

export function checkEnd(size: number, position: number): void {
  if (position < size) throw malformed(`it has ${size - position} trailing bytes`)
}

export function viewOf(bytes: Uint8Array): DataView {
  return new DataView(bytes.buffer, bytes.byteOffset, bytes.length)
}

const UTF8 = new TextDecoder('utf-8', { fatal: true, ignoreBOM: true })

export function decodeText(bytes: Uint8Array, what: string): string {
  try {
    return UTF8.decode(bytes)
  } catch {
    throw malformed(`${what} is not UTF-8`)
  }
}

export function encodeText(text: string, what: string, limit: number): Uint8Array {
  if (typeof text !== 'string' || /\p{Cs}/u.test(text)) {
    throw new WeightSyncError('bad_argument', `${what} must be a well-formed string.`)
  }
  if (Buffer.byteLength(text) > limit) {
    throw new WeightSyncError('too_large', `${what} is over the limit of ${limit} bytes. Shorten it.`)
  }
  return Buffer.from(text)
}

/** Its length as a u16, then its UTF-8: the same in both formats. */
export function encodeModelId(model: string): Uint8Array[] {
  const bytes = encodeText(model, 'The model id', MAX_MODEL_ID_BYTES)
  return [uint(2, bytes.length), bytes]
}

export function encodeStep(step: number | bigint): Uint8Array {
  const whole = Number.isSafeInteger(step) ? BigInt(step) : step
  if (typeof whole !== 'bigint' || whole !== BigInt.asUintN(64, whole)) {
    throw new WeightSyncError(
      'bad_argument',
      `${quote(String(step))} is not a step. Use a whole number from 0 to 2^64 - 1, as a bigint past 2^53.`,
    )
  }
  return uint(8, whole)
}

/** A big-endian unsigned integer. */
export function uint(bytes: 1 | 2 | 4 | 8, value: number | bigint): Uint8Array {
  const field = Buffer.allocUnsafe(bytes)
  if (bytes === 8) field.writeBigUInt64BE(BigInt(value))
  else field.writeUIntBE(Number(value), 0, bytes)
  return field
}
