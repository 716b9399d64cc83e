// From weights to pieces in the store.

import { ENTRY_HEADER_BYTES, type Entry, LARGE_PIECE_BYTES, PiecePacker } from '../../framing/entries.js'
import { RAW } from '../../weights/codecs/block-codec.js'
import { release } from '../../weights/memory/buffers.js'
import { eachBlock } from '../../weights/pacing.js'
import type { Coding, Jobs } from '../../weights/patch/jobs.js'
import { type ChangeVisitor, type EncodedSpan, eachStretch } from '../../weights/patch/span-codec.js'
import { BLOCK_BYTES, type Block, type Layout } from '../../weights/tensors/layout.js'
import {
  type BlockSource,
  locateIn,
  scanOf,
  type TensorSource,
  type VersionSource,
} from '../../weights/tensors/source.js'
import type { PieceRef } from '../records/model-records.js'
import { LARGE_MODEL_BYTES } from '../records/piece-list.js'
import type { Reservation } from '../store/reservation.js'
import { checkUnaltered } from './payload.js'

type PieceSink = Pick<Reservation, 'add'>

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
  readonly #packer: PiecePacker
  readonly #reservation: PieceSink
  readonly #digests: Jobs
  readonly #streaming: Streaming | undefined
  #covered = 0

  constructor(layout: Layout, reservation: PieceSink, digests: Jobs, streaming: Streaming | undefined) {
    this.#packer = new PiecePacker(layout.bytes > LARGE_MODEL_BYTES ? LARGE_PIECE_BYTES : undefined)
    this.#streaming = streaming
    this.#reservation = reservation
    this.#digests = digests
  }

  add(entry: Entry): Promise<unknown> | undefined {
    return this.#store(this.#packer.add(entry))
  }

  endSpan({ length }: Block): Promise<unknown> | undefined {
    const { bytes, covering } = this.#streaming?.cutAt ?? { bytes: Infinity, covering: Infinity }
    this.#covered += length
    return this.#covered >= covering && this.#packer.openBytes >= bytes ? this.finish() : this.#digests.poll()
  }

  finish(): Promise<unknown> | undefined {
    return this.#store(this.#packer.finish())
  }

  #store(bytes: Uint8Array | undefined): Promise<unknown> | undefined {
    if (!bytes) return undefined
    this.#covered = 0
    return this.#digests.add({ kind: 'digest', bytes }, async (digest) => {
      const piece = await this.#reservation.add(bytes, digest)
      release(bytes)
      this.pieces.push(piece)
      this.#streaming?.onPiece(piece)
    })
  }
}

/** Goes through the source by spans, or by blocks if it cannot be read so. */
async function pack(
  { layout, ranges }: BlockSource,
  reservation: PieceSink,
  coding: Coding & { streaming?: Streaming },
  visit: (span: Block, jobs: Jobs, writer: PieceWriter) => Promise<unknown>,
): Promise<PieceRef[]> {
  const spans = ranges ? layout.spans : layout.blocks
  let pieces: PieceRef[] = []
  await coding.workers.run(layout.bytes, async (digests) => {
    const writer = new PieceWriter(layout, reservation, digests, coding.streaming)
    await coding.workers.run(layout.bytes, (jobs) =>
      eachBlock(layout, coding, (span) => visit(span, jobs, writer), spans),
    )
    await writer.finish()
    pieces = writer.pieces
  })
  return pieces
}

/** About what a whole copy takes in the store. */
export function wholeBytes(layout: Layout): number {
  return Math.ceil(layout.bytes * 1.005) + layout.blocks.length * ENTRY_HEADER_BYTES
}

/** Stores every block raw. `visit` sees each run of them first, and may throw. */
export function writeWhole(
  source: BlockSource,
  reservation: PieceSink,
  coding: Coding,
  visit: (run: Block, hashes: readonly bigint[], bytes: Uint8Array) => unknown,
): Promise<PieceRef[]> {
  const ranges = source.ranges && scanOf(source.ranges)
  return pack(source, reservation, coding, async (span, jobs, writer) => {
    const bytes = await (ranges?.read(span.tensor.name, span.offset, span.length) ?? source.readBlock(span))
    return jobs.add({ kind: 'hash', bytes }, async (hashes, { input }) => {
      await visit(span, hashes, input)
      for (let at = 0; at < hashes.length; at++)
        await writer.add({
          block: span.index + at,
          codec: RAW,
          bytes: input.subarray(at * BLOCK_BYTES, (at + 1) * BLOCK_BYTES),
        })
    })
  })
}

export interface DeltaVisitor {
  change: ChangeVisitor
  /** After its changes. */
  span?(span: Block, encoded: EncodedSpan): unknown
}

/** Stores what differs between `base` and `source`, which has its layout. `visit` sees every block, and may throw. */
export function writeDelta(
  base: TensorSource | (TensorSource & VersionSource),
  source: BlockSource,
  reservation: PieceSink,
  coding: Coding & { streaming?: Streaming },
  visit: DeltaVisitor,
): Promise<PieceRef[]> {
  const [before, ranges] = [scanOf(base), source.ranges && scanOf(source.ranges)]
  return pack(source, reservation, coding, async (span, jobs, writer) => {
    const { tensor, offset, length } = span
    const bytes = await (ranges ? locateIn(ranges, tensor.name, offset, length) : source.readBlock(span))
    const job = {
      kind: 'encode',
      bytes,
      base: await before.read(tensor.name, offset, length),
      dtype: tensor.dtype,
    } as const
    return jobs.add(job, async (encoded, { input, output }) => {
      if ('hashes' in base) checkUnaltered(base, span, encoded.baseHashes)
      await eachStretch(span, encoded, input, visit.change)
      await visit.span?.(span, encoded)
      for (const { block, codec, start, end } of encoded.coded) {
        const storing = writer.add({ block: span.index + block, codec, bytes: output.subarray(start, end) })
        if (storing) await storing
      }
      await writer.endSpan(span)
    })
  })
}
