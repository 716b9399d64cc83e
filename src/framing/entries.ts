import { WeightSyncError } from '../errors.js'
import { copyInto, own } from '../weights/memory/buffers.js'

/** block u32 BE | codec u8 | length u24 BE */
export const ENTRY_HEADER_BYTES = 8

export const PIECE_BYTES = 1024 * 1024
/** Each piece costs a request and a synced file. With its headers, such a piece can still travel compressed. */
export const LARGE_PIECE_BYTES = 3.75 * PIECE_BYTES
/** A tiny delta does not pay for the room of a whole piece. */
const SMALL_BYTES = 1024
const MAX_ENTRY_BYTES = 2 ** 24 - 1
/** With 4,096 headers, a piece is at most 32 KiB larger than its entries' bytes, however small the tensors are. */
const MAX_PIECE_ENTRIES = 4096

/**
 * One block, encoded. Pieces, deltas and SPFC 2 bodies are all runs of entries, with blocks strictly ascending and
 * unchanged blocks left out.
 */
export interface Entry {
  block: number
  codec: number
  bytes: Uint8Array
}

/** The size by which a payload that has a piece of this length was packed. */
export const packedBy = (length: number): number =>
  length > PIECE_BYTES + MAX_PIECE_ENTRIES * ENTRY_HEADER_BYTES ? LARGE_PIECE_BYTES : PIECE_BYTES

export interface EntryHeader {
  block: number
  codec: number
  length: number
}

/** The caller has checked that `ENTRY_HEADER_BYTES` are left at `offset`. */
export function readEntryHeader(bytes: Uint8Array, offset = 0): EntryHeader {
  const view = new DataView(bytes.buffer, bytes.byteOffset + offset, ENTRY_HEADER_BYTES)
  return { block: view.getUint32(0), codec: view.getUint8(4), length: view.getUint32(4) & MAX_ENTRY_BYTES }
}

export function writeEntryHeader(target: Uint8Array, offset: number, { block, codec, length }: EntryHeader): void {
  if (block !== block >>> 0 || codec !== (codec & 0xff) || length > MAX_ENTRY_BYTES) {
    throw new WeightSyncError('internal', `Block ${block}, with codec ${codec} and ${length} bytes, fits no entry.`)
  }
  const view = new DataView(target.buffer, target.byteOffset + offset, ENTRY_HEADER_BYTES)
  view.setUint32(0, block)
  view.setUint32(4, length)
  view.setUint8(4, codec)
}

/** Yields views into `piece`. Lengths and order are checked as it goes; block numbers and codecs are the caller's. */
export function* decodeEntries(piece: Uint8Array): Iterable<Entry> {
  let previous = -1
  for (let offset = 0; offset < piece.length; ) {
    if (piece.length - offset < ENTRY_HEADER_BYTES) {
      throw new WeightSyncError('truncated', `The piece ends within the entry header at byte ${offset}.`)
    }
    const { block, codec, length } = readEntryHeader(piece, offset)
    offset += ENTRY_HEADER_BYTES
    if (length > piece.length - offset) {
      throw new WeightSyncError(
        'truncated',
        `Block ${block} claims ${length} bytes, but its piece has only ${piece.length - offset} left.`,
      )
    }
    if (block <= previous) {
      throw new WeightSyncError('malformed', `Block ${block} follows block ${previous}, but blocks must ascend.`)
    }
    yield { block, codec, bytes: piece.subarray(offset, offset + length) }
    previous = block
    offset += length
  }
}

/**
 * Packs entries into pieces. Where it cuts depends only on the entries' lengths, so every holder of a version makes
 * the same pieces. Headers do not count toward `pieceBytes`, and an entry is never split.
 */
export class PiecePacker {
  readonly #pieceBytes: number
  #buffer = new Uint8Array(0)
  #entries = 0
  #bytes = 0
  #previous = -1

  constructor(pieceBytes = PIECE_BYTES) {
    this.#pieceBytes = pieceBytes
  }

  /** Copies the entry, so its bytes may be scratch. Returns a piece when one is full, or this entry would not fit. */
  add({ block, codec, bytes }: Entry): Uint8Array | undefined {
    if (block <= this.#previous) {
      throw new WeightSyncError('internal', `Block ${block} was packed after block ${this.#previous}.`)
    }
    const fits = this.#bytes + bytes.length <= this.#pieceBytes && this.#entries < MAX_PIECE_ENTRIES
    const finished = fits ? undefined : this.finish()
    const offset = this.#length
    this.#makeRoom(offset + ENTRY_HEADER_BYTES + bytes.length)
    writeEntryHeader(this.#buffer, offset, { block, codec, length: bytes.length })
    copyInto(this.#buffer.subarray(offset + ENTRY_HEADER_BYTES, offset + ENTRY_HEADER_BYTES + bytes.length), bytes)
    this.#previous = block
    this.#entries++
    this.#bytes += bytes.length
    return finished ?? (this.#bytes >= this.#pieceBytes ? this.finish() : undefined)
  }

  /** The entries' bytes in the piece that is still open. */
  get openBytes(): number {
    return this.#bytes
  }

  /** The piece that is still open, if any. */
  finish(): Uint8Array | undefined {
    if (this.#entries === 0) return undefined
    const piece = this.#buffer.subarray(0, this.#length)
    this.#entries = 0
    this.#bytes = 0
    // A store in memory keeps what it is given, and a small delta must not pin a whole buffer.
    if (piece.length < this.#buffer.length / 2) return piece.slice()
    this.#buffer = new Uint8Array(0)
    return piece
  }

  #makeRoom(length: number): void {
    if (length <= this.#buffer.length) return
    const full = Math.max(this.#pieceBytes + MAX_PIECE_ENTRIES * ENTRY_HEADER_BYTES, length)
    const buffer = own(new Uint8Array(length <= SMALL_BYTES ? SMALL_BYTES : full))
    buffer.set(this.#buffer.subarray(0, this.#length))
    this.#buffer = buffer
  }

  get #length(): number {
    return this.#bytes + this.#entries * ENTRY_HEADER_BYTES
  }
}
