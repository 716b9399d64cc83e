import type { VersionRecord } from '../../history/records/model-records.js'
import type { Reservation } from '../../history/store/reservation.js'
import type { Store } from '../../history/store/store.js'
import type { JobQueue } from '../../job-queue.js'
import type { Intent, Room } from '../replica/room.js'
import type { Snapshots } from './snapshots.js'

/** A whole copy, with its framing and its record. */
const snapshotBytes = (modelBytes: number): number => Math.ceil(modelBytes * 1.01) + 32 * 1024

/** Folders and the node's own small files grow with no reservation, so near the limit stock is taken again. */
const UNCOUNTED_BYTES = 256 * 1024

interface StoreRoomNeeds {
  stopped: AbortSignal
  store: Store
  /** Where snapshots take their turns. */
  queue: JobQueue
  snapshots(): Snapshots[]
}

/**
 * Deltas can be reclaimed only once a snapshot follows them, so a store that they have filled stays full. This keeps
 * room for one snapshot of the largest model, and makes snapshots early when work would take that room.
 */
export class StoreRoom implements Room {
  readonly #needs: StoreRoomNeeds
  /** At least so much is free. Taking stock is slow, so it is done once for each reservation, as a rule. */
  #known = 0
  /** What has been let through, and is not yet reserved in the store. */
  #growing = 0

  constructor(needs: StoreRoomNeeds) {
    this.#needs = needs
  }

  fits(bytes: number, modelBytes: number): Promise<boolean> {
    return this.#has(bytes + this.#headroom(modelBytes))
  }

  reservation(intent: Intent): Reservation {
    const { stopped, store, queue } = this.#needs
    let keepsHeadroom = true
    const around = async (bytes: number, grow: () => Promise<void>): Promise<void> => {
      const wanted = bytes + this.#headroom(intent.incoming?.modelBytes ?? 0)
      if (keepsHeadroom && this.#known < wanted + UNCOUNTED_BYTES)
        this.#known = (await store.room(wanted + this.#growing)) - this.#growing
      const isPlain = !keepsHeadroom || this.#known >= wanted
      this.#known -= bytes
      if (isPlain) {
        this.#growing += bytes
        return grow().finally(() => {
          this.#growing -= bytes
        })
      }
      await queue.run(async () => {
        keepsHeadroom = await this.#makeWay(bytes, wanted - bytes, intent)
        await grow()
      }, stopped)
    }
    this.#known = 0
    return store.reservation(intent.purpose, { incoming: intent.incoming, around })
  }

  #headroom(modelBytes: number): number {
    return snapshotBytes(Math.max(modelBytes, this.#needs.store.largestModelBytes))
  }

  async #has(bytes: number): Promise<boolean> {
    return (await this.#needs.store.room(bytes)) >= bytes
  }

  /** Says whether the headroom is left too. Work is refused for its sake only if there was any to lose. */
  async #makeWay(bytes: number, headroom: number, { purpose, incoming, needsSnapshot }: Intent): Promise<boolean> {
    const { store } = this.#needs
    const all = this.#needs.snapshots()
    for (const snapshots of all) await snapshots.makeDue()
    const ranked = all.map((snapshots) => ({ snapshots, gain: snapshots.bestCut()?.gain ?? 0 }))
    for (const { snapshots } of ranked.sort((a, b) => b.gain - a.gain)) {
      const isReplaced = !needsSnapshot && snapshots.model === incoming?.model
      const tried = new Set<VersionRecord>()
      for (let cut = snapshots.bestCut(); cut && !tried.has(cut.version); cut = snapshots.bestCut()) {
        if ((await this.#has(bytes + (isReplaced ? 0 : headroom))) || !(await this.#has(cut.version.modelBytes))) break
        tried.add(cut.version)
        await snapshots.makeEarly(cut.version)
      }
    }
    if (await this.#has(bytes + headroom)) return true
    // Small files, such as pins, may have taken a little of it. What is left must not go too.
    if (needsSnapshot && (await this.#has(Math.max(incoming?.modelBytes ?? 0, store.largestModelBytes))))
      await store.requireRoom(bytes + headroom, `${purpose}, with room for the next snapshot,`)
    return false
  }
}
