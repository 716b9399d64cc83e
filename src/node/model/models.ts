import { quote, WeightSyncError } from '../../errors.js'
import { MAX_MODELS } from '../../history/records/member-records.js'
import type { Store } from '../../history/store/store.js'
import type { Deletions } from '../members/deletions.js'
import type { Identity } from '../members/identity.js'
import type { Noticeboard } from '../members/noticeboard.js'
import type { Problems } from '../runtime/problems.js'
import type { Suppliers } from '../transfer/suppliers.js'
import type { ModelServices } from './services.js'

/** A head that a member reports is only a claim, until its record has been checked. */
const MAX_CLAIMED_MODELS = 4 * MAX_MODELS

interface ModelsNeeds {
  problems: Problems
  identity: Identity
  noticeboard: Noticeboard
  deletions: Deletions
  suppliers: Pick<Suppliers, 'heads'>
  store: Pick<Store, 'histories' | 'dropIfBlank'>
  assemble(name: string): ModelServices
}

interface Entry {
  services: ModelServices
  users: number
  publishes: number
}

/** The models that a node has something to do for: it stores them, a member has them, or a call is using them. */
export class Models {
  readonly #needs: ModelsNeeds
  readonly #entries = new Map<string, Entry>()
  /** The stored rules are read first, and are no news. */
  #hasStarted = false

  constructor(needs: ModelsNeeds) {
    this.#needs = needs
  }

  /** A head that cannot be loaded is a problem to report, and no reason not to start. */
  async load(): Promise<void> {
    const { problems, identity, store } = this.#needs
    this.#hasStarted = true
    const names = [...store.histories.keys()].filter((name) => identity.follows(name))
    for (const name of names) {
      const { replica, repair, retirement, target } = this.#entry(name).services
      await retirement.run().catch(() => {})
      repair.reportDamage()
      await target.load()
      await replica.inTurn((turn) => turn.load()).catch(() => {})
      repair.soon()
    }
    for (const name of store.histories.keys()) if (!identity.follows(name)) this.ruled(name)
    if (names.length <= MAX_MODELS) return
    const message = `The folder has ${names.length} models, and only ${MAX_MODELS} are offered to other members. Choose them with --model.`
    problems.report(new WeightSyncError('too_large', message))
  }

  /** Call it when a model's channels or its deletion may have changed. */
  ruled(name: string): void {
    const { store, deletions } = this.#needs
    if (!this.#hasStarted) return
    const isStored = deletions.of(name) && store.histories.get(name)?.retained.size
    const services = isStored ? this.#entry(name).services : this.find(name)
    services?.retirement.soon()
    if (!this.#needs.identity.follows(name)) return
    services?.target.soon()
    services?.copier?.errand.soon()
    services?.follower.retry()
  }

  find(name: string): ModelServices | undefined {
    return this.#entries.get(name)?.services
  }

  followed(): ModelServices[] {
    return [...this.#entries].flatMap(([name, { services }]) => (this.#needs.identity.follows(name) ? services : []))
  }

  /** For a member's message about a model that this node must have already. */
  require(name: string): ModelServices {
    const { identity } = this.#needs
    const services = identity.follows(name) && this.find(name)
    if (services) return services
    throw new WeightSyncError('unavailable', `${identity.peer} does not hold model ${quote(name)}.`)
  }

  /** For a model of which a member reports a head. Nothing, if this node does not follow it. */
  reported(name: string): ModelServices | undefined {
    const hasRoom = this.#entries.has(name) || this.#entries.size < MAX_CLAIMED_MODELS
    return hasRoom && this.#needs.identity.follows(name) ? this.#entry(name).services : undefined
  }

  /** They stay at least until they are released. */
  acquire(name: string): { services: ModelServices; release(): void } {
    const entry = this.#entry(name)
    let isReleased = false
    entry.users++
    const release = (): void => {
      if (isReleased) return
      isReleased = true
      entry.users--
      this.#dropIfUnused(name, entry)
    }
    return { services: entry.services, release }
  }

  async use<T>(name: string, work: (services: ModelServices) => Promise<T>): Promise<T> {
    const { services, release } = this.acquire(name)
    try {
      return await work(services)
    } finally {
      release()
    }
  }

  /** As `use`, for work that may give the mesh one more model. */
  useToPublish<T>(name: string, work: (services: ModelServices) => Promise<T>): Promise<T> {
    return this.use(name, async (services) => {
      const entry = this.#entry(name)
      if (!services.replica.history.head) this.#requireRoomFor(name)
      entry.publishes++
      return work(services).finally(() => entry.publishes--)
    })
  }

  dropUnused(): void {
    for (const [name, entry] of this.#entries) this.#dropIfUnused(name, entry)
  }

  #entry(name: string): Entry {
    const entry = this.#entries.get(name) ?? { services: this.#needs.assemble(name), users: 0, publishes: 0 }
    this.#entries.set(name, entry)
    return entry
  }

  #dropIfUnused(name: string, { services: { tasks, replica, follower }, users }: Entry): void {
    const { identity, suppliers, store } = this.#needs
    if (users > 0 || !tasks.isIdle || replica.history.retained.size > 0 || replica.history.head || replica.isHalted)
      return
    if (identity.role === 'writer' && follower.ahead.length > 0) return
    if (identity.follows(name) && suppliers.heads(name).length > 0) return
    tasks.end()
    store.dropIfBlank(replica.history)
    this.#entries.delete(name)
  }

  #requireRoomFor(name: string): void {
    const { noticeboard, store } = this.#needs
    const writers = noticeboard.others().filter(({ peer }) => noticeboard.roleOf(peer) === 'writer')
    const known = new Set([
      ...[...store.histories.values()].flatMap(({ model, head }) => (head ? model : [])),
      ...writers.flatMap(({ positions }) => [...positions.keys()]),
      ...[...this.#entries].flatMap(([model, { publishes }]) => (publishes > 0 ? model : [])),
    ])
    if (known.size < MAX_MODELS || known.has(name)) return
    throw new WeightSyncError(
      'too_large',
      `A mesh can have ${MAX_MODELS} models, and ${quote(name)} would be one more. Publish it under a name that is in use, or in another mesh.`,
    )
  }
}
