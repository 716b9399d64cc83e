// The pieces that versions, snapshots and contributions list, as they are read.

import { quote, WeightSyncError } from '../../errors.js'
import { decodeEntries, type Entry } from '../../framing/entries.js'
import { checksumOf } from '../../weights/codecs/xxh3.js'
import { release } from '../../weights/memory/buffers.js'
import type { Block } from '../../weights/tensors/layout.js'
import type { VersionSource } from '../../weights/tensors/source.js'
import type { PieceRef } from '../records/model-records.js'
import { decodePieceList, isList } from '../records/piece-list.js'
import type { Entries } from './delta.js'

/** Gives verified bytes, which the caller may `release`, or throws. */
export type PieceReader = (piece: PieceRef) => Promise<Uint8Array>

/** Hands out a payload's entries block by block, holding one piece and reading the next ahead. */
export class EntryCursor implements Entries {
  readonly #pieces: readonly PieceRef[]
  readonly #read: PieceReader
  readonly #readAhead: boolean
  readonly #more: (() => Promise<void>) | undefined
  #nextPiece = 0
  /** What is left of the list that is being gone through, last first. */
  #listed: PieceRef[] = []
  #piece: Uint8Array | undefined
  #ahead: Promise<Uint8Array> | undefined
  #entries: Iterator<Entry> = [][Symbol.iterator]()
  #entry: Entry | undefined

  /** `more` is for a list that grows: it resolves once that is longer, or complete. */
  constructor(pieces: readonly PieceRef[], read: PieceReader, readAhead = true, more?: () => Promise<void>) {
    this.#more = more
    this.#pieces = pieces
    this.#read = read
    this.#readAhead = readAhead
  }

  /** Call it for every block, in order. An unchanged block has no entry. An entry is valid until the next call. */
  async take(block: number): Promise<Entry | undefined> {
    const entry = await this.#peek()
    if (!entry || entry.block > block) return undefined
    if (entry.block < block) throw new WeightSyncError('malformed', `A payload has block ${entry.block} out of order.`)
    this.#entry = undefined
    return entry
  }

  /**
   * In place of `take`, for the blocks from `first` to before `end`. The entries all lie in one piece, so they may
   * cover those only to before an earlier `end`.
   */
  async takeRun(first: number, end: number): Promise<{ entries: Entry[]; end: number }> {
    const entries: Entry[] = []
    for (let entry = await this.#peek(); entry && entry.block < end; entry = this.#entry) {
      if (entry.block < first)
        throw new WeightSyncError('malformed', `A payload has block ${entry.block} out of order.`)
      entries.push(entry)
      this.#entry = this.#entries.next().value
      if (!this.#entry) return { entries, end: entry.block + 1 }
    }
    return { entries, end }
  }

  async finish(): Promise<void> {
    const entry = await this.#peek()
    if (entry)
      throw new WeightSyncError(
        'malformed',
        `A payload has block ${entry.block}, which is out of order or not in the model.`,
      )
  }

  async #peek(): Promise<Entry | undefined> {
    while (!this.#entry) {
      const next = this.#entries.next()
      if (!next.done) this.#entry = next.value
      else {
        release(this.#piece)
        this.#piece = undefined
        if (this.#more && this.#nextPiece === this.#pieces.length) await this.#more()
        const piece = this.#listed.pop() ?? this.#pieces[this.#nextPiece]
        if (!piece) break
        if (piece === this.#pieces[this.#nextPiece]) this.#nextPiece++
        this.#piece = await (this.#ahead ?? this.#read(piece))
        if (isList(piece)) this.#listed = decodePieceList(this.#piece, piece.lists).reverse()
        else this.#entries = decodeEntries(this.#piece)[Symbol.iterator]()
        const following = this.#listed.at(-1) ?? this.#pieces[this.#nextPiece]
        this.#ahead = following && this.#readAhead ? this.#read(following) : undefined
        this.#ahead?.catch(() => {})
      }
    }
    return this.#entry
  }
}

/** Proves that they can be read, with all that they list. */
export async function readAll(pieces: readonly PieceRef[], read: PieceReader): Promise<void> {
  for (const piece of pieces) {
    const bytes = await read(piece)
    if (isList(piece)) await readAll(decodePieceList(bytes, piece.lists), read)
    release(bytes)
  }
}

export function alteredError(tensor: string): WeightSyncError {
  return new WeightSyncError(
    'checksum_mismatch',
    `Something wrote to the live tensor ${quote(tensor)}, which is read-only. Train on a draft() instead.`,
  )
}

/** `hashes` are what a run of the source's blocks has just hashed to. */
export function checkUnaltered(source: VersionSource, run: Block, hashes: readonly bigint[]): void {
  if (hashes.some((hash, at) => hash !== source.hashes[run.index + at])) throw alteredError(run.tensor.name)
}

export function checkChecksum(hashes: BigUint64Array, expected: string, what: string): void {
  const actual = checksumOf(hashes)
  if (actual !== expected)
    throw new WeightSyncError('checksum_mismatch', `The weights of ${what} have checksum ${actual}, not ${expected}.`)
}
