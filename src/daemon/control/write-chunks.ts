import type { OutgoingMessage } from 'node:http'
import { WeightSyncError } from '../../errors.js'
import { stalled } from './byte-reader.js'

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
