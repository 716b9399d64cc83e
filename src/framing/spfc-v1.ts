import { quote, WeightSyncError } from '../errors.js'
import {
  elementCount,
  formatShape,
  Layout,
  MAX_DIMENSIONS,
  MAX_TENSORS,
  type TensorSpec,
} from '../weights/tensors/layout.js'
import {
  checkEnd,
  checkRoom,
  decodeText,
  encodeModelId,
  encodeStep,
  MAGIC,
  type Parser,
  PREAMBLE_BYTES,
  readRange,
  type SpfcHeader,
  type SpfcLabels,
  uint,
  viewOf,
} from './spfc-fields.js'

/** A scalar and an empty vector both take this much. */
const SMALLEST_TENSOR_BYTES = 8

/** Reads all but the values, from after the preamble. `starts` says where each tensor's values begin. */
export function* parseSpfc1(size: number): Parser<SpfcHeader & { starts: Map<string, number> }> {
  let position = PREAMBLE_BYTES
  function* next(length: number, what: string): Parser<Uint8Array> {
    position += length
    return yield* readRange(size, position - length, length, what)
  }

  const count = viewOf(yield* next(4, 'the tensor count')).getUint32(0)
  const idLength = viewOf(yield* next(2, "the model id's length")).getUint16(0)
  const model = decodeText(yield* next(idLength, 'the model id'), 'the model id')
  const step = viewOf(yield* next(8, 'the step')).getBigUint64(0)
  checkRoom(size, position, count * SMALLEST_TENSOR_BYTES, `a count of ${count} tensors`)
  if (count > MAX_TENSORS) {
    throw new WeightSyncError('too_large', `The SPFC data has ${count} tensors, over the limit of ${MAX_TENSORS}.`)
  }

  const specs: TensorSpec[] = []
  const starts = new Map<string, number>()
  for (let index = 0; index < count; index++) {
    const rank = viewOf(yield* next(4, `the rank of tensor ${index}`)).getUint32(0)
    checkRoom(size, position, rank * 4, `the ${rank} dimensions of tensor ${index}`)
    if (rank > MAX_DIMENSIONS) {
      throw new WeightSyncError(
        'too_large',
        `Tensor ${index} of the SPFC data has ${rank} dimensions, over the limit of ${MAX_DIMENSIONS}.`,
      )
    }
    const dimensions = viewOf(yield* next(rank * 4, `the shape of tensor ${index}`))
    const shape = Array.from({ length: rank }, (_, axis) => dimensions.getUint32(axis * 4))
    const length = elementCount(shape) * 4
    checkRoom(size, position, length, `the values of tensor ${index}, of shape ${formatShape(shape)}`)
    specs.push({ name: String(index), dtype: 'F32', shape })
    starts.set(String(index), position)
    position += length
  }
  checkEnd(size, position)
  return { model, step, metadata: {}, layout: new Layout(specs), starts }
}

/** The format has no place for metadata, and writes a missing step as 0. */
export function encodeSpfc1Header({ model, step }: SpfcLabels, layout: Layout): Uint8Array {
  const count = uint(4, layout.tensors.length)
  return Buffer.concat([MAGIC, uint(4, 1), count, ...encodeModelId(model), encodeStep(step ?? 0)])
}

/** What stands before a tensor's values. */
export function encodeSpfc1Shape({ name, shape }: TensorSpec): Uint8Array {
  if (shape.some((size) => size >= 2 ** 32)) {
    throw new WeightSyncError(
      'too_large',
      `Tensor ${quote(name)} ${formatShape(shape)} has a dimension past SPFC 1's 32 bits. Use SPFC 2 or safetensors.`,
    )
  }
  return Buffer.concat([shape.length, ...shape].map((field) => uint(4, field)))
}
