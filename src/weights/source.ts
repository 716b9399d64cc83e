import { setImmediate } from 'node:timers/promises'
import type { Layout } from './layout.js'

/** Weights that are read a range at a time, so that a file or a merge never has to fit in memory. */
export interface TensorSource {
  readonly layout: Layout
  /**
   * Row-major little-endian bytes of a tensor. `offset` and `length` are whole elements. A tied name reads its
   * owner. One read runs at a time, and its result is valid, and must be left unchanged, until the next begins.
   */
  read(name: string, offset: number, length: number): Promise<Uint8Array>
}

const SLICE_MS = 3

/** Await the returned function in long loops: it lets the event loop run every few milliseconds, and obeys the signal. */
export function timeSlicer(signal?: AbortSignal): () => Promise<void> {
  let since = performance.now()
  return async () => {
    signal?.throwIfAborted()
    if (performance.now() - since < SLICE_MS) return
    await setImmediate()
    since = performance.now()
  }
}
