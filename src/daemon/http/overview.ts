// Gathers what the status page shows.
import type { ModelStatus, NodeStatus, Round, Version, WeightSync } from '../../node/api.js'
import { openRound } from './open-round.js'

const SHOWN = { models: 20, versions: 48 }

export interface ModelOverview {
  name: string
  status: ModelStatus
  /** Newest first. */
  history: Version[]
  round: Round | undefined
}

export interface Overview {
  status: NodeStatus
  /** The first of `status.models`, by name. */
  models: ModelOverview[]
}

export class Overviews {
  readonly #node: WeightSync
  /** So that an open page reads a model's log only when the model has changed. */
  #histories = new Map<string, Version[]>()

  constructor(node: WeightSync) {
    this.#node = node
  }

  async take(): Promise<Overview> {
    const status = this.#node.status()
    const shown = Object.entries(status.models)
      .sort(([a], [b]) => (a < b ? -1 : 1))
      .slice(0, SHOWN.models)
    const models = await Promise.all(
      shown.map(async ([name, model]) => ({
        name,
        status: model,
        history: await this.#history(name, model),
        round: await openRound(this.#node, status, name),
      })),
    )
    this.#histories = new Map(models.map(({ name, history }) => [name, history]))
    return { status, models }
  }

  /** Up to the live version. A log that cannot be read must not hide the rest of the page. */
  async #history(name: string, { id, seq }: ModelStatus): Promise<Version[]> {
    const known = this.#histories.get(name)
    if (known && known[0]?.id === id && known.length === Math.min(seq, SHOWN.versions)) return known
    const log = await this.#node
      .model(name)
      .log({ limit: SHOWN.versions })
      .catch(() => [])
    return log.filter((version) => version.seq <= seq)
  }
}
