import { quote, WeightSyncError } from '../errors.js'
import { widenToF32 } from './cast.js'
import { parseDType, unitBytes } from './dtypes.js'
import { isFloat } from './floats.js'
import { BLOCK_BYTES, formatShape, sameShape, type TensorSpec, tensorBytes } from './layout.js'
import { timeSlicer } from './source.js'
import { bytesOf, checkData, type TensorsInput, tensorEntries } from './tensors.js'
import { arrayOf, type Weights } from './weights.js'

/** Fills the caller's arrays, which may be any of the model's tensors. All are checked before any is written. */
export async function copyOut(weights: Weights, targets: TensorsInput, skipped: ReadonlySet<string>): Promise<void> {
  const jobs = tensorEntries(targets).map(([name, { dtype: given, shape, data }]) => {
    const spec = weights.layout.get(name)
    const dtype = parseDType(given)
    if (!spec) throw new WeightSyncError('layout_mismatch', `The model has no tensor ${quote(name)}. Leave it out.`)
    if (!sameShape(spec.shape, shape)) {
      throw new WeightSyncError(
        'shape_mismatch',
        `Tensor ${quote(name)} has shape ${formatShape(spec.shape)}, not ${formatShape(shape)}.`,
      )
    }
    const widens = dtype === 'F32' && data instanceof Float32Array && isFloat(spec.dtype) && unitBytes(spec.dtype) < 4
    if (dtype !== spec.dtype && !widens) {
      throw new WeightSyncError(
        'layout_mismatch',
        `Tensor ${quote(name)} is ${spec.dtype}, which does not fit ${dtype} exactly. Give an array of its own dtype.`,
      )
    }
    checkData({ name, dtype, shape } satisfies TensorSpec, data)
    return { spec, data, widens }
  })
  const breathe = timeSlicer()
  for (const { spec, data, widens } of jobs.filter((job) => !skipped.has(job.spec.tiedTo ?? job.spec.name))) {
    const width = unitBytes(spec.dtype)
    for (let offset = 0, size = tensorBytes(spec); offset < size; offset += BLOCK_BYTES) {
      const bytes = bytesOf(arrayOf(weights, spec.name), offset, Math.min(BLOCK_BYTES, size - offset))
      if (widens)
        widenToF32(spec.dtype, bytes, (data as Float32Array).subarray(offset / width, (offset + bytes.length) / width))
      else bytesOf(data, offset, bytes.length).set(bytes)
      await breathe()
    }
  }
}
