import { quote, WeightSyncError } from '../errors.js'
import type { TypedArray } from './dtypes.js'
import { BLOCK_BYTES, type Block, formatShape, type Layout, sameShape, type TensorSpec, tensorBytes } from './layout.js'
import { bytesOf, sourceOfTensors, type TensorInput, type TensorsInput, tensorEntries } from './tensors.js'

/** The bytes of a block, in place. */
export type BlockReader = (block: Omit<Block, 'index'>) => Uint8Array

export function blockReader(tensors: TensorsInput): BlockReader {
  const byName = new Map(tensorEntries(tensors))
  const dataOf = (name: string): TypedArray => {
    const { data, tiedTo } = byName.get(name) as TensorInput
    return tiedTo == null ? data : dataOf(tiedTo)
  }
  return ({ tensor, offset, length }) => bytesOf(dataOf(tensor.name), offset, length)
}

/** `sourceOfTensors` for synchronous callers. */
export function checkTensors(tensors: TensorsInput): { layout: Layout; read: BlockReader } {
  return { layout: sourceOfTensors(tensors).layout, read: blockReader(tensors) }
}

/** A tensor's blocks, whether or not it is tied. */
export function* rangesOf(tensor: TensorSpec): Iterable<Omit<Block, 'index'>> {
  const bytes = tensorBytes(tensor)
  for (let offset = 0; offset < bytes; offset += BLOCK_BYTES) {
    yield { tensor, offset, length: Math.min(BLOCK_BYTES, bytes - offset) }
  }
}

function sameBytes(read: BlockReader, a: TensorSpec, b: TensorSpec): boolean {
  return [...rangesOf(a)].every((range) => Buffer.compare(read(range), read({ ...range, tensor: b })) === 0)
}

function mismatch(message: string): WeightSyncError {
  return new WeightSyncError('layout_mismatch', `${message} Give tensors of the same model.`)
}

/**
 * Checks that `tensors` has the names, dtypes and shapes of `layout`, in any order. They need not declare its ties,
 * but must hold equal bytes under tied names. `whose` and `others` name the two sides in messages.
 */
export function matchTensors(layout: Layout, tensors: TensorsInput, whose: string, others = 'the base'): BlockReader {
  const { layout: given, read } = checkTensors(tensors)
  for (const { name, dtype, shape } of layout.tensors) {
    const spec = given.get(name)
    if (!spec) throw mismatch(`Tensor ${quote(name)} is in ${others}, but not in ${whose}.`)
    if (spec.dtype !== dtype) {
      throw mismatch(`Tensor ${quote(name)} is ${dtype} in ${others}, but ${spec.dtype} in ${whose}.`)
    }
    if (!sameShape(spec.shape, shape)) {
      throw new WeightSyncError(
        'shape_mismatch',
        `Tensor ${quote(name)} has the shape ${formatShape(shape)} in ${others}, but ${formatShape(spec.shape)} in ${whose}.`,
      )
    }
  }
  const extra = given.tensors.find(({ name }) => !layout.get(name))
  if (extra) throw mismatch(`Tensor ${quote(extra.name)} is in ${whose}, but not in ${others}.`)

  for (const tensor of layout.tensors) {
    if (tensor.tiedTo === undefined || given.get(tensor.name)?.tiedTo === tensor.tiedTo) continue
    if (sameBytes(read, tensor, layout.get(tensor.tiedTo) as TensorSpec)) continue
    throw mismatch(
      `Tensor ${quote(tensor.name)} is tied to ${quote(tensor.tiedTo)} in ${others}, but they differ in ${whose}.`,
    )
  }
  return read
}
