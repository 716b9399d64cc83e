// The pieces that versions, snapshots and contributions list, as they are read.

import { WeightSyncError } from '../../errors.js'
import { decodeEntries, type Entry } from '../../framing/entries.js'
import { release } from '../../weights/memory/buffers.js'
import type { PieceRef } from '../records/model-records.js'
import { decodePieceList, isList } from '../records/piece-list.js'

/** Gives verified bytes, which the caller may `release`, or throws. */
export type PieceReader = (piece: PieceRef) => Promise<Uint8Array>

/** A delta's entries, asked for block by block in order. An unchanged block has none. */
export interface Entries {
  take(block: number): Promise<Entry | undefined>
  /** Throws if any are left over. */
  finish(): Promise<void>
}

/** A delta that is applied, or with `isBack` undone. */
export interface DirectedEntries<T extends Entries = EntryCursor> {
  entries: T
  isBack?: boolean
}

/** Hands out a payload's entries block by block, holding one piece and reading so many ahead. */
export class EntryCursor implements Entries {
  readonly #pieces: readonly PieceRef[]
  readonly #read: PieceReader
  readonly #readAhead: number
  readonly #more: (() => Promise<void>) | undefined
  #nextPiece = 0
  /** What is left of the list that is being gone through, last first. */
  #listed: PieceRef[] = []
  #piece: Uint8Array | undefined
  readonly #ahead = new Map<PieceRef, Promise<Uint8Array>>()
  #entries: Iterator<Entry> = [][Symbol.iterator]()
  #entry: Entry | undefined

  /** `more` is for a list that grows: it resolves once that is longer, or complete. */
  constructor(pieces: readonly PieceRef[], read: PieceReader, readAhead = 1, more?: () => Promise<void>) {
    this.#more = more
    this.#pieces = pieces
    this.#read = read
    this.#readAhead = readAhead
  }

  /** The next block that has an entry, or Infinity. */
  async peek(): Promise<number> {
    return (this.#entry ?? (await this.#peek()))?.block ?? Infinity
  }

  /** Call it in order, for at least every block that has an entry. An entry is valid until the next call. */
  async take(block: number): Promise<Entry | undefined> {
    const entry = this.#entry ?? (await this.#peek())
    if (!entry || entry.block > block) return undefined
    if (entry.block < block) throw new WeightSyncError('malformed', `A payload has block ${entry.block} out of order.`)
    this.#entry = undefined
    return entry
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
        this.#piece = await (this.#ahead.get(piece) ?? this.#read(piece))
        this.#ahead.delete(piece)
        if (isList(piece)) this.#listed = decodePieceList(this.#piece, piece.lists).reverse()
        else this.#entries = decodeEntries(this.#piece)[Symbol.iterator]()
        this.#readOn()
      }
    }
    return this.#entry
  }

  #readOn(): void {
    for (let at = 0, listed = this.#listed.length; at < this.#readAhead; at++) {
      const piece = at < listed ? this.#listed[listed - 1 - at] : this.#pieces[this.#nextPiece + at - listed]
      if (!piece || this.#ahead.has(piece)) continue
      const reading = this.#read(piece)
      reading.catch(() => {})
      this.#ahead.set(piece, reading)
    }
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
