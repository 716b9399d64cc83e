import { EventEmitter } from 'node:events'
import { LRUCache } from 'lru-cache'
import { WeightSyncError } from '../../errors.js'
import { refOf } from '../../history/records/model-records.js'
import { idOf } from '../../history/records/record.js'
import type { Problem, VersionRef } from '../api.js'
import type { AttachedClient } from '../daemon-api.js'
import type { Holder } from './holder.js'
import type { HoldingNeeds } from './holding.js'
import type { Serving } from './serving.js'

interface Client {
  isDaemons: boolean
  loaded: VersionRef | null
  failure?: { id: string; message: string; problem: Problem }
}

interface AttachedClientsNeeds extends HoldingNeeds {
  serving: Serving
  holder: Pick<Holder, 'forgetStep'>
}

/** The processes that keep their own copy of a model. */
export class AttachedClients extends EventEmitter<{ changed: [] }> {
  readonly #needs: AttachedClientsNeeds
  readonly #clients = new Set<Client>()
  /** The ids of the versions that have been live since the node last changed branch. */
  readonly #onward = new LRUCache<string, true>({ max: 256 })
  #frozen: VersionRef | null | undefined

  constructor(needs: AttachedClientsNeeds) {
    super()
    this.#needs = needs
    needs.serving.on('applied', (applied) => {
      if (applied.forked || !applied.before) this.#onward.clear()
      this.#onward.set(idOf(applied.live.version), true)
      // The node is back at that version, but the client may be loading the one in between.
      for (const client of this.#clients) if (client.loaded?.id === idOf(applied.live.version)) client.loaded = null
      if (this.#frozen?.id === idOf(applied.live.version)) this.#frozen = null
    })
  }

  attach({ isDaemons = false } = {}): AttachedClient {
    const { history, problems } = this.#needs
    const client: Client = { isDaemons, loaded: null }
    this.#clients.add(client)
    this.emit('changed')
    return {
      holds: (version) => {
        if (!this.#clients.has(client)) return
        client.loaded = version && { seq: version.seq, id: version.id }
        if (version?.id === client.failure?.id) client.failure = undefined
        this.#forgetIfDone()
        this.emit('changed')
      },
      fails: ({ id }, message) => {
        if (!this.#clients.has(client) || (client.failure?.id === id && client.failure.message === message)) return
        if (client.loaded?.id === id) client.loaded = null
        client.failure = {
          id,
          message,
          problem: problems.report(new WeightSyncError('not_serving', message), { model: history.model }),
        }
        this.emit('changed')
      },
      close: () => {
        if (!this.#clients.delete(client)) return
        this.#forgetIfDone()
        this.emit('changed')
      },
    }
  }

  /** `slowest` moves on no more, whoever detaches. */
  freeze(): void {
    this.#frozen = this.slowest
  }

  get hasAny(): boolean {
    return this.#clients.size > 0
  }

  /** How many more local clients the node needs. */
  get lacking(): number {
    return Math.max(0, this.#needs.minClients - [...this.#clients].filter(({ isDaemons }) => !isDaemons).length)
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
    // One that is still on a branch that was left is furthest behind, however high its `seq` is.
    const rank = ({ id }: VersionRef): number => Number(this.#onward.has(id))
    return others.sort((a, b) => rank(a) - rank(b) || a.seq - b.seq)[0] ?? refOf(live.version)
  }

  /** Once every client has the live version, none will ask for its patches. */
  #forgetIfDone(): void {
    const { serving, holder } = this.#needs
    if ([...this.#clients].every(({ loaded }) => loaded && serving.isAt(loaded))) holder.forgetStep()
  }
}
