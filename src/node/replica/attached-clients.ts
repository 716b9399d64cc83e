import type { VersionRef } from '../../history/records/model-records.js'
import { idOf } from '../../history/records/record.js'
import { type Change, unite } from '../../weights/change.js'
import type { AttachedClient } from '../daemon-api.js'
import type { Applied } from './replica.js'

/** A client that is further behind than this gets whole tensors. */
const REMEMBERED = { versions: 16, bytes: 64 * 2 ** 20 }

const bytesOf = (changes: Map<string, Change>): number =>
  [...changes.values()].reduce((sum, change) => sum + (change === 'whole' ? 0 : change.byteLength), 0)

/** The processes that keep their own copy of a model, and the recent changes that spare them whole tensors. */
export class Clients {
  readonly #held = new Map<AttachedClient, VersionRef | null>()
  readonly #steps: { from: string; to: string; changes: Map<string, Change> }[] = []
  readonly #changed: () => void

  constructor(changed: () => void) {
    this.#changed = changed
  }

  attach(): AttachedClient {
    const client: AttachedClient = {
      holds: ({ seq, id }) => {
        if (!this.#held.has(client)) return
        this.#held.set(client, { seq, id })
        this.#changed()
      },
      close: () => {
        if (!this.#held.delete(client)) return
        if (this.#held.size === 0) this.#steps.length = 0
        this.#changed()
      },
    }
    this.#held.set(client, null)
    this.#changed()
    return client
  }

  /** The oldest version that this node or one of its clients holds. */
  slowest(live: VersionRef | null): VersionRef | null {
    let slowest = live
    for (const held of this.#held.values()) {
      if (!held || !slowest) return null
      if (held.seq < slowest.seq || (held.id !== live?.id && slowest === live)) slowest = held
    }
    return slowest
  }

  record({ before, live, update }: Applied, changed: string[]): void {
    const { layout } = live.weights
    if (this.#held.size === 0 || !before || before.version.layout.hash !== live.version.layout.hash) return
    const sparse = update?.sparseChanges()
    const owners = changed.filter((name) => layout.get(name)?.tiedTo === undefined)
    const changes = new Map(owners.map((name): [string, Change] => [name, sparse?.get(name) ?? 'whole']))
    this.#steps.push({ from: idOf(before.version), to: idOf(live.version), changes })
    const tooMuch = (): boolean => this.#steps.reduce((sum, step) => sum + bytesOf(step.changes), 0) > REMEMBERED.bytes
    while (this.#steps.length > 1 && (this.#steps.length > REMEMBERED.versions || tooMuch())) this.#steps.shift()
  }

  changesBetween(fromId: string, toId: string): Map<string, Change> | undefined {
    const united = new Map<string, Change>()
    let at = fromId
    for (const { from, to, changes } of this.#steps) {
      if (at === toId) break
      if (from !== at) continue
      for (const [name, change] of changes) united.set(name, unite(united.get(name), change))
      at = to
    }
    return at === toId ? united : undefined
  }
}
