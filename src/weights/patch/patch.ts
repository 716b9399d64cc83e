import { quote, WeightSyncError } from '../../errors.js'
import { copyInto } from '../memory/buffers.js'
import { widenToF32 } from '../tensors/cast.js'
import { unitBytes } from '../tensors/dtypes.js'
import { formatShape, SPAN_BYTES, sameShape, type TensorSpec, tensorBytes } from '../tensors/layout.js'
import { scanOf, type TensorSource } from '../tensors/source.js'

/** Lets weights that are given as changes to `base` be read whole too. An F32 tensor may change a narrower float's. */
export function withBase(given: TensorSource, base: TensorSource): TensorSource {
  const scan = scanOf(base)
  let run: { name: string; offset: number; patch: Awaited<ReturnType<NonNullable<TensorSource['patch']>>> } | undefined
  let span: { name: string; offset: number; bytes: Uint8Array } | undefined
  async function spanAt(name: string, offset: number): Promise<Uint8Array> {
    if (span?.name === name && span.offset === offset) return span.bytes
    const spec = given.layout.get(name) as TensorSpec
    const length = Math.min(SPAN_BYTES, tensorBytes(spec) - offset)
    if (run?.name !== name || offset < run.offset || offset >= run.offset + (run.patch?.length ?? 0))
      run = { name, offset, patch: await given.patch?.(name, offset) }
    const bytes = new Uint8Array(length)
    if (!run.patch) copyInto(bytes, await given.read(name, offset, length))
    else {
      const held = base.layout.get(name)
      const widens = spec.dtype === 'F32' && (held?.dtype === 'BF16' || held?.dtype === 'F16')
      if (!held || (held.dtype !== spec.dtype && !widens) || !sameShape(held.shape, spec.shape))
        throw new WeightSyncError(
          'layout_mismatch',
          `The version that the changes are against has no tensor ${quote(name)} of ${spec.dtype} ${formatShape(spec.shape)}. Send that tensor whole.`,
        )
      if (widens) widenToF32(held.dtype, await scan.read(name, offset / 2, length / 2), new Float32Array(bytes.buffer))
      else copyInto(bytes, await scan.read(name, offset, length))
      const { indices, values } = run.patch
      const width = unitBytes(spec.dtype)
      for (let i = 0; i < indices.length; i++) {
        const at = indices[i] * width + run.offset - offset
        if (at >= 0 && at < length) bytes.set(values.subarray(i * width, (i + 1) * width), at)
      }
    }
    span = { name, offset, bytes }
    return bytes
  }
  return {
    layout: given.layout,
    async read(name, offset, length) {
      const bytes = new Uint8Array(length)
      for (let done = 0; done < length; ) {
        const within = (offset + done) % SPAN_BYTES
        const part = (await spanAt(name, offset + done - within)).subarray(within, within + length - done)
        bytes.set(part, done)
        done += part.length
      }
      return bytes
    },
  }
}
