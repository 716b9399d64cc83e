import { quote, WeightSyncError } from '../../errors.js'
import type { TypedArray } from './dtypes.js'
import { BLOCK_BYTES, type Block, formatShape, type Layout, type TensorSpec, tensorBytes } from './layout.js'
import { matchByName } from './match.js'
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
  const { unexpected, otherShape, otherDType } = matchByName(layout, given.tensors)
  const absent = layout.tensors.find(({ name }) => !given.get(name))
  if (absent) throw mismatch(`Tensor ${quote(absent.name)} is in ${others}, but not in ${whose}.`)
  for (const {
    expected,
    given: { name, dtype },
  } of otherDType) {
    throw mismatch(`Tensor ${quote(name)} is ${expected.dtype} in ${others}, but ${dtype} in ${whose}.`)
  }
  for (const {
    expected,
    given: { name, shape },
  } of otherShape) {
    throw new WeightSyncError(
      'shape_mismatch',
      `Tensor ${quote(name)} has the shape ${formatShape(expected.shape)} in ${others}, but ${formatShape(shape)} in ${whose}.`,
    )
  }
  for (const name of unexpected) throw mismatch(`Tensor ${quote(name)} is in ${whose}, but not in ${others}.`)

  for (const tensor of layout.tensors) {
    if (tensor.tiedTo === undefined || given.get(tensor.name)?.tiedTo === tensor.tiedTo) continue
    if (sameBytes(read, tensor, layout.get(tensor.tiedTo) as TensorSpec)) continue
    throw mismatch(
      `Tensor ${quote(tensor.name)} is tied to ${quote(tensor.tiedTo)} in ${others}, but they differ in ${whose}.`,
    )
  }
  return read
}
