// Between weights and the pieces that versions, snapshots and contributions list.
import { z } from 'zod'
import { quote, WeightSyncError } from '../../errors.js'
import { decodeEntries, ENTRY_HEADER_BYTES, type Entry, PiecePacker } from '../../framing/entries.js'
import { parseStrictJson } from '../../framing/strict-json.js'
import { decodeBlock, type EncodedBlock, encodeBlock, RAW, UNCHANGED } from '../../weights/block-codec.js'
import { own, release } from '../../weights/buffers.js'
import { checksumOf, hashBlock } from '../../weights/checksum.js'
import { type Block, Layout, type TensorSpec } from '../../weights/layout.js'
import { type TensorSource, timeSlicer } from '../../weights/source.js'
import type { Update } from '../../weights/update.js'
import { blockOf, type Weights } from '../../weights/weights.js'
import { MAX_PIECE_BYTES, type PieceRef } from '../records/model-records.js'
import { canonicalBytes, checkForm } from '../records/record.js'
import type { Reservation } from '../store/reservation.js'

/** Gives verified bytes, which the caller may `release`, or throws. */
export type PieceReader = (piece: PieceRef) => Promise<Uint8Array>

export interface Pass {
  signal?: AbortSignal
  onBytes?: (done: number, total: number) => void
  /** Sets where pieces are cut, which no result depends on. */
  pieceBytes?: number
}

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
export class EntryCursor {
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

/** Visits every block in order, with progress, leaving the event loop running. */
export async function eachBlock(layout: Layout, pass: Pass, visit: (block: Block) => Promise<void>): Promise<void> {
  const breathe = timeSlicer(pass.signal)
  let done = 0
  for (const block of layout.blocks) {
    await visit(block)
    done += block.length
    pass.onBytes?.(done, layout.bytes)
    await breathe()
  }
}

async function pack(
  layout: Layout,
  reservation: Reservation,
  pass: Pass,
  entryOf: (block: Block, add: (entry: Entry) => void) => Promise<void>,
): Promise<PieceRef[]> {
  const packer = new PiecePacker(pass.pieceBytes)
  const pieces: PieceRef[] = []
  const store = async (piece: Uint8Array): Promise<void> => {
    pieces.push(await reservation.add(piece))
    release(piece)
  }
  await eachBlock(layout, pass, async (block) => {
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
  source: TensorSource,
  reservation: Reservation,
  pass: Pass,
  visit: (block: Block, bytes: Uint8Array, hash: bigint) => void,
): Promise<PieceRef[]> {
  return pack(source.layout, reservation, pass, async (block, add) => {
    const bytes = await source.read(block.tensor.name, block.offset, block.length)
    visit(block, bytes, hashBlock(bytes))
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
  base: Weights,
  source: TensorSource,
  reservation: Reservation,
  pass: Pass,
  visit: (block: Block, bytes: Uint8Array, encoded: Omit<EncodedBlock, 'bytes'>) => void | Promise<void>,
): Promise<PieceRef[]> {
  return pack(base.layout, reservation, pass, async (block, add) => {
    const { name, dtype } = block.tensor
    const bytes = await source.read(name, block.offset, block.length)
    const encoded = encodeBlock(dtype, blockOf(base, block), bytes)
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

/** Decodes a delta into `update`, and hashes every block on the way, so that the result can be checked before it is live. */
export async function stageDelta(update: Update, cursor: EntryCursor, pass: Pass): Promise<void> {
  await eachBlock(update.base.layout, pass, async (block) => {
    const entry = await cursor.take(block.index)
    const before = blockOf(update.base, block)
    if (!entry) return update.put(block, hashBlock(before), before, 'unchanged')
    const { hash, result, patch } = decodeBlock(block.tensor.dtype, before, entry.codec, entry.bytes)
    return update.put(block, hash, result, patch)
  })
  await cursor.finish()
}
