// Compression of snapshot pieces for slow links. docs/codecs.md defines the format.
import { WeightSyncError } from '../../errors.js'
import { getKernel } from '../kernel/kernel.js'
import { own } from '../memory/buffers.js'

const BYTE_PLANES = 1
const SEGMENT_BYTES = 256 * 1024
/** Four stored planes, each with its mode byte. */
const MAX_CODED_SEGMENT_BYTES = SEGMENT_BYTES + 4
const MAX_PIECE_BYTES = 4 * 1024 * 1024

/** Where a piece is put together, since its length is known only at the end. */
let scratch = Buffer.alloc(0)

/** The result has memory of its own. There is none if it would save less than 5%. */
export function compressPiece(piece: Uint8Array): Uint8Array | undefined {
  if (piece.length === 0 || piece.length > MAX_PIECE_BYTES) return undefined
  if (scratch.length < piece.length) scratch = Buffer.alloc(piece.length)
  const kernel = getKernel()
  let end = scratch.writeUInt8(BYTE_PLANES)
  for (let offset = 0; offset < piece.length; offset += SEGMENT_BYTES) {
    const segment = piece.subarray(offset, offset + SEGMENT_BYTES)
    kernel.load(kernel.at.BASE, segment)
    const length = kernel.run.encodeSegment(segment.length)
    if (end + 4 + length > piece.length * 0.95) return undefined
    end = scratch.writeUInt32LE(length, end)
    scratch.set(kernel.view(kernel.at.CODED, length), end)
    end += length
  }
  return own(new Uint8Array(scratch.subarray(0, end)))
}

function malformed(cause: string): WeightSyncError {
  return new WeightSyncError('malformed', `A compressed piece ${cause}. Fetch it again, uncompressed.`)
}

/** `size` is the length of the piece before compression. The result has memory of its own. */
export function decompressPiece(bytes: Uint8Array, size: number): Uint8Array {
  if (!Number.isInteger(size) || size < 0 || size > MAX_PIECE_BYTES) {
    throw malformed(`claims ${size} bytes, but the limit is ${MAX_PIECE_BYTES}`)
  }
  if (bytes[0] !== BYTE_PLANES) throw malformed('does not start with a known codec')
  const kernel = getKernel()
  const view = new DataView(bytes.buffer, bytes.byteOffset, bytes.length)
  const piece = own(new Uint8Array(size))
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
    piece.set(kernel.view(kernel.at.BASE, segmentBytes), offset)
  }
  if (from !== bytes.length) throw malformed('has bytes after its end')
  return piece
}
