import type { Clock } from '../../clock.js'
import { WeightSyncError } from '../../errors.js'
import { encodeMessage } from '../../framing/frames.js'
import type { PieceStore } from '../../history/store/piece-store.js'
import { JobQueue } from '../../job-queue.js'
import type { Pace } from '../../streams/bounded-stream.js'
import type { Reply } from '../../streams/handler.js'
import { MAX_COMPRESSED_PIECE_BYTES } from '../../weights/codecs/link-codec.js'
import { release, share } from '../../weights/memory/buffers.js'
import type { MemoryPool } from '../../weights/memory/ledger.js'
import type { Workers } from '../../weights/patch/jobs.js'
import { compressed } from '../../weights/patch/whole-jobs.js'
import { Upload } from '../mesh/answers.js'
import type { Answer, Request } from '../mesh/messages.js'
import type { Transport } from '../mesh/transport.js'
import { sleep, withSignals } from '../runtime/waiting.js'
import type { ServedPieces } from './served-pieces.js'
import type { Transfers } from './transfers.js'

const DEFAULT_UPLOADS = 8
/** Longer than this in the queue, and the fetcher would take this node for stalled. */
const QUEUE_MS = 2000
/** A rate cap is not split finer than this, or each upload would seem to have stalled. */
const LEAST_BYTES_PER_S = 16 * 1024
/** The slots bound the memory of smaller pieces. Larger ones are counted. */
const LARGE_PIECE = 2 * 2 ** 20

interface PieceServerNeeds {
  clock: Clock
  stopped: AbortSignal
  workers: Workers
  pieces: PieceStore
  served: ServedPieces
  inTransit: MemoryPool
  transfers: Pick<Transfers, 'isFetching'>
  transport: Pick<Transport, 'keepsSentBytes'>
  maxUploads: number | undefined
  maxUploadRate: number | undefined
}

/** Sends other members pieces from the store. It never touches a live model, nor its lock. */
export class PieceServer {
  readonly #needs: PieceServerNeeds
  readonly #slots: JobQueue
  #sendAt = -Infinity

  constructor(needs: PieceServerNeeds) {
    this.#needs = needs
    const { maxUploads = DEFAULT_UPLOADS, maxUploadRate = Infinity } = needs
    this.#slots = new JobQueue(Math.ceil(Math.min(maxUploads, maxUploadRate / LEAST_BYTES_PER_S)))
  }

  answerHolds({ model, hashes }: Request<'holds'>): Answer<'holds'> {
    const { pieces, transfers } = this.#needs
    return { held: hashes.map((hash) => Number(pieces.has(hash))).join(''), fetching: transfers.isFetching(model) }
  }

  async answerPiece(
    { hash, patient, compress }: Request<'piece'>,
    to: string,
  ): Promise<Answer<'piece'> | Upload<'piece'>> {
    const { workers, pieces, served } = this.#needs
    const size = pieces.sizeOf(hash) ?? pieces.beingWritten(hash)?.length
    if (size === undefined) return { answer: 'gone' }
    const isElsewhere = (): boolean => patient && (served.recipientOf(hash) ?? to) !== to
    if (isElsewhere()) return { answer: 'elsewhere' }
    const leave = await this.#takeSlot(size)
    if (!leave) return { answer: 'busy' }
    let upload: Upload<'piece'> | undefined
    try {
      if (isElsewhere()) return { answer: 'elsewhere' }
      served.note(hash, to)
      const early = pieces.beingWritten(hash)
      const bytes = early ? share(early) : await pieces.get(hash)
      if (!bytes) return { answer: 'gone' }
      const packed = compress && size <= MAX_COMPRESSED_PIECE_BYTES ? await compressed(workers, bytes) : undefined
      if (packed) release(bytes)
      const sent = packed ?? bytes
      upload = new Upload({ answer: packed ? 'compressed' : 'raw' }, { tail: [sent], ...this.#sending(sent, leave) })
      return upload
    } finally {
      if (!upload) leave()
    }
  }

  /** Another member's piece takes a slot, and its share of the rate, as one from the store does. */
  async relayPiece(fetch: () => Promise<Reply>): Promise<Reply> {
    const leave = await this.#takeSlot(0)
    if (!leave) return { parts: encodeMessage({ answer: 'busy' } satisfies Answer<'piece'>) }
    try {
      const { parts, done } = await fetch()
      const ended = (): void => {
        done?.(true)
        leave()
      }
      return { parts, ...this.#sending(parts[0], ended) }
    } catch (error) {
      leave()
      throw error
    }
  }

  #sending(bytes: Uint8Array, ended: () => void): Pick<Reply, 'pace' | 'done'> {
    const done = (written: boolean): void => {
      ended()
      if (written && !this.#needs.transport.keepsSentBytes) release(bytes)
    }
    return { pace: this.#pace(), done }
  }

  /** Gives what frees the slot, or nothing if none came free in time. */
  #takeSlot(size: number): Promise<(() => void) | undefined> {
    const { clock, inTransit } = this.#needs
    const deadline = { clock, ms: QUEUE_MS, error: () => new WeightSyncError('busy', 'No slot came free.') }
    return new Promise((grant) => {
      const occupy = async (signal: AbortSignal): Promise<void> => {
        const giveBack = size > LARGE_PIECE ? await inTransit.takeInTurn(size, 'Sending a piece', signal) : undefined
        await new Promise<void>((leave) => grant(leave))
        giveBack?.()
      }
      const waiting = (signal: AbortSignal): Promise<void> => this.#slots.run(() => occupy(signal), signal)
      withSignals([], waiting, deadline).catch(() => grant(undefined))
    })
  }

  #pace(): Pace | undefined {
    const { clock, stopped, maxUploadRate } = this.#needs
    if (maxUploadRate === undefined) return undefined
    return async (bytes) => {
      // A little credit is kept, or the grain of timers would keep high rates down.
      this.#sendAt = Math.max(this.#sendAt, clock.now() - 20) + (1000 * bytes) / maxUploadRate
      const wait = this.#sendAt - clock.now()
      if (wait > 1) await sleep(clock, wait, stopped)
    }
  }
}
