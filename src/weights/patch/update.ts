import type { BlockChange, BlockPatch } from '../codecs/block-codec.js'
import type { Allocate } from '../memory/arrays.js'
import { copyInto, copyOf } from '../memory/buffers.js'
import type { Allowance } from '../memory/ledger.js'
import type { Pacing } from '../pacing.js'
import { type TypedArray, unitBytes } from '../tensors/dtypes.js'
import { type Block, type TensorSpec, tensorBytes } from '../tensors/layout.js'
import { bytesOf } from '../tensors/tensors.js'
import type { Change, ChangePart } from './change.js'
import { arrayOf, blockOf, copyBytes, type Weights, writeBlock } from './weights.js'

interface Patched {
  blocks: { block: Block; change: BlockPatch | Uint8Array }[]
  bytes: number
}

/** A tensor is rebuilt beside the live one once its patches pass this share of it, so the lock is held only briefly. */
const PATCH_SHARE = 1 / 4
/** How much of a big tensor is enough to judge that share by. */
const SAMPLE_BYTES = 16 * 2 ** 20

/**
 * The step from one version's weights to the next, prepared without touching them: patches to scatter for tensors
 * that change little, and new arrays for the rest.
 */
export class Update {
  readonly base: Weights
  readonly hashes: BigUint64Array
  readonly #patched = new Map<TensorSpec, Patched>()
  readonly #replaced = new Map<TensorSpec, TypedArray>()
  readonly #allowance: Allowance
  readonly #allocate: Allocate
  readonly #pacing: Pacing

  constructor(base: Weights, allowance: Allowance, allocate: Allocate, pacing: Pacing) {
    this.base = base
    this.hashes = base.hashes.slice()
    this.#allowance = allowance
    this.#allocate = allocate
    this.#pacing = pacing
  }

  /** Takes every block, in order and in runs. New bytes are not needed once this call has returned. */
  async put(block: Block, hashes: readonly bigint[], change: BlockChange): Promise<void> {
    const { tensor } = block
    this.hashes.set(hashes, block.index)
    const replacement = this.#replaced.get(tensor)
    if (replacement) return this.#rewrite(replacement, block, change)
    if (change === 'unchanged') return

    const patched = this.#patched.get(tensor) ?? { blocks: [], bytes: 0 }
    const size = change instanceof Uint8Array ? change.length : change.indices.byteLength + change.values.length
    const judgedBy = Math.max(block.offset + block.length, Math.min(tensorBytes(tensor), SAMPLE_BYTES))
    if (patched.bytes + size > judgedBy * PATCH_SHARE) {
      this.#allowance.take(tensorBytes(tensor) - patched.bytes)
      const array = this.#allocate(tensor)
      this.#rewrite(array, block, change)
      return this.#replace(tensor, array, block.offset)
    }
    this.#allowance.take(size)
    patched.blocks.push({ block, change: change instanceof Uint8Array ? copyOf(change) : change })
    patched.bytes += size
    this.#patched.set(tensor, patched)
  }

  /** Puts into `target` the next version's bytes of a span, as far as its blocks have been put. */
  copySpan(span: Block, target: Uint8Array): void {
    const { tensor, offset, length } = span
    const replacement = this.#replaced.get(tensor)
    copyInto(target, bytesOf(replacement ?? arrayOf(this.base, tensor.name), offset, length))
    for (const { block, change } of this.#patched.get(tensor)?.blocks ?? [])
      if (block.offset >= offset && block.offset < offset + length)
        writeBlock(target, { ...block, offset: block.offset - offset }, change)
  }

  /** The tensors that `apply` would write to although someone else holds them. */
  leased(isShared: (array: TypedArray) => boolean): TensorSpec[] {
    return [...this.#patched.keys()].filter((tensor) => isShared(arrayOf(this.base, tensor.name)))
  }

  /** Gives these tensors new arrays, so that `apply` leaves their old ones alone. */
  async unshare(tensors: TensorSpec[]): Promise<void> {
    for (const tensor of tensors) {
      this.#allowance.take(tensorBytes(tensor))
      await this.#replace(tensor, this.#allocate(tensor), tensorBytes(tensor))
    }
  }

  /** Cannot fail. Afterwards `base` is no longer whole. */
  apply(): Weights {
    const arrays = new Map(this.base.arrays)
    for (const [tensor, { blocks }] of this.#patched) {
      const array = arrayOf(this.base, tensor.name)
      for (const { block, change } of blocks) writeBlock(array, block, change)
    }
    for (const [tensor, array] of this.#replaced) arrays.set(tensor.name, array)
    return { layout: this.base.layout, arrays, hashes: this.hashes }
  }

  /** The changed units of each tensor for which they are known. */
  sparseChanges(): Map<string, Change> {
    const changes = new Map<string, Change>()
    for (const [tensor, { blocks }] of this.#patched) {
      const width = unitBytes(tensor.dtype)
      if (tensorBytes(tensor) / width > 2 ** 32) continue
      const parts = blocks.map(({ block, change }): ChangePart => {
        const first = block.offset / width
        if (change instanceof Uint8Array)
          return { first, indices: undefined, count: change.length / width, values: change }
        return { first, indices: change.indices, count: change.indices.length, values: change.values }
      })
      changes.set(tensor.name, parts)
    }
    return changes
  }

  #rewrite(array: TypedArray, block: Block, change: BlockChange): void {
    if (!(change instanceof Uint8Array)) writeBlock(array, block, blockOf(this.base, block))
    if (change !== 'unchanged') writeBlock(array, block, change)
  }

  async #replace(tensor: TensorSpec, array: TypedArray, bytesToCopy: number): Promise<void> {
    await copyBytes(arrayOf(this.base, tensor.name), array, bytesToCopy, this.#pacing)
    for (const { block, change } of this.#patched.get(tensor)?.blocks ?? []) writeBlock(array, block, change)
    this.#patched.delete(tensor)
    this.#replaced.set(tensor, array)
  }
}
