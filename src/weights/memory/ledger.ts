import { EventEmitter } from 'node:events'
import { formatBytes, hasCode, WeightSyncError } from '../../errors.js'
import type { TypedArray } from '../tensors/dtypes.js'

/** Room in the memory budget for work in progress. Release it when the work ends, either way. */
export interface Allowance {
  /** Begins the message of a refusal. */
  readonly purpose: string
  readonly taken: number
  take(bytes: number): void
  release(): void
}

export const lacksMemory = (error: unknown): boolean =>
  hasCode(error, 'over_budget') && error.details.budget === 'memory'

/** Counts the arrays of versions, each once however many share it, and the room promised to work in progress. */
export class MemoryLedger extends EventEmitter<{ unused: [array: TypedArray] }> {
  readonly budget: number
  readonly #users = new Map<TypedArray, number>()
  readonly #otherUse: () => number
  #arrayBytes = 0
  #promisedBytes = 0

  constructor(budget: number, otherUse: () => number = () => 0) {
    super()
    this.budget = budget
    this.#otherUse = otherUse
  }

  get arrayBytes(): number {
    return this.#arrayBytes
  }

  get promisedBytes(): number {
    return this.#promisedBytes
  }

  get used(): number {
    return this.#arrayBytes + this.#promisedBytes + this.#otherUse()
  }

  get free(): number {
    return this.budget - this.used
  }

  addUser(arrays: Iterable<TypedArray>): void {
    for (const array of arrays) {
      const users = this.#users.get(array) ?? 0
      if (users === 0) this.#arrayBytes += array.byteLength
      this.#users.set(array, users + 1)
    }
  }

  removeUser(arrays: Iterable<TypedArray>): void {
    for (const array of arrays) {
      const users = this.#users.get(array) ?? 0
      if (users > 1) this.#users.set(array, users - 1)
      else if (this.#users.delete(array)) {
        this.#arrayBytes -= array.byteLength
        this.emit('unused', array)
      }
    }
  }

  /** An array with a second user belongs to a lease too. */
  isShared(array: TypedArray): boolean {
    return (this.#users.get(array) ?? 0) > 1
  }

  /** Throws unless this many more bytes fit. */
  require(bytes: number, purpose: string): void {
    const shortfall = bytes - this.free
    if (shortfall <= 0 || bytes <= 0) return
    throw new WeightSyncError(
      'over_budget',
      `${purpose} needs ${formatBytes(shortfall)} more than the memory budget of ${formatBytes(this.budget)} ` +
        'has left. Release leases, or raise --max-memory.',
      { details: { shortfall, budget: 'memory' } },
    )
  }

  allowance(purpose: string): Allowance {
    let taken = 0
    return {
      purpose,
      get taken() {
        return taken
      },
      take: (bytes) => {
        this.require(bytes, purpose)
        taken += bytes
        this.#promisedBytes += bytes
      },
      release: () => {
        this.#promisedBytes -= taken
        taken = 0
      },
    }
  }
}

/**
 * Memory for something other than weights, such as messages on their way. The first `spare` bytes are part of the
 * process's own overhead, so that a budget which the weights fill still lets the node talk. The rest counts.
 */
export class MemoryPool {
  readonly #ledger: MemoryLedger
  readonly #onRelease = new Set<() => void>()
  #spare: number
  #users = 0

  constructor(ledger: MemoryLedger, spare: number) {
    this.#ledger = ledger
    this.#spare = spare
  }

  /** What could be taken now without counting against the budget. */
  get spare(): number {
    return this.#spare
  }

  /** The most that could be taken now. */
  get free(): number {
    return this.#spare + Math.max(0, this.#ledger.free)
  }

  /** Whether waiting could bring more room. */
  get isInUse(): boolean {
    return this.#users > 0
  }

  /** Throws `over_budget`, or returns what gives the room back. */
  take(bytes: number, purpose: string): () => void {
    const fromSpare = Math.min(bytes, this.#spare)
    const rest = this.#ledger.allowance(purpose)
    rest.take(bytes - fromSpare)
    this.#spare -= fromSpare
    this.#users++
    let released = false
    return () => {
      if (released) return
      released = true
      rest.release()
      this.#spare += fromSpare
      this.#users--
      for (const wake of [...this.#onRelease]) wake()
    }
  }

  /** As `take`, but first waits for others to finish, for as long as that could help. */
  async takeInTurn(bytes: number, purpose: string, signal: AbortSignal): Promise<() => void> {
    while (bytes > this.free && this.isInUse) {
      signal.throwIfAborted()
      await new Promise<void>((resolve) => {
        const wake = (): void => {
          this.#onRelease.delete(wake)
          signal.removeEventListener('abort', wake)
          resolve()
        }
        this.#onRelease.add(wake)
        signal.addEventListener('abort', wake)
      })
    }
    return this.take(bytes, purpose)
  }
}
