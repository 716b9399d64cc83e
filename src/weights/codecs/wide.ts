// One f32 for each element of a block, which may be several blocks' worth of bytes. docs/protocol.md has the format.
import { WeightSyncError } from '../../errors.js'
import { widenToF32 } from '../tensors/cast.js'
import { type DType, unitBytes } from '../tensors/dtypes.js'
import { BLOCK_BYTES } from '../tensors/layout.js'
import { bytesOf } from '../tensors/tensors.js'
import { decodeBlock, encodeBlock } from './block-codec.js'

const PART_HEADER_BYTES = 4

export function widened(dtype: DType, bytes: Uint8Array): Float32Array {
  const floats = new Float32Array(bytes.length / unitBytes(dtype))
  widenToF32(dtype, bytes, floats)
  return floats
}

/** Nothing, if the two have the same bits. */
export function encodeWide(base: Float32Array, next: Float32Array): Uint8Array | undefined {
  const [before, after] = [bytesOf(base), bytesOf(next)]
  if (Buffer.compare(before, after) === 0) return undefined
  const parts: Uint8Array[] = []
  for (let at = 0; at < before.length; at += BLOCK_BYTES) {
    const { codec, bytes } = encodeBlock(
      'F32',
      before.subarray(at, at + BLOCK_BYTES),
      after.subarray(at, at + BLOCK_BYTES),
    )
    const header = Buffer.alloc(PART_HEADER_BYTES, codec)
    header.writeUIntBE(bytes.length, 1, 3)
    parts.push(header, bytes.slice())
  }
  return Buffer.concat(parts)
}

/** A new array. */
export function decodeWide(base: Float32Array, coded: Uint8Array): Float32Array {
  const bytes = Buffer.from(coded.buffer, coded.byteOffset, coded.length)
  const result = base.slice()
  const target = bytesOf(result)
  let read = 0
  for (let at = 0; at < target.length; at += BLOCK_BYTES) {
    const start = read + PART_HEADER_BYTES
    const codec = bytes[read]
    read = start > bytes.length ? Infinity : start + bytes.readUIntBE(read + 1, 3)
    if (read > bytes.length) break
    const part = target.subarray(at, at + BLOCK_BYTES)
    part.set(decodeBlock('F32', part, { codec, bytes: bytes.subarray(start, read) }))
  }
  if (read === bytes.length) return result
  throw new WeightSyncError('malformed', `${bytes.length} bytes are not the f32 values of ${base.length} elements.`)
}
