import { quote, WeightSyncError } from '../../../errors.js'
import type { SinkNeeds } from '../../../node/sinks/sink.js'
import type { Settings } from '../../setup/settings.js'
import type { EngineAddress } from './address.js'
import { Engine } from './engine.js'
import { sglangRoutes } from './sglang.js'
import { vllmRoutes } from './vllm.js'

export type EngineSettings = Pick<Settings, 'engine' | 'model' | 'mirror' | 'readers'>

/** Before anything starts. */
export function checkEngines({ engine = [], model: followed = [], mirror }: EngineSettings): void {
  const refuse = (message: string): never => {
    throw new WeightSyncError('bad_argument', `--engine ${message}`)
  }
  for (const { kind, url, model } of engine) {
    if (kind !== 'vllm-plugin' && !mirror) refuse(`${kind} loads from a folder. Add --mirror DIR.`)
    if (model === undefined && followed.length === 0)
      refuse('needs --model NAME, or it would load whatever anybody publishes.')
    if (model !== undefined && followed.length > 0 && !followed.includes(model))
      refuse(`names ${quote(model)}, which this node does not follow. Add it with --model.`)
    if (engine.some((other) => other.url === url && other.kind !== kind)) refuse(`gives ${url} two kinds. Give it one.`)
  }
}

/** Returns what finds a model's engines. The plugin is sent to the readers' folder, or else to the data folder. */
export function createEngines(settings: EngineSettings, needs: SinkNeeds): (model: string) => Engine[] {
  const { dir, signal } = needs
  const { engine: addresses = [], readers = dir } = settings
  const create = ({ kind, url }: EngineAddress): Engine =>
    kind === 'sglang'
      ? new Engine(`SGLang at ${url}`, sglangRoutes(url, signal), needs)
      : new Engine(`vLLM at ${url}`, vllmRoutes(url, signal, kind === 'vllm-plugin' ? readers : undefined), needs)
  const engines = new Map(addresses.map((address) => [address.url, create(address)]))
  const gets = (model: string, at: string): boolean =>
    addresses.some((each) => each.url === at && (each.model ? each.model === model : settings.model?.includes(model)))
  return (model) => [...engines].flatMap(([url, engine]) => (gets(model, url) ? engine : []))
}
