import type { Block, Layout } from './layout.js'

/** Bytes that lie in an open file, where any thread can read them. They stay as they are until they are released. */
export interface FileRange {
  readonly fd: number
  readonly position: number
  readonly length: number
  /** Fills `target`, from so far into the range. */
  read(target: Uint8Array, offset: number): void
  release(): void
  /** Set by whoever holds it, and called if the source cannot go on until it is released. */
  hurry?: () => void
}

/** What becomes of a run of one tensor: some of its units (see `unitBytes`), or without `indices`, all of them. */
export interface Patch {
  /** Ascending. */
  indices?: Uint32Array
  /** The index that the run's first unit has, by default 0. */
  origin?: number
  /** The new units, packed, and aligned to their width. */
  values: Uint8Array
}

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
  /** As `read`, but it may say where the bytes lie in place of copying them. */
  locate?(name: string, offset: number, length: number): Promise<Uint8Array | FileRange>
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
  /** What each block should hash to. An entry is sure to be set once its block has been read. */
  readonly hashes: BigUint64Array
  /** Whether every read is checked against those. */
  readonly checksItself?: boolean
}

export function locateIn(
  source: TensorSource,
  name: string,
  offset: number,
  length: number,
): Promise<Uint8Array | FileRange> {
  return source.locate ? source.locate(name, offset, length) : source.read(name, offset, length)
}

export const scanOf = (source: TensorSource): TensorSource => source.scan?.() ?? source

export function blocksOf(source: TensorSource): BlockSource {
  return {
    layout: source.layout,
    readBlock: ({ tensor, offset, length }) => source.read(tensor.name, offset, length),
    ranges: source,
  }
}
