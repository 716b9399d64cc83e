import type { Block, Layout } from './layout.js'

/** Weights that are read a range at a time, so that a file or an upload never has to fit in memory. */
export interface TensorSource {
  readonly layout: Layout
  /**
   * Row-major little-endian bytes of a tensor. `offset` and `length` are whole elements. A tied name reads its
   * owner. One read runs at a time, and its result is valid, and must be left unchanged, until the next begins.
   */
  read(name: string, offset: number, length: number): Promise<Uint8Array>
}

/** Weights as a node reads them: a live version, a snapshot with its deltas, a checkpoint, an upload or a merge. */
export interface BlockSource {
  readonly layout: Layout
  /** Call it for every block, once and in order. The result is valid, and must be left unchanged, until the next call. */
  readBlock(block: Block): Promise<Uint8Array>
}

/** The blocks of a signed version. */
export interface VersionSource extends BlockSource {
  /** What each block should hash to. An entry is sure to be set once its block has been read. */
  readonly hashes: BigUint64Array
}

export function blocksOf(source: TensorSource): BlockSource {
  return { layout: source.layout, readBlock: ({ tensor, offset, length }) => source.read(tensor.name, offset, length) }
}
