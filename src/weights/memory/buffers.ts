// Frees large buffers as soon as their last user has finished. Left to V8, every ten or so MiB of them cost a full
// collection, which was half of the work of a transfer.
//
// Whoever hands counted bytes to another takes a `share` for it. Forgetting to `release` only leaves them to V8.
import { MessageChannel, type MessagePort } from 'node:worker_threads'

/** Below this, the collector is cheaper. */
export const LEAST_COUNTED_BYTES = 16 * 1024

const users = new WeakMap<ArrayBufferLike, number>()
let closedPort: MessagePort | undefined

/** For bytes that have just been made: the caller is their one user. A view into more memory is never counted. */
export function own<T extends Uint8Array>(bytes: T): T {
  if (bytes.length >= LEAST_COUNTED_BYTES && bytes.length === bytes.buffer.byteLength) users.set(bytes.buffer, 1)
  return bytes
}

/** Counts one more user of the memory behind these bytes. */
export function share<T extends Uint8Array>(bytes: T): T {
  const count = users.get(bytes.buffer)
  if (count) users.set(bytes.buffer, count + 1)
  return bytes
}

/** Counts one user less. After the last, every view of the memory is empty. */
export function release(bytes: Uint8Array | undefined): void {
  const count = bytes && users.get(bytes.buffer)
  if (!count) return
  users.set(bytes.buffer, count - 1)
  if (count > 1) return
  if (!closedPort) {
    closedPort = new MessageChannel().port1
    closedPort.close()
  }
  // Node 20 has no `ArrayBuffer.transfer`. A closed port takes what is transferred to it, and drops it.
  closedPort.postMessage(null, [bytes.buffer as ArrayBuffer])
}

/** `target` is as long as `source`. `set` goes through shared memory by words or even bytes, but `fill` is a memcpy. */
export function copyInto(target: Uint8Array, source: Uint8Array): void {
  const isShared = target.buffer instanceof SharedArrayBuffer || source.buffer instanceof SharedArrayBuffer
  if (isShared && source.length > 256) Buffer.from(target.buffer, target.byteOffset, target.length).fill(source)
  else target.set(source)
}

/** In memory of its own, which is not shared. */
export function copyOf(bytes: Uint8Array): Uint8Array {
  const copy = new Uint8Array(Buffer.allocUnsafeSlow(bytes.length).buffer)
  copyInto(copy, bytes)
  return copy
}
