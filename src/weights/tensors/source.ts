import { BLOCK_BYTES, type Block, type Layout, partOf, SPAN_BYTES } from './layout.js'

/** What becomes of a run of one tensor: some of its units (see `unitBytes`), or without `indices`, all of them. */
export interface Patch {
  /** Ascending. */
  indices?: Uint32Array
  /** The index that the run's first unit has, by default 0. */
  origin?: number
  /** The new units, packed, and aligned to their width. */
  values: Uint8Array
}

/** Takes runs of whole spans, in the layout's order. What it is not given is unchanged. A patch lasts until it settles. */
export type PatchVisitor = (run: Block, patch: Patch) => unknown

/** Some units of a run of whole spans. `length` is the run's, in bytes. */
export type SparseRun = Patch & { indices: Uint32Array; length: number }

/** Weights that are read a range at a time, so that a file or an upload never has to fit in memory. */
export interface TensorSource {
  readonly layout: Layout
  /**
   * Row-major little-endian bytes of a tensor. `offset` and `length` are whole elements. A tied name reads its
   * owner. One read runs at a time, and its result is valid, and must be left unchanged, until the next begins.
   */
  read(name: string, offset: number, length: number): Promise<Uint8Array>
  /**
   * For weights that are given as changes to a version: those of the run that begins at `offset`, which is where a span
   * begins and the last run has ended. Nothing, if that span has to be `read`. It is valid for as long as a read, and
   * its indices have yet to be checked.
   */
  patch?(name: string, offset: number): Promise<SparseRun | undefined>
  /** Asked for once, after the last read: what the giver says that each block of each untied tensor sums to. */
  sums?(): Promise<ReadonlyMap<string, BigUint64Array>>
  /** For weights that many read at once: the same, for one reader that goes through them in order. */
  scan?(): TensorSource
}

/** Weights as a node reads them: a live version, a snapshot with its deltas, a checkpoint, an upload or a merge. */
export interface BlockSource {
  readonly layout: Layout
  /**
   * Call it for every block, once and in order. The result is valid, and must be left unchanged, until the next call.
   * One in shared memory stays valid for as long as the source does.
   */
  readBlock(block: Block): Promise<Uint8Array>
  /** The same weights, if they can be read in longer runs. Use either that or `readBlock`. */
  readonly ranges?: TensorSource
}

/** The blocks of a signed version. */
export interface VersionSource extends BlockSource {
  /** What each block should sum to. An entry is sure to be set once its block has been read. */
  readonly blockSums: BigUint64Array
}

/** A version that may be read in any order. Without a `scan` it lies in arrays, and a read of any length is a view. */
export interface HeldSource extends TensorSource, VersionSource {
  /** Whether a caller has had its arrays, and so may have written to them. */
  readonly isExposed?: boolean
}

export const scanOf = (source: TensorSource): TensorSource => source.scan?.() ?? source

export function blocksOf(source: TensorSource): BlockSource {
  return {
    layout: source.layout,
    readBlock: ({ tensor, offset, length }) => source.read(tensor.name, offset, length),
    ranges: source,
  }
}

/** Reads a source span by span, in order. Each is valid as a block is. */
export function spanReader(source: BlockSource): (span: Block) => Promise<Uint8Array> {
  const ranges = source.ranges && scanOf(source.ranges)
  if (ranges) return ({ tensor, offset, length }) => ranges.read(tensor.name, offset, length)
  const memory = new Uint8Array(Math.min(SPAN_BYTES, source.layout.bytes))
  return async (span) => {
    for (let at = 0; at < span.length; at += BLOCK_BYTES)
      memory.set(await source.readBlock(partOf(span, at, BLOCK_BYTES)), at)
    return memory.subarray(0, span.length)
  }
}
