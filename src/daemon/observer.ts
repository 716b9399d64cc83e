// What the page, the metrics and `weightsync status` tell beyond a node's status, gathered once for all three.
import { LRUCache } from 'lru-cache'
import type { ModelStatus, NodeStatus, Round, Version, WeightSync } from '../node/api.js'
import { namesOf } from './log/peer-names.js'

const RECENT_VERSIONS = 48
const PATIENCE_MS = 1000
/** With more models than this, a round that was not open is not asked about again for `QUIET_MS`. */
const FEW_MODELS = 32
const QUIET_MS = 5000
const FEW_MEMBERS = 64

export type Rollback = Pick<Version, 'seq' | 'author' | 'time'> & { restores: number }

export interface Activity {
  model: string
  /** If it has a contribution or a refusal. */
  round?: Round
  /** Among the recent versions, newest first. */
  rollbacks: Rollback[]
}

export interface Observation {
  status: NodeStatus
  /** Of the models that have any. */
  activity: Activity[]
  /** By peer id, with those of members that have since been revoked or forgotten. */
  names: [string, string][]
}

export class Observer {
  readonly names = new LRUCache<string, string>({ max: 2048 })
  readonly #node: WeightSync
  /** Ephemeral readers. No history names them, so their names go with them. */
  #passing: string[] = []
  /** By the id of the head, so that a log is read only when it has changed. */
  readonly #rollbacks = new LRUCache<string, Rollback[]>({ max: 2048 })
  readonly #histories = new LRUCache<string, Version[]>({ max: FEW_MODELS })
  readonly #quiet = new LRUCache<string, true>({ max: 2048, ttl: QUIET_MS })

  constructor(node: WeightSync) {
    this.#node = node
    const meet = (peer: string): void => {
      if (!this.names.has(peer)) this.#noteNames(node.status())
    }
    node.addEventListener('version', ({ detail }) => meet(detail.version.author))
    node.addEventListener('member', ({ detail }) => detail.role === 'writer' && meet(detail.peer))
    this.#noteNames(node.status())
  }

  /** Each node of a large fleet may be scraped, and only the writers should then ask all the others. */
  async look({ isScrape = false } = {}): Promise<Observation> {
    const mayAsk = !isScrape || this.#node.role === 'writer' || this.names.size <= FEW_MEMBERS
    const status = mayAsk ? await this.#node.survey() : this.#node.status()
    this.#noteNames(status)
    const models = Object.entries(status.models)
    const activityOf = async ([model, state]: [string, ModelStatus]): Promise<Activity> => ({
      model,
      // Only writers look, so that watching a fleet of followers sends nothing over the mesh.
      round: status.role === 'writer' ? await this.#round(model, models.length > FEW_MODELS) : undefined,
      rollbacks: await this.#rollbacksOf(model, state),
    })
    const all = await Promise.all(models.map(activityOf))
    const activity = all.filter(({ round, rollbacks }) => round || rollbacks.length > 0)
    return { status, activity, names: [...this.names].filter(([, name]) => name) }
  }

  /** From the head back. A log that cannot be read must not hide the rest. */
  async history(model: string, { head }: ModelStatus): Promise<Version[]> {
    const known = this.#histories.get(model)
    if (known && known[0]?.id === head?.id && known.length === Math.min(head?.seq ?? 0, RECENT_VERSIONS)) return known
    const reading = this.#node.model(model).log({ limit: RECENT_VERSIONS })
    const log = await reading.catch(() => [])
    this.#histories.set(model, log)
    return log
  }

  #noteNames(status: NodeStatus): void {
    const names = namesOf(status)
    for (const peer of this.#passing) this.names.delete(peer)
    this.#passing = status.peers.flatMap(({ peer, role, ephemeral }) => (ephemeral && role === 'reader' ? peer : []))
    for (const { peer } of [status, ...status.peers]) this.names.set(peer, names.get(peer) ?? '')
  }

  async #rollbacksOf(model: string, state: ModelStatus): Promise<Rollback[]> {
    const known = state.head ? this.#rollbacks.get(state.head.id) : []
    if (known) return known
    const log = await this.history(model, state)
    const rollbacks = log.flatMap(({ seq, author, time, restores }) =>
      restores ? { seq, author, time, restores: restores.seq } : [],
    )
    if (log.length > 0) this.#rollbacks.set(log[0].id, rollbacks)
    return rollbacks
  }

  async #round(model: string, mayRest: boolean): Promise<Round | undefined> {
    if (mayRest && this.#quiet.has(model)) return undefined
    const asking = this.#node.model(model).round({ signal: AbortSignal.timeout(PATIENCE_MS) })
    const round = await asking.catch(() => undefined)
    if (round?.contributions.length || round?.refused.length) return round
    this.#quiet.set(model, true)
    return undefined
  }
}
