import { invariant } from '../../errors.js'
import { type Files, footprint, unlessDiskFull } from '../folder/files.js'
import { type Demand, idsOfKind, inventoryOf } from './inventory.js'
import type { ModelHistory } from './model-history.js'
import type { PieceStore } from './piece-store.js'
import { type Inventory, isStillSafe, type Plan } from './retention.js'

/** Takes stock of a store, and removes what a plan names. Only one call may run at a time. */
export class Reclaimer {
  readonly #files: Files
  readonly #pieces: PieceStore
  readonly #histories: ReadonlyMap<string, ModelHistory>
  readonly #demand: Demand

  constructor(files: Files, pieces: PieceStore, histories: ReadonlyMap<string, ModelHistory>, demand: Demand) {
    this.#files = files
    this.#pieces = pieces
    this.#histories = histories
    this.#demand = demand
  }

  /** Its cost grows with the store, so it is never taken for each piece. */
  inventory(): Inventory {
    const parts = [...this.#histories.values()].map((history) => inventoryOf(history, this.#demand))
    const pieces = new Map<string, { bytes: number; claims: number }>()
    for (const { hash, size } of this.#pieces.all()) {
      pieces.set(hash, { bytes: footprint(this.#files.volume, size), claims: this.#pieces.claims(hash) })
    }
    return {
      versions: parts.flatMap(({ versions }) => versions),
      contributions: parts.flatMap(({ contributions }) => contributions),
      pieces,
    }
  }

  /** About what the logs would give up once every spare version was reclaimed. */
  spareLogBytes(): number {
    return [...this.#histories.values()].reduce((sum, history) => sum + history.spareLogBytes(), 0)
  }

  /** Drops whole files of old records, until the logs are within `bytes` together. */
  async shortenLogs(bytes: number): Promise<void> {
    for (const history of this.#histories.values())
      await history.pruneLog(bytes / this.#histories.size).catch(unlessDiskFull)
  }

  /** Drops old records, one by one if need be, for as long as there is an `excess`. */
  async squeezeLogs(excess: () => number): Promise<void> {
    for (const history of [...this.#histories.values()].sort((a, b) => b.log.bytes - a.log.bytes)) {
      if (excess() > 0) await history.pruneLog(history.log.bytes - excess()).catch(unlessDiskFull)
      if (excess() > 0) await history.squeezeLog().catch(unlessDiskFull)
    }
  }

  /** Of the versions with such ids, whatever that frees. Says whether there was anything. */
  async dropSpare(history: ModelHistory, isUnwanted: (id: string) => boolean): Promise<boolean> {
    const items = inventoryOf(history, this.#demand)
      .versions.flatMap(({ id, delta, snapshot }) => (isUnwanted(id) ? [delta ?? [], snapshot ?? []].flat() : []))
      .filter(({ needed }) => !needed)
    if (items.length === 0 && !history.listsForgotten) return false
    await history.forget(idsOfKind(items, 'payload'), idsOfKind(items, 'snapshot'))
    await this.#pieces.removeOrphans(items.flatMap(({ hashes }) => hashes))
    return true
  }

  /** Call it in the tick in which the inventory was taken. */
  async carryOut(plan: Plan, inventory: Inventory): Promise<void> {
    if (plan.steps.length === 0) return
    invariant(isStillSafe(plan, inventory), 'a plan to reclaim takes nothing that is needed')
    const items = plan.steps.flatMap((step) => step.items)
    // Nothing is awaited between the check and the letting go, and no piece is removed while a file still lists it.
    const unsaved = new Set<ModelHistory>()
    await Promise.all(
      [...this.#histories.values()].flatMap((history) => {
        const own = items.filter(({ model }) => model === history.model)
        if (own.length === 0 && !history.listsForgotten) return []
        return [
          history.forget(idsOfKind(own, 'payload'), idsOfKind(own, 'snapshot')),
          ...idsOfKind(own, 'contribution').map((id) => history.contributions.drop(id)),
          ...idsOfKind(own, 'state').map((key) => history.contributions.carried.drop(key)),
        ].map((forgetting) =>
          forgetting.catch((error: unknown) => {
            unlessDiskFull(error)
            unsaved.add(history)
          }),
        )
      }),
    )
    await this.#pieces.removeOrphans(plan.steps.flatMap(({ hashes }) => hashes))
    // On a full disk the lists cannot be rewritten until pieces go. A crash just here has those reported as missing.
    for (const history of unsaved) await history.forget([], []).catch(unlessDiskFull)
  }
}
