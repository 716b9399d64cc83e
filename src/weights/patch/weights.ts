import { sumsAgree } from '../codecs/checksum.js'
import type { Allocate } from '../memory/arrays.js'
import { copyInto } from '../memory/buffers.js'
import { type Pacing, timeSlicer } from '../pacing.js'
import type { TypedArray } from '../tensors/dtypes.js'
import { type Block, blocksIn, type Layout } from '../tensors/layout.js'
import type { HeldSource, Patch, TensorSource, VersionSource } from '../tensors/source.js'
import { assemble, bytesOf, type TypedTensors } from '../tensors/tensors.js'
import { applyPatch } from './patch.js'

/** One version's values in memory. */
export interface Weights {
  readonly layout: Layout
  /** By the name of each untied tensor. */
  readonly arrays: ReadonlyMap<string, TypedArray>
  /** What each block should sum to. */
  readonly blockSums: BigUint64Array
}

/** By the name of each untied tensor that has any, in order. */
export type Patches = ReadonlyMap<string, readonly { run: Block; patch: Patch }[]>

/** Every block has yet to be written. */
export async function emptyWeights(layout: Layout, allocate: Allocate, pacing: Pacing): Promise<Weights> {
  const arrays = new Map<string, TypedArray>()
  // Large allocations set off garbage collections.
  const breathe = timeSlicer(pacing)
  for (const owner of layout.owners) {
    arrays.set(owner.name, allocate(owner))
    await breathe()
  }
  return { layout, arrays, blockSums: new BigUint64Array(layout.blocks.length) }
}

export function arrayOf(weights: Weights, name: string): TypedArray {
  return weights.arrays.get(weights.layout.get(name)?.tiedTo ?? name) as TypedArray
}

export function runIn(weights: Weights, { tensor, offset, length }: Block): Uint8Array {
  return bytesOf(arrayOf(weights, tensor.name), offset, length)
}

export function writeRun(weights: Weights, run: Block, patch: Patch): void {
  applyPatch(runIn(weights, run), run.offset, run, patch)
}

export function tensorsOf(weights: Weights): TypedTensors {
  return assemble(weights.layout, (owner) => arrayOf(weights, owner.name))
}

/** What it gives stays valid for as long as the arrays are left alone. */
export function sourceOfWeights(weights: Weights): HeldSource {
  const ranges: TensorSource = {
    layout: weights.layout,
    read: async (name, offset, length) => bytesOf(arrayOf(weights, name), offset, length),
  }
  return { ...ranges, ranges, blockSums: weights.blockSums, readBlock: async (block) => runIn(weights, block) }
}

/**
 * The arrays with each of the `layers` on top, in order. Every read is a copy, so the arrays may be patched at any
 * time, if the first layer undoes that by then.
 */
export function sourceOfLayers(weights: Weights, layers: readonly Patches[]): HeldSource {
  const { layout, blockSums } = weights
  const readInto = (bytes: Uint8Array, name: string, offset: number): Uint8Array => {
    const owner = layout.get(name)?.tiedTo ?? name
    copyInto(bytes, bytesOf(arrayOf(weights, owner), offset, bytes.length))
    for (const layer of layers)
      for (const { run, patch } of layer.get(owner) ?? []) applyPatch(bytes, offset, run, patch)
    return bytes
  }
  const scan = (): TensorSource => {
    let memory = new Uint8Array(0)
    const read: TensorSource['read'] = async (name, offset, length) => {
      if (memory.length < length) memory = new Uint8Array(length)
      return readInto(memory.subarray(0, length), name, offset)
    }
    return { layout, read }
  }
  const read: TensorSource['read'] = async (name, offset, length) => readInto(new Uint8Array(length), name, offset)
  const blocks = scan()
  const readBlock = ({ tensor, offset, length }: Block) => blocks.read(tensor.name, offset, length)
  return { layout, blockSums, read, scan, readBlock, ranges: { layout, read, scan } }
}

/** The tensors of `after`, tied ones too, whose blocks had other sums `before`, in the same layout. */
export function changedNames(before: BigUint64Array | undefined, { layout, blockSums }: VersionSource): string[] {
  const differs = (run: Block): boolean =>
    !before || !sumsAgree(before.subarray(run.index, run.index + blocksIn(run)), blockSums, run.index)
  return layout.tensors.map(({ name }) => name).filter((name) => differs(layout.runOf(name)))
}
