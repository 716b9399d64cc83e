import { LRUCache } from 'lru-cache'
import type { VersionRef } from '../../history/records/model-records.js'
import { idOf } from '../../history/records/record.js'
import { lineBytes } from '../../history/store/version-log.js'
import type { Request } from '../mesh/messages.js'
import type { Announced } from './catch-up.js'

const KEPT = { max: 256, maxSize: 4 * 2 ** 20, maxEntrySize: 2 ** 20 }

/** The records and small deltas that authors send along with a head, until they are used. What does not fit is asked for. */
export class Announcements {
  readonly #kept = new LRUCache<string, Announced>(KEPT)

  keep({ version, pieces = [] }: Request<'head'>, tail: Uint8Array): void {
    if (!version || tail.length > KEPT.maxEntrySize) return
    const given = new Map<string, Uint8Array>()
    let offset = 0
    for (const { hash, size } of pieces.slice(0, version.pieces.length)) {
      given.set(hash, new Uint8Array(tail.subarray(offset, offset + size)))
      offset += size
    }
    this.#kept.set(idOf(version), { version, pieces: given }, { size: lineBytes(version) + tail.length })
  }

  take({ id }: VersionRef): Announced | undefined {
    const announced = this.#kept.get(id)
    this.#kept.delete(id)
    return announced
  }
}
