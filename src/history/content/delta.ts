// Where a delta meets the weights that it was made against.

import type { Entry } from '../../framing/entries.js'
import { type BlockPatch, decodeBlock } from '../../weights/codecs/block-codec.js'
import { eachBlock, type Pacing } from '../../weights/pacing.js'
import type { Coding, Jobs } from '../../weights/patch/jobs.js'
import { type ChangeVisitor, eachStretch } from '../../weights/patch/span-codec.js'
import { BLOCK_BYTES, type Block, type Layout } from '../../weights/tensors/layout.js'
import { scanOf, type TensorSource, type VersionSource } from '../../weights/tensors/source.js'

/** A delta's entries, asked for block by block in order. An unchanged block has none. */
export interface Entries {
  take(block: number): Promise<Entry | undefined>
  /** Throws if any are left over. */
  finish(): Promise<void>
}

export interface EntryRuns extends Pick<Entries, 'finish'> {
  /** Those of the blocks from `first` to before the `end` that it gives. They lie in order in one buffer. */
  takeRun(first: number, end: number): Promise<{ entries: Entry[]; end: number }>
}

/**
 * Hands `visit` what a delta makes of every block, in order. The base is left as it is. An unchanged block is hashed
 * too if `rehash` is set, and else taken to be what the base says.
 */
export async function eachChange(
  base: TensorSource & VersionSource,
  runs: EntryRuns,
  { rehash = false, ...coding }: Coding & { rehash?: boolean },
  visit: ChangeVisitor,
): Promise<void> {
  const scan = scanOf(base)
  const decode = async (jobs: Jobs, run: Block, entries: Entry[]): Promise<unknown> => {
    if (entries.length === 0 && (!rehash || base.checksItself)) {
      const hashes = [...base.hashes.subarray(run.index, run.index + Math.ceil(run.length / BLOCK_BYTES))]
      // An empty job keeps its place in the order.
      return jobs.add({ kind: 'hash', bytes: new Uint8Array(0) }, () => visit(run, hashes, 'unchanged'))
    }
    const { buffer, byteOffset } = entries[0]?.bytes ?? new Uint8Array(0)
    const coded = entries.map(({ block, codec, bytes }) => {
      const start = bytes.byteOffset - byteOffset
      return { block: block - run.index, codec, start, end: start + bytes.length }
    })
    const bytes = new Uint8Array(buffer, byteOffset, coded.at(-1)?.end ?? 0)
    const before = await scan.read(run.tensor.name, run.offset, run.length)
    return jobs.add(
      { kind: 'decode', bytes, base: before, dtype: run.tensor.dtype, coded, rehash },
      (change, { output }) => {
        const isCoded = (at: number): boolean => coded.some(({ block }) => block === at)
        if (!rehash) change.hashes = change.hashes.map((hash, at) => (isCoded(at) ? hash : base.hashes[run.index + at]))
        return eachStretch(run, change, output, visit)
      },
    )
  }
  const decodeSpan = async (jobs: Jobs, { index, tensor, offset, length }: Block): Promise<void> => {
    for (let first = index, done = 0; done < length; done = (first - index) * BLOCK_BYTES) {
      const { entries, end } = await runs.takeRun(first, index + Math.ceil(length / BLOCK_BYTES))
      const covered = Math.min(length - done, (end - first) * BLOCK_BYTES)
      await decode(jobs, { index: first, tensor, offset: offset + done, length: covered }, entries)
      first = end
    }
  }
  const { layout } = base
  await coding.workers.run(layout.bytes, (jobs) =>
    eachBlock(layout, coding, (span) => decodeSpan(jobs, span), layout.spans),
  )
  await runs.finish()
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
