// From weights to pieces in the store.
import { ENTRY_HEADER_BYTES, type Entry, LARGE_PIECE_BYTES, PIECE_BYTES, PiecePacker } from '../../framing/entries.js'
import { type ChangeFacts, RAW } from '../../weights/codecs/block-codec.js'
import { release } from '../../weights/memory/buffers.js'
import { timeSlicer } from '../../weights/pacing.js'
import type { EncodedRun } from '../../weights/patch/encode.js'
import { type Coding, type Jobs, patchOf } from '../../weights/patch/jobs.js'
import { Listing } from '../../weights/patch/listing.js'
import { slicePatch } from '../../weights/patch/patch.js'
import { sumAndPlace } from '../../weights/patch/whole-jobs.js'
import { unitBytes } from '../../weights/tensors/dtypes.js'
import { BLOCK_BYTES, type Block, type Layout, partOf, SPAN_BYTES } from '../../weights/tensors/layout.js'
import {
  type BlockSource,
  type Patch,
  type PatchVisitor,
  scanOf,
  spanReader,
  type TensorSource,
  type VersionSource,
} from '../../weights/tensors/source.js'
import type { PieceRef } from '../records/model-records.js'
import { LARGE_MODEL_BYTES } from '../records/piece-list.js'
import type { Reservation } from '../store/reservation.js'
import { checkUnaltered } from './checks.js'
import { RUN } from './coded-runs.js'
import { addSums } from './delta.js'

type PieceSink = Pick<Reservation, 'add'>

export interface Written {
  pieces: PieceRef[]
  blockSums: BigUint64Array
}

/** A piece of a delta ends once it has so many bytes and covers so much of the model, or more. */
export interface Cut {
  bytes: number
  covering: number
}

/** From this size on, a model's whole copies and dense deltas have large pieces. All members must agree. */
const LARGE_PIECES_FROM = 256 * 2 ** 20
/** A way along many deltas holds a piece of each in memory, and only sparse ones come in such numbers. */
const SPARSE_CUT: Cut = { bytes: PIECE_BYTES, covering: 16 * 2 ** 20 }

/** For a payload that others take up while it is being made. */
export interface Streaming {
  cutAt: Cut
  /** In order, each once it has been handed to the store. */
  onPiece(piece: PieceRef): void
}

type Packing = Coding & {
  streaming?: Streaming
  /** To cut a whole copy as one that exists was cut. */
  pieceBytes?: number
}

/** Packs entries, and stores each piece once a worker has hashed it. */
class PieceWriter {
  readonly pieces: PieceRef[] = []
  readonly #packer: PiecePacker
  readonly #reservation: PieceSink
  readonly #digests: Jobs
  readonly #streaming: Streaming | undefined
  readonly #cuts: Cut[]
  #covered = 0

  constructor({ bytes }: Layout, reservation: PieceSink, digests: Jobs, { streaming, pieceBytes }: Packing) {
    this.#packer = new PiecePacker(pieceBytes ?? (bytes < LARGE_PIECES_FROM ? PIECE_BYTES : LARGE_PIECE_BYTES))
    this.#cuts = [streaming?.cutAt ?? [], bytes > LARGE_MODEL_BYTES ? [] : SPARSE_CUT].flat()
    this.#streaming = streaming
    this.#reservation = reservation
    this.#digests = digests
  }

  add(entry: Entry): Promise<unknown> | undefined {
    return this.#store(this.#packer.add(entry))
  }

  endRun({ length }: Block): Promise<unknown> | undefined {
    this.#covered += length
    const isDue = ({ bytes, covering }: Cut): boolean => this.#covered >= covering && this.#packer.openBytes >= bytes
    return this.#cuts.some(isDue) ? this.finish() : this.#digests.poll()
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

/** Goes through a source by spans, or if it `takesPatches` and the source has them, by those. */
async function eachRun(source: BlockSource, takesPatches: boolean, coding: Coding, visit: PatchVisitor): Promise<void> {
  const { layout } = source
  const [readSpan, breathe] = [spanReader(source), timeSlicer(coding)]
  let done = 0
  for (const { name } of layout.owners) {
    const whole = layout.runOf(name)
    for (let offset = 0; offset < whole.length; ) {
      const patch = takesPatches ? await source.ranges?.patch?.(name, offset) : undefined
      const run = partOf(whole, offset, patch?.length ?? SPAN_BYTES)
      if (patch?.indices.length !== 0) await visit(run, patch ?? { values: await readSpan(run) })
      offset += run.length
      done += run.length
      coding.onBytes?.(done, layout.bytes)
      await breathe()
    }
  }
}

async function pack(
  source: BlockSource,
  reservation: PieceSink,
  coding: Packing & { takesPatches?: boolean },
  visit: (run: Block, patch: Patch, jobs: Jobs, writer: PieceWriter) => Promise<unknown>,
): Promise<PieceRef[]> {
  const { layout } = source
  const { workers, takesPatches = false } = coding
  let pieces: PieceRef[] = []
  await workers.run(layout.bytes, async (digests) => {
    const writer = new PieceWriter(layout, reservation, digests, coding)
    await workers.run(layout.bytes, (jobs) =>
      eachRun(source, takesPatches, coding, (run, patch) => visit(run, patch, jobs, writer).then(() => jobs.poll())),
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

/**
 * Stores every block raw, and copies each span to its place, if it has one. `visit` sees each span and its sums before
 * it is stored, and may throw.
 */
export async function writeWhole(
  source: BlockSource,
  reservation: PieceSink,
  coding: Packing & { placeOf?(span: Block): Uint8Array },
  visit?: (span: Block, values: Uint8Array, sums: BigUint64Array) => unknown,
): Promise<Written> {
  const blockSums = new BigUint64Array(source.layout.blocks.length)
  const pieces = await pack(source, reservation, coding, (span, { values }, jobs, writer) =>
    sumAndPlace(jobs, values, coding.placeOf?.(span), async (sums, bytes) => {
      blockSums.set(sums, span.index)
      await visit?.(span, bytes, sums)
      for (let at = 0; at < sums.length; at++) {
        const block = bytes.subarray(at * BLOCK_BYTES, (at + 1) * BLOCK_BYTES)
        await writer.add({ block: span.index + at, codec: RAW, bytes: block })
      }
    }),
  )
  return { pieces, blockSums }
}

/**
 * Stores what differs between `base` and `source`, which has its layout. Where the source has patches, it reads only
 * what those change. `visit` sees each run that differs, and may throw. The sums are right if the base has its own.
 */
export async function writeDelta(
  base: TensorSource & Partial<Pick<VersionSource, 'blockSums'>>,
  source: BlockSource,
  reservation: PieceSink,
  coding: Packing,
  visit?: (run: Block, patch: Patch, facts: ChangeFacts) => unknown,
): Promise<Written> {
  const scan = scanOf(base)
  const blockSums = base.blockSums?.slice() ?? new BigUint64Array(base.layout.blocks.length)

  async function write(run: Block, patch: Patch, encoded: EncodedRun, output: Uint8Array, writer: PieceWriter) {
    const { coded, added, changed } = encoded
    addSums(blockSums, run, added)
    if (changed > 0) await visit?.(run, patch, encoded)
    for (let at = 0; at < coded.length; at += 3) {
      const bytes = output.subarray(at === 0 ? 0 : coded[at - 1], coded[at + 2])
      const storing = writer.add({ block: run.index + coded[at], codec: coded[at + 1], bytes })
      if (storing) await storing
    }
    await writer.endRun(run)
  }

  async function encode(run: Block, { indices, origin, values }: Patch, jobs: Jobs, writer: PieceWriter) {
    const { name, dtype } = run.tensor
    const job = { dtype, base: await scan.read(name, run.offset, run.length), bytes: values }
    if (indices)
      return jobs.add({ kind: 'encode', ...job, indices, origin }, (encoded, output, done) =>
        write(run, patchOf(done), encoded, output, writer),
      )
    return jobs.add({ kind: 'compare', ...job }, (span, output, { bytes }) => {
      const { baseSums, listedAt, changed } = span
      if (base.blockSums) checkUnaltered({ blockSums: base.blockSums }, run, baseSums)
      const listed = listedAt !== undefined && Listing.patchIn(output.subarray(listedAt), changed, unitBytes(dtype))
      return write(run, listed || { values: bytes }, span, output, writer)
    })
  }

  const pieces = await pack(source, reservation, { ...coding, takesPatches: true }, async (run, patch, ...rest) => {
    // A long patch is shared out among the workers, and weights that lie in no array are read by spans.
    const share = Math.min(RUN.bytes, (run.length * RUN.changes) / (patch.indices?.length ?? 1))
    const step = base.scan ? SPAN_BYTES : Math.ceil(share / SPAN_BYTES) * SPAN_BYTES
    for (let start = 0; start < run.length; start += step) {
      const part = partOf(run, start, step)
      const slice = slicePatch(run, patch, part)
      if (slice.values.length > 0) await encode(part, slice, ...rest)
    }
  })
  return { pieces, blockSums }
}
