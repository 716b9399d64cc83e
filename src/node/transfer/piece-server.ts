import { setTimeout as delay } from 'node:timers/promises'
import { encodeMessage } from '../../framing/frames.js'
import {
  parentOf,
  type SnapshotRecord,
  type VersionRecord,
  type VersionRef,
} from '../../history/records/model-records.js'
import type { Demand } from '../../history/store/inventory.js'
import type { Pace } from '../../streams/bounded-stream.js'
import type { Reply } from '../../streams/handler.js'
import { release } from '../../weights/buffers.js'
import { compressPiece } from '../../weights/link-codec.js'
import type { Core } from '../core.js'
import type { Answer, Request } from '../mesh/messages.js'
import type { Exchange, Response } from '../mesh/requests.js'

const DEFAULT_UPLOADS = 8
/** Longer than this in the queue, and the fetcher would take this node for stalled. */
const QUEUE_MS = 2000
/** How long a piece counts as being in a neighbour's hands, and as worth keeping for whoever is fetching. */
const LATELY_MS = 30_000
/** A rate cap is not split finer than this, or each upload would seem to have stalled. */
const LEAST_BYTES_PER_S = 16 * 1024
const REPLY_BYTES = 4 * 2 ** 20
const MAX_COMPRESSED_PIECE = 2 * 2 ** 20

/** Answers other members from the store. It never touches a live model, nor its lock. */
export class Supplier implements Demand {
  readonly #core: Core
  /** Who was last sent each piece, oldest first. */
  readonly #served = new Map<string, { to: string; at: number }>()
  readonly #queue = new Set<() => void>()
  #uploads = 0
  #sendAt = 0

  constructor(core: Core, exchange: Exchange, isFetching: (model: string) => boolean) {
    this.#core = core
    const { store } = core
    exchange.handle('versions', async ({ model, from, count }) => ({
      body: { versions: await this.#versions(model, from, count) },
    }))
    exchange.handle('snapshots', ({ model }, { from }) => {
      const snapshots = this.vouchedSnapshots(model).slice(0, 3)
      // Whoever asks is about to fetch the newest, which must not be reclaimed in between.
      const [piece] = snapshots[0]?.pieces ?? []
      if (piece && !this.wasServedLately(piece.hash)) this.#noteServed(piece.hash, from)
      return { body: { snapshots } }
    })
    exchange.handle('holds', ({ model, hashes }) => ({
      body: { held: hashes.map((hash) => Number(store.pieces.has(hash))).join(''), fetching: isFetching(model) },
    }))
    exchange.handle('piece', (request, { from }) => this.#piece(request, from))
    exchange.passPiece = (fetch) => this.#passOn(fetch)
  }

  wasServedLately(hash: string): boolean {
    return performance.now() - (this.#served.get(hash)?.at ?? -Infinity) < LATELY_MS
  }

  isVouched(snapshot: SnapshotRecord): boolean {
    return this.#core.authority.isWriter(snapshot)
  }

  /** Newest first. */
  vouchedSnapshots(model: string): SnapshotRecord[] {
    const snapshots = [...(this.#core.store.histories.get(model)?.snapshots.values() ?? [])]
    return snapshots.filter((snapshot) => this.isVouched(snapshot)).sort((a, b) => b.version.seq - a.version.seq)
  }

  async #versions(model: string, from: VersionRef, count: number): Promise<VersionRecord[]> {
    const history = this.#core.store.histories.get(model)
    const versions: VersionRecord[] = []
    let bytes = 0
    for (let next: VersionRef | undefined = from; next && versions.length < count && bytes < REPLY_BYTES; ) {
      const version: VersionRecord | undefined = await history?.record(next)
      if (!version) break
      versions.push(version)
      bytes += JSON.stringify(version).length
      next = parentOf(version)
    }
    return versions
  }

  async #piece({ hash, patient, compress }: Request<'piece'>, to: string): Promise<Response<'piece'>> {
    const { pieces } = this.#core.store
    if (!pieces.has(hash)) return { body: { answer: 'gone' } }
    const isElsewhere = (): boolean => patient && this.wasServedLately(hash) && this.#served.get(hash)?.to !== to
    if (isElsewhere()) return { body: { answer: 'elsewhere' } }
    if (!(await this.#takeSlot())) return { body: { answer: 'busy' } }
    let sending = false
    try {
      if (isElsewhere()) return { body: { answer: 'elsewhere' } }
      this.#noteServed(hash, to)
      const bytes = await pieces.get(hash)
      if (!bytes) return { body: { answer: 'gone' } }
      const packed = compress && bytes.length <= MAX_COMPRESSED_PIECE ? compressPiece(bytes) : undefined
      if (packed) release(bytes)
      sending = true
      return {
        body: { answer: packed ? 'compressed' : 'raw' },
        tail: [packed ?? bytes],
        ...this.#upload(packed ?? bytes),
      }
    } finally {
      if (!sending) this.#freeSlot()
    }
  }

  async #passOn(fetch: () => Promise<Uint8Array>): Promise<Reply> {
    if (!(await this.#takeSlot())) return { parts: encodeMessage({ answer: 'busy' } satisfies Answer<'piece'>) }
    try {
      const reply = await fetch()
      return { parts: [reply], ...this.#upload(reply) }
    } catch (error) {
      this.#freeSlot()
      throw error
    }
  }

  #upload(bytes: Uint8Array): Pick<Reply, 'pace' | 'done'> {
    const done = (written: boolean): void => {
      this.#freeSlot()
      // An application's libp2p may keep what it is given for as long as it likes.
      if (written && this.#core.ownsLibp2p) release(bytes)
    }
    return { pace: this.#pace(), done }
  }

  #noteServed(hash: string, to: string): void {
    this.#served.delete(hash)
    this.#served.set(hash, { to, at: performance.now() })
    for (const oldest of this.#served.keys()) {
      if (this.wasServedLately(oldest)) break
      this.#served.delete(oldest)
    }
  }

  async #takeSlot(): Promise<boolean> {
    const { maxUploads = DEFAULT_UPLOADS, maxUploadRate = Infinity } = this.#core.options
    if (this.#uploads < Math.min(maxUploads, maxUploadRate / LEAST_BYTES_PER_S)) {
      this.#uploads++
      return true
    }
    return new Promise((resolve) => {
      const settle = (granted: boolean): void => {
        clearTimeout(timer)
        this.#queue.delete(grant)
        resolve(granted)
      }
      const grant = (): void => settle(true)
      const timer = setTimeout(() => settle(false), QUEUE_MS).unref()
      this.#queue.add(grant)
    })
  }

  #freeSlot(): void {
    const [next] = this.#queue
    if (next) next()
    else this.#uploads--
  }

  #pace(): Pace | undefined {
    const { options, signal } = this.#core
    const rate = options.maxUploadRate
    if (rate === undefined) return undefined
    return async (bytes) => {
      // A little credit is kept, or the grain of timers would hold high rates down.
      this.#sendAt = Math.max(this.#sendAt, performance.now() - 20) + (1000 * bytes) / rate
      const wait = this.#sendAt - performance.now()
      if (wait > 1) await delay(wait, undefined, { signal })
    }
  }
}
