import { getKernel } from '../kernel/kernel.js'
import { copyInto } from '../memory/buffers.js'
import { bytesOf } from '../tensors/tensors.js'
import { type ListPatch, shift } from './patch.js'

/** A patch in one stretch of memory: room for so many indices, and then their values. */
export class Listing {
  count = 0
  readonly #indices: Uint32Array
  readonly #values: Uint8Array
  readonly #width: number

  static aligned = (bytes: number): number => (bytes + 7) & ~7
  static bytes = (most: number, width: number): number => Listing.aligned(4 * most) + Listing.aligned(width * most)

  /** The first `count` changes of one that has room for `most`. */
  static patchIn({ buffer, byteOffset }: Uint8Array, most: number, width: number, count = most): ListPatch {
    return {
      indices: new Uint32Array(buffer, byteOffset, count),
      values: new Uint8Array(buffer, byteOffset + Listing.aligned(4 * most), width * count),
    }
  }

  /** Gives the copy. */
  static copy({ indices, origin, values }: ListPatch, width: number, memory: Uint8Array): ListPatch {
    const copy = Listing.patchIn(memory, indices.length, width)
    copyInto(bytesOf(copy.indices), bytesOf(indices))
    copyInto(copy.values, values)
    return { ...copy, origin }
  }

  constructor(memory: Uint8Array, most: number, width: number) {
    ;({ indices: this.#indices, values: this.#values } = Listing.patchIn(memory, most, width))
    this.#width = width
  }

  /** Appends the changes that the kernel has listed, of the block whose first unit is the run's `first`. */
  take(count: number, first: number, values = getKernel().at.NEW_VALUES): void {
    const kernel = getKernel()
    const [at, width] = [this.count, this.#width]
    shift(this.#indices, at, kernel.indices.subarray(0, count), first)
    copyInto(this.#values.subarray(at * width, (at + count) * width), kernel.view(values, count * width))
    this.count += count
  }

  /** With no room to spare. */
  copyTo(memory: Uint8Array): void {
    const { count } = this
    const patch = { indices: this.#indices.subarray(0, count), values: this.#values.subarray(0, count * this.#width) }
    Listing.copy(patch, this.#width, memory)
  }
}
