import { type Clock, systemClock } from '../clock.js'
import type { Block, Layout } from './tensors/layout.js'

const SLICE_MS = 3

/** How a long loop shares the event loop, stops, and shows its progress. */
export interface Pacing {
  clock: Pick<Clock, 'now' | 'nextTurn'>
  signal?: AbortSignal
  onBytes?: (done: number, total: number) => void
}

/** For work outside a node. */
export function realPacing(options: Omit<Pacing, 'clock'> = {}): Pacing {
  return { ...options, clock: systemClock }
}

/** Await the returned function in long loops: it lets the event loop run every few milliseconds, and obeys the signal. */
export function timeSlicer({ clock, signal }: Pacing): () => Promise<void> {
  let since = clock.now()
  return async () => {
    signal?.throwIfAborted()
    if (clock.now() - since < SLICE_MS) return
    await clock.nextTurn()
    since = clock.now()
  }
}

/** Visits every block in order, or every one of `runs`. */
export async function eachBlock(
  layout: Layout,
  pacing: Pacing,
  visit: (block: Block) => Promise<unknown>,
  runs = layout.blocks,
): Promise<void> {
  const breathe = timeSlicer(pacing)
  let done = 0
  for (const block of runs) {
    await visit(block)
    done += block.length
    pacing.onBytes?.(done, layout.bytes)
    await breathe()
  }
}
