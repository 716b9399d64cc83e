// Between weights and the pieces that versions, snapshots and contributions list.
import { z } from 'zod'
import { quote, WeightSyncError } from '../../errors.js'
import { decodeEntries, ENTRY_HEADER_BYTES, type Entry, PiecePacker } from '../../framing/entries.js'
import { parseStrictJson } from '../../framing/strict-json.js'
import { type EncodedBlock, encodeBlock, RAW, UNCHANGED } from '../../weights/block-codec.js'
import { own, release } from '../../weights/buffers.js'
import { checksumOf, hashBlock } from '../../weights/checksum.js'
import { type Block, Layout, type TensorSpec } from '../../weights/layout.js'
import { eachBlock, type Pacing } from '../../weights/pacing.js'
import type { BlockSource, VersionSource } from '../../weights/source.js'
import { MAX_PIECE_BYTES, type PieceRef } from '../records/model-records.js'
import { canonicalBytes, checkForm } from '../records/record.js'
import type { Reservation } from '../store/reservation.js'
import type { Entries } from './delta.js'

/** Gives verified bytes, which the caller may `release`, or throws. */
export type PieceReader = (piece: PieceRef) => Promise<Uint8Array>

const layoutSchema = z.array(
  z.strictObject({ name: z.string(), dtype: z.string(), shape: z.array(z.number()), tiedTo: z.string().optional() }),
)

export function encodeLayout(layout: Layout): Uint8Array {
  const bytes = canonicalBytes(layout.tensors)
  if (bytes.length <= MAX_PIECE_BYTES) return bytes
  throw new WeightSyncError('too_large', "The tensors' names and shapes take more than 64 MiB. Shorten the names.")
}

export function decodeLayout(bytes: Uint8Array, modelBytes: number): Layout {
  const layout = new Layout(checkForm(layoutSchema, parseStrictJson(bytes, 'A layout'), 'A layout') as TensorSpec[])
  if (layout.bytes === modelBytes) return layout
  throw new WeightSyncError(
    'bad_record',
    `A version claims ${modelBytes} bytes of weights, but its layout has ${layout.bytes}.`,
  )
}

/** Hands out a payload's entries block by block, holding one piece and reading the next ahead. */
export class EntryCursor implements Entries {
  readonly #pieces: readonly PieceRef[]
  readonly #read: PieceReader
  readonly #readAhead: boolean
  #nextPiece = 0
  #piece: Uint8Array | undefined
  #ahead: Promise<Uint8Array> | undefined
  #entries: Iterator<Entry> = [][Symbol.iterator]()
  #entry: Entry | undefined

  constructor(pieces: readonly PieceRef[], read: PieceReader, readAhead = true) {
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
        if (this.#nextPiece === this.#pieces.length) break
        this.#piece = await (this.#ahead ?? this.#read(this.#pieces[this.#nextPiece]))
        const following = this.#pieces[++this.#nextPiece]
        this.#ahead = following && this.#readAhead ? this.#read(following) : undefined
        this.#ahead?.catch(() => {})
        this.#entries = decodeEntries(this.#piece)[Symbol.iterator]()
      }
    }
    return this.#entry
  }
}

async function pack(
  layout: Layout,
  reservation: Reservation,
  pacing: Pacing,
  entryOf: (block: Block, add: (entry: Entry) => void) => Promise<void>,
): Promise<PieceRef[]> {
  const packer = new PiecePacker()
  const pieces: PieceRef[] = []
  const store = async (piece: Uint8Array): Promise<void> => {
    pieces.push(await reservation.add(piece))
    release(piece)
  }
  await eachBlock(layout, pacing, async (block) => {
    let piece: Uint8Array | undefined
    await entryOf(block, (entry) => {
      piece = packer.add(entry)
    })
    if (piece) await store(piece)
  })
  const last = packer.finish()
  if (last) await store(last)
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
  pacing: Pacing,
  visit: (block: Block, bytes: Uint8Array, hash: bigint) => void | Promise<void>,
): Promise<PieceRef[]> {
  return pack(source.layout, reservation, pacing, async (block, add) => {
    const bytes = await source.readBlock(block)
    await visit(block, bytes, hashBlock(bytes))
    add({ block: block.index, codec: RAW, bytes })
  })
}

export function alteredError(tensor: string): WeightSyncError {
  return new WeightSyncError(
    'checksum_mismatch',
    `Something wrote to the live tensor ${quote(tensor)}, which is read-only. Train on a draft() instead.`,
  )
}

/** Stores what differs between `base` and `source`, which has its layout. `visit` sees each block, and may throw. */
export function writeDelta(
  base: VersionSource,
  source: BlockSource,
  reservation: Reservation,
  pacing: Pacing,
  visit: (block: Block, bytes: Uint8Array, encoded: Omit<EncodedBlock, 'bytes'>) => void | Promise<void>,
): Promise<PieceRef[]> {
  return pack(base.layout, reservation, pacing, async (block, add) => {
    const { name, dtype } = block.tensor
    const bytes = await source.readBlock(block)
    const encoded = encodeBlock(dtype, await base.readBlock(block), bytes)
    if (encoded.baseHash !== base.hashes[block.index]) throw alteredError(name)
    if (encoded.codec !== UNCHANGED) add({ block: block.index, codec: encoded.codec, bytes: encoded.bytes })
    if (encoded.codec !== RAW) release(own(encoded.bytes))
    await visit(block, bytes, encoded)
  })
}

export function checkChecksum(hashes: BigUint64Array, expected: string, what: string): void {
  const actual = checksumOf(hashes)
  if (actual !== expected)
    throw new WeightSyncError('checksum_mismatch', `The weights of ${what} have checksum ${actual}, not ${expected}.`)
}
