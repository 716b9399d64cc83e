// Gathers what the status page shows.
import { LRUCache } from 'lru-cache'
import type { Channel, ModelStatus, NodeStatus, Round, Version, WeightSync } from '../../node/api.js'
import { openRound } from './open-round.js'
import { byName } from './page/parts.js'

const SHOWN = { models: 4, versions: 48 }
const CACHED_MODELS = 32

export interface ModelOverview {
  name: string
  status: ModelStatus
  /** From the head back. */
  history: Version[]
  channels: Channel[]
  round: Round | undefined
}

export interface Overview {
  status: NodeStatus
  /** The model that was asked for. */
  chosen: string | undefined
  /** That one, if the node has it; or with none asked for, the first few by name. */
  models: ModelOverview[]
}

export class Overviews {
  readonly #node: WeightSync
  /** So that an open page reads a model's log only when the model has changed. */
  readonly #histories = new LRUCache<string, Version[]>({ max: CACHED_MODELS })

  constructor(node: WeightSync) {
    this.#node = node
  }

  async take(chosen?: string): Promise<Overview> {
    const status = this.#node.status()
    const shown = Object.entries(status.models)
      .filter(([name]) => chosen === undefined || name === chosen)
      .sort(([a], [b]) => byName(a, b))
      .slice(0, SHOWN.models)
    const models = await Promise.all(
      shown.map(async ([name, model]) => ({
        name,
        status: model,
        history: await this.#history(name, model),
        channels: this.#node.model(name).channels(),
        round: await openRound(this.#node, status, name),
      })),
    )
    return { status, chosen, models }
  }

  /** A log that cannot be read must not hide the rest of the page. */
  async #history(name: string, { head }: ModelStatus): Promise<Version[]> {
    const known = this.#histories.get(name)
    if (known && known[0]?.id === head?.id && known.length === Math.min(head?.seq ?? 0, SHOWN.versions)) return known
    const log = await this.#node
      .model(name)
      .log({ limit: SHOWN.versions })
      .catch(() => [])
    this.#histories.set(name, log)
    return log
  }
}
