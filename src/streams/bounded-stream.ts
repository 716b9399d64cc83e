import type { Stream, StreamMessageEvent } from '@libp2p/interface'
import { Uint8ArrayList } from 'uint8arraylist'
import { WeightSyncError } from '../errors.js'
import { release, share } from '../weights/memory/buffers.js'
import { FRAME_BYTES, partsOf, YAMUX_HEADER_BYTES } from './frame-batcher.js'

/** With yamux's header, a slice fills whole Noise messages. Larger writes would keep other streams waiting. */
const SLICE_BYTES = FRAME_BYTES - YAMUX_HEADER_BYTES
const PACED_SLICE_BYTES = 16 * 1024
const PAUSE_AT_BYTES = 256 * 1024

const endsItsBuffer = (chunk: Uint8Array): boolean => chunk.byteOffset + chunk.length === chunk.buffer.byteLength

/** Told of every sign of life on a stream. */
export interface Meter {
  sent(bytes: number): void
  received(bytes: number): void
  /** The other side took bytes that had been waiting. */
  drained(): void
}

export const UNMETERED: Meter = { sent: () => {}, received: () => {}, drained: () => {} }

/** Waits before each slice of a write, to keep to a rate. */
export type Pace = (bytes: number) => Promise<void>

/**
 * A libp2p stream with backpressure both ways, and a deadline on progress. The stream's own iterator queues without
 * bound, its `onDrain` works only once, and a dropped socket can look like a clean end.
 */
export class BoundedStream {
  readonly #stream: Stream
  readonly #meter: Meter
  readonly #queue: Uint8Array[] = []
  #queued = 0
  #resuming = false
  #wakeReader: (() => void) | undefined
  #wakeWriter: (() => void) | undefined

  constructor(stream: Stream, meter: Meter) {
    this.#stream = stream
    this.#meter = meter
    // An application's yamux may grant a window of 16 MiB, and abort a paused stream once 4 MiB are buffered.
    stream.maxReadBufferLength = Math.max(stream.maxReadBufferLength, 32 * 2 ** 20)
    const wake = (): void => {
      this.#wakeReader?.()
      this.#wakeWriter?.()
    }
    stream.addEventListener('message', (event) => this.#receive(event))
    stream.addEventListener('drain', () => {
      meter.drained()
      this.#wakeWriter?.()
    })
    stream.addEventListener('idle', () => this.#wakeWriter?.())
    stream.addEventListener('remoteCloseWrite', wake)
    stream.addEventListener('close', wake)
  }

  /** Up to `limit` bytes, or none at the end of the stream. Throws `stalled` if none come within `patience` ms. */
  async readSome(limit: number, patience: number): Promise<Uint8Array | undefined> {
    while (this.#queue.length === 0) {
      this.#resume()
      if (this.#queue.length > 0) break
      const stream = this.#stream
      if ((stream.remoteWriteStatus === 'closed' || stream.status !== 'open') && stream.readBufferLength === 0)
        return undefined
      await this.#wait(patience, (wake) => {
        this.#wakeReader = wake
      })
    }
    const [chunk] = this.#queue
    if (chunk.length > limit) this.#queue[0] = chunk.subarray(limit)
    else this.#queue.shift()
    this.#queued -= Math.min(limit, chunk.length)
    return chunk.length > limit ? chunk.subarray(0, limit) : chunk
  }

  /** Fills `target`, unless the stream ends first. `onBytes` is told the count so far, which survives a stall. */
  async readInto(target: Uint8Array, patience: number, onBytes?: (count: number) => void): Promise<number> {
    let count = 0
    while (count < target.length) {
      const chunk = await this.readSome(target.length - count, patience)
      if (!chunk) break
      target.set(chunk, count)
      count += chunk.length
      if (endsItsBuffer(chunk)) release(chunk)
      onBytes?.(count)
    }
    return count
  }

  /** The stream keeps the parts until they are sent, so they must not be changed. One write runs at a time. */
  async write(parts: readonly Uint8Array[], patience: number, pace?: Pace): Promise<void> {
    const stream = this.#stream
    const all = new Uint8ArrayList(...parts)
    const sliceBytes = pace ? PACED_SLICE_BYTES : SLICE_BYTES
    for (let offset = 0; offset < all.length; offset += sliceBytes) {
      const slice = all.sublist(offset, Math.min(all.length, offset + sliceBytes))
      await pace?.(slice.length)
      this.#checkWritable()
      // Each part of a list is enciphered and written by itself, which costs more than joining them.
      stream.send(slice.subarray())
      this.#meter.sent(slice.length)
      while (stream.writableNeedsDrain || stream.writeBufferLength > 0) {
        this.#checkWritable()
        await this.#wait(patience, (wake) => {
          this.#wakeWriter = wake
        })
      }
    }
  }

  /** Ends our side, and frees the stream's slot even if the other side never ends its own. */
  async close(patience: number): Promise<void> {
    try {
      await this.#stream.close({ signal: AbortSignal.timeout(patience) })
      const deadline = performance.now() + patience
      while (await this.readSome(Infinity, patience))
        if (performance.now() > deadline) throw new Error('The stream goes on.')
    } catch (error) {
      this.abort(error as Error)
    }
  }

  abort(error: Error): void {
    this.#stream.abort(error)
  }

  #checkWritable(): void {
    if (this.#stream.writeStatus !== 'writable')
      throw new WeightSyncError('unreachable', 'The connection closed during a write.')
  }

  #receive({ data }: StreamMessageEvent): void {
    for (const chunk of partsOf(data)) {
      // Reading a chunk frees its buffer, unless other frames may lie in that too.
      if (chunk.byteOffset > YAMUX_HEADER_BYTES || !endsItsBuffer(chunk)) share(chunk)
      if (chunk.length > 0) this.#queue.push(chunk)
    }
    this.#queued += data.byteLength
    this.#meter.received(data.byteLength)
    this.#pauseIfFull()
    this.#wakeReader?.()
  }

  /** `resume()` delivers at once, and a pause made within it would leave yamux granting window. */
  #resume(): void {
    if (this.#stream.readStatus !== 'paused') return
    this.#resuming = true
    try {
      this.#stream.resume()
    } catch {
      // The window update has nowhere to go once the connection has closed. What was buffered has been delivered.
    }
    this.#resuming = false
    this.#pauseIfFull()
  }

  #pauseIfFull(): void {
    if (this.#queued >= PAUSE_AT_BYTES && !this.#resuming && this.#stream.readStatus === 'readable')
      this.#stream.pause()
  }

  #wait(patience: number, register: (wake: (() => void) | undefined) => void): Promise<void> {
    return new Promise((resolve, reject) => {
      // After our own event loop was blocked, timers fire before the bytes that came meanwhile are read.
      const expire = (): void => {
        timer = setTimeout(() => {
          register(undefined)
          reject(new WeightSyncError('stalled', `No bytes moved on the stream for ${Math.round(patience / 1000)} s.`))
        }, 50)
      }
      let timer = patience === Infinity ? undefined : setTimeout(expire, patience)
      register(() => {
        clearTimeout(timer)
        register(undefined)
        resolve()
      })
    })
  }
}
