// From weights to pieces in the store.
import { ENTRY_HEADER_BYTES, type Entry, PiecePacker } from '../../framing/entries.js'
import { type BlockChange, type EncodedBlock, RAW, UNCHANGED } from '../../weights/block-codec.js'
import { release } from '../../weights/buffers.js'
import type { Coding, Jobs } from '../../weights/codec.js'
import type { Block, Layout } from '../../weights/layout.js'
import { eachBlock } from '../../weights/pacing.js'
import type { BlockSource, VersionSource } from '../../weights/source.js'
import type { PieceRef } from '../records/model-records.js'
import type { Reservation } from '../store/reservation.js'
import { alteredError } from './payload.js'

/** For a delta that others take up while it is being made. */
export interface Streaming {
  /** A piece ends once it has so many bytes and covers so much of the model, or more. */
  cutAt: { bytes: number; covering: number }
  /** In order, each once it has been handed to the store. */
  onPiece(piece: PieceRef): void
}

/** Packs entries, and stores each piece once the codec has hashed it. */
class PieceWriter {
  readonly pieces: PieceRef[] = []
  readonly #packer = new PiecePacker()
  readonly #reservation: Reservation
  readonly #digests: Jobs
  readonly #streaming: Streaming | undefined
  #full: Uint8Array | undefined
  #covered = 0

  constructor(reservation: Reservation, digests: Jobs, streaming: Streaming | undefined) {
    this.#streaming = streaming
    this.#reservation = reservation
    this.#digests = digests
  }

  /** Copies the entry at once. Call `endBlock` before the next. */
  add(entry: Entry): void {
    this.#full = this.#packer.add(entry)
  }

  endBlock({ length }: Block): Promise<void> | undefined {
    const { bytes, covering } = this.#streaming?.cutAt ?? { bytes: Infinity, covering: Infinity }
    this.#covered += length
    if (!this.#full && this.#covered >= covering && this.#packer.openBytes >= bytes) this.#full = this.#packer.finish()
    return this.#full && this.#store(this.#full)
  }

  async finish(): Promise<void> {
    const last = this.#packer.finish()
    if (last) await this.#store(last)
  }

  async #store(bytes: Uint8Array): Promise<void> {
    this.#full = undefined
    this.#covered = 0
    const store = async (digest?: string): Promise<void> => {
      const piece = await this.#reservation.add(bytes, digest)
      release(bytes)
      this.pieces.push(piece)
      this.#streaming?.onPiece(piece)
    }
    // A streamed piece must not wait for the next to be handed on.
    await (this.#streaming ? store() : this.#digests.add({ kind: 'digest', bytes }, ({ digest }) => store(digest)))
  }
}

async function pack(
  layout: Layout,
  reservation: Reservation,
  coding: Coding & { streaming?: Streaming },
  visit: (block: Block, jobs: Jobs, writer: PieceWriter) => Promise<unknown>,
): Promise<PieceRef[]> {
  let pieces: PieceRef[] = []
  await coding.codec.run(layout.bytes, async (digests) => {
    const writer = new PieceWriter(reservation, digests, coding.streaming)
    await coding.codec.run(layout.bytes, (jobs) => eachBlock(layout, coding, (block) => visit(block, jobs, writer)))
    await writer.finish()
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
      await writer.endBlock(block)
    }),
  )
}

/** Stores what differs between `base` and `source`, which has its layout. `visit` sees each block, and may throw. */
export function writeDelta(
  base: VersionSource,
  source: BlockSource,
  reservation: Reservation,
  coding: Coding & { streaming?: Streaming },
  visit: (block: Block, change: BlockChange, encoded: Omit<EncodedBlock, 'bytes'>) => void | Promise<void>,
): Promise<PieceRef[]> {
  return pack(base.layout, reservation, coding, async (block, jobs, writer) => {
    const { name, dtype } = block.tensor
    const next = await (source.locateBlock ? source.locateBlock(block) : source.readBlock(block))
    const job = { kind: 'encode', dtype, bytes: next, base: await base.readBlock(block) } as const
    return jobs.add(job, async (encoded, bytes) => {
      if (encoded.baseHash !== base.hashes[block.index]) throw alteredError(name)
      if (encoded.codec !== UNCHANGED) writer.add({ block: block.index, codec: encoded.codec, bytes: encoded.bytes })
      await visit(block, encoded.codec === UNCHANGED ? 'unchanged' : (encoded.patch ?? bytes), encoded)
      await writer.endBlock(block)
    })
  })
}
