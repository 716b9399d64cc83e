// The block codec over a span, so that the node's own thread has work for each span and not for each block.
import {
  type BlockChange,
  type BlockPatch,
  decodeBlockBriefly,
  encodeBlockBriefly,
  UNCHANGED,
} from '../codecs/block-codec.js'
import { hashBlock } from '../codecs/xxh3.js'
import { getKernel } from '../kernel/kernel.js'
import { copyInto } from '../memory/buffers.js'
import { type DType, unitBytes } from '../tensors/dtypes.js'
import { BLOCK_BYTES, type Block, SPAN_BYTES } from '../tensors/layout.js'

/** Consecutive blocks of a span that change alike: not at all, by one patch that counts from their start, or much. */
export interface Stretch {
  blocks: number
  change: BlockPatch | 'unchanged' | 'dense'
}

export interface SpanChange {
  /** Of each new block. */
  hashes: bigint[]
  stretches: Stretch[]
}

/** A block's coded bytes, among those of its span. */
export interface CodedBlock {
  /** Counted from the span's first. */
  block: number
  codec: number
  start: number
  end: number
}

export interface EncodedSpan extends SpanChange {
  baseHashes: bigint[]
  /** Unchanged blocks are left out. */
  coded: CodedBlock[]
  /** As for `EncodedBlock`. */
  changed: number
  movement: number
  nonFinite: boolean
}

/** Where patches are joined. One changes at most an eighth of the units. */
let joined: { indices: Uint32Array; values: Uint8Array } | undefined

class StretchBuilder {
  readonly #stretches: Stretch[] = []
  readonly #unit: number
  #blocks = 0
  #isDense = false
  #changed = 0

  constructor(dtype: DType) {
    this.#unit = unitBytes(dtype)
  }

  add(change: Stretch['change']): void {
    if (this.#isDense !== (change === 'dense')) this.#end()
    this.#isDense = change === 'dense'
    if (typeof change !== 'string') {
      joined ??= { indices: new Uint32Array(SPAN_BYTES / 8), values: new Uint8Array(SPAN_BYTES / 8) }
      const [from, to] = [change.indices, joined.indices]
      const [first, at] = [(this.#blocks * BLOCK_BYTES) / this.#unit, this.#changed]
      for (let i = 0; i < from.length; i++) to[at + i] = first + from[i]
      joined.values.set(change.values, at * this.#unit)
      this.#changed += from.length
    }
    this.#blocks++
  }

  finish(): Stretch[] {
    this.#end()
    return this.#stretches
  }

  #end(): void {
    if (this.#blocks > 0)
      this.#stretches.push({ blocks: this.#blocks, change: this.#isDense ? 'dense' : this.#patch() })
    this.#blocks = this.#changed = 0
  }

  #patch(): BlockPatch | 'unchanged' {
    const count = this.#changed
    if (!joined || count === 0) return 'unchanged'
    const indexBytes = (count * 4 + 7) & ~7
    const buffer = new ArrayBuffer(indexBytes + count * this.#unit)
    const patch = { indices: new Uint32Array(buffer, 0, count), values: new Uint8Array(buffer, indexBytes) }
    patch.indices.set(joined.indices.subarray(0, count))
    patch.values.set(joined.values.subarray(0, count * this.#unit))
    return patch
  }
}

const blockAt = (bytes: Uint8Array, offset: number): Uint8Array => bytes.subarray(offset, offset + BLOCK_BYTES)

export function hashSpan(bytes: Uint8Array): bigint[] {
  const hashes: bigint[] = []
  for (let offset = 0; offset < bytes.length; offset += BLOCK_BYTES) hashes.push(hashBlock(blockAt(bytes, offset)))
  return hashes
}

/**
 * The coded bytes go to `output`, which is as long as the span, and may be `base`. With `fetch`, the new bytes come
 * from that, and only the dense stretches are put into `next`.
 */
export function encodeSpan(
  dtype: DType,
  { base, next, output }: Record<'base' | 'next' | 'output', Uint8Array>,
  fetch?: (target: Uint8Array, offset: number) => void,
): EncodedSpan {
  const kernel = getKernel()
  const stretches = new StretchBuilder(dtype)
  const span: EncodedSpan = {
    hashes: [],
    baseHashes: [],
    stretches: [],
    coded: [],
    changed: 0,
    movement: 0,
    nonFinite: false,
  }
  for (let offset = 0, end = 0; offset < base.length; offset += BLOCK_BYTES) {
    const before = blockAt(base, offset)
    const after = fetch ? kernel.view(kernel.at.NEXT, before.length) : blockAt(next, offset)
    fetch?.(after, offset)
    const { codec, bytes, patch, ...facts } = encodeBlockBriefly(dtype, before, after)
    span.hashes.push(facts.hash)
    span.baseHashes.push(facts.baseHash)
    span.changed += facts.changed
    span.movement += facts.movement
    span.nonFinite ||= facts.nonFinite
    stretches.add(codec === UNCHANGED ? 'unchanged' : (patch ?? 'dense'))
    if (codec === UNCHANGED) continue
    if (fetch && !patch) copyInto(blockAt(next, offset), after)
    span.coded.push({ block: offset / BLOCK_BYTES, codec, start: end, end: end + bytes.length })
    copyInto(output.subarray(end, end + bytes.length), bytes)
    end += bytes.length
  }
  span.stretches = stretches.finish()
  return span
}

/**
 * The dense stretches go to their places in `output`, which is as long as the span, and may be `base`. An unchanged
 * block's hash is 0, unless `rehash` is set.
 */
export function decodeSpan(
  dtype: DType,
  { base, bytes, output }: Record<'base' | 'bytes' | 'output', Uint8Array>,
  coded: readonly CodedBlock[],
  rehash: boolean,
): SpanChange {
  const stretches = new StretchBuilder(dtype)
  const hashes: bigint[] = []
  for (let offset = 0, next = 0; offset < base.length; offset += BLOCK_BYTES) {
    const before = blockAt(base, offset)
    if (coded[next]?.block !== offset / BLOCK_BYTES) {
      hashes.push(rehash ? hashBlock(before) : 0n)
      stretches.add('unchanged')
      continue
    }
    const { codec, start, end } = coded[next++]
    const { hash, patch, result } = decodeBlockBriefly(dtype, before, codec, bytes.subarray(start, end))
    hashes.push(hash)
    stretches.add(patch ?? 'dense')
    if (!patch) copyInto(blockAt(output, offset), result)
  }
  return { hashes, stretches: stretches.finish() }
}

/** Takes a run of blocks of one tensor, their new hashes, and what becomes of them. New bytes last until it has ended. */
export type ChangeVisitor = (run: Block, hashes: readonly bigint[], change: BlockChange) => unknown

/** `bytes` has the span's dense stretches in their places. */
export async function eachStretch(
  span: Block,
  { hashes, stretches }: SpanChange,
  bytes: Uint8Array,
  visit: ChangeVisitor,
): Promise<void> {
  let first = 0
  for (const { blocks, change } of stretches) {
    const offset = first * BLOCK_BYTES
    const length = Math.min(blocks * BLOCK_BYTES, span.length - offset)
    const run = { index: span.index + first, tensor: span.tensor, offset: span.offset + offset, length }
    await visit(
      run,
      hashes.slice(first, first + blocks),
      change === 'dense' ? bytes.subarray(offset, offset + length) : change,
    )
    first += blocks
  }
}
