import type { Allocate } from '../memory/arrays.js'
import { copyInto } from '../memory/buffers.js'
import type { Allowance, MemoryLedger } from '../memory/ledger.js'
import { timeSlicer } from '../pacing.js'
import { type TypedArray, unitBytes } from '../tensors/dtypes.js'
import { type Block, partOf, SPAN_BYTES, spansIn, tensorBytes } from '../tensors/layout.js'
import type { Patch } from '../tensors/source.js'
import { bytesOf } from '../tensors/tensors.js'
import { type Coding, INLINE_WORKERS, type Jobs } from './jobs.js'
import { Listing } from './listing.js'
import { applyPatch, type ListPatch, patchBytes } from './patch.js'
import { type Patches, runIn, type Weights, writeRun } from './weights.js'

/** A tensor is rebuilt beside the live one once its patches pass this share of it, so the lock is held only briefly. */
const PATCH_SHARE = 1 / 4
/** How much of a big tensor is enough to judge that share by. */
const SAMPLE_BYTES = 16 * 2 ** 20
/** Patches are kept in slabs of one size for each model, so that each step reuses the memory of an earlier one. */
const SLAB = { share: 1 / 128, least: 64, most: 4 * 2 ** 20 }

export interface UpdateNeeds {
  memory: MemoryLedger
  allowance: Allowance
  allocate: Allocate
  coding: Coding
}

/**
 * The step from one version's weights to the next, prepared without touching them: patches to scatter for tensors
 * that change little, and new arrays for the rest.
 */
export class Update {
  readonly base: Weights
  readonly patches = new Map<string, { run: Block; patch: Patch }[]>()
  /** What the patches lie in. Until `release`, the update is one of their users. */
  readonly slabs: TypedArray[] = []
  readonly #needs: UpdateNeeds
  readonly #breathe: () => Promise<void>
  /** Each new array is right up to `filled`. */
  readonly #replaced = new Map<string, { array: TypedArray; filled: number }>()
  #spare: Uint8Array = new Uint8Array(0)
  /** Of the tensor that is being put: the size of its patches, and where in the slabs they begin. */
  #open = { name: undefined as string | undefined, bytes: 0, slabs: 0, spare: this.#spare }
  #undo: Patches | undefined
  #isReleased = false

  constructor(base: Weights, needs: UpdateNeeds) {
    this.base = base
    this.#needs = needs
    this.#breathe = timeSlicer(needs.coding)
  }

  /** If it fails for want of memory, nothing has changed. */
  async put(run: Block, patch: Patch): Promise<void> {
    const { tensor, offset, length } = run
    if (this.#open.name !== tensor.name)
      this.#open = { name: tensor.name, bytes: 0, slabs: this.slabs.length, spare: this.#spare }
    const earlier = this.patches.get(tensor.name) ?? []
    const bytes = this.#open.bytes + patchBytes(patch)
    const judgedBy = Math.max(offset + length, Math.min(tensorBytes(tensor), SAMPLE_BYTES))
    if (!this.#replaced.has(tensor.name) && bytes <= judgedBy * PATCH_SHARE) {
      earlier.push({ run, patch: this.#keep(run, patch) })
      this.patches.set(tensor.name, earlier)
      this.#open.bytes = bytes
      return
    }
    const replacement = await this.#replace(tensor.name, patch.indices ? offset + length : offset)
    applyPatch(bytesOf(replacement.array, offset, length), offset, run, patch)
    replacement.filled = offset + length
    this.#needs.memory.removeUser(this.slabs.splice(this.#open.slabs))
    this.#spare = this.#open.spare
  }

  /** The result, but for `patches`. Call it once all have been put. */
  async finish(blockSums: BigUint64Array): Promise<Weights> {
    const { layout } = this.base
    const arrays = new Map(this.base.arrays)
    for (const name of this.#replaced.keys()) arrays.set(name, (await this.#replace(name)).array)
    return { layout, arrays, blockSums }
  }

  /** Gives these tensors new arrays, so that `apply` leaves their old ones alone. */
  async unshare(names: readonly string[]): Promise<void> {
    for (const name of names) await this.#replace(name)
  }

  /** Puts into `target` the next version's bytes of a span, as far as it has been put. */
  copySpan(span: Block, target: Uint8Array): void {
    const { tensor, offset, length } = span
    const { array, filled = 0 } = this.#replaced.get(tensor.name) ?? {}
    copyInto(target, array && offset < filled ? bytesOf(array, offset, length) : runIn(this.base, span))
    for (const { run, patch } of this.patches.get(tensor.name) ?? []) applyPatch(target, offset, run, patch)
  }

  /** What takes the result back to the base, once `makeUndo` has run. */
  get undo(): Patches | undefined {
    return this.#undo
  }

  async makeUndo(): Promise<void> {
    const undo = new Map<string, { run: Block; patch: Patch }[]>()
    await this.#eachJob(this.#needs.coding, async (jobs, run, patch) => {
      const values = this.#room(patch.values.length)
      const earlier = undo.get(run.tensor.name) ?? []
      earlier.push({ run, patch: { ...patch, values } })
      undo.set(run.tensor.name, earlier)
      if (!patch.indices) return copyInto(values, runIn(this.base, run))
      await jobs.add({ kind: 'gather', ...this.#jobOf(run, patch) }, (_, olds) => copyInto(values, olds))
      await this.#breathe()
    })
    this.#undo = undo
  }

  /** Scatters the patches over the base's arrays. It cannot fail, since writing a value twice does no harm. */
  async apply(): Promise<void> {
    const write = async (jobs: Jobs, run: Block, patch: Patch): Promise<unknown> =>
      patch.indices ? jobs.add({ kind: 'scatter', ...this.#jobOf(run, patch) }) : writeRun(this.base, run, patch)
    await this.#eachJob(this.#needs.coding, write).catch(() => this.#eachJob({ workers: INLINE_WORKERS }, write))
  }

  /** The runs that it changes, in order. Those with no patch have new arrays. */
  *runs(): Iterable<{ run: Block; patch?: Patch }> {
    const { layout } = this.base
    const names = [...this.patches.keys(), ...this.#replaced.keys()]
    for (const name of names.sort((a, b) => layout.ownerIndex(a) - layout.ownerIndex(b)))
      yield* this.patches.get(name) ?? [...spansIn(layout.runOf(name))].map((run) => ({ run }))
  }

  release(): void {
    if (!this.#isReleased) this.#needs.memory.removeUser(this.slabs)
    this.#isReleased = true
    this.#needs.allowance.release()
  }

  #jobOf(run: Block, patch: Patch) {
    const { indices, origin, values } = patch as ListPatch
    return { dtype: run.tensor.dtype, base: runIn(this.base, run), indices, origin, bytes: values }
  }

  #eachJob(
    { workers }: Pick<Coding, 'workers'>,
    visit: (jobs: Jobs, run: Block, patch: Patch) => Promise<unknown>,
  ): Promise<unknown> {
    return workers.run(this.base.layout.bytes, async (jobs) => {
      for (const patches of this.patches.values()) for (const { run, patch } of patches) await visit(jobs, run, patch)
    })
  }

  #keep({ tensor }: Block, patch: Patch): Patch {
    const width = unitBytes(tensor.dtype)
    if (patch.indices)
      return Listing.copy(patch as ListPatch, width, this.#room(Listing.bytes(patch.indices.length, width)))
    const values = this.#room(patch.values.length)
    copyInto(values, patch.values)
    return { values }
  }

  #room(bytes: number): Uint8Array {
    const { memory, allocate } = this.#needs
    if (this.#spare.length < bytes) {
      const wanted = Math.min(SLAB.most, Math.max(SLAB.least, this.base.layout.bytes * SLAB.share))
      const grain = 2 ** Math.ceil(Math.log2(wanted))
      const size = Math.ceil(bytes / grain) * grain
      memory.require(size, this.#needs.allowance.purpose)
      this.#spare = allocate({ dtype: 'U8', shape: [size] }, true) as Uint8Array
      this.slabs.push(this.#spare)
      memory.addUser([this.#spare])
    }
    const room = this.#spare.subarray(0, bytes)
    this.#spare = this.#spare.subarray(Listing.aligned(bytes))
    return room
  }

  /** Gives the tensor a new array if it has none, and makes that right up to `end`. */
  async #replace(name: string, end?: number): Promise<{ array: TypedArray; filled: number }> {
    const whole = this.base.layout.runOf(name)
    let replacement = this.#replaced.get(name)
    if (!replacement) {
      this.#needs.allowance.take(whole.length)
      replacement = { array: this.#needs.allocate(whole.tensor), filled: 0 }
    }
    while (replacement.filled < (end ?? whole.length)) {
      const span = partOf(whole, replacement.filled, SPAN_BYTES)
      this.copySpan(span, bytesOf(replacement.array, span.offset, span.length))
      replacement.filled += span.length
      await this.#breathe()
    }
    this.#replaced.set(name, replacement)
    this.patches.delete(name)
    return replacement
  }
}
