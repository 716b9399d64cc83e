import { createHash } from 'node:crypto'
import { decodeText, isRecord, parsePythonJson } from '../../../checkpoints/json-text.js'
import type { OpenVersion } from '../../../node/daemon-api.js'
import { mainTensors } from '../../../weights/tensors/file-names.js'

/** Keys that trainers rewrite, and that do not change what a model computes. */
const INCIDENTAL = /^(_.*|use_cache|transformers_version|(torch_)?dtype|.*_token_id)$/

function essence(value: unknown): unknown {
  if (!isRecord(value)) return value
  const keys = Object.keys(value).filter((key) => !INCIDENTAL.test(key) && value[key] !== null)
  return keys.sort().map((key) => [key, essence(value[key])])
}

/** A digest of what an engine reads only when it starts: the config, and the names and shapes of the weights. */
export async function architectureOf(lease: OpenVersion): Promise<string> {
  const config = (await lease.files()).get('config.json')
  const digest = createHash('sha256').update(JSON.stringify([config && essence(parsePythonJson(decodeText(config)))]))
  const tensors = mainTensors(lease.source.layout.tensors).filter(({ tiedTo }) => tiedTo === undefined)
  for (const line of tensors.map(({ name, shape }) => JSON.stringify([name, shape])).sort()) digest.update(line)
  return digest.digest('hex').slice(0, 8)
}
