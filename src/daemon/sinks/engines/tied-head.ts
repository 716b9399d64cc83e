// On a CPU, vLLM before 0.35 computes a tied head with a copy that it packs when it starts, and no reload renews.
import { lstat, realpath } from 'node:fs/promises'
import { resolve } from 'node:path'
import type { Delivery } from '../../../node/sinks/sink.js'
import type { EngineHttp } from './engine-http.js'
import { refusal } from './origin.js'
import type { Contents } from './routes.js'

const HEAD = /(head|embed_out|output(_layer)?)\.weight$/
/** Linux gives its boot time in whole seconds. vLLM takes longer than that to come to the weights. */
const START_ERROR_MS = 1000
const STALE =
  "The model ties its head to its embeddings, and on a CPU, vLLM before 0.35 keeps the old head after a reload, so its outputs would be wrong. Use weightsync's plugin (--engine vllm-plugin=URL), or vLLM 0.35 or later."

/** Transformers 4 leaves the key out where it is true, and a version may have no config. Then the tensors tell. */
function hasTiedHead({ facts, tensors }: Contents): boolean {
  const config = facts.parts['config.json'] ?? {}
  const generates = config.architectures
    ? /LM|ConditionalGeneration/.test(config.architectures)
    : tensors.some(({ name }) => /(embed_tokens|wte)\.weight$/.test(name))
  const said = config.tie_word_embeddings ?? config['text_config.tie_word_embeddings']
  const heads = tensors.filter(({ name, tiedTo = '' }) => HEAD.test(name) || HEAD.test(tiedTo))
  return generates && (said ? said === 'true' : heads.length === 0 || heads.some(({ tiedTo }) => tiedTo))
}

/** Whether it started on the version's folder, or on the mirror's link since that has led there. */
async function startedOn(http: EngineHttp, { path, folder = '' }: Delivery): Promise<boolean> {
  const place = resolve((await http.base()).place)
  const real = await realpath(folder)
  if (place !== path) return place === folder || place === real
  if ((await realpath(path)) !== real) return false
  return (await lstat(path)).ctimeMs < (await http.startedAt()) + START_ERROR_MS
}

/** Fails if a stock reload would leave the engine with another version's head. */
export async function checkTiedHead(http: EngineHttp, delivery: Delivery, contents: Contents): Promise<void> {
  if (!hasTiedHead(contents) || !/^0\.3[2-4]\./.test(String((await http.call('GET /version')).version))) return
  // The module of the workers' class. `/server_info` has the device too, but runs pip, and fails where that does.
  const { results } = await http.call('POST /collective_rpc', { method: '__getattr__', kwargs: { attr: '__module__' } })
  if (String(results).includes('cpu_worker') && !(await startedOn(http, delivery))) throw refusal(STALE)
}
