// Gathers what the status page shows.
import type { Channel, ModelStatus, Version, WeightSync } from '../../node/api.js'
import type { Observation, Observer } from '../observer.js'
import { byName } from './page/parts.js'

const SHOWN_MODELS = 4

export interface ModelOverview {
  name: string
  status: ModelStatus
  /** From the head back. */
  history: Version[]
  channels: Channel[]
}

export interface Overview extends Observation {
  /** The model that was asked for. */
  chosen: string | undefined
  /** That one, if the node has it; or with none asked for, the first few by name. */
  models: ModelOverview[]
}

export async function overviewOf(node: WeightSync, observer: Observer, chosen?: string): Promise<Overview> {
  const seen = await observer.look()
  const shown = Object.entries(seen.status.models)
    .filter(([name]) => chosen === undefined || name === chosen)
    .sort(([a], [b]) => byName(a, b))
    .slice(0, SHOWN_MODELS)
  const models = await Promise.all(
    shown.map(async ([name, status]) => ({
      name,
      status,
      history: await observer.history(name, status),
      channels: node.model(name).channels(),
    })),
  )
  return { ...seen, chosen, models }
}
