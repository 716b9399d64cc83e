// From weights to pieces in the store.
import { ENTRY_HEADER_BYTES, type Entry, PiecePacker } from '../../framing/entries.js'
import { type EncodedBlock, RAW, UNCHANGED } from '../../weights/block-codec.js'
import { release } from '../../weights/buffers.js'
import type { Coding, Jobs } from '../../weights/codec.js'
import type { Block, Layout } from '../../weights/layout.js'
import { eachBlock } from '../../weights/pacing.js'
import type { BlockSource, VersionSource } from '../../weights/source.js'
import type { PieceRef } from '../records/model-records.js'
import type { Reservation } from '../store/reservation.js'
import { alteredError } from './payload.js'

/** Packs entries, and stores each piece once the codec has hashed it. */
class PieceWriter {
  readonly pieces: PieceRef[] = []
  readonly #packer = new PiecePacker()
  readonly #reservation: Reservation
  readonly #digests: Jobs
  #full: Uint8Array | undefined

  constructor(reservation: Reservation, digests: Jobs) {
    this.#reservation = reservation
    this.#digests = digests
  }

  /** Copies the entry at once. Call `storeFull` before the next. */
  add(entry: Entry): void {
    this.#full = this.#packer.add(entry)
  }

  async storeFull(): Promise<void> {
    const piece = this.#full
    this.#full = undefined
    if (!piece) return
    await this.#digests.add({ kind: 'digest', bytes: piece }, async ({ digest }) => {
      this.pieces.push(await this.#reservation.add(piece, digest))
      release(piece)
    })
  }

  storeOpen(): Promise<void> {
    this.#full = this.#packer.finish()
    return this.storeFull()
  }
}

async function pack(
  layout: Layout,
  reservation: Reservation,
  coding: Coding,
  visit: (block: Block, jobs: Jobs, writer: PieceWriter) => Promise<unknown>,
): Promise<PieceRef[]> {
  let pieces: PieceRef[] = []
  await coding.codec.run(layout.bytes, async (digests) => {
    const writer = new PieceWriter(reservation, digests)
    await coding.codec.run(layout.bytes, (jobs) => eachBlock(layout, coding, (block) => visit(block, jobs, writer)))
    await writer.storeOpen()
    pieces = writer.pieces
  })
  return pieces
}

/** About what a whole copy takes in the store. */
export function wholeBytes(layout: Layout): number {
  return Math.ceil(layout.bytes * 1.005) + layout.blocks.length * ENTRY_HEADER_BYTES
}

/** Stores every block raw. `visit` sees each block first, and may throw. */
export function writeWhole(
  source: BlockSource,
  reservation: Reservation,
  coding: Coding,
  visit: (block: Block, bytes: Uint8Array, hash: bigint) => void | Promise<void>,
): Promise<PieceRef[]> {
  return pack(source.layout, reservation, coding, async (block, jobs, writer) =>
    jobs.add({ kind: 'hash', bytes: await source.readBlock(block) }, async ({ hash }, bytes) => {
      await visit(block, bytes, hash)
      writer.add({ block: block.index, codec: RAW, bytes })
      await writer.storeFull()
    }),
  )
}

/** Stores what differs between `base` and `source`, which has its layout. `visit` sees each block, and may throw. */
export function writeDelta(
  base: VersionSource,
  source: BlockSource,
  reservation: Reservation,
  coding: Coding,
  visit: (block: Block, bytes: Uint8Array, encoded: Omit<EncodedBlock, 'bytes'>) => void | Promise<void>,
): Promise<PieceRef[]> {
  return pack(base.layout, reservation, coding, async (block, jobs, writer) => {
    const { name, dtype } = block.tensor
    const job = {
      kind: 'encode',
      dtype,
      bytes: await source.readBlock(block),
      base: await base.readBlock(block),
    } as const
    return jobs.add(job, async (encoded, bytes) => {
      if (encoded.baseHash !== base.hashes[block.index]) throw alteredError(name)
      if (encoded.codec !== UNCHANGED) writer.add({ block: block.index, codec: encoded.codec, bytes: encoded.bytes })
      await visit(block, bytes, encoded)
      await writer.storeFull()
    })
  })
}
