// The frames of a patch stream, which are the same in both directions. docs/control-api.md has the format.
import { unitBytes } from '../../weights/tensors/dtypes.js'
import type { TensorSpec } from '../../weights/tensors/layout.js'

export const PATCHES = 'application/x-weightsync-patches'
export const FRAME = { tensors: 1, whole: 2, patch: 3, end: 4 }
export const HEADER_BYTES = 24
export const MAX_RUN_BYTES = 2 ** 30
export const MAX_PATCH_BYTES = 16 * 2 ** 20

export type FrameHeader = Record<'type' | 'tensor' | 'offset' | 'length' | 'count', number>

export const padded = (bytes: number): number => Math.ceil(bytes / 8) * 8

export const patchBytes = ({ dtype }: TensorSpec, count: number): number =>
  padded(4 * count) + padded(count * unitBytes(dtype))

export function encodeHeader({
  type = 0,
  tensor = 0,
  offset = 0,
  length = 0,
  count = 0,
}: Partial<FrameHeader>): Uint8Array {
  return new Uint8Array(Uint32Array.of(type, tensor, offset % 2 ** 32, offset / 2 ** 32, length, count).buffer)
}

export function decodeHeader([type, tensor, low, high, length, count]: Uint32Array): FrameHeader {
  return { type, tensor, offset: low + high * 2 ** 32, length, count }
}
