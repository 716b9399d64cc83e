// Where the arrays of live versions come from.
import type { Clock } from '../../clock.js'
import { DTYPES, type TypedArray } from '../tensors/dtypes.js'
import { type TensorSpec, tensorBytes } from '../tensors/layout.js'
import { allocate } from '../tensors/tensors.js'
import type { MemoryLedger } from './ledger.js'

const SPARE_MS = 60_000
const LOOK_MS = 1000
/** Less than this is not worth a full collection. */
const GARBAGE_BYTES = 32 * 2 ** 20
/** A smaller array costs less to copy for a thread than to share with it. */
const LEAST_SHARED_BYTES = 8 * 1024

/** What an array holds at first is not defined. One that `isPrivate` is never shown to a caller. */
export type Allocate = (spec: Pick<TensorSpec, 'dtype' | 'shape'>, isPrivate?: boolean) => TypedArray

export interface Sharing {
  /** Frees the shared memory that nothing refers to. V8 does not count such memory, so it would see no need. */
  collect(): void
  /** Whether nobody can hold on to an array without the ledger knowing, as a caller of `read` could. */
  mayReuse: boolean
}

interface SharedArraysNeeds extends Sharing {
  clock: Clock
  /** It counts every array that is in use. */
  memory: MemoryLedger
}

/** Arrays that worker threads can read in place. Dense steps reuse them, since new memory is slow to touch. */
export class SharedArrays {
  readonly #needs: SharedArraysNeeds
  readonly #spare = new Map<number, SharedArrayBuffer[]>()
  readonly #private = new WeakSet<SharedArrayBuffer>()
  #spareBytes = 0
  #sparedAt = 0
  /** In use, spare, or garbage. */
  #madeBytes = 0
  /** The garbage that was seen to become so. Work that was discarded leaves more. */
  #droppedBytes = 0
  #isWatching = false

  constructor(needs: SharedArraysNeeds) {
    this.#needs = needs
    needs.memory.on('unused', (array) => this.#unused(array))
  }

  /** The caller has taken an allowance for it. */
  readonly allocate: Allocate = (spec, isPrivate) => {
    const bytes = tensorBytes(spec)
    if (bytes < LEAST_SHARED_BYTES && this.#needs.mayReuse) return allocate(spec)
    let buffer = this.#spare.get(bytes)?.pop()
    if (buffer) this.#spareBytes -= bytes
    else {
      this.#tidy(this.#madeBytes + bytes > this.#needs.memory.budget)
      buffer = new SharedArrayBuffer(bytes)
      this.#madeBytes += bytes
    }
    if (isPrivate) this.#private.add(buffer)
    else this.#private.delete(buffer)
    this.#watch()
    return new DTYPES[spec.dtype].array(buffer)
  }

  #unused({ buffer, byteLength }: TypedArray): void {
    if (!(buffer instanceof SharedArrayBuffer)) return
    this.#watch()
    if (!this.#needs.mayReuse && !this.#private.has(buffer)) {
      this.#droppedBytes += byteLength
      return
    }
    const alike = this.#spare.get(byteLength) ?? []
    alike.push(buffer)
    this.#spare.set(byteLength, alike)
    this.#spareBytes += byteLength
    this.#sparedAt = this.#needs.clock.now()
  }

  #watch(): void {
    if (this.#isWatching) return
    const { clock, memory } = this.#needs
    const look = (): void => {
      this.#isWatching = false
      this.#tidy(clock.now() - this.#sparedAt > SPARE_MS || this.#spareBytes > memory.free)
      if (this.#spareBytes > 0 || memory.promisedBytes > 0) this.#watch()
    }
    this.#isWatching = true
    clock.after(LOOK_MS, look, { idle: true })
  }

  #tidy(dropsSpare: boolean): void {
    const { memory, collect } = this.#needs
    if (dropsSpare) {
      this.#spare.clear()
      this.#droppedBytes += this.#spareBytes
      this.#spareBytes = 0
    }
    const unaccounted = this.#madeBytes - this.#spareBytes - memory.arrayBytes - memory.promisedBytes
    const garbage = Math.max(this.#droppedBytes, unaccounted)
    if (garbage < GARBAGE_BYTES) return
    this.#madeBytes -= garbage
    this.#droppedBytes = 0
    collect()
  }
}
