import { quote, WeightSyncError } from '../errors.js'
import { DTYPES, type DType, parseDType } from './dtypes.js'

export const MAX_TENSORS = 300_000
export const MAX_DIMENSIONS = 32
export const MAX_NAME_BYTES = 4096
export const MAX_TENSOR_BYTES = 2 ** 36

/** The unit of diffing, hashing and merging: this many bytes of one tensor, or the rest of it. */
export const BLOCK_BYTES = 256 * 1024

/** The unit of the codec's work: so many bytes of one tensor's blocks, or the rest of it. */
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

export function formatShape(shape: readonly number[]): string {
  return `[${shape.join(', ')}]`
}

export function sameShape(a: readonly number[], b: readonly number[]): boolean {
  return a.length === b.length && a.every((size, axis) => size === b[axis])
}

function checkSpec({ name, dtype, shape, tiedTo }: TensorSpec): TensorSpec {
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
  const spec = { name, dtype: parseDType(dtype), shape: [...shape], ...(tiedTo == null ? {} : { tiedTo }) }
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

/** A model without its values: checked once here, then trusted. */
export class Layout {
  readonly tensors: readonly TensorSpec[]
  /** The size of the weights, with tied tensors counted once. */
  readonly bytes: number
  readonly #byName = new Map<string, TensorSpec>()
  #blocks: Block[] | undefined
  #spans: Block[] | undefined

  constructor(specs: Iterable<TensorSpec>) {
    for (const given of specs) {
      if (this.#byName.size === MAX_TENSORS) {
        throw new WeightSyncError('too_large', `A model can have at most ${MAX_TENSORS} tensors.`)
      }
      const spec = checkSpec(given)
      if (this.#byName.has(spec.name)) {
        throw new WeightSyncError('bad_tensor', `Two tensors are named ${quote(spec.name)}. Rename one.`)
      }
      this.#byName.set(spec.name, spec)
    }
    this.tensors = [...this.#byName.values()]
    for (const { name, dtype, shape, tiedTo } of this.tensors) {
      if (tiedTo === undefined) continue
      const owner = this.#byName.get(tiedTo)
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
    return this.#byName.get(name)
  }

  /** The tensors that have bytes of their own, in order. */
  get owners(): TensorSpec[] {
    return this.tensors.filter((spec) => spec.tiedTo === undefined)
  }

  /** Made on first use, so bound `bytes` first when the layout comes from outside. Empty tensors have none. */
  get blocks(): readonly Block[] {
    this.#blocks ??= this.#cut(BLOCK_BYTES)
    return this.#blocks
  }

  get spans(): readonly Block[] {
    this.#spans ??= this.#cut(SPAN_BYTES)
    return this.#spans
  }

  #cut(most: number): Block[] {
    const runs: Block[] = []
    let index = 0
    for (const tensor of this.owners) {
      const bytes = tensorBytes(tensor)
      for (let offset = 0; offset < bytes; offset += most) {
        const length = Math.min(most, bytes - offset)
        runs.push({ index, tensor, offset, length })
        index += Math.ceil(length / BLOCK_BYTES)
      }
    }
    return runs
  }
}
