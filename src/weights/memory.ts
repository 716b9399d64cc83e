import { formatBytes, WeightSyncError } from '../errors.js'
import type { TypedArray } from './dtypes.js'

/** Room in the memory budget for work in progress. Release it when the work ends, either way. */
export interface Allowance {
  take(bytes: number): void
  release(): void
}

/** Counts the arrays that versions hold, each once however many share it, and the room promised to work in progress. */
export class MemoryLedger {
  readonly budget: number
  readonly #holders = new Map<TypedArray, number>()
  readonly #otherUse: () => number
  #bytes = 0

  constructor(budget: number, otherUse: () => number = () => 0) {
    this.budget = budget
    this.#otherUse = otherUse
  }

  get used(): number {
    return this.#bytes + this.#otherUse()
  }

  hold(arrays: Iterable<TypedArray>): void {
    for (const array of arrays) {
      const holders = this.#holders.get(array) ?? 0
      if (holders === 0) this.#bytes += array.byteLength
      this.#holders.set(array, holders + 1)
    }
  }

  drop(arrays: Iterable<TypedArray>): void {
    for (const array of arrays) {
      const holders = this.#holders.get(array) ?? 0
      if (holders > 1) this.#holders.set(array, holders - 1)
      else if (this.#holders.delete(array)) this.#bytes -= array.byteLength
    }
  }

  /** An array with a second holder belongs to a lease, and must not be patched. */
  isShared(array: TypedArray): boolean {
    return (this.#holders.get(array) ?? 0) > 1
  }

  allowance(purpose: string): Allowance {
    let taken = 0
    return {
      take: (bytes) => {
        const shortfall = this.used + bytes - this.budget
        if (shortfall > 0 && bytes > 0) {
          throw new WeightSyncError(
            'over_budget',
            `${purpose} needs ${formatBytes(shortfall)} more than the memory budget of ${formatBytes(this.budget)} ` +
              'has left. Release leases, or raise --max-memory.',
            { details: { shortfall } },
          )
        }
        taken += bytes
        this.#bytes += bytes
      },
      release: () => {
        this.#bytes -= taken
        taken = 0
      },
    }
  }
}
