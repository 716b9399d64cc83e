import { EventEmitter } from 'node:events'
import { WeightSyncError } from '../../errors.js'
import { refOf } from '../../history/records/model-records.js'
import { idOf } from '../../history/records/record.js'
import type { MemoryPool } from '../../weights/memory/ledger.js'
import { type Change, type FiledChange, loadChange, unite } from '../../weights/patch/change.js'
import type { Problem, VersionRef } from '../api.js'
import type { AttachedClient } from '../daemon-api.js'
import type { Problems } from '../runtime/problems.js'
import { changedBy } from './public-version.js'
import type { Applied } from './replica.js'
import type { Serving } from './serving.js'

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

interface Client {
  isDaemons: boolean
  loaded: VersionRef | null
  failure?: { id: string; message: string; problem: Problem }
}

interface AttachedClientsNeeds {
  model: string
  problems: Problems
  serving: Serving
  pool: MemoryPool
  /** How many the node needs, beside the daemon's own. */
  least: number
  /** Whether the daemon has yet to attach its own. */
  awaitsDaemon(): boolean
}

function uniteLazily(first: Change | FiledChange | undefined, second: Change | FiledChange): Change | FiledChange {
  if (typeof first !== 'function' && typeof second !== 'function') return unite(first, second)
  return first ? async () => unite(await loadChange(first), await loadChange(second)) : second
}

/** The processes that keep their own copy of a model, and the recent changes that spare them whole tensors. */
export class AttachedClients extends EventEmitter<{ changed: [] }> {
  readonly #needs: AttachedClientsNeeds
  readonly #clients = new Set<Client>()
  readonly #steps: Step[] = []
  /** Whether the last step was past the pool's spare part. It is then the only one. */
  #isLarge = false
  #frozen: VersionRef | null | undefined

  constructor(needs: AttachedClientsNeeds) {
    super()
    this.#needs = needs
    needs.serving.on('applied', (applied) => {
      // The node is back at that version, but the client may be loading the one in between.
      for (const client of this.#clients) if (client.loaded?.id === idOf(applied.live.version)) client.loaded = null
      if (this.#frozen?.id === idOf(applied.live.version)) this.#frozen = null
      this.#remember(applied)
    })
  }

  attach({ isDaemons = false } = {}): AttachedClient {
    const { model, problems } = this.#needs
    const client: Client = { isDaemons, loaded: null }
    this.#clients.add(client)
    this.emit('changed')
    return {
      holds: (version) => {
        if (!this.#clients.has(client)) return
        client.loaded = version && { seq: version.seq, id: version.id }
        if (version?.id === client.failure?.id) client.failure = undefined
        const reached = this.#steps.findIndex(({ to, isCostly }) => isCostly && to === this.#oldest?.id)
        for (const step of this.#steps.splice(0, reached + 1)) step.release()
        this.emit('changed')
      },
      fails: ({ id }, message) => {
        if (!this.#clients.has(client) || (client.failure?.id === id && client.failure.message === message)) return
        if (client.loaded?.id === id) client.loaded = null
        client.failure = {
          id,
          message,
          problem: problems.report(new WeightSyncError('not_serving', message), { model }),
        }
        this.emit('changed')
      },
      close: () => {
        if (!this.#clients.delete(client)) return
        if (this.#clients.size === 0) for (const step of this.#steps.splice(0)) step.release()
        this.emit('changed')
      },
    }
  }

  /** `slowest` moves on no more, whoever detaches. */
  freeze(): void {
    this.#frozen = this.slowest
  }

  /** How many more local clients the node needs. */
  get lacking(): number {
    return Math.max(0, this.#needs.least - [...this.#clients].filter(({ isDaemons }) => !isDaemons).length)
  }

  /** Why one of them does not have the version that is served. */
  get failure(): Problem | null {
    const { live } = this.#needs.serving
    return (
      [...this.#clients].find(({ failure }) => live && failure?.id === idOf(live.version))?.failure?.problem ?? null
    )
  }

  /** What the node counts as having: the version that it serves, once all the clients that it needs have that too. */
  get slowest(): VersionRef | null {
    if (this.#frozen !== undefined) return this.#frozen
    return this.lacking > 0 || this.#needs.awaitsDaemon() ? null : this.#oldest
  }

  get #oldest(): VersionRef | null {
    const { live } = this.#needs.serving
    const loaded = [...this.#clients].map((client) => client.loaded)
    if (!live || loaded.includes(null)) return null
    const others = (loaded as VersionRef[]).filter(({ id }) => id !== idOf(live.version))
    return others.sort((a, b) => a.seq - b.seq)[0] ?? refOf(live.version)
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
    if (this.#clients.size === 0 || before?.version.layout.hash !== live.version.layout.hash) return
    const sparse = applied.sparseChanges()
    const filed = applied.filedChanges?.()
    const most = filed ? REMEMBERED_ON_DISK : REMEMBERED_VERSIONS
    const bytes = [...(sparse?.values() ?? [])]
      .flatMap((change) => (change === 'whole' ? [] : change))
      .reduce((sum, { indices, values }) => sum + (indices?.byteLength ?? 0) + (values?.length ?? 0), 0)
    const { pool } = this.#needs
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
      release: filed?.release ?? pool.take(fits ? bytes : 0, "Remembering a version's changes"),
    })
  }
}
