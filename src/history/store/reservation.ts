import { release, share } from '../../weights/memory/buffers.js'
import { type Files, footprint } from '../folder/files.js'
import { type PieceRef, sizeOf } from '../records/model-records.js'
import { encodePieceList, type Listing } from '../records/piece-list.js'
import { sha256 } from '../records/record.js'
import type { PieceStore } from './piece-store.js'

/** Enough writes at once to keep a disk busy, and few enough to bound the memory that they hold. */
const WRITES_IN_FLIGHT = 8

interface Budget {
  /** Reclaims or refuses, and calls `grant` before anyone else can take the room. */
  makeRoom(bytes: number, grant: () => void): Promise<void>
  released(): void
  listing: Listing
}

/** Space promised to one transfer or publish, and a claim on its pieces until a record takes them over. */
export class Reservation {
  readonly #files: Files
  readonly #pieces: PieceStore
  readonly #budget: Budget
  readonly #releases: (() => void)[] = []
  readonly #added = new Set<string>()
  readonly #writes = new Set<Promise<void>>()
  #failure: { error: unknown } | undefined
  #forPieces = 0
  /** The part of that which writes in flight will use. */
  #writing = 0
  #forRecords = 0
  #spilled = 0

  constructor(files: Files, pieces: PieceStore, budget: Budget) {
    this.#files = files
    this.#pieces = pieces
    this.#budget = budget
  }

  /** Promised, and not yet among the store's files. */
  get bytes(): number {
    return this.unwritten + this.#spilled
  }

  /** What the disk has yet to give. */
  get unwritten(): number {
    return this.#forPieces + this.#forRecords
  }

  /** Claims these pieces, and reserves room for those that are not stored yet. */
  async expect(pieces: readonly PieceRef[]): Promise<void> {
    this.#releases.push(this.#pieces.claim(pieces))
    await this.reserve(this.#pieces.roomFor(pieces))
  }

  async reserve(bytes: number): Promise<void> {
    if (bytes <= 0) return
    await this.#budget.makeRoom(bytes, () => {
      this.#forPieces += bytes
    })
  }

  /** Keeps room while `write` stores records, which count for themselves from then on. */
  async forRecords<T>(bytes: number, write: () => Promise<T>): Promise<T> {
    await this.#budget.makeRoom(bytes, () => {
      this.#forRecords += bytes
    })
    try {
      return await write()
    } finally {
      this.#forRecords -= bytes
    }
  }

  /** Counts bytes that the caller is about to put in a temporary file of its own. */
  spill(bytes: number): Promise<void> {
    return this.#budget.makeRoom(bytes, () => {
      this.#spilled += bytes
    })
  }

  /** Stores a verified piece that `expect` was told of. */
  async put(hash: string, bytes: Uint8Array): Promise<void> {
    const size = this.#pieces.has(hash) ? 0 : footprint(this.#files.volume, bytes.length)
    this.#writing += size
    share(bytes)
    try {
      await this.#pieces.put(hash, bytes)
      this.#forPieces = Math.max(0, this.#forPieces - size)
    } finally {
      this.#writing -= size
      release(bytes)
    }
  }

  /** Stores a piece that was made here, in the background. `flush` tells how that went. */
  async add(bytes: Uint8Array, hash = sha256(bytes)): Promise<PieceRef> {
    const piece = { hash, size: bytes.length }
    if (this.#added.has(piece.hash)) return piece
    this.#added.add(piece.hash)
    this.#releases.push(this.#pieces.claim([piece]))
    while (this.#writes.size >= WRITES_IN_FLIGHT) await Promise.race(this.#writes)
    if (this.#failure) throw this.#failure.error
    await this.reserve(this.#pieces.roomFor([piece]) - (this.#forPieces - this.#writing))
    const write: Promise<void> = this.put(piece.hash, bytes)
      .catch((error: unknown) => {
        this.#failure ??= { error }
      })
      .finally(() => this.#writes.delete(write))
    this.#writes.add(write)
    return piece
  }

  /** Whether the records of so large a model may name lists in place of pieces. */
  mayList(modelBytes: number): boolean {
    return modelBytes > this.#budget.listing.aboveModelBytes
  }

  /** What a record says for these pieces of weights: they themselves, or lists of them, which are added too. */
  async listed(pieces: PieceRef[], modelBytes: number): Promise<PieceRef[]> {
    const { abovePieces, piecesInList } = this.#budget.listing
    if (!this.mayList(modelBytes) || pieces.length <= abovePieces) return pieces
    const lists: PieceRef[] = []
    for (let at = 0; at < pieces.length; at += piecesInList) {
      const listed = pieces.slice(at, at + piecesInList)
      const bytes = encodePieceList(listed)
      const list = { ...(await this.add(bytes)), lists: sizeOf(listed) }
      this.#releases.push(this.#pieces.claim([list]))
      this.#pieces.learnList(list, bytes)
      lists.push(list)
    }
    return lists
  }

  /** Call it once every piece has been added. It gives back the room that they did not need. */
  async flush(): Promise<void> {
    await Promise.all(this.#writes)
    if (this.#failure) throw this.#failure.error
    this.#forPieces = 0
  }

  /** Pieces made here that no record took over are removed. Fetched ones stay, so that a transfer can resume. */
  async release(): Promise<void> {
    await Promise.all(this.#writes)
    for (const letGo of this.#releases.splice(0)) letGo()
    this.#forPieces = this.#spilled = 0
    this.#budget.released()
    await this.#pieces.removeOrphans(this.#added)
  }
}
