import { formatBytes } from '../../errors.js'
import { elementCount } from '../../weights/tensors/layout.js'
import { MAX_INFLATED_BYTES } from '../input-file.js'
import { refusal } from '../refusals.js'
import type { Storage } from './storage.js'
import { partsOf } from './strided-view.js'
import type { TensorView } from './torch-tensor.js'

/** Views and expanded tensors may make the weights larger than their file, but only so much. */
const GROWTH_FACTOR = 4
const GROWTH_BYTES = 256 * 1024 * 1024
/** The parts that views may be gathered from, beyond one each: so many, and one more for so many bytes of the file. */
const FREE_PARTS = 4096
const BYTES_PER_PART = 1024
/** How often one pass over the tensors may inflate a storage, on average by size. */
const MAX_INFLATIONS = 4

const CLONE = 'save them after .contiguous().clone().'

/** A view takes a few bytes to describe, whatever it takes to read. This refuses a file before such reading begins. */
export class ReadCost {
  #bytes = 0
  #parts = 0
  /** The deflated storages that were met, and those that the file set would still hold, oldest first. */
  readonly #met = new Set<Storage>()
  readonly #held = new Set<Storage>()
  #heldBytes = 0
  /** The bytes that may still be inflated. */
  #inflatable = 0

  constructor(readonly fileBytes: number) {}

  /** Call it in the order of the tensors, for each that has bytes of its own. */
  add(view: TensorView, storage: Storage): void {
    this.#bytes += elementCount(view.shape) * view.elementBytes
    if (this.#bytes > GROWTH_FACTOR * this.fileBytes + GROWTH_BYTES) {
      const limit = `${GROWTH_FACTOR} times the file's size plus ${formatBytes(GROWTH_BYTES)}`
      throw refusal(`its tensors expand to over ${limit}; ${CLONE}`, 'too_large')
    }
    this.#parts += partsOf(view) - 1
    if (this.#parts > FREE_PARTS + this.fileBytes / BYTES_PER_PART) {
      throw refusal(`its tensors are too scattered in their storages to be read; ${CLONE}`, 'too_large')
    }
    if (storage.deflated && !this.#held.has(storage)) this.#inflate(storage)
  }

  #inflate(storage: Storage): void {
    if (!this.#met.has(storage)) this.#inflatable += MAX_INFLATIONS * storage.bytes
    this.#met.add(storage)
    this.#inflatable -= storage.bytes
    if (this.#inflatable < 0) {
      throw refusal(
        'its tensors take turns in compressed storages that are too large to hold together; load it and torch.save it again.',
        'too_large',
      )
    }
    this.#held.add(storage)
    this.#heldBytes += storage.bytes
    for (const oldest of this.#held) {
      if (this.#heldBytes <= MAX_INFLATED_BYTES) break
      this.#held.delete(oldest)
      this.#heldBytes -= oldest.bytes
    }
  }
}
