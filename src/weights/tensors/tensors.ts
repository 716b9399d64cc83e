import { quote, WeightSyncError } from '../../errors.js'
import { eachBlock, type Pacing, realPacing } from '../pacing.js'
import { type ArrayOf, DTYPES, type DType, type TypedArray } from './dtypes.js'
import { formatShape, Layout, type TensorSpec, tensorBytes } from './layout.js'
import type { TensorSource } from './source.js'

export interface Tensor {
  dtype: DType
  shape: number[]
  /** Row-major. F16 and BF16 are `Uint16Array` bits, and narrower floats `Uint8Array` bits. */
  data: TypedArray
  /** The name of the tensor whose `data` this one shares. */
  tiedTo?: string
}

export type Tensors = Map<string, Tensor>

/** A tensor as weightsync hands it out: a test of `dtype` tells the type of `data`. */
export type TypedTensor<D extends DType = DType> = {
  [Each in D]: Omit<Tensor, 'dtype' | 'data'> & { dtype: Each; data: ArrayOf<Each> }
}[D]

export type TypedTensors = Map<string, TypedTensor>

export type TensorInput = Omit<Tensor, 'dtype' | 'shape'> & {
  dtype: DType | Lowercase<DType>
  shape: readonly number[]
}

/** What callers may hand in: a map or a plain object, with dtypes in either letter case. */
export type TensorsInput = ReadonlyMap<string, TensorInput> | Readonly<Record<string, TensorInput>>

/** A view, never a copy. Take ranges of big tensors: on Node 20 a `Uint8Array` ends at 4 GiB. */
export function bytesOf(data: TypedArray, offset = 0, length = data.byteLength - offset): Uint8Array {
  return new Uint8Array(data.buffer, data.byteOffset + offset, length)
}

export function allocate(spec: Pick<TensorSpec, 'dtype' | 'shape'>, shared = false): TypedArray {
  const bytes = tensorBytes(spec)
  return new DTYPES[spec.dtype].array(shared ? new SharedArrayBuffer(bytes) : new ArrayBuffer(bytes))
}

/** Names the arrays of a layout's owners. Tied tensors get their owner's array. */
export function assemble(layout: Layout, arrayOf: (owner: TensorSpec) => TypedArray): TypedTensors {
  const arrays = new Map(layout.owners.map((owner) => [owner.name, arrayOf(owner)]))
  return new Map(
    layout.tensors.map(({ name, shape, ...rest }) => [
      name,
      { ...rest, shape: [...shape], data: arrays.get(rest.tiedTo ?? name) as TypedArray } as TypedTensor,
    ]),
  )
}

export function tensorEntries(tensors: TensorsInput): [string, TensorInput][] {
  const entries: [string, TensorInput][] = tensors instanceof Map ? [...tensors] : Object.entries(tensors ?? {})
  for (const [name, tensor] of entries) {
    if (!ArrayBuffer.isView(tensor?.data)) {
      throw new WeightSyncError(
        'bad_tensor',
        `Tensor ${quote(String(name))} must be { dtype, shape, data }, with a typed array as its data.`,
      )
    }
  }
  return entries
}

/** `data` is the dtype's own array type, or its raw bytes as a `Uint8Array`. */
export function checkData(spec: TensorSpec, data: TypedArray): void {
  const { name: expected } = DTYPES[spec.dtype].array
  const actual = data[Symbol.toStringTag]
  if ((actual !== expected && actual !== 'Uint8Array') || data.byteLength !== tensorBytes(spec)) {
    throw new WeightSyncError(
      'bad_tensor',
      `Tensor ${quote(spec.name)} is ${spec.dtype} ${formatShape(spec.shape)}, which needs a ${expected} of ` +
        `${tensorBytes(spec)} bytes, but its data is a ${actual} of ${data.byteLength} bytes.`,
    )
  }
}

/** Checks the caller's tensors and reads them in place. */
export function sourceOfTensors(tensors: TensorsInput): TensorSource {
  const entries = new Map(tensorEntries(tensors))
  const layout = new Layout(
    [...entries].map(([name, { dtype, shape, tiedTo }]) => ({ name, dtype: dtype as DType, shape, tiedTo })),
  )
  const dataOf = (name: string): TypedArray => (entries.get(name) as TensorInput).data
  for (const spec of layout.tensors) checkData(spec, dataOf(spec.name))
  return {
    layout,
    read: async (name, offset, length) => bytesOf(dataOf(layout.get(name)?.tiedTo ?? name), offset, length),
  }
}

/** Copies a whole source into new arrays. */
export async function readTensors(source: TensorSource, pacing: Partial<Pacing> = {}): Promise<TypedTensors> {
  // Large allocations set off garbage collections, so each waits until it is needed.
  const arrays = new Map<string, TypedArray>()
  const arrayOf = (owner: TensorSpec): TypedArray => {
    if (!arrays.has(owner.name)) arrays.set(owner.name, allocate(owner))
    return arrays.get(owner.name) as TypedArray
  }
  await eachBlock(source.layout, { ...realPacing(), ...pacing }, async ({ tensor, offset, length }) => {
    const bytes = await source.read(tensor.name, offset, length)
    bytesOf(arrayOf(tensor), offset, length).set(bytes)
  })
  return assemble(source.layout, arrayOf)
}
