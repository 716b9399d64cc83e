import { quote, WeightSyncError } from '../../errors.js'
import { copyInto } from '../memory/buffers.js'
import { widenToF32 } from '../tensors/cast.js'
import { unitBytes } from '../tensors/dtypes.js'
import { type Block, formatShape, partOf, SPAN_BYTES, sameShape, type TensorSpec } from '../tensors/layout.js'
import { type SparseRun, scanOf, type TensorSource } from '../tensors/source.js'
import { applyPatch, checkIndices } from './patch.js'

/** Lets weights that are given as changes to `base` be read whole too. An F32 tensor may change a narrower float's. */
export function withBase(given: TensorSource, base: TensorSource): TensorSource {
  const scan = scanOf(base)
  const memory = new Uint8Array(Math.min(SPAN_BYTES, given.layout.bytes))
  /** The last span that was asked about, or the run that it began. */
  let open: { run: Block; patch: SparseRun | undefined } | undefined
  let loaded: { span: Block; bytes: Uint8Array } | undefined
  const covers = (run: Block | undefined, { tensor, offset }: Block): boolean =>
    run?.tensor === tensor && offset >= run.offset && offset < run.offset + run.length

  async function patchAt(span: Block): Promise<SparseRun | undefined> {
    const { name, dtype, shape } = span.tensor
    const patch = await given.patch?.(name, span.offset)
    const held = heldAs(name)
    const widens = dtype === 'F32' && (held?.dtype === 'BF16' || held?.dtype === 'F16')
    if (patch && (!held || (held.dtype !== dtype && !widens) || !sameShape(held.shape, shape))) {
      const message = `The version that the changes are against has no tensor ${quote(name)} of ${dtype} ${formatShape(shape)}.`
      throw new WeightSyncError('layout_mismatch', `${message} Send that tensor whole.`)
    }
    open = { run: { ...span, length: patch?.length ?? span.length }, patch }
    return patch
  }

  /** The base may know a tensor only by a name that is tied to it. */
  const heldAs = (name: string): TensorSpec | undefined =>
    base.layout.get(name) ??
    given.layout.tensors.flatMap((spec) => (spec.tiedTo === name && base.layout.get(spec.name)) || [])[0]

  async function load(span: Block): Promise<Uint8Array> {
    const { tensor, offset, length } = span
    if (!covers(open?.run, span)) {
      const fresh = await patchAt(span)
      if (fresh) checkIndices(fresh, fresh.length / unitBytes(tensor.dtype))
    }
    if (!open?.patch) return given.read(tensor.name, offset, length)
    const { name, dtype } = heldAs(tensor.name) as TensorSpec
    const bytes = memory.subarray(0, length)
    if (dtype === tensor.dtype) copyInto(bytes, await scan.read(name, offset, length))
    else
      widenToF32(dtype, await scan.read(name, offset / 2, length / 2), new Float32Array(memory.buffer, 0, length / 4))
    applyPatch(bytes, offset, open.run, open.patch)
    return bytes
  }

  const spanAt = (name: string, offset: number): Block =>
    partOf(given.layout.runOf(name), offset - (offset % SPAN_BYTES), SPAN_BYTES)

  const read: TensorSource['read'] = async (name, offset, length) => {
    if (length === 0) return new Uint8Array(0)
    const span = spanAt(name, offset)
    if (!loaded || !covers(loaded.span, span)) loaded = { span, bytes: await load(span) }
    const first = loaded.bytes.subarray(offset - span.offset, offset - span.offset + length)
    if (first.length === length) return first
    return Buffer.concat([new Uint8Array(first), await read(name, offset + first.length, length - first.length)])
  }
  const patch: TensorSource['patch'] = (name, offset) => {
    loaded = undefined
    return patchAt(spanAt(name, offset))
  }
  return { layout: given.layout, read, patch, sums: async () => given.sums?.() ?? new Map() }
}
