// Other weights, seen in a model's layout. A difference is made against this view, so docs/protocol.md fixes it.

import { unwrapName } from '../../checkpoints/names.js'
import { castSource } from '../../weights/tensors/cast.js'
import type { DType } from '../../weights/tensors/dtypes.js'
import { isByteFile } from '../../weights/tensors/file-names.js'
import { BLOCK_BYTES, type Layout, type TensorSpec, tensorBytes } from '../../weights/tensors/layout.js'
import type { TensorSource } from '../../weights/tensors/source.js'
import { BASE_SAMPLES } from '../records/base.js'
import { SUMS } from './checks.js'

const isLoneFile = ({ tensors }: Layout): boolean => tensors.length === 1 && isByteFile(tensors[0].name)

/** For each untied tensor of `layout`, the name of the one in `other` that stands for it. */
export function counterparts(layout: Layout, other: Layout): Map<string, string> {
  if (isLoneFile(layout) && isLoneFile(other)) return new Map([[layout.tensors[0].name, other.tensors[0].name]])
  const unwrapped = new Map(other.tensors.map(({ name }) => [unwrapName(name), name]))
  const found = new Map<string, string>()
  for (const { name, tiedTo } of layout.tensors) {
    const theirs = other.get(name)?.name ?? unwrapped.get(unwrapName(name))
    if (theirs !== undefined && (tiedTo === undefined || !found.has(tiedTo))) found.set(tiedTo ?? name, theirs)
  }
  return found
}

/** Each tensor has its counterpart's bytes, cast if need be, and cut short or filled up with zeros. */
export function alignedTo(layout: Layout, other: TensorSource): TensorSource {
  const names = counterparts(layout, other.layout)
  const casts = new Map<DType, TensorSource>()
  const sourceOf = (name: string, dtype: DType): TensorSource => {
    if (other.layout.get(name)?.dtype === dtype || (dtype !== 'BF16' && dtype !== 'F16' && dtype !== 'F32'))
      return other
    const cast = casts.get(dtype) ?? castSource(other, dtype, [], true)
    casts.set(dtype, cast)
    return cast
  }
  const read: TensorSource['read'] = async (name, offset, length) => {
    const { dtype, tiedTo = name } = layout.get(name) as TensorSpec
    const theirs = names.get(tiedTo)
    if (theirs === undefined) return new Uint8Array(length)
    const source = sourceOf(theirs, dtype)
    const spec = source.layout.get(theirs) as TensorSpec
    const there = spec.dtype === dtype ? tensorBytes(spec) - offset : 0
    if (there >= length) return source.read(theirs, offset, length)
    const bytes = new Uint8Array(length)
    if (there > 0) bytes.set(await source.read(theirs, offset, there))
    return bytes
  }
  return { layout, read }
}

/** The checksum's values for the blocks that hold the middle of each of so many equal parts of the weights. */
export async function samplesOf(source: TensorSource, { ofBlock } = SUMS): Promise<string[]> {
  const { layout } = source
  const samples: string[] = []
  const next = (): number => Math.floor(((samples.length + 0.5) * layout.bytes) / BASE_SAMPLES)
  let start = 0
  for (const spec of layout.owners) {
    const bytes = tensorBytes(spec)
    while (next() < start + bytes) {
      const offset = Math.floor((next() - start) / BLOCK_BYTES) * BLOCK_BYTES
      const block = await source.read(spec.name, offset, Math.min(BLOCK_BYTES, bytes - offset))
      samples.push(ofBlock(block).toString(16).padStart(16, '0'))
    }
    start += bytes
  }
  return samples
}
