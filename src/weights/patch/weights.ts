import type { BlockPatch } from '../codecs/block-codec.js'
import type { Allocate } from '../memory/arrays.js'
import { copyInto } from '../memory/buffers.js'
import { type Pacing, timeSlicer } from '../pacing.js'
import { type TypedArray, unitBytes } from '../tensors/dtypes.js'
import { BLOCK_BYTES, type Block, type Layout } from '../tensors/layout.js'
import type { TensorSource, VersionSource } from '../tensors/source.js'
import { assemble, bytesOf, type TypedTensors } from '../tensors/tensors.js'

/** One version's values in memory. */
export interface Weights {
  readonly layout: Layout
  /** By the name of each untied tensor. */
  readonly arrays: ReadonlyMap<string, TypedArray>
  /** What each block should hash to. */
  readonly hashes: BigUint64Array
}

/** Every block has yet to be written. */
export async function emptyWeights(layout: Layout, allocate: Allocate, pacing: Pacing): Promise<Weights> {
  const arrays = new Map<string, TypedArray>()
  // Large allocations set off garbage collections.
  const breathe = timeSlicer(pacing)
  for (const owner of layout.owners) {
    arrays.set(owner.name, allocate(owner))
    await breathe()
  }
  return { layout, arrays, hashes: new BigUint64Array(layout.blocks.length) }
}

export function arrayOf(weights: Weights, name: string): TypedArray {
  return weights.arrays.get(weights.layout.get(name)?.tiedTo ?? name) as TypedArray
}

export function blockOf(weights: Weights, block: Block): Uint8Array {
  return bytesOf(arrayOf(weights, block.tensor.name), block.offset, block.length)
}

export function tensorsOf(weights: Weights): TypedTensors {
  return assemble(weights.layout, (owner) => arrayOf(weights, owner.name))
}

/** Its blocks may be read in any order, and stay valid for as long as the arrays are left alone. */
export function sourceOfWeights(weights: Weights): TensorSource & VersionSource {
  const ranges: TensorSource = {
    layout: weights.layout,
    read: async (name, offset, length) => bytesOf(arrayOf(weights, name), offset, length),
  }
  return { ...ranges, ranges, hashes: weights.hashes, readBlock: async (block) => blockOf(weights, block) }
}

/** Copies the first `length` bytes, in slices that leave the event loop running. */
export async function copyBytes(from: TypedArray, to: TypedArray, length: number, pacing: Pacing): Promise<void> {
  const breathe = timeSlicer(pacing)
  for (let offset = 0; offset < length; offset += 4 * BLOCK_BYTES) {
    const size = Math.min(4 * BLOCK_BYTES, length - offset)
    copyInto(bytesOf(to, offset, size), bytesOf(from, offset, size))
    await breathe()
  }
}

/** The tensors of `after`, tied ones too, whose blocks had other hashes `before`, in the same layout. */
export function changedNames(before: BigUint64Array | undefined, after: VersionSource): string[] {
  const { layout } = after
  const changed = new Set<string>()
  for (const block of before ? layout.blocks : []) {
    if (before?.[block.index] !== after.hashes[block.index]) changed.add(block.tensor.name)
  }
  return layout.tensors.filter(({ name, tiedTo }) => !before || changed.has(tiedTo ?? name)).map(({ name }) => name)
}

// One loop for each width, so that each stays monomorphic: this runs under the lock.
function scatter8(target: Uint8Array, indices: Uint32Array, values: Uint8Array): void {
  for (let i = 0; i < indices.length; i++) target[indices[i]] = values[i]
}

function scatter16(target: Uint16Array, indices: Uint32Array, values: Uint16Array): void {
  for (let i = 0; i < indices.length; i++) target[indices[i]] = values[i]
}

function scatter32(target: Int32Array, indices: Uint32Array, values: Int32Array): void {
  for (let i = 0; i < indices.length; i++) target[indices[i]] = values[i]
}

function scatter64(target: Int32Array, indices: Uint32Array, values: Int32Array): void {
  for (let i = 0; i < indices.length; i++) {
    target[2 * indices[i]] = values[2 * i]
    target[2 * indices[i] + 1] = values[2 * i + 1]
  }
}

/** Writes the new bytes of a run of blocks, or only the changed units, into its tensor's array. */
export function writeBlock(array: TypedArray, block: Block, change: BlockPatch | Uint8Array): void {
  const target = bytesOf(array, block.offset, block.length)
  if (change instanceof Uint8Array) copyInto(target, change)
  else applyPatch(target, unitBytes(block.tensor.dtype), change)
}

/** `target` and the values are aligned to units of that `width`. */
export function applyPatch(target: Uint8Array, width: number, { indices, values }: BlockPatch): void {
  const halves = (bytes: Uint8Array): Uint16Array => new Uint16Array(bytes.buffer, bytes.byteOffset, bytes.length / 2)
  const words = (bytes: Uint8Array): Int32Array => new Int32Array(bytes.buffer, bytes.byteOffset, bytes.length / 4)
  if (width === 1) scatter8(target, indices, values)
  else if (width === 2) scatter16(halves(target), indices, halves(values))
  else if (width === 4) scatter32(words(target), indices, words(values))
  else scatter64(words(target), indices, words(values))
}
