// Polls, because change events do not cross NFS or a container's volume.
import { setTimeout as sleep } from 'node:timers/promises'
import { LRUCache } from 'lru-cache'
import { type OpenOptions, openCheckpoint } from '../../checkpoints/open.js'
import { hasCode, quote, toWeightSyncError } from '../../errors.js'
import type { Context } from '../context.js'
import { reportError } from '../output.js'
import type { Found } from './examine.js'
import { scan } from './scan.js'
import { Tracker } from './tracker.js'

const SETTLE_MS = 2000

/** Reads a checkpoint's own step once for each state of its files. */
function stepReader(key: string | undefined): (found: Found) => Promise<bigint | undefined> {
  const known = new LRUCache<string, { step?: bigint }>({ max: 64 })
  return async ({ path, stamps, patterns }) => {
    const state = JSON.stringify([...stamps])
    if (!known.has(state)) {
      const checkpoint = await openCheckpoint(path, { key, ...patterns, isLocal: true }).catch(() => undefined)
      await checkpoint?.close()
      known.set(state, { step: checkpoint?.step })
    }
    return known.get(state)?.step
  }
}

/** Of each scan's lines, gives those that have held for `settle`, once. A checkpoint that is being written passes. */
function lastingLines(settle: number): (lines: string[], now: number) => string[] {
  let since = new Map<string, number>()
  return (lines, now) => {
    since = new Map(lines.map((line) => [line, since.get(line) ?? now]))
    const due = lines.filter((line) => now - (since.get(line) as number) >= settle)
    for (const line of due) since.set(line, Infinity)
    return due
  }
}

/** Runs until it is interrupted, until this node may not publish at all, or until it is in doubt which series is meant. */
export async function watch(
  { out, signal }: Context,
  root: string,
  { settle = SETTLE_MS, key, include, exclude }: OpenOptions & { settle?: number },
  publish: (found: Found) => Promise<void>,
): Promise<void> {
  const tracker = new Tracker(settle)
  const [stepOf, lasting] = [stepReader(key), lastingLines(settle)]
  let lastSaid = ''
  const isNews = (text: string): boolean => {
    const news = text !== lastSaid
    lastSaid = text
    return news
  }

  /** Returns whether to go straight on to the next. */
  async function attempt(found: Found): Promise<boolean> {
    try {
      await publish(found)
      tracker.settle(found, 'published')
      lastSaid = ''
      return true
    } catch (thrown) {
      const error = toWeightSyncError(thrown)
      if (signal.aborted) return false
      if (hasCode(thrown, 'forbidden', 'cannot_sign', 'revoked')) throw error
      // Laggards do not undo a publish.
      const published = 'laggards' in error.details
      const again = error.retryable && !published
      if (!again) tracker.settle(found, published ? 'published' : 'refused')
      if (isNews(`${found.path} ${error.message}`) || !again) {
        reportError(error, out.json)
        if (!published) out.note(`${quote(found.path)} will be tried again${again ? '' : ' if it changes'}.`)
      }
      return !again
    }
  }

  out.note(`Watching ${quote(root)} for checkpoints. Ctrl-C stops.`)
  while (!signal.aborted) {
    const began = performance.now()
    const lines: string[] = []
    tracker.observe(
      await scan(root, { include, exclude, stepOf, hasBegun: tracker.hasPublished, say: (line) => lines.push(line) }),
      began,
    )
    out.note(...lasting(lines, began))
    const scanMs = performance.now() - began
    const { next, mixed } = tracker.decide(began)
    const waiting = mixed.map(({ path }) => `Only some shards of ${quote(path)} are new. Waiting for the rest.`)
    if (!next && waiting.length > 0 && isNews(waiting.join())) out.note(...waiting)
    if (next && (await attempt(next))) continue
    const pause = Math.max(next ? settle : Math.min(500, settle / 4), 20, 4 * scanMs)
    await sleep(pause, undefined, { signal }).catch(() => {})
  }
}
