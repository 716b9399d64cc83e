import { quote, WeightSyncError } from '../../errors.js'

export type TypedArray =
  | Uint8Array
  | Int8Array
  | Uint16Array
  | Int16Array
  | Uint32Array
  | Int32Array
  | Float32Array
  | Float64Array
  | BigUint64Array
  | BigInt64Array

interface ArrayType {
  readonly name: string
  readonly BYTES_PER_ELEMENT: number
  new (buffer: ArrayBufferLike, byteOffset?: number, length?: number): TypedArray
}

interface DTypeFacts {
  /** Bits per element. Below 8, elements are packed and a tensor must fill whole bytes. */
  readonly bits: number
  readonly kind: 'float' | 'integer' | 'bool' | 'complex'
  /** What holds it in JavaScript. Floats with no array type of their own are held as their bits. */
  readonly array: ArrayType
}

const facts = (bits: number, kind: DTypeFacts['kind'], array: ArrayType): DTypeFacts => ({ bits, kind, array })

/** The dtypes of safetensors, by its names. */
export const DTYPES = {
  BOOL: facts(8, 'bool', Uint8Array),
  F4: facts(4, 'float', Uint8Array),
  F6_E2M3: facts(6, 'float', Uint8Array),
  F6_E3M2: facts(6, 'float', Uint8Array),
  U8: facts(8, 'integer', Uint8Array),
  I8: facts(8, 'integer', Int8Array),
  F8_E5M2: facts(8, 'float', Uint8Array),
  F8_E4M3: facts(8, 'float', Uint8Array),
  F8_E8M0: facts(8, 'float', Uint8Array),
  F8_E4M3FNUZ: facts(8, 'float', Uint8Array),
  F8_E5M2FNUZ: facts(8, 'float', Uint8Array),
  I16: facts(16, 'integer', Int16Array),
  U16: facts(16, 'integer', Uint16Array),
  F16: facts(16, 'float', Uint16Array),
  BF16: facts(16, 'float', Uint16Array),
  I32: facts(32, 'integer', Int32Array),
  U32: facts(32, 'integer', Uint32Array),
  F32: facts(32, 'float', Float32Array),
  C64: facts(64, 'complex', Float32Array),
  F64: facts(64, 'float', Float64Array),
  I64: facts(64, 'integer', BigInt64Array),
  U64: facts(64, 'integer', BigUint64Array),
}

export type DType = keyof typeof DTYPES

interface WideArrays {
  I8: Int8Array
  I16: Int16Array
  U16: Uint16Array
  F16: Uint16Array
  BF16: Uint16Array
  I32: Int32Array
  U32: Uint32Array
  F32: Float32Array
  C64: Float32Array
  F64: Float64Array
  I64: BigInt64Array
  U64: BigUint64Array
}

/** What holds a dtype in JavaScript. */
export type ArrayOf<D extends DType> = D extends keyof WideArrays ? WideArrays[D] : Uint8Array

/** Takes either letter case. */
export function parseDType(name: unknown): DType {
  const upper = String(name).toUpperCase()
  if (Object.hasOwn(DTYPES, upper)) return upper as DType
  throw new WeightSyncError(
    'bad_tensor',
    `${quote(String(name))} is not a dtype. Use one of ${Object.keys(DTYPES).join(', ')}.`,
  )
}

/** The bytes of the unit that is compared and patched: one element, or one byte of a packed dtype. */
export function unitBytes(dtype: DType): number {
  return Math.ceil(DTYPES[dtype].bits / 8)
}
