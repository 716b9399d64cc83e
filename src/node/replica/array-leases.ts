import type { MemoryLedger } from '../../weights/memory/ledger.js'
import type { Update } from '../../weights/patch/update.js'
import { type Patches, sourceOfLayers, sourceOfWeights, type Weights } from '../../weights/patch/weights.js'
import type { TypedArray } from '../../weights/tensors/dtypes.js'
import type { Opened, OpenOptions } from './holder.js'

/** Once a light lease keeps patches of this share of the model, copying its tensors is the smaller cost. */
const MOST_PATCHES = 1 / 4

interface Lease {
  weights: Weights
  /** What it keeps from being reused: its arrays, and the slabs of its layers. */
  held: TypedArray[]
  /** For a light one: what takes the arrays back to its version, in order. */
  layers: Patches[]
  /** How many more bytes of patches it may take. Below 0, its arrays must stay as they are. */
  spare: number
  ended?: Promise<void>
}

/** Keeps versions readable while their arrays' holder moves on: by copying tensors, or by the patches that undo that. */
export class ArrayLeases {
  readonly #memory: MemoryLedger
  readonly #leases = new Set<Lease>()

  constructor(memory: MemoryLedger) {
    this.#memory = memory
  }

  /** Each settles when a brief one ends. */
  get brief(): Promise<void>[] {
    return [...this.#leases].flatMap(({ ended }) => ended ?? [])
  }

  /** A light one may have an `overlay` on the arrays, which lies in the `slabs`. */
  take(
    weights: Weights,
    slabs: readonly TypedArray[],
    { isLight, isBrief }: OpenOptions,
    overlay?: Patches,
  ): Pick<Opened, 'source' | 'release'> {
    const { promise, resolve } = Promise.withResolvers<void>()
    const lease: Lease = {
      weights,
      held: [...weights.arrays.values(), ...slabs],
      layers: overlay ? [overlay] : [],
      spare: isLight ? weights.layout.bytes * MOST_PATCHES : -1,
      ended: isBrief ? promise : undefined,
    }
    this.#memory.addUser(lease.held)
    this.#leases.add(lease)
    const release = (): void => {
      this.#memory.removeUser(lease.held.splice(0))
      this.#leases.delete(lease)
      resolve()
    }
    return { source: isLight ? sourceOfLayers(weights, lease.layers) : sourceOfWeights(weights), release }
  }

  areSafeFrom(update: Update): boolean {
    return [...this.#leases].every(
      (lease) => (lease.spare >= 0 && update.undo !== undefined) || atRisk(lease, update).length === 0,
    )
  }

  async protectFrom(update: Update): Promise<void> {
    for (const lease of [...this.#leases]) if (lease.spare < 0) await update.unshare(atRisk(lease, update))
    if (!update.undo && !this.areSafeFrom(update)) await update.makeUndo()
  }

  /** Call it once they `areSafeFrom` the update, in the tick in which that begins to be applied. */
  giveUndo(update: Update): void {
    for (const lease of this.#leases) {
      const names = atRisk(lease, update)
      if (names.length === 0) continue
      lease.layers.unshift(new Map(names.map((name) => [name, update.undo?.get(name) ?? []])))
      lease.held.push(...update.slabs)
      lease.spare -= update.slabs.reduce((sum, { byteLength }) => sum + byteLength, 0)
      this.#memory.addUser(update.slabs)
    }
  }
}

/** The tensors whose arrays the update would write to, although the lease has them. */
function atRisk({ weights }: Lease, { base, patches }: Update): string[] {
  return [...patches.keys()].filter((name) => weights.arrays.get(name) === base.arrays.get(name))
}
