import { EventEmitter } from 'node:events'
import { LRUCache } from 'lru-cache'
import { release, share } from '../../weights/memory/buffers.js'
import { INLINE_WORKERS, type Workers } from '../../weights/patch/jobs.js'
import { digestOf } from '../../weights/patch/whole-jobs.js'
import { type Files, footprint } from '../folder/files.js'
import { type PieceRef, sizeOf } from '../records/model-records.js'
import { decodePieceList, isList } from '../records/piece-list.js'
import { sha256 } from '../records/record.js'
import { Claims } from './claims.js'

const CACHE_BYTES = 16 * 2 ** 20

const pathOf = (hash: string): string => `pieces/${hash}`

export function isPiece(bytes: Uint8Array, hash: string): boolean {
  return sha256(bytes) === hash
}

interface PieceEvents {
  /** A stored piece turned out to be damaged or missing. It is no longer listed. */
  damaged: [hash: string]
}

/** Pieces by their SHA-256, each stored once. One that nobody claims is an orphan, and may be reclaimed. */
export class PieceStore extends EventEmitter<PieceEvents> {
  readonly #files: Files
  readonly #workers: Workers
  readonly #claims = new Claims()
  /** The write or removal under way for a hash. */
  readonly #changing = new Map<string, Promise<void>>()
  readonly #writing = new Map<string, Uint8Array>()
  /** Those that the disk could not read. They count as missing, but stay: the fault may pass, and no other copy exist. */
  readonly #unreadable = new Set<string>()
  readonly #cache = new LRUCache<string, Uint8Array>({
    max: 64,
    maxSize: CACHE_BYTES,
    sizeCalculation: (bytes) => Math.max(1, bytes.buffer.byteLength),
    dispose: release,
  })

  constructor(files: Files, workers = INLINE_WORKERS) {
    super()
    this.#workers = workers
    this.#files = files
  }

  has(hash: string): boolean {
    return this.sizeOf(hash) !== undefined
  }

  sizeOf(hash: string): number | undefined {
    return this.#unreadable.has(hash) ? undefined : this.#files.sizeOf(pathOf(hash))
  }

  /** The space that those of these would take which are not stored yet. */
  roomFor(pieces: readonly PieceRef[]): number {
    const absent = new Map(this.missing(pieces).map((piece) => [piece.hash, sizeOf([piece])]))
    return [...absent.values()].reduce((sum, size) => sum + footprint(this.#files.volume, size), 0)
  }

  all(): PieceRef[] {
    return this.#files
      .in('pieces')
      .map((path) => ({ hash: path.slice('pieces/'.length), size: this.#files.sizeOf(path) ?? 0 }))
  }

  claims(hash: string): number {
    return this.#claims.of(hash)
  }

  /** Keeps these pieces, present or to come, from being reclaimed until the returned function is called. */
  claim(pieces: readonly PieceRef[]): () => void {
    return this.#claims.add(pieces)
  }

  /** With those that the lists among them name. A list that has not been read stays as it is. */
  expand(pieces: readonly PieceRef[]): readonly PieceRef[] {
    return this.#claims.expand(pieces)
  }

  /** Those that are not stored, and lists that have not been read. */
  missing(pieces: readonly PieceRef[]): PieceRef[] {
    return this.expand(pieces).filter((piece) => isList(piece) || !this.has(piece.hash))
  }

  hasAll(pieces: readonly PieceRef[]): boolean {
    return this.expand(pieces).every((piece) => !isList(piece) && this.has(piece.hash))
  }

  /** For a list that is claimed. */
  learnList({ hash, lists }: PieceRef, bytes: Uint8Array): void {
    this.#claims.learn(hash, decodePieceList(bytes, lists))
  }

  /** Those that are claimed, as far as they are stored and sound. */
  async readLists(): Promise<void> {
    for (const list of this.#claims.unread) {
      const bytes = await this.get(list.hash)
      if (bytes) this.learnList(list, bytes)
      release(bytes)
    }
  }

  /** Verified bytes, which must be left unchanged. The caller may `release` them. */
  async get(hash: string): Promise<Uint8Array | undefined> {
    const cached = this.#cache.get(hash)
    if (cached) return share(cached)
    await this.#changing.get(hash)
    // A daemon may have added to the folder since a reader listed it.
    if (!this.has(hash) && !this.#files.readOnly) return undefined
    const bytes = await this.#read(hash)
    if (bytes && (!this.#files.volume.durable || (await digestOf(this.#workers, bytes)) === hash)) {
      this.#remember(hash, bytes)
      return bytes
    }
    if (this.has(hash) && !this.#changing.has(hash)) {
      if (bytes === null) this.#unreadable.add(hash)
      else if (!this.#files.readOnly) await this.#remove(hash)
      this.emit('damaged', hash)
    }
    return undefined
  }

  /** Lists again those that can be read by now. */
  async retryUnreadable(): Promise<void> {
    for (const hash of this.#unreadable) {
      const bytes = await this.#read(hash).catch(() => null)
      if (bytes && isPiece(bytes, hash)) this.#unreadable.delete(hash)
      release(bytes ?? undefined)
    }
  }

  /** `bytes` have been checked against the hash. They are durable after `sync`. */
  put(hash: string, bytes: Uint8Array): Promise<void> {
    this.#writing.set(hash, bytes)
    return this.#change(hash, async () => {
      // A copy that is already there may have rotted, and a new version must not come to rest on it.
      const stored = (this.has(hash) && (await this.#read(hash))) || undefined
      if (!stored || Buffer.compare(stored, bytes) !== 0) await this.#files.place(pathOf(hash), bytes)
      release(stored)
      this.#unreadable.delete(hash)
      this.#remember(hash, bytes)
    }).finally(() => this.#writing.delete(hash))
  }

  /** One whose `put` has not ended. It may be passed on meanwhile, by whoever takes a `share` of it at once. */
  beingWritten(hash: string): Uint8Array | undefined {
    return this.#writing.get(hash)
  }

  async sync(): Promise<void> {
    await this.#files.volume.syncFolder('pieces')
  }

  /** Removes those that are still orphans when their turn comes. One that will not go is left for next time. */
  async removeOrphans(hashes: Iterable<string>): Promise<void> {
    // Any of them may be named by such a list.
    if (this.#claims.unread.some(({ hash }) => this.#unreadable.has(hash))) return
    for (const hash of hashes) {
      if (this.claims(hash) === 0 && this.#files.sizeOf(pathOf(hash)) !== undefined && !this.#changing.has(hash))
        await this.#remove(hash).catch(() => {})
    }
  }

  /** `null` if the disk cannot read it. */
  #read(hash: string): Promise<Uint8Array | null | undefined> {
    return this.#files.volume
      .read(pathOf(hash))
      .catch((error: NodeJS.ErrnoException) => (error.code === 'EIO' ? null : Promise.reject(error)))
  }

  #remove(hash: string): Promise<void> {
    this.#unreadable.delete(hash)
    this.#cache.delete(hash)
    // Unlisted in this very tick, so that nobody claims a piece that is about to go.
    const removal = this.#files.remove(pathOf(hash))
    return this.#change(hash, () => removal)
  }

  #change(hash: string, work: () => Promise<void>): Promise<void> {
    const result = (this.#changing.get(hash) ?? Promise.resolve()).then(work)
    const settled = result
      .catch(() => {})
      .then(() => {
        if (this.#changing.get(hash) === settled) this.#changing.delete(hash)
      })
    this.#changing.set(hash, settled)
    return settled.then(() => result)
  }

  #remember(hash: string, bytes: Uint8Array): void {
    if (!this.#files.volume.durable || this.#cache.has(hash) || bytes.buffer.byteLength > CACHE_BYTES / 4) return
    this.#cache.set(hash, share(bytes))
  }
}
