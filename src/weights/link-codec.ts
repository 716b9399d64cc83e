import { deflateRawSync, inflateRawSync } from 'node:zlib'
import { WeightSyncError } from '../errors.js'

export function compressPiece(piece: Uint8Array): Uint8Array | undefined {
  const bytes = Buffer.concat([Uint8Array.of(1), deflateRawSync(piece, { strategy: 2 })])
  return bytes.length <= piece.length * 0.95 ? new Uint8Array(bytes) : undefined
}

export function decompressPiece(bytes: Uint8Array, size: number): Uint8Array {
  try {
    const piece = inflateRawSync(bytes.subarray(1), { maxOutputLength: size })
    if (bytes[0] === 1 && piece.length === size) return new Uint8Array(piece)
  } catch {}
  throw new WeightSyncError('malformed', 'A compressed piece is damaged. Fetch it again.')
}
