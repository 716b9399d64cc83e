// What a whole version says of the version that it was started from, in `ext.base`.
import { z } from 'zod'
import { quote, WeightSyncError } from '../../errors.js'
import { checksumField, MAX_PIECE_BYTES, type PieceRef, pieceField, type VersionRecord } from './model-records.js'
import { countField, nameField, versionRefField } from './record.js'

export const BASE_SAMPLES = 16

const HASH_BYTES = 32
const LISTING_BYTES = HASH_BYTES + 4
export const MAX_LISTED_PIECES = Math.floor(MAX_PIECE_BYTES / LISTING_BYTES)

const baseSchema = z.object({
  model: nameField,
  version: versionRefField,
  checksum: checksumField,
  /** Of some of the base's blocks, by which a seed is recognised as the base. */
  samples: z.array(checksumField).length(BASE_SAMPLES),
  /** The piece that lists the pieces of the difference. */
  list: pieceField,
  /** The size of the difference, with its list. */
  bytes: countField,
})

export type Base = z.infer<typeof baseSchema>

/** One that cannot be understood counts as none, since the version is whole without it. */
export function baseNamedBy({ delta, ext }: VersionRecord): Base | undefined {
  return delta || !ext.base ? undefined : baseSchema.safeParse(ext.base).data
}

export function encodePieceList(pieces: readonly PieceRef[]): Uint8Array {
  const bytes = Buffer.alloc(pieces.length * LISTING_BYTES)
  for (const [index, { hash, size }] of pieces.entries()) {
    bytes.write(hash, index * LISTING_BYTES, 'hex')
    bytes.writeUInt32BE(size, index * LISTING_BYTES + HASH_BYTES)
  }
  return bytes
}

export function decodePieceList(list: Uint8Array, base: Pick<Base, 'bytes'>): PieceRef[] {
  const bytes = Buffer.from(list.buffer, list.byteOffset, list.length)
  const pieces: PieceRef[] = []
  let left = base.bytes - bytes.length
  for (let at = 0; at + LISTING_BYTES <= bytes.length; at += LISTING_BYTES) {
    const size = bytes.readUInt32BE(at + HASH_BYTES)
    pieces.push({ hash: bytes.toString('hex', at, at + HASH_BYTES), size })
    left -= size
  }
  if (left === 0 && bytes.length % LISTING_BYTES === 0 && pieces.every(({ size }) => size <= MAX_PIECE_BYTES))
    return pieces
  throw new WeightSyncError('malformed', "The list of a difference's pieces disagrees with the version's record.")
}

/** `MODEL` or `MODEL@VERSION`. Names may hold an @ themselves, so the longest one that `isHeld` wins. */
export function parseBase(text: string, isHeld: (model: string) => boolean): { model: string; version?: string } {
  for (let at = text.length; at > 0; at = text.lastIndexOf('@', at - 1)) {
    const [model, version] = [text.slice(0, at), text.slice(at + 1)]
    if (isHeld(model)) return at === text.length || version.toLowerCase() === 'head' ? { model } : { model, version }
  }
  throw new WeightSyncError(
    'not_found',
    `The base ${quote(text)} names no model that this node holds. Give MODEL or MODEL@VERSION of one that \`status\` lists, or wait for it to arrive.`,
  )
}
