import { quote, WeightSyncError } from '../../errors.js'
import { hasNonFinite } from '../codecs/block-codec.js'
import { ownersToCast } from './cast-plan.js'
import { DTYPES, type DType, unitBytes } from './dtypes.js'
import { elementsOf, type FloatDType, f32BitsTable, isFloat, narrowRounder } from './floats.js'
import { Layout, type TensorSpec } from './layout.js'
import type { TensorSource } from './source.js'
import { bytesOf } from './tensors.js'

export type CastDType = 'BF16' | 'F16' | 'F32'

/** Packed floats and complex numbers are not one number to a unit. */
function isReal(dtype: DType): boolean {
  return DTYPES[dtype].bits >= 8 && DTYPES[dtype].kind !== 'complex'
}

function wordsOf(floats: Float32Array): Uint32Array {
  return new Uint32Array(floats.buffer, floats.byteOffset, floats.length)
}

/**
 * Fills the start of `out`. Floats of up to 32 bits are exact, NaN payloads included; F64 and large integers are
 * rounded. `bytes` may be unaligned.
 */
export function widenToF32(dtype: DType, bytes: Uint8Array, out: Float32Array): void {
  if (!isReal(dtype)) {
    throw new WeightSyncError('bad_tensor', `${dtype} cannot be widened to F32. Use an array of its own type.`)
  }
  if (dtype === 'F32') {
    bytesOf(out, 0, out.length * 4).set(bytes)
    return
  }
  const elements = elementsOf(dtype, bytes)
  if (elements instanceof BigInt64Array || elements instanceof BigUint64Array) {
    for (let i = 0; i < elements.length; i++) out[i] = Number(elements[i])
  } else if (isFloat(dtype) && dtype !== 'F64') {
    const table = f32BitsTable(dtype)
    const words = wordsOf(out)
    for (let i = 0; i < elements.length; i++) words[i] = table[elements[i]]
  } else {
    out.set(elements)
  }
}

function toF32(dtype: DType, bytes: Uint8Array): Float32Array {
  if (dtype === 'F32') return elementsOf(dtype, bytes) as Float32Array
  const floats = new Float32Array(bytes.length / unitBytes(dtype))
  widenToF32(dtype, bytes, floats)
  return floats
}

/** Part of a tensor as F32 bytes, or `lossy_write` if that would change any value. */
export function toExactF32({ name, dtype }: TensorSpec, bytes: Uint8Array): Uint8Array {
  if (dtype === 'F32') return bytes
  const refuse = (what: string) =>
    new WeightSyncError(
      'lossy_write',
      `Tensor ${quote(name)} is ${dtype}, and SPFC 1's F32 cannot hold ${what}. Write SPFC 2 or safetensors instead.`,
    )
  if (!isReal(dtype)) throw refuse('that dtype')
  const floats = toF32(dtype, bytes)
  if (unitBytes(dtype) >= 4) {
    const elements = elementsOf(dtype, bytes)
    for (let i = 0; i < floats.length; i++) {
      const value = elements[i]
      const kept = typeof value === 'bigint' ? BigInt(floats[i]) : floats[i]
      if (!Object.is(kept, value)) throw refuse(`its value ${value} exactly`)
    }
  }
  return bytesOf(floats)
}

function f32ToBf16(floats: Float32Array): Uint16Array {
  const words = new Int32Array(floats.buffer, floats.byteOffset, floats.length)
  const codes = new Uint16Array(words.length)
  for (let i = 0; i < words.length; i++) {
    const word = words[i]
    codes[i] = (word & 0x7fff_ffff) > 0x7f80_0000 ? 0x7fc0 : (word + 0x7fff + ((word >> 16) & 1)) >> 16
  }
  return codes
}

function castBytes(from: FloatDType, to: CastDType, bytes: Uint8Array): Uint8Array {
  if (to === 'F32') return bytesOf(toF32(from, bytes))
  if (to === 'BF16' && from !== 'F64') return bytesOf(f32ToBf16(toF32(from, bytes)))
  // F64 does not go by way of F32, which would round twice.
  const values = from === 'F64' ? (elementsOf(from, bytes) as Float64Array) : toF32(from, bytes)
  const round = narrowRounder(to)
  const codes = new Uint16Array(values.length)
  for (let i = 0; i < values.length; i++) codes[i] = round(values[i])
  return bytesOf(codes)
}

/** Only where the cast has given infinity is the value that it came from looked at. */
function checkRange({ name, dtype: from }: TensorSpec, given: Uint8Array, to: CastDType, cast: Uint8Array): void {
  if (!hasNonFinite(to, cast)) return
  const [values, results] = [
    from === 'F64' ? (elementsOf(from, given) as Float64Array) : toF32(from, given),
    toF32(to, cast),
  ]
  const lost = values.find((value, at) => Number.isFinite(value) && !Number.isFinite(results[at]))
  if (lost === undefined) return
  const remedy = 'Spare it with --keep-dtype (keepDtype), or use a dtype of a wider range.'
  throw new WeightSyncError('non_finite', `Tensor ${quote(name)} holds ${lost}, which is infinity in ${to}. ${remedy}`)
}

/** Takes either letter case. */
export function parseCastDType(dtype: unknown): CastDType | undefined {
  if (dtype === undefined) return undefined
  const upper = String(dtype).toUpperCase()
  if (upper === 'BF16' || upper === 'F16' || upper === 'F32') return upper
  throw new WeightSyncError('bad_argument', `Floats cannot be cast to ${quote(String(dtype))}. Use bf16, f16 or f32.`)
}

/**
 * Casts the tensors of `ownersToCast` as they are read, rounding as PyTorch's `.to()` does: once, to nearest even.
 * A NaN stays a NaN; PyTorch's own bits for one vary with the processor and the tensor's length. A finite value
 * that would become infinity fails the read, unless it `mayOverflow`.
 */
export function castSource(
  source: TensorSource,
  dtype: CastDType,
  keep?: readonly string[],
  mayOverflow = false,
): TensorSource {
  const owners = ownersToCast(source.layout, keep)
  const isCast = ({ name, tiedTo }: TensorSpec): boolean => owners.has(tiedTo ?? name)
  const isAsGiven = (spec: TensorSpec | undefined): boolean => !spec || spec.dtype === dtype || !isCast(spec)
  const read: TensorSource['read'] = async (name, offset, length) => {
    const spec = source.layout.get(name)
    if (!spec || isAsGiven(spec)) return source.read(name, offset, length)
    const scale = unitBytes(spec.dtype) / unitBytes(dtype)
    const given = await source.read(name, offset * scale, length * scale)
    const cast = castBytes(spec.dtype as FloatDType, dtype, given)
    if (!mayOverflow) checkRange(spec, given, dtype, cast)
    return cast
  }
  return {
    layout: new Layout(source.layout.tensors.map((spec) => (isCast(spec) ? { ...spec, dtype } : spec))),
    read,
    patch: async (name, offset) => (isAsGiven(source.layout.get(name)) ? source.patch?.(name, offset) : undefined),
  }
}
