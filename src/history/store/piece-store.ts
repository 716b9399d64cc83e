import { release, share } from '../../weights/buffers.js'
import type { Files } from '../folder/files.js'
import type { PieceRef } from '../records/model-records.js'
import { sha256 } from '../records/record.js'

const CACHE_BYTES = 16 * 2 ** 20

const pathOf = (hash: string): string => `pieces/${hash}`

/** The one check that pieces from disk and from peers pass. */
export function isPiece(bytes: Uint8Array, hash: string): boolean {
  return sha256(bytes) === hash
}

/** Pieces by their SHA-256, each stored once. One that nobody holds is an orphan, and may be reclaimed. */
export class PieceStore {
  /** Called when a stored piece turns out to be damaged or missing. It is no longer listed by then. */
  onDamage: (hash: string) => void = () => {}
  readonly #files: Files
  readonly #holds = new Map<string, number>()
  /** The write or removal under way for a hash. */
  readonly #changing = new Map<string, Promise<void>>()
  readonly #cache = new Map<string, Uint8Array>()
  #cachedBytes = 0

  constructor(files: Files) {
    this.#files = files
  }

  has(hash: string): boolean {
    return this.#files.sizeOf(pathOf(hash)) !== undefined
  }

  all(): PieceRef[] {
    return this.#files
      .under('pieces')
      .map((path) => ({ hash: path.slice('pieces/'.length), size: this.#files.sizeOf(path) ?? 0 }))
  }

  holds(hash: string): number {
    return this.#holds.get(hash) ?? 0
  }

  /** Keeps these pieces, present or to come, from being reclaimed until the returned function is called. */
  hold(pieces: readonly PieceRef[]): () => void {
    let held = pieces
    for (const { hash } of held) this.#holds.set(hash, this.holds(hash) + 1)
    return () => {
      for (const { hash } of held) {
        if (this.holds(hash) > 1) this.#holds.set(hash, this.holds(hash) - 1)
        else this.#holds.delete(hash)
      }
      held = []
    }
  }

  /** Verified bytes, which must be left unchanged. The caller may `release` them. */
  async get(hash: string): Promise<Uint8Array | undefined> {
    const cached = this.#cache.get(hash)
    if (cached) return share(cached)
    await this.#changing.get(hash)
    // A daemon may have added to the folder since a reader listed it.
    if (!this.has(hash) && !this.#files.readOnly) return undefined
    const bytes = await this.#files.volume.read(pathOf(hash)).catch((error: NodeJS.ErrnoException) => {
      if (error.code !== 'EIO') throw error
    })
    if (bytes && (!this.#files.volume.durable || isPiece(bytes, hash))) {
      this.#remember(hash, bytes)
      return bytes
    }
    if (this.has(hash) && !this.#changing.has(hash)) {
      if (!this.#files.readOnly) await this.#remove(hash)
      this.onDamage(hash)
    }
    return undefined
  }

  /** `bytes` have passed `isPiece`. They are durable after `sync`. */
  put(hash: string, bytes: Uint8Array): Promise<void> {
    return this.#change(hash, async () => {
      // A copy that is already there may have rotted, and a new version must not come to rest on it.
      const stored = this.has(hash) ? await this.#files.volume.read(pathOf(hash)) : undefined
      if (!stored || Buffer.compare(stored, bytes) !== 0) await this.#files.place(pathOf(hash), bytes)
      release(stored)
      this.#remember(hash, bytes)
    })
  }

  async sync(): Promise<void> {
    await this.#files.volume.syncFolder('pieces')
  }

  /** Removes those that are still orphans when their turn comes. */
  async removeOrphans(hashes: Iterable<string>): Promise<void> {
    for (const hash of hashes) {
      if (this.holds(hash) === 0 && this.has(hash) && !this.#changing.has(hash)) await this.#remove(hash)
    }
  }

  #remove(hash: string): Promise<void> {
    this.#forget(hash)
    // Unlisted in this very tick, so that nobody takes a hold on a piece that is about to go.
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
    if (!this.#files.volume.durable || this.#cache.has(hash) || bytes.length > CACHE_BYTES / 4) return
    this.#cache.set(hash, share(bytes))
    this.#cachedBytes += bytes.buffer.byteLength
    for (const oldest of this.#cache.keys()) {
      if (this.#cachedBytes <= CACHE_BYTES && this.#cache.size <= 64) break
      this.#forget(oldest)
    }
  }

  #forget(hash: string): void {
    const bytes = this.#cache.get(hash)
    this.#cachedBytes -= bytes?.buffer.byteLength ?? 0
    this.#cache.delete(hash)
    release(bytes)
  }
}
