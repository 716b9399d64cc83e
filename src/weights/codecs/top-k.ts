// The largest changes of a block, in two bits each, and the mean of several learners'. docs/protocol.md has the formats.
import { WeightSyncError } from '../../errors.js'
import { type DType, unitBytes } from '../tensors/dtypes.js'
import { floatWriter, isFloat, largestFinite, narrowRounder, readFloats } from '../tensors/floats.js'

/** The block codec of `encodeMeanOfTopK`. */
export const MEAN_OF_TOP_K = 4

const CHUNK = 4096
const COUNT_BITS = 13
const RICE_BITS = 4
const LARGEST_BF16 = 0x7f7f
const LAYER_HEADER_BYTES = 12
const MAX_LAYERS = 256

const toBf16 = narrowRounder('BF16')
const word = new Uint32Array(1)
const float = new Float32Array(word.buffer)

function fromBf16(code: number): number {
  word[0] = code << 16
  return float[0]
}

const malformed = (): WeightSyncError =>
  new WeightSyncError('malformed', 'The sparse steps of a block are damaged, or were made for other weights.')

class BitWriter {
  readonly #bytes: number[] = []
  #length = 0

  bits(value: number, count: number): void {
    for (let bit = 0; bit < count; bit++, this.#length++) {
      if (this.#length % 8 === 0) this.#bytes.push(0)
      this.#bytes[this.#length >> 3] |= ((value >> bit) & 1) << (this.#length % 8)
    }
  }

  unary(value: number): void {
    this.bits(0, value)
    this.bits(1, 1)
  }

  finish(): Uint8Array {
    return Uint8Array.from(this.#bytes)
  }
}

class BitReader {
  readonly #bytes: Uint8Array
  #at = 0

  constructor(bytes: Uint8Array) {
    this.#bytes = bytes
  }

  bits(count: number): number {
    if (this.#at + count > this.#bytes.length * 8) throw malformed()
    let value = 0
    for (let bit = 0; bit < count; bit++, this.#at++)
      value |= ((this.#bytes[this.#at >> 3] >> (this.#at % 8)) & 1) << bit
    return value
  }

  unary(): number {
    let value = 0
    while (this.bits(1) === 0) value++
    return value
  }

  finish(): void {
    if (Math.ceil(this.#at / 8) !== this.#bytes.length) throw malformed()
  }
}

/** The value that would be at `rank` in ascending order. It reorders `values`. */
function select(values: Float32Array, rank: number): number {
  for (let low = 0, high = values.length - 1; low < high; ) {
    const pivot = values[rank]
    let [left, right] = [low, high]
    while (left <= right) {
      while (values[left] < pivot) left++
      while (values[right] > pivot) right--
      if (left > right) break
      const moved = values[left]
      values[left++] = values[right]
      values[right--] = moved
    }
    if (right < rank) low = left
    if (rank < left) high = right
  }
  return values[rank]
}

/** Ascending. Zeros are never among them, and the earliest wins a tie. */
function largestOf(chunk: Float32Array, most: number, scratch: Float32Array): number[] {
  for (let i = 0; i < chunk.length; i++) scratch[i] = Math.abs(chunk[i])
  const least = select(scratch.subarray(0, chunk.length), chunk.length - most)
  let ties = least === 0 ? 0 : most
  for (let i = 0; i < chunk.length; i++) if (scratch[i] > least) ties--
  const places: number[] = []
  for (let i = 0; i < chunk.length; i++) {
    const size = Math.abs(chunk[i])
    if (size > least || (size === least && ties-- > 0)) places.push(i)
  }
  return places
}

const meanOf = (values: number[]): number => values.reduce((sum, value) => sum + value, 0) / Math.max(1, values.length)

function writeChunk(out: BitWriter, chunk: Float32Array, places: number[]): void {
  const sizes = places.map((place) => Math.abs(chunk[place]))
  const mean = meanOf(sizes)
  const levels = [sizes.filter((size) => size <= mean), sizes.filter((size) => size > mean)].map((level) =>
    Math.max(1, Math.min(LARGEST_BF16, toBf16(meanOf(level)))),
  )
  const gaps = places.map((place, at) => place - (places[at - 1] ?? -1) - 1)
  const costs = Array.from({ length: COUNT_BITS }, (_, rice) =>
    gaps.reduce((sum, gap) => sum + (gap >> rice) + rice, 0),
  )
  const rice = costs.indexOf(Math.min(...costs))
  for (const level of levels) out.bits(level, 15)
  out.bits(rice, RICE_BITS)
  places.forEach((place, at) => {
    const [isNegative, isLarge] = [Number(chunk[place] < 0), Number(sizes[at] > mean)]
    out.unary(gaps[at] >> rice)
    out.bits(gaps[at], rice)
    out.bits(isNegative + 2 * isLarge, 2)
    chunk[place] -= (1 - 2 * isNegative) * fromBf16(levels[isLarge])
  })
}

/** Codes that share of each chunk of `owed`, which must be finite, and leaves in it what they do not cover. */
export function takeTopK(owed: Float32Array, share: number): Uint8Array | undefined {
  const out = new BitWriter()
  const scratch = new Float32Array(Math.min(CHUNK, owed.length))
  let taken = 0
  for (let start = 0; start < owed.length; start += CHUNK) {
    const chunk = owed.subarray(start, start + CHUNK)
    const places = largestOf(chunk, Math.ceil(share * chunk.length), scratch)
    out.bits(places.length, COUNT_BITS)
    if (places.length > 0) writeChunk(out, chunk, places)
    taken += places.length
  }
  return taken > 0 ? out.finish() : undefined
}

/** One finite number for each element, which is 0 only where there is no step. */
export function decodeTopK(bytes: Uint8Array, count: number): Float32Array {
  const steps = new Float32Array(count)
  const input = new BitReader(bytes)
  for (let start = 0; start < count; start += CHUNK) {
    let left = input.bits(COUNT_BITS)
    if (left === 0) continue
    const levels = [input.bits(15), input.bits(15)]
    const rice = input.bits(RICE_BITS)
    if (levels.some((level) => level === 0 || level > LARGEST_BF16)) throw malformed()
    for (let place = start - 1; left > 0; left--) {
      place += input.unary() * (1 << rice) + input.bits(rice) + 1
      if (place >= Math.min(count, start + CHUNK)) throw malformed()
      steps[place] = (1 - 2 * input.bits(1)) * fromBf16(levels[input.bits(1)])
    }
  }
  input.finish()
  return steps
}

export interface Layer {
  weight: number
  /** From `takeTopK`, or empty. */
  steps: Uint8Array
}

/** With `everyone`, a layer counts in the mean even where it has no step. */
export function encodeMeanOfTopK(layers: readonly Layer[], everyone: boolean): Uint8Array {
  const parts = layers.flatMap(({ weight, steps }) => {
    const header = Buffer.alloc(LAYER_HEADER_BYTES)
    header.writeUInt32LE(steps.length, header.writeDoubleLE(weight))
    return [header, steps]
  })
  return Buffer.concat([Uint8Array.of(Number(everyone)), ...parts])
}

/** The new block. */
export function decodeMeanOfTopK(dtype: DType, base: Uint8Array, coded: Uint8Array): Uint8Array {
  const bytes = Buffer.from(coded.buffer, coded.byteOffset, coded.length)
  if (!isFloat(dtype) || !(bytes[0] <= 1) || bytes.length > base.length) throw malformed()
  const count = base.length / unitBytes(dtype)
  const [olds, totals, weights] = [0, -0, 0].map((start) => new Float64Array(count).fill(start))
  const touched = new Uint8Array(count)
  readFloats(dtype, base, olds)
  for (let at = 1, layers = 1; at < bytes.length; layers++) {
    const start = at + LAYER_HEADER_BYTES
    if (start > bytes.length || layers > MAX_LAYERS) throw malformed()
    const weight = bytes.readDoubleLE(at)
    at = start + bytes.readUInt32LE(at + 8)
    if (at > bytes.length || !(weight > 0 && weight < Infinity)) throw malformed()
    const steps = at > start ? decodeTopK(bytes.subarray(start, at), count) : new Float32Array(count)
    for (let i = 0; i < count; i++) {
      if (steps[i] !== 0) touched[i] = 1
      else if (bytes[0] === 0) continue
      totals[i] += weight * (olds[i] + steps[i])
      weights[i] += weight
    }
  }
  const result = new Uint8Array(base)
  const write = floatWriter(dtype, result)
  const largest = largestFinite(dtype)
  for (let i = 0; i < count; i++)
    if (touched[i]) write(i, Math.max(-largest, Math.min(largest, totals[i] / weights[i])))
  return result
}
