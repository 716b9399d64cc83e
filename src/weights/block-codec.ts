import { WeightSyncError } from '../errors.js'
import { hashBlock } from './checksum.js'
import { type DType, unitBytes } from './dtypes.js'

export const UNCHANGED = 0
export const RAW = 1
const SPARSE = 2

export interface BlockPatch {
  indices: Uint32Array
  values: Uint8Array
}

export interface EncodedBlock {
  codec: number
  bytes: Uint8Array
  changed: number
  baseHash: bigint
  hash: bigint
  patch?: BlockPatch
  movement: number
  nonFinite: boolean
}

export interface DecodedBlock {
  result: Uint8Array
  hash: bigint
  patch?: BlockPatch
}

const bits = new DataView(new ArrayBuffer(4))
function numberAt(dtype: DType, view: DataView, at: number): number {
  if (dtype === 'F64') return view.getFloat64(at, true)
  if (dtype === 'F32') return view.getFloat32(at, true)
  if (dtype === 'C64') return 0 * view.getFloat32(at, true) * view.getFloat32(at + 4, true)
  if (dtype === 'BF16') {
    bits.setUint32(0, view.getUint16(at, true) << 16)
    return bits.getFloat32(0)
  }
  if (dtype === 'F16') {
    const half = view.getUint16(at, true)
    bits.setUint32(0, ((half & 0x8000) << 16) | ((half & 0x7fff) << 13))
    return (half & 0x7c00) === 0x7c00 ? Number.NaN : bits.getFloat32(0) * 2 ** 112
  }
  const byte = view.getUint8(at)
  const bad =
    (dtype === 'F8_E5M2' && (byte & 0x7c) === 0x7c) ||
    (dtype === 'F8_E4M3' && (byte & 0x7f) === 0x7f) ||
    (dtype === 'F8_E8M0' && byte === 0xff) ||
    (dtype.endsWith('FNUZ') && byte === 0x80)
  return bad ? Number.NaN : 0
}
const viewOf = (bytes: Uint8Array): DataView => new DataView(bytes.buffer, bytes.byteOffset, bytes.length)

export function hasNonFinite(dtype: DType, bytes: Uint8Array): boolean {
  const view = viewOf(bytes)
  const unit = unitBytes(dtype)
  for (let at = 0; at < bytes.length; at += unit) if (!Number.isFinite(numberAt(dtype, view, at))) return true
  return false
}

export function encodeBlock(dtype: DType, base: Uint8Array, next: Uint8Array): EncodedBlock {
  const unit = unitBytes(dtype)
  const [before, after] = [viewOf(base), viewOf(next)]
  const found: number[] = []
  let movement = 0
  let nonFinite = false
  for (let at = 0; at < base.length; at++) {
    if (base[at] === next[at]) continue
    at -= at % unit
    found.push(at / unit)
    const value = numberAt(dtype, after, at)
    const step = value - numberAt(dtype, before, at)
    if (Number.isFinite(step)) movement += step * step
    nonFinite ||= !Number.isFinite(value)
    at += unit - 1
  }
  const changed = found.length
  const facts = { changed, baseHash: hashBlock(base), hash: hashBlock(next), movement, nonFinite }
  if (changed === 0) return { ...facts, codec: UNCHANGED, bytes: new Uint8Array(0) }
  if (changed > base.length / unit / 8) return { ...facts, codec: RAW, bytes: next }
  const patch = { indices: Uint32Array.from(found), values: new Uint8Array(changed * unit) }
  for (let i = 0; i < changed * unit; i++) patch.values[i] = next[found[Math.floor(i / unit)] * unit + (i % unit)]
  const bytes = new Uint8Array(Buffer.concat([new Uint8Array(patch.indices.buffer), patch.values]))
  return { ...facts, codec: SPARSE, bytes, patch }
}

export function decodeBlock(dtype: DType, base: Uint8Array, codec: number, bytes: Uint8Array): DecodedBlock {
  const malformed = (): Error => new WeightSyncError('malformed', 'A block is damaged. Send it again.')
  if (codec > SPARSE) throw new WeightSyncError('unsupported_version', `Codec ${codec} is unknown. Upgrade weightsync.`)
  if (codec !== SPARSE) {
    if (bytes.length !== (codec === RAW ? base.length : 0)) throw malformed()
    const result = codec === RAW ? bytes : base
    return { result, hash: hashBlock(result) }
  }
  const unit = unitBytes(dtype)
  const changed = bytes.length / (4 + unit)
  if (!Number.isInteger(changed) || changed === 0) throw malformed()
  const indices = new Uint32Array(new Uint8Array(bytes.subarray(0, changed * 4)).buffer)
  const values = new Uint8Array(bytes.subarray(changed * 4))
  const result = new Uint8Array(base)
  indices.forEach((index, i) => {
    if (index * unit >= base.length || (i > 0 && index <= indices[i - 1])) throw malformed()
    for (let byte = 0; byte < unit; byte++) result[index * unit + byte] = values[i * unit + byte]
  })
  return { result, hash: hashBlock(result), patch: { indices, values } }
}
