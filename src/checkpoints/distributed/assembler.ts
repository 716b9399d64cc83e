// Puts tensors together from their chunks, a band of bytes at a time.
//
// Whatever the sharded axes, the part of a chunk that falls in one run of the whole tensor's bytes is one run of the
// chunk's own bytes. So reading a tensor in order reads each of its chunks in order, and once.
import { elementCount } from '../../weights/tensors/layout.js'
import type { ReadRange } from '../checkpoint.js'
import { READ_AHEAD_BYTES } from '../input-file.js'
import type { Box, Chunk, TensorType } from './saved.js'

/** Large, so that each of many chunks that lie side by side is still read in long runs. */
export const BAND_BYTES = 16 * 1024 * 1024

/** In bytes. `stride` is the whole tensor's, and `inner` the chunk's own. */
interface Axis {
  offset: number
  size: number
  stride: number
  inner: number
}

/** The last axis is the longest run of the chunk that is also a run of the tensor. */
function axesOf({ shape, elementBytes }: TensorType, { offsets, sizes }: Box): Axis[] {
  const last = Math.max(
    0,
    shape.findLastIndex((size, axis) => sizes[axis] < size),
  )
  const bytesAfter = (of: readonly number[], axis: number): number => elementCount(of.slice(axis + 1)) * elementBytes
  const outer = sizes.slice(0, last).map((size, axis) => ({
    offset: offsets[axis],
    size,
    stride: bytesAfter(shape, axis),
    inner: bytesAfter(sizes, axis),
  }))
  const unit = bytesAfter(shape, last)
  return [...outer, { offset: (offsets[last] ?? 0) * unit, size: (sizes[last] ?? 1) * unit, stride: 1, inner: 1 }]
}

/** How many of the chunk's bytes come before the tensor's byte `position`. */
function bytesBefore(axes: Axis[], position: number): number {
  let [count, rest] = [0, position]
  for (const { offset, size, stride, inner } of axes) {
    const index = Math.floor(rest / stride) - offset
    if (index < 0) return count
    if (index >= size) return count + size * inner
    count += index * inner
    rest %= stride
  }
  return count
}

/** Copies `bytes`, which are the chunk's from `from` on, to their places in a band that begins at the tensor's `start`. */
function scatter(axes: Axis[], from: number, bytes: Uint8Array, band: Uint8Array, start: number): void {
  const run = axes[axes.length - 1].size
  for (let done = 0; done < bytes.length; ) {
    const at = from + done
    let place = -start
    for (const { offset, size, stride, inner } of axes) place += (offset + (Math.floor(at / inner) % size)) * stride
    const length = Math.min(run - (at % run), bytes.length - done)
    band.set(bytes.subarray(done, done + length), place)
    done += length
  }
}

interface Current {
  chunks: readonly Chunk[]
  readers: Map<Chunk, ReadRange>
  /** Where in the tensor the band begins, once it is filled. */
  start?: number
}

/** One for a checkpoint. It holds one band, and the opened chunks of one tensor. */
export class Assembler {
  readonly #bandBytes: number
  #band = new Uint8Array()
  #current: Current | undefined

  constructor(bandBytes = BAND_BYTES) {
    this.#bandBytes = bandBytes
  }

  /** The chunks must have passed `checkTiling`. */
  reader(type: TensorType, chunks: readonly Chunk[]): ReadRange {
    return async (offset, length) => {
      if (this.#current?.chunks !== chunks) this.#current = { chunks, readers: new Map() }
      const current = this.#current
      if (chunks.length === 1) return (await opened(current, chunks[0]))(offset, length)
      const partAt = async (at: number): Promise<Uint8Array> => {
        const start = at - (at % this.#bandBytes)
        if (current.start !== start) await this.#fill(current, type, start)
        return this.#band.subarray(at - start, Math.min(this.#bandBytes, offset + length - start))
      }
      if ((offset % this.#bandBytes) + length <= this.#bandBytes) return partAt(offset)
      const result = new Uint8Array(length)
      for (let done = 0; done < length; ) {
        const part = await partAt(offset + done)
        result.set(part, done)
        done += part.length
      }
      return result
    }
  }

  async #fill(current: Current, type: TensorType, start: number): Promise<void> {
    current.start = undefined
    const end = Math.min(start + this.#bandBytes, elementCount(type.shape) * type.elementBytes)
    if (this.#band.length < end - start) this.#band = new Uint8Array(end - start)
    for (const chunk of current.chunks) {
      const axes = axesOf(type, chunk)
      const to = bytesBefore(axes, end)
      for (let from = bytesBefore(axes, start); from < to; from += READ_AHEAD_BYTES) {
        const read = await opened(current, chunk)
        scatter(axes, from, await read(from, Math.min(READ_AHEAD_BYTES, to - from)), this.#band, start)
      }
    }
    current.start = start
  }
}

async function opened({ readers }: Current, chunk: Chunk): Promise<ReadRange> {
  const read = readers.get(chunk) ?? (await chunk.open())
  readers.set(chunk, read)
  return read
}
