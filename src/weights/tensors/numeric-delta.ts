import { quote, WeightSyncError } from '../../errors.js'
import { checkTensors, matchTensors, rangesOf } from './checked-tensors.js'
import { unitBytes } from './dtypes.js'
import { type FloatDType, floatWriter, isFloat, readFloats } from './floats.js'
import { BLOCK_BYTES, elementCount, formatShape, type Layout, sameShape, type TensorSpec } from './layout.js'
import type { TensorsInput } from './tensors.js'

/** New minus old for one tensor. Unlike an SPFC 2 delta it is arithmetic, so adding it back may round. */
export interface TensorDelta {
  /** The tensor's place in the model, from 0. */
  index: number
  shape: number[]
  /** A `Float64Array` for an F64 tensor, and otherwise a `Float32Array`. */
  data: Float32Array | Float64Array
}

function floatDTypeOf({ name, dtype }: TensorSpec): FloatDType {
  if (isFloat(dtype)) return dtype
  throw new WeightSyncError(
    'bad_tensor',
    `Tensor ${quote(name)} is ${dtype}, and a numeric delta changes only floats of 8 bits or more. Use encodeDelta.`,
  )
}

/**
 * New minus old, for each tensor in which some element moved by more than `threshold`. Tensors are matched by name,
 * and numbered in the order of `old`. A tied group is listed once, under its owner.
 */
export function computeDelta(old: TensorsInput, next: TensorsInput, threshold = 0): TensorDelta[] {
  if (typeof threshold !== 'number' || !(threshold >= 0)) {
    throw new WeightSyncError('bad_argument', `The threshold is ${quote(String(threshold))}. Use 0 or more.`)
  }
  const { layout, read: readOld } = checkTensors(old)
  const readNext = matchTensors(layout, next, 'the new weights', 'the old weights')
  const before = new Float64Array(Math.min(BLOCK_BYTES, layout.bytes))
  const after = new Float64Array(before.length)

  return layout.tensors.flatMap((tensor, index) => {
    if (tensor.tiedTo !== undefined) return []
    const changed = [...rangesOf(tensor)].filter((range) => Buffer.compare(readOld(range), readNext(range)) !== 0)
    if (changed.length === 0) return []
    const dtype = floatDTypeOf(tensor)
    const unit = unitBytes(dtype)
    const data = new (dtype === 'F64' ? Float64Array : Float32Array)(elementCount(tensor.shape))
    let moved = false
    for (const range of changed) {
      readFloats(dtype, readOld(range), before)
      readFloats(dtype, readNext(range), after)
      for (let i = 0, at = range.offset / unit; i < range.length / unit; i++, at++) {
        // An infinity or a NaN that stayed has not moved, though its difference would be NaN.
        if (Object.is(after[i], before[i])) continue
        data[at] = after[i] - before[i]
        moved ||= !(Math.abs(data[at]) <= threshold)
      }
    }
    return moved ? [{ index, shape: [...tensor.shape], data }] : []
  })
}

function targetOf(layout: Layout, delta: TensorDelta): TensorSpec {
  const { index, shape, data } = delta ?? {}
  if (!Array.isArray(shape) || !(data instanceof Float32Array || data instanceof Float64Array)) {
    throw new WeightSyncError('bad_argument', 'Each delta must be { index, shape, data }, as computeDelta gives it.')
  }
  if (!Number.isInteger(index) || index < 0 || index >= layout.tensors.length) {
    throw new WeightSyncError(
      'layout_mismatch',
      `A delta has the index ${quote(String(index))}, but the model has ${layout.tensors.length} tensors.`,
    )
  }
  const tensor = layout.tensors[index]
  if (!sameShape(tensor.shape, shape) || data.length !== elementCount(shape)) {
    throw new WeightSyncError(
      'shape_mismatch',
      `Tensor ${index}, ${quote(tensor.name)}, has the shape ${formatShape(tensor.shape)}, but its delta has ` +
        `${formatShape(shape.map(Number))} and ${data.length} values.`,
    )
  }
  floatDTypeOf(tensor)
  return tensor
}

/** Adds the deltas to `tensors` in place, once every index and shape has passed. A zero leaves an element's bits. */
export function applyDelta(tensors: TensorsInput, deltas: readonly TensorDelta[]): void {
  if (!Array.isArray(deltas)) throw new WeightSyncError('bad_argument', 'The deltas must be an array.')
  const { layout, read } = checkTensors(tensors)
  const targets = Array.from(deltas, (delta) => targetOf(layout, delta))
  const values = new Float64Array(Math.min(BLOCK_BYTES, layout.bytes))
  const aligned = new Uint8Array(values.length * 8)

  targets.forEach((tensor, number) => {
    const { data } = deltas[number]
    const dtype = floatDTypeOf(tensor)
    const unit = unitBytes(dtype)
    const write = floatWriter(dtype, aligned)
    for (const range of rangesOf(tensor)) {
      const bytes = read(range)
      aligned.set(bytes)
      readFloats(dtype, bytes, values)
      for (let i = 0, at = range.offset / unit; i < range.length / unit; i++, at++) {
        if (data[at] !== 0) write(i, values[i] + data[at])
      }
      bytes.set(aligned.subarray(0, range.length))
    }
  })
}
