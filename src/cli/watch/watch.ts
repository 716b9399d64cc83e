// Polls, because change events do not cross NFS or a container's volume.
import { setTimeout as sleep } from 'node:timers/promises'
import { hasCode, quote, toWeightSyncError } from '../../errors.js'
import type { Context } from '../context.js'
import { reportError } from '../output.js'
import { type Found, scan } from './scan.js'
import { Tracker } from './tracker.js'

const SETTLE_MS = 2000

/** Runs until it is interrupted, or until this node may not publish at all. */
export async function watch(
  { out, signal }: Context,
  root: string,
  settleMs: number | undefined,
  publish: (found: Found) => Promise<void>,
): Promise<void> {
  const settle = settleMs ?? SETTLE_MS
  const tracker = new Tracker(settle)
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
      const published = error.code === 'timeout' && 'seq' in error.details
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
    tracker.observe(await scan(root), began)
    const scanMs = performance.now() - began
    const { next, mixed } = tracker.decide(began)
    const waiting = mixed.map(({ path }) => `Only some shards of ${quote(path)} are new. Waiting for the rest.`)
    if (!next && waiting.length > 0 && isNews(waiting.join())) out.note(...waiting)
    if (next && (await attempt(next))) continue
    const pause = Math.max(next ? settle : Math.min(500, settle / 4), 20, 4 * scanMs)
    await sleep(pause, undefined, { signal }).catch(() => {})
  }
}
