import type { OutgoingMessage } from 'node:http'
import { WeightSyncError } from '../../errors.js'
import { copyInto } from '../../weights/memory/buffers.js'
import { stalled } from './byte-reader.js'

const JOINED_BYTES = 256 * 1024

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

/** The same bytes with small chunks joined, since each write wakes the other process. */
export async function* joinSmall({ length, chunks }: Body): AsyncGenerator<Uint8Array> {
  const joined = Buffer.allocUnsafe(Math.min(length, JOINED_BYTES))
  let filled = 0
  for await (const chunk of chunks) {
    if (filled > 0 && filled + chunk.length > joined.length) {
      yield joined.subarray(0, filled)
      filled = 0
    }
    if (chunk.length >= joined.length) yield chunk
    else {
      copyInto(joined.subarray(filled, filled + chunk.length), chunk)
      filled += chunk.length
    }
  }
  if (filled > 0) yield joined.subarray(0, filled)
}
