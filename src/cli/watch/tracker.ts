import { isDeepStrictEqual as same } from 'node:util'
import type { Found } from './examine.js'

/** A log that is written beside the weights never rests, so it delays them by at most this many settling times. */
const SURROUNDINGS_PATIENCE = 5

interface Track {
  found: Found
  /** When its tensors' files, and anything else in its folder, were last seen to change. */
  changed: number
  stirred: number
  /** Its stamps when it was last published, or found to be old. */
  handled?: Map<string, string>
  refused?: Found
  /** A later checkpoint was published first, so this one would take the model back. */
  overtaken?: boolean
}

/** Shards that are rewritten in place are each valid alone, so a mix of old and new would load. */
function isMixed({ found: { stamps, sets = [[...stamps.keys()]] }, handled }: Track): boolean {
  const isOld = (file: string): boolean => handled?.get(file) === stamps.get(file)
  return sets.some((files) => files.some(isOld) && !files.every(isOld) && files.every((file) => handled?.has(file)))
}

/** Decides which checkpoint is complete and new. It does no I/O, and reads no clock. */
export class Tracker {
  hasPublished = false
  readonly #settleMs: number
  #tracks: Map<string, Track> | undefined
  /** The last complete stamps of checkpoints that are not there now, as when their index is being rewritten. */
  readonly #away = new Map<string, Map<string, string>>()

  constructor(settleMs: number) {
    this.#settleMs = settleMs
  }

  /** Takes a scan, oldest first. Of the checkpoints in the first scan, only the newest counts as new. */
  observe(scan: Found[], now: number): void {
    const before = this.#tracks
    const track = (found: Found): Track => {
      const known = before?.get(found.weights)
      const handled = before ? this.#away.get(found.weights) : found === scan.at(-1) ? undefined : found.stamps
      if (!known) return { found, changed: now, stirred: now, handled }
      const changed = same(found.stamps, known.found.stamps) ? known.changed : now
      const stirred = found.surroundings === known.found.surroundings ? known.stirred : now
      return { ...known, found, changed, stirred }
    }
    for (const [weights, { found, handled }] of before ?? []) {
      if (handled && !found.numbered) this.#away.set(weights, handled)
    }
    this.#tracks = new Map(scan.map((found) => [found.weights, track(found)]))
  }

  /** `next` is the oldest to publish now. `mixed` are at rest, but only partly rewritten. */
  decide(now: number): { next?: Found; mixed: Found[] } {
    const resting = [...(this.#tracks?.values() ?? [])].filter((track) => {
      const { found, changed, stirred, handled, refused, overtaken } = track
      if (overtaken || same(found.stamps, handled)) return false
      if (same(found.stamps, refused?.stamps) && found.companions === refused?.companions) return false
      if (now - changed < this.#settleMs) return false
      return now - stirred >= this.#settleMs || now - changed >= SURROUNDINGS_PATIENCE * this.#settleMs
    })
    return {
      next: resting.find((track) => !isMixed(track))?.found,
      mixed: resting.filter(isMixed).map(({ found }) => found),
    }
  }

  /** It is left alone until its files change. A refused one may be mended by rewriting one shard, or its config. */
  settle(found: Found, outcome: 'published' | 'refused'): void {
    this.hasPublished ||= outcome === 'published'
    for (const track of this.#tracks?.values() ?? []) {
      if (track.found.weights === found.weights) {
        if (outcome === 'published') track.handled = found.stamps
        else track.refused = found
        return
      }
      if (outcome === 'published' && track.found.numbered && !track.handled) track.overtaken = true
    }
  }
}
