import { type Entry, LARGE_PIECE_BYTES, PiecePacker } from '../../framing/entries.js'
import { release } from '../../weights/memory/buffers.js'
import type { Layout } from '../../weights/tensors/layout.js'
import type { PieceRef } from '../records/model-records.js'
import { LARGE_MODEL_BYTES } from '../records/piece-list.js'
import type { Reservation } from '../store/reservation.js'

/** Stores entries that were coded elsewhere, a piece at a time. */
export class EntryWriter {
  readonly #layout: Layout
  readonly #reservation: Reservation
  readonly #packer: PiecePacker
  readonly #pieces: PieceRef[] = []

  constructor(layout: Layout, reservation: Reservation) {
    this.#layout = layout
    this.#reservation = reservation
    this.#packer = new PiecePacker(layout.bytes > LARGE_MODEL_BYTES ? LARGE_PIECE_BYTES : undefined)
  }

  add(entry: Entry): Promise<void> {
    return this.#store(this.#packer.add(entry))
  }

  /** What a record says for the pieces. The caller flushes the reservation. */
  async finish(): Promise<PieceRef[]> {
    await this.#store(this.#packer.finish())
    return this.#reservation.listed(this.#pieces, this.#layout.bytes)
  }

  async #store(bytes: Uint8Array | undefined): Promise<void> {
    if (!bytes) return
    this.#pieces.push(await this.#reservation.add(bytes))
    release(bytes)
  }
}
