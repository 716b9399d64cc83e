import type { OutgoingMessage } from 'node:http'
import { WeightSyncError } from '../../errors.js'
import { copyInto } from '../../weights/memory/buffers.js'
import { stalled } from './byte-reader.js'

const JOINED_BYTES = 1024 * 1024

export interface Body {
  length: number
  /** A chunk is valid until the next is asked for. */
  chunks: AsyncIterable<Uint8Array> | Iterable<Uint8Array>
}

/** Resolves once the system has the bytes, so that the caller may then reuse or release them. */
export function writeChunk(message: OutgoingMessage, chunk: Uint8Array | string, stallMs?: number): Promise<void> {
  return new Promise((resolve, reject) => {
    const settle = (error?: Error): void => {
      clearTimeout(timer)
      message.off('close', closed)
      if (error) reject(error)
      else resolve()
    }
    const closed = (): void => settle(new WeightSyncError('aborted', 'The other side closed the connection.'))
    const timer = stallMs === undefined ? undefined : setTimeout(() => settle(stalled(stallMs)), stallMs)
    if (message.destroyed) return closed()
    message.once('close', closed)
    message.write(chunk, (error) => (error ? closed() : settle()))
  })
}

/** Its memory is free again once this settles. */
export type Write = (chunk: Uint8Array) => Promise<void>

/** Passes on what `produce` writes with small chunks joined, since each write wakes the other process. */
export async function joinSmall(write: Write, produce: (write: Write) => Promise<void>): Promise<void> {
  const joined = Buffer.allocUnsafe(JOINED_BYTES)
  let filled = 0
  const flush = async (): Promise<void> => {
    if (filled > 0) await write(joined.subarray(0, filled))
    filled = 0
  }
  await produce(async (chunk) => {
    const isLarge = chunk.length >= JOINED_BYTES / 4
    if (isLarge || filled + chunk.length > joined.length) await flush()
    if (isLarge) return write(chunk)
    copyInto(joined.subarray(filled, filled + chunk.length), chunk)
    filled += chunk.length
  })
  await flush()
}
