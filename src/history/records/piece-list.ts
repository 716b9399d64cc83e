// A piece that lists other pieces, so that a record need not.
import { WeightSyncError } from '../../errors.js'
import { MAX_PIECE_BYTES, type PieceRef, sizeOf } from './model-records.js'

const HASH_BYTES = 32
const LISTING_BYTES = HASH_BYTES + 4
export const MAX_LISTED_PIECES = Math.floor(MAX_PIECE_BYTES / LISTING_BYTES)

/** All the pieces of a larger model are large, and its records name lists of them. */
export const LARGE_MODEL_BYTES = 2 ** 37

/** When a record names lists in place of pieces. All members must agree, or their snapshots would differ. */
export interface Listing {
  aboveModelBytes: number
  abovePieces: number
  piecesInList: number
}

export const LISTING: Listing = { aboveModelBytes: LARGE_MODEL_BYTES, abovePieces: 256, piecesInList: 16_384 }

export const isList = ({ lists }: PieceRef): boolean => lists !== undefined

/** A list as the mere piece that it is. */
export const bare = ({ hash, size }: PieceRef): PieceRef => ({ hash, size })

export function encodePieceList(pieces: readonly PieceRef[]): Uint8Array {
  const bytes = Buffer.alloc(pieces.length * LISTING_BYTES)
  for (const [index, { hash, size }] of pieces.entries()) {
    bytes.write(hash, index * LISTING_BYTES, 'hex')
    bytes.writeUInt32BE(size, index * LISTING_BYTES + HASH_BYTES)
  }
  return bytes
}

/** `total` is the size of the listed pieces, as the record gives it. */
export function decodePieceList(list: Uint8Array, total: number | undefined): PieceRef[] {
  const bytes = Buffer.from(list.buffer, list.byteOffset, list.length)
  const pieces: PieceRef[] = []
  for (let at = 0; at + LISTING_BYTES <= bytes.length; at += LISTING_BYTES)
    pieces.push({ hash: bytes.toString('hex', at, at + HASH_BYTES), size: bytes.readUInt32BE(at + HASH_BYTES) })
  const isSound = bytes.length % LISTING_BYTES === 0 && pieces.every(({ size }) => size <= MAX_PIECE_BYTES)
  if (isSound && sizeOf(pieces) === total) return pieces
  throw new WeightSyncError('malformed', 'A list of pieces disagrees with the record that names it.')
}
