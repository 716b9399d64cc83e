import { quote, WeightSyncError } from '../../errors.js'
import { DTYPES, type DType, parseDType } from './dtypes.js'

export const MAX_TENSORS = 1_000_000
export const MAX_DIMENSIONS = 32
export const MAX_NAME_BYTES = 4096
export const MAX_TENSOR_BYTES = 2 ** 36

/** The unit of diffing, summing and merging: this many bytes of one tensor, or the rest of it. */
export const BLOCK_BYTES = 256 * 1024

/** The unit of the workers' jobs: so many bytes of one tensor's blocks, or the rest of it. */
export const SPAN_BYTES = 8 * BLOCK_BYTES

export interface TensorSpec {
  readonly name: string
  readonly dtype: DType
  readonly shape: readonly number[]
  /** The tensor whose bytes this one shares. That one is not tied itself. */
  readonly tiedTo?: string
}

/** A block; or where that is said, a span or another run of a tensor's blocks. */
export interface Block {
  /** Its place, or its first block's, among all the blocks of the model. */
  readonly index: number
  readonly tensor: TensorSpec
  /** In bytes, within the tensor. */
  readonly offset: number
  readonly length: number
}

export function elementCount(shape: readonly number[]): number {
  return shape.includes(0) ? 0 : shape.reduce((product, size) => product * size, 1)
}

export function tensorBytes(spec: Pick<TensorSpec, 'dtype' | 'shape'>): number {
  return (elementCount(spec.shape) * DTYPES[spec.dtype].bits) / 8
}

export const blocksIn = ({ length }: Pick<Block, 'length'>): number => Math.ceil(length / BLOCK_BYTES)

/** So much of a run, from so many of its bytes on, which are whole blocks. */
export function partOf({ index, tensor, offset, length }: Block, start: number, most: number): Block {
  return { index: index + start / BLOCK_BYTES, tensor, offset: offset + start, length: Math.min(most, length - start) }
}

export function* spansIn(run: Block): Iterable<Block> {
  for (let start = 0; start < run.length; start += SPAN_BYTES) yield partOf(run, start, SPAN_BYTES)
}

export function formatShape(shape: readonly number[]): string {
  return `[${shape.join(', ')}]`
}

export function sameShape(a: readonly number[], b: readonly number[]): boolean {
  return a.length === b.length && a.every((size, axis) => size === b[axis])
}

function checkSpec({ name, dtype, shape, tiedTo }: TensorSpec, shapes: Map<string, readonly number[]>): TensorSpec {
  if (typeof name !== 'string' || /\p{Cs}/u.test(name) || Buffer.byteLength(name) > MAX_NAME_BYTES) {
    throw new WeightSyncError(
      'bad_tensor',
      `${quote(String(name))} cannot name a tensor. Use well-formed text of at most ${MAX_NAME_BYTES} bytes.`,
    )
  }
  if (
    !Array.isArray(shape) ||
    shape.length > MAX_DIMENSIONS ||
    !shape.every((n) => Number.isSafeInteger(n) && n >= 0)
  ) {
    throw new WeightSyncError(
      'bad_tensor',
      `Tensor ${quote(name)} needs a shape of at most ${MAX_DIMENSIONS} whole numbers, none negative.`,
    )
  }
  const key = String(shape)
  if (!shapes.has(key)) shapes.set(key, [...shape])
  const untied = { name, dtype: parseDType(dtype), shape: shapes.get(key) as number[] }
  const spec = tiedTo == null ? untied : { ...untied, tiedTo }
  const bytes = tensorBytes(spec)
  if (bytes > MAX_TENSOR_BYTES) {
    throw new WeightSyncError('too_large', `Tensor ${quote(name)} ${formatShape(shape)} is over the limit of 64 GiB.`)
  }
  if (!Number.isInteger(bytes)) {
    throw new WeightSyncError(
      'bad_tensor',
      `Tensor ${quote(name)}, ${dtype} ${formatShape(shape)}, does not fill whole bytes.`,
    )
  }
  return spec
}

/** A model's blocks or its spans, in order. They are made as they are asked for: a large model has millions. */
export class Runs implements Iterable<Block> {
  readonly length: number
  readonly #layout: Layout
  readonly #most: number
  /** For each tensor, the place of its first run and of its first block. */
  readonly #firsts: Float64Array
  readonly #firstBlocks: Float64Array

  constructor(layout: Layout, most: number, blocks?: Runs) {
    this.#layout = layout
    this.#most = most
    this.#firsts = new Float64Array(layout.tensors.length)
    this.#firstBlocks = blocks ? blocks.#firsts : this.#firsts
    let count = 0
    for (const [at, tensor] of layout.tensors.entries()) {
      this.#firsts[at] = count
      if (tensor.tiedTo === undefined) count += Math.ceil(tensorBytes(tensor) / most)
    }
    this.length = count
  }

  *[Symbol.iterator](): Iterator<Block> {
    const { tensors } = this.#layout
    for (let at = 0, place = 0; at < tensors.length; at++)
      for (const end = this.#endOf(at); place < end; place++) yield this.#run(at, place)
  }

  /** Those of one tensor, or of the one that it is tied to. */
  *of(name: string): Iterable<Block> {
    const at = this.#layout.ownerIndex(name)
    for (let place = this.#firsts[at]; place < this.#endOf(at); place++) yield this.#run(at, place)
  }

  /** The place of the one that holds this byte of a tensor. */
  placeOf(name: string, offset: number): number {
    return this.#firsts[this.#layout.ownerIndex(name)] + Math.floor(offset / this.#most)
  }

  at(place: number): Block | undefined {
    if (place >= this.length) return undefined
    let [low, high] = [0, this.#firsts.length - 1]
    while (low < high) {
      const middle = (low + high + 1) >> 1
      if (this.#firsts[middle] <= place) low = middle
      else high = middle - 1
    }
    return this.#run(low, place)
  }

  #endOf(at: number): number {
    return this.#firsts[at + 1] ?? this.length
  }

  #run(at: number, place: number): Block {
    const tensor = this.#layout.tensors[at]
    const offset = (place - this.#firsts[at]) * this.#most
    const index = this.#firstBlocks[at] + offset / BLOCK_BYTES
    return { index, tensor, offset, length: Math.min(this.#most, tensorBytes(tensor) - offset) }
  }
}

/** A model without its values: checked once here, then trusted. */
export class Layout {
  readonly tensors: readonly TensorSpec[]
  /** The size of the weights, with tied tensors counted once. */
  readonly bytes: number
  readonly #indices = new Map<string, number>()
  #blocks: Runs | undefined
  #spans: Runs | undefined

  constructor(specs: Iterable<TensorSpec>) {
    const tensors: TensorSpec[] = []
    // Many tensors have one shape, and share it.
    const shapes = new Map<string, readonly number[]>()
    for (const given of specs) {
      if (tensors.length === MAX_TENSORS) {
        throw new WeightSyncError('too_large', `A model can have at most ${MAX_TENSORS} tensors.`)
      }
      const spec = checkSpec(given, shapes)
      if (this.#indices.has(spec.name)) {
        throw new WeightSyncError('bad_tensor', `Two tensors are named ${quote(spec.name)}. Rename one.`)
      }
      this.#indices.set(spec.name, tensors.push(spec) - 1)
    }
    this.tensors = tensors
    for (const { name, dtype, shape, tiedTo } of this.tensors) {
      if (tiedTo === undefined) continue
      const owner = this.get(tiedTo)
      if (!owner || owner.tiedTo !== undefined || owner.dtype !== dtype || !sameShape(owner.shape, shape)) {
        throw new WeightSyncError(
          'bad_tensor',
          `Tensor ${quote(name)} is tied to ${quote(String(tiedTo))}, which must be an untied tensor of the same dtype and shape.`,
        )
      }
    }
    this.bytes = this.owners.reduce((sum, spec) => sum + tensorBytes(spec), 0)
  }

  get(name: string): TensorSpec | undefined {
    const at = this.#indices.get(name)
    return at === undefined ? undefined : this.tensors[at]
  }

  /** Where the tensor that has the bytes of this one is among `tensors`. */
  ownerIndex(name: string): number {
    return this.#indices.get(this.get(name)?.tiedTo ?? name) as number
  }

  /** The tensors that have bytes of their own, in order. */
  get owners(): TensorSpec[] {
    return this.tensors.filter((spec) => spec.tiedTo === undefined)
  }

  /** All of a tensor, or of the one that it is tied to. */
  runOf(name: string): Block {
    const tensor = this.tensors[this.ownerIndex(name)]
    return { index: this.blocks.placeOf(name, 0), tensor, offset: 0, length: tensorBytes(tensor) }
  }

  /** A tensor's part of the sums of all the blocks, in place. */
  sumsOf(name: string, all: BigUint64Array): BigUint64Array {
    const run = this.runOf(name)
    return all.subarray(run.index, run.index + blocksIn(run))
  }

  /** Empty tensors have none. */
  get blocks(): Runs {
    this.#blocks ??= new Runs(this, BLOCK_BYTES)
    return this.#blocks
  }

  get spans(): Runs {
    this.#spans ??= new Runs(this, SPAN_BYTES, this.blocks)
    return this.#spans
  }
}
