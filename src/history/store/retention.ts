// What to reclaim, as a pure function of what is stored.

/** Something that keeps pieces alive. */
export interface Item {
  /** Unique in the store. */
  readonly key: string
  readonly what: 'delta' | 'snapshot' | 'contribution'
  readonly model: string
  readonly seq: number
  readonly hashes: readonly string[]
  /** Needed by the head, a lease or a pin. */
  readonly needed: boolean
  /** A peer is fetching it, or needs it to join: it goes last. */
  readonly wanted: boolean
}

export interface StoredVersion {
  readonly id: string
  readonly parent: string | null
  /** Versions between it and the head. */
  readonly age: number
  readonly delta?: Item
  /** A whole copy, from which the version is rebuilt with no other's help. */
  readonly snapshot?: Item
}

export interface Inventory {
  /** Parents before children. */
  readonly versions: readonly StoredVersion[]
  /** Contributions that were merged and states that were replaced, which serve only to check a merge. */
  readonly contributions: readonly Item[]
  /** The space that each stored piece takes, and how many claim it: items, and work in progress. */
  readonly pieces: ReadonlyMap<string, { bytes: number; claims: number }>
}

export interface Step {
  /** Empty for the step that removes orphans. */
  items: Item[]
  hashes: string[]
  bytes: number
  versionsLost: number
}

export interface Plan {
  steps: Step[]
  freed: number
}

/** Losing a version costs more the more recent it is, as those are the ones that people roll back to. */
const worth = ({ age }: StoredVersion): number => 1 / (1 + Math.max(0, age))
const WANTED_COST = 1000

interface Move {
  item: Item
  /** The version that becomes unrecoverable, taking its dependants with it. */
  root?: StoredVersion
  cost: number
  bytes: number
}

class Planner {
  readonly plan: Plan = { steps: [], freed: 0 }
  readonly #inventory: Inventory
  readonly #released = new Map<string, number>()
  readonly #gone = new Set<Item>()
  readonly #children = new Map<string | null, StoredVersion[]>()

  constructor(inventory: Inventory) {
    this.#inventory = inventory
    for (const version of inventory.versions) {
      this.#children.set(version.parent, [...(this.#children.get(version.parent) ?? []), version])
    }
  }

  removeOrphans(): void {
    const hashes = [...this.#inventory.pieces].filter(([, { claims }]) => claims === 0).map(([hash]) => hash)
    if (hashes.length > 0) this.#record([], hashes, 0)
  }

  take({ item, root }: Pick<Move, 'item' | 'root'>): void {
    const items = [item]
    const lost = root ? [root] : []
    const recoverable = this.#recoverable()
    for (const version of lost) {
      for (const child of this.#children.get(version.id) ?? []) {
        if (!this.#has(child.delta) || child.delta.needed) continue
        items.push(child.delta)
        if (!this.#has(child.snapshot)) lost.push(child)
      }
    }
    const freed: string[] = []
    for (const taken of items) {
      this.#gone.add(taken)
      for (const hash of taken.hashes) {
        this.#released.set(hash, (this.#released.get(hash) ?? 0) + 1)
        if (this.#claims(hash) === 0 && this.#inventory.pieces.has(hash)) freed.push(hash)
      }
    }
    this.#record(items, freed, lost.filter(({ id }) => recoverable.has(id)).length)
  }

  versionsLeft(model: string): number {
    return this.#inventory.versions.filter(({ delta, snapshot }) =>
      [delta, snapshot].some((item) => this.#has(item) && item.model === model),
    ).length
  }

  /** Every item that may go, with what going would cost and free. */
  moves(): Move[] {
    const { versions, contributions } = this.#inventory
    const recoverable = this.#recoverable()
    const moves: Move[] = contributions
      .filter((item) => this.#has(item))
      .map((item) => ({ item, cost: 0, bytes: this.#ownBytes(item) }))
    // For each version, the worth and bytes of what can be rebuilt only through it.
    const below = new Map<string | null, { cost: number; bytes: number }>()
    const snapshotsAbove = new Map<string, number>()
    for (const version of versions.toReversed()) {
      const { id, parent, delta, snapshot } = version
      const dependants = below.get(id) ?? { cost: 0, bytes: 0 }
      const cost = dependants.cost + (recoverable.has(id) ? worth(version) : 0)
      const surcharge = (item: Item): number => (item.wanted ? WANTED_COST : 0)
      if (this.#has(snapshot)) {
        const newer = snapshotsAbove.get(snapshot.model) ?? 0
        snapshotsAbove.set(snapshot.model, newer + 1)
        const bytes = this.#ownBytes(snapshot)
        // The second newest snapshot is never called spare: without it, recent versions would hang on the oldest.
        const move =
          this.#has(delta) && recoverable.has(parent)
            ? { cost: newer === 1 ? cost : 0, bytes }
            : { root: version, cost, bytes: bytes + dependants.bytes }
        if (!snapshot.needed) moves.push({ item: snapshot, ...move, cost: move.cost + surcharge(snapshot) })
      }
      if (this.#has(delta)) {
        const bytes = this.#ownBytes(delta)
        const move = this.#has(snapshot)
          ? { cost: surcharge(delta), bytes }
          : { root: version, cost: cost + surcharge(delta), bytes: bytes + dependants.bytes }
        // A delta into a snapshot still lets a follower step forward cheaply, so it is worth a little.
        if (!delta.needed)
          moves.push({ item: delta, ...move, cost: move.cost || (recoverable.has(parent) ? worth(version) : 0) })
        const siblings = below.get(parent) ?? { cost: 0, bytes: 0 }
        below.set(parent, { cost: siblings.cost + move.cost, bytes: siblings.bytes + move.bytes })
      }
    }
    return moves
  }

  #recoverable(): Set<string | null> {
    const ids = new Set<string | null>()
    for (const { id, parent, delta, snapshot } of this.#inventory.versions) {
      if (this.#has(snapshot) || (this.#has(delta) && ids.has(parent))) ids.add(id)
    }
    return ids
  }

  #has(item: Item | undefined): item is Item {
    return item !== undefined && !this.#gone.has(item)
  }

  #claims(hash: string): number {
    return (this.#inventory.pieces.get(hash)?.claims ?? 0) - (this.#released.get(hash) ?? 0)
  }

  #bytes(hashes: readonly string[]): number {
    return hashes.reduce((sum, hash) => sum + (this.#inventory.pieces.get(hash)?.bytes ?? 0), 0)
  }

  #ownBytes(item: Item): number {
    return this.#bytes(item.hashes.filter((hash) => this.#claims(hash) === 1))
  }

  #record(items: Item[], hashes: string[], versionsLost: number): void {
    const bytes = this.#bytes(hashes)
    this.plan.steps.push({ items, hashes, bytes, versionsLost })
    this.plan.freed += bytes
  }
}

function least(moves: Move[], score: (move: Move) => number): Move | undefined {
  let best: Move | undefined
  for (const move of moves) {
    if (!best || score(move) < score(best) || (score(move) === score(best) && move.item.seq < best.item.seq))
      best = move
  }
  return best
}

/** Frees `bytes` if it can, taking at each step what loses least for each byte that is still needed. */
export function planReclaim(inventory: Inventory, bytes: number): Plan {
  const planner = new Planner(inventory)
  planner.removeOrphans()
  while (planner.plan.freed < bytes) {
    const needed = bytes - planner.plan.freed
    const move = least(planner.moves(), ({ cost, bytes: frees }) => cost / Math.max(1, Math.min(frees, needed)))
    if (!move) break
    planner.take(move)
  }
  return planner.plan
}

/** Drops a model's oldest versions until at most `count` are left, or only those that are needed. */
export function planTrim(inventory: Inventory, model: string, count: number): Plan {
  const planner = new Planner(inventory)
  while (planner.versionsLeft(model) > count) {
    const moves = planner.moves().filter(({ item, root }) => root && item.model === model)
    const move = least(moves, ({ item }) => item.seq)
    if (!move) break
    planner.take(move)
  }
  return planner.plan
}

function spareItems({ versions, contributions }: Inventory): Item[] {
  const items = [...contributions, ...versions.flatMap(({ delta, snapshot }) => [delta ?? [], snapshot ?? []].flat())]
  return items.filter(({ needed }) => !needed)
}

/** The most that any plan could free. */
export function spareBytes(inventory: Inventory): number {
  const released = new Map<string, number>()
  for (const hash of spareItems(inventory).flatMap(({ hashes }) => hashes))
    released.set(hash, (released.get(hash) ?? 0) + 1)
  let spare = 0
  for (const [hash, { bytes, claims }] of inventory.pieces) if (claims === (released.get(hash) ?? 0)) spare += bytes
  return spare
}

/** Whether a plan made earlier still takes nothing that is needed. */
export function isStillSafe(plan: Plan, now: Inventory): boolean {
  const spare = new Set(spareItems(now).map(({ key }) => key))
  return plan.steps.every((step) => step.items.every(({ key }) => spare.has(key)))
}
