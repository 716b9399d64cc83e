import { EventEmitter } from 'node:events'
import { refOf } from '../../history/records/model-records.js'
import { idOf } from '../../history/records/record.js'
import { type Change, type FiledChange, loadChange, unite } from '../../weights/change.js'
import type { MemoryPool } from '../../weights/memory.js'
import type { VersionRef } from '../api.js'
import type { AttachedClient } from '../daemon-api.js'
import { changedBy } from './public-version.js'
import type { Applied, Replica } from './replica.js'

/** A client that is further behind than this, or than the pool allows, gets whole tensors. */
const REMEMBERED_VERSIONS = 16
/** Each step on disk keeps the spans that the next one replaces. */
const REMEMBERED_ON_DISK = 3

interface Step {
  from: string
  to: string
  changes: Map<string, Change | FiledChange>
  /** Whether it goes as soon as every client has it. */
  isCostly: boolean
  release(): void
}

function uniteLazily(first: Change | FiledChange | undefined, second: Change | FiledChange): Change | FiledChange {
  if (typeof first !== 'function' && typeof second !== 'function') return unite(first, second)
  return first ? async () => unite(await loadChange(first), await loadChange(second)) : second
}

/** The processes that keep their own copy of a model, and the recent changes that spare them whole tensors. */
export class AttachedClients extends EventEmitter<{ changed: [] }> {
  readonly #replica: Replica
  readonly #pool: MemoryPool
  readonly #loaded = new Map<AttachedClient, VersionRef | null>()
  readonly #steps: Step[] = []
  /** Whether the last step was past the pool's spare part. It is then the only one. */
  #isLarge = false

  constructor(replica: Replica, pool: MemoryPool) {
    super()
    this.#replica = replica
    this.#pool = pool
    replica.on('applied', (applied) => this.#remember(applied))
  }

  attach(): AttachedClient {
    const client: AttachedClient = {
      holds: ({ seq, id }) => {
        if (!this.#loaded.has(client)) return
        this.#loaded.set(client, { seq, id })
        const reached = this.#steps.findIndex(({ to, isCostly }) => isCostly && to === this.slowest?.id)
        for (const step of this.#steps.splice(0, reached + 1)) step.release()
        this.emit('changed')
      },
      close: () => {
        if (!this.#loaded.delete(client)) return
        if (this.#loaded.size === 0) for (const step of this.#steps.splice(0)) step.release()
        this.emit('changed')
      },
    }
    this.#loaded.set(client, null)
    this.emit('changed')
    return client
  }

  /** The oldest version that is live in this node or in one of its clients. */
  get slowest(): VersionRef | null {
    const live = this.#replica.live ? refOf(this.#replica.live.version) : null
    let slowest = live
    for (const loaded of this.#loaded.values()) {
      if (!loaded || !slowest) return null
      if (loaded.seq < slowest.seq || (loaded.id !== live?.id && slowest === live)) slowest = loaded
    }
    return slowest
  }

  changesBetween(fromId: string, toId: string): Map<string, Change | FiledChange> | undefined {
    const united = new Map<string, Change | FiledChange>()
    let at = fromId
    for (const { from, to, changes } of this.#steps) {
      if (at === toId) break
      if (from !== at) continue
      for (const [name, change] of changes) united.set(name, uniteLazily(united.get(name), change))
      at = to
    }
    return at === toId ? united : undefined
  }

  #remember(applied: Applied): void {
    const { before, live } = applied
    if (this.#loaded.size === 0 || before?.version.layout.hash !== live.version.layout.hash) return
    const sparse = applied.sparseChanges()
    const filed = applied.filedChanges?.()
    const most = filed ? REMEMBERED_ON_DISK : REMEMBERED_VERSIONS
    const bytes = [...(sparse?.values() ?? [])]
      .flatMap((change) => (change === 'whole' ? [] : change))
      .reduce((sum, { indices, values }) => sum + (indices?.byteLength ?? 0) + (values?.length ?? 0), 0)
    const pool = this.#pool
    const mustMakeWay = (): boolean => this.#steps.length >= most || bytes > pool.spare || this.#isLarge
    while (this.#steps.length > 0 && mustMakeWay()) this.#steps.shift()?.release()
    // A large model's step may come out of the budget, as long as a whole next version still fits.
    this.#isLarge = bytes > pool.spare
    const fits = !this.#isLarge || bytes + live.version.modelBytes <= pool.free
    const owners = changedBy(applied).filter((name) => live.source.layout.get(name)?.tiedTo === undefined)
    const changeOf = (name: string): Change | FiledChange =>
      filed ? () => filed.of(name) : (fits && sparse?.get(name)) || 'whole'
    this.#steps.push({
      from: idOf(before.version),
      to: idOf(live.version),
      changes: new Map(owners.map((name) => [name, changeOf(name)])),
      isCostly: this.#isLarge || filed !== undefined,
      release: filed?.release ?? this.#pool.take(fits ? bytes : 0, "Remembering a version's changes"),
    })
  }
}
