import { quote, WeightSyncError } from '../../errors.js'
import { type Pacing, timeSlicer } from '../pacing.js'
import { widenToF32 } from './cast.js'
import { parseDType, type TypedArray, unitBytes } from './dtypes.js'
import { isFloat } from './floats.js'
import { BLOCK_BYTES, formatShape, type Layout, type TensorSpec, tensorBytes } from './layout.js'
import { matchByName } from './match.js'
import type { TensorSource } from './source.js'
import { bytesOf, checkData, type TensorsInput, tensorEntries } from './tensors.js'

/** Throws unless each of the caller's arrays can take the tensor of its name exactly. */
export function checkCopy(
  layout: Layout,
  targets: TensorsInput,
): { spec: TensorSpec; data: TypedArray; widens: boolean }[] {
  const given = tensorEntries(targets).map(([name, { dtype, shape, data }]) => ({
    name,
    dtype: parseDType(dtype),
    shape,
    data,
  }))
  const { unexpected, otherShape } = matchByName(layout, given)
  for (const name of unexpected) {
    throw new WeightSyncError('layout_mismatch', `The model has no tensor ${quote(name)}. Leave it out.`)
  }
  for (const {
    expected,
    given: { name, shape },
  } of otherShape) {
    throw new WeightSyncError(
      'shape_mismatch',
      `Tensor ${quote(name)} has shape ${formatShape(expected.shape)}, not ${formatShape(shape)}.`,
    )
  }
  return given.map(({ name, dtype, shape, data }) => {
    const spec = layout.get(name) as TensorSpec
    const widens = dtype === 'F32' && data instanceof Float32Array && isFloat(spec.dtype) && unitBytes(spec.dtype) < 4
    if (dtype !== spec.dtype && !widens) {
      throw new WeightSyncError(
        'layout_mismatch',
        `Tensor ${quote(name)} is ${spec.dtype}, which does not fit ${dtype} exactly. Give an array of its own dtype.`,
      )
    }
    checkData({ name, dtype, shape }, data)
    return { spec, data, widens }
  })
}

/** Fills the caller's arrays, which may be any of the model's tensors. All are checked before any is written. */
export async function copyOut(
  source: TensorSource,
  targets: TensorsInput,
  skipped: ReadonlySet<string>,
  pacing: Pacing,
): Promise<void> {
  const jobs = checkCopy(source.layout, targets)
  const breathe = timeSlicer(pacing)
  for (const { spec, data, widens } of jobs.filter((job) => !skipped.has(job.spec.tiedTo ?? job.spec.name))) {
    const width = unitBytes(spec.dtype)
    for (let offset = 0, size = tensorBytes(spec); offset < size; offset += BLOCK_BYTES) {
      const bytes = await source.read(spec.name, offset, Math.min(BLOCK_BYTES, size - offset))
      if (widens)
        widenToF32(spec.dtype, bytes, (data as Float32Array).subarray(offset / width, (offset + bytes.length) / width))
      else bytesOf(data, offset, bytes.length).set(bytes)
      await breathe()
    }
  }
}
