// Compression of snapshot pieces for slow links. docs/codecs.md defines the format.
import { WeightSyncError } from '../../errors.js'
import { getKernel } from '../kernel/kernel.js'
import { copyInto } from '../memory/buffers.js'

const BYTE_PLANES = 1
const SEGMENT_BYTES = 256 * 1024
/** Four stored planes, each with its mode byte. */
const MAX_CODED_SEGMENT_BYTES = SEGMENT_BYTES + 4
export const MAX_COMPRESSED_PIECE_BYTES = 4 * 1024 * 1024

/** The result lies at the start of `output`. There is none if it would save less than 5%. */
export function compressPiece(
  piece: Uint8Array,
  output: Uint8Array = new Uint8Array(piece.length),
): Uint8Array | undefined {
  if (piece.length === 0 || piece.length > MAX_COMPRESSED_PIECE_BYTES) return undefined
  const kernel = getKernel()
  const packed = Buffer.from(output.buffer, output.byteOffset, output.length)
  let end = packed.writeUInt8(BYTE_PLANES)
  for (let offset = 0; offset < piece.length; offset += SEGMENT_BYTES) {
    const segment = piece.subarray(offset, offset + SEGMENT_BYTES)
    kernel.load(kernel.at.BASE, segment)
    const length = kernel.run.encodeSegment(segment.length)
    if (end + 4 + length > piece.length * 0.95) return undefined
    end = packed.writeUInt32LE(length, end) + length
    copyInto(packed.subarray(end - length, end), kernel.view(kernel.at.CODED, length))
  }
  return output.subarray(0, end)
}

function malformed(cause: string): WeightSyncError {
  return new WeightSyncError('malformed', `A compressed piece ${cause}. Fetch it again, uncompressed.`)
}

/** `size` is the length of the piece before compression, and of `output`. */
export function decompressPiece(bytes: Uint8Array, size: number, output?: Uint8Array): Uint8Array {
  if (!Number.isInteger(size) || size < 0 || size > MAX_COMPRESSED_PIECE_BYTES) {
    throw malformed(`claims ${size} bytes, but the limit is ${MAX_COMPRESSED_PIECE_BYTES}`)
  }
  if (bytes[0] !== BYTE_PLANES) throw malformed('does not start with a known codec')
  const kernel = getKernel()
  const view = new DataView(bytes.buffer, bytes.byteOffset, bytes.length)
  const piece = output ?? new Uint8Array(size)
  let from = 1
  for (let offset = 0; offset < size; offset += SEGMENT_BYTES) {
    if (from + 4 > bytes.length) throw malformed('ends early')
    const length = view.getUint32(from, true)
    from += 4
    if (length > MAX_CODED_SEGMENT_BYTES || from + length > bytes.length) throw malformed('has an overlong segment')
    kernel.load(kernel.at.CODED, bytes.subarray(from, from + length))
    from += length
    const segmentBytes = Math.min(SEGMENT_BYTES, size - offset)
    if (!kernel.run.decodeSegment(length, segmentBytes)) throw malformed('has a damaged segment')
    copyInto(piece.subarray(offset, offset + segmentBytes), kernel.view(kernel.at.BASE, segmentBytes))
  }
  if (from !== bytes.length) throw malformed('has bytes after its end')
  return piece
}
