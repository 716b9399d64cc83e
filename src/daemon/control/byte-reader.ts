import { IncomingMessage } from 'node:http'
import type { Readable } from 'node:stream'
import { WeightSyncError } from '../../errors.js'
import { own, release } from '../../weights/memory/buffers.js'

/** How long a transfer may make no progress. */
export const STALL_MS = 60_000
const READ_AHEAD_BYTES = 2 * 1024 * 1024

export function stalled(milliseconds: number): WeightSyncError {
  return new WeightSyncError('stalled', `The transfer made no progress for ${milliseconds / 1000} s. Try again.`)
}

export function truncated(): WeightSyncError {
  return new WeightSyncError('truncated', 'The body ends before all that it lists has come. Send it whole.')
}

/** Reads an HTTP body by counts of bytes. The deadline runs only while a read is waiting. One read runs at a time. */
export class ByteReader {
  readonly #stream: Readable
  readonly #stallMs: number
  readonly #chunks: Uint8Array[] = []
  #queued = 0
  #ended = false
  #failure: WeightSyncError | undefined
  #wake: (() => void) | undefined

  constructor(stream: Readable, stallMs = STALL_MS) {
    this.#stream = stream
    this.#stallMs = stallMs
    stream.on('data', (chunk: Uint8Array) => {
      // The HTTP parser gives each chunk memory of its own. Freeing that at once saves a quarter of the work of reading.
      this.#chunks.push(stream instanceof IncomingMessage ? own(chunk) : chunk)
      this.#queued += chunk.length
      if (this.#queued >= READ_AHEAD_BYTES) stream.pause()
      this.#wake?.()
    })
    stream.on('end', () => {
      this.#ended = true
      this.#wake?.()
    })
    const broken = (): void =>
      this.fail(new WeightSyncError('aborted', 'The connection closed in the middle of a transfer. Try again.'))
    stream.on('error', broken).on('close', broken)
  }

  /** Ends the read that is waiting, and every later one that would. */
  fail(error: WeightSyncError): void {
    this.#failure ??= error
    this.#wake?.()
  }

  /** Up to `limit` bytes, without a copy. `undefined` at the end. */
  async next(limit = Number.POSITIVE_INFINITY): Promise<Uint8Array | undefined> {
    while (this.#chunks.length === 0) {
      if (this.#ended) return undefined
      if (this.#failure) throw this.#failure
      const timer = setTimeout(() => this.fail(stalled(this.#stallMs)), this.#stallMs)
      await new Promise<void>((resolve) => {
        this.#wake = resolve
        this.#stream.resume()
      })
      clearTimeout(timer)
    }
    const [chunk] = this.#chunks
    if (chunk.length <= limit) this.#chunks.shift()
    else this.#chunks[0] = chunk.subarray(limit)
    this.#queued -= Math.min(chunk.length, limit)
    return chunk.length <= limit ? chunk : chunk.subarray(0, limit)
  }

  async fill(target: Uint8Array): Promise<void> {
    for (let filled = 0; filled < target.length; ) {
      const chunk = await this.next(target.length - filled)
      if (!chunk) throw truncated()
      target.set(chunk, filled)
      filled += chunk.length
      if (this.#chunks[0]?.buffer !== chunk.buffer) release(chunk)
    }
  }

  /** The next `limit` bytes, or all that are left. Memory grows only as they arrive. */
  async collect(limit: number): Promise<Buffer> {
    const parts: Uint8Array[] = []
    for (let left = limit; left > 0; left -= (parts.at(-1) as Uint8Array).length) {
      const chunk = await this.next(left)
      if (!chunk) break
      parts.push(chunk)
    }
    return Buffer.concat(parts)
  }

  async *[Symbol.asyncIterator](): AsyncGenerator<Uint8Array> {
    for (let chunk = await this.next(); chunk; chunk = await this.next()) yield chunk
  }
}
