// Where a delta meets the weights that it was made against.

import type { Entry } from '../../framing/entries.js'
import { type BlockChange, type BlockPatch, decodeBlock } from '../../weights/block-codec.js'
import type { Coding } from '../../weights/codec.js'
import type { Block, Layout } from '../../weights/layout.js'
import { eachBlock, type Pacing } from '../../weights/pacing.js'
import type { VersionSource } from '../../weights/source.js'

/** A job of this keeps a block's place in the order. */
const NOTHING = new Uint8Array(0)

/** A delta's entries, asked for block by block in order. An unchanged block has none. */
export interface Entries {
  take(block: number): Promise<Entry | undefined>
  /** Throws if any are left over. */
  finish(): Promise<void>
}

/** New bytes are valid only until it first awaits. */
export type ChangeVisitor = (block: Block, hash: bigint, change: BlockChange) => unknown

/**
 * Hands `visit` what a delta makes of each block, in order. The base is left as it is. An unchanged block is hashed
 * too if `rehash` is set, and else taken to be what the base says.
 */
export async function eachChange(
  base: VersionSource,
  entries: Entries,
  { rehash, ...coding }: Coding & { rehash?: boolean },
  visit: ChangeVisitor,
): Promise<void> {
  await coding.codec.run(base.layout.bytes, (jobs) =>
    eachBlock(base.layout, coding, async (block) => {
      const entry = await entries.take(block.index)
      const before = await base.readBlock(block)
      if (!entry) {
        const job = { kind: 'hash', bytes: rehash ? before : NOTHING } as const
        return jobs.add(job, ({ hash }) => visit(block, rehash ? hash : base.hashes[block.index], 'unchanged'))
      }
      const job = {
        kind: 'decode',
        dtype: block.tensor.dtype,
        base: before,
        codec: entry.codec,
        bytes: entry.bytes,
      } as const
      return jobs.add(job, ({ hash, patch, bytes }) => visit(block, hash, patch ?? (bytes as Uint8Array)))
    }),
  )
  await entries.finish()
}

/** Valid only until the code that is handed it first awaits. */
interface DecodedChange {
  before: Uint8Array
  bytes: Uint8Array
  hash: bigint
  /** Absent if much of the block changes. */
  change: BlockPatch | 'unchanged' | undefined
}

/** The weights that a delta makes of its base, decoded as they are read. The base is left as it is. */
export class PatchedSource implements VersionSource {
  readonly layout: Layout
  readonly hashes: BigUint64Array
  readonly #base: VersionSource
  readonly #entries: Entries

  constructor(base: VersionSource, entries: Entries) {
    this.layout = base.layout
    this.hashes = new BigUint64Array(base.layout.blocks.length)
    this.#base = base
    this.#entries = entries
  }

  readBlock(block: Block): Promise<Uint8Array> {
    return this.#decode(block, ({ bytes, change }) => (change === 'unchanged' ? bytes : new Uint8Array(bytes)))
  }

  /** Reads it all, with no copy of each block. */
  async each(pacing: Pacing, visit: (block: Block, decoded: DecodedChange) => unknown): Promise<void> {
    await eachBlock(this.layout, pacing, (block) => this.#decode(block, (decoded) => visit(block, decoded)))
    await this.#entries.finish()
  }

  async #decode<T>(block: Block, use: (decoded: DecodedChange) => T): Promise<T> {
    const entry = await this.#entries.take(block.index)
    const before = await this.#base.readBlock(block)
    const { result, hash, patch } = entry
      ? decodeBlock(block.tensor.dtype, before, entry.codec, entry.bytes)
      : { result: before, hash: this.#base.hashes[block.index], patch: 'unchanged' as const }
    this.hashes[block.index] = hash
    return use({ before, bytes: result, hash, change: patch })
  }
}
