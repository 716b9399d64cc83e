// Whether a version fits what an engine was started on.
import { readFile } from 'node:fs/promises'
import { homedir } from 'node:os'
import { join, resolve } from 'node:path'
import { decodeText, isRecord, parsePythonJson } from '../../../checkpoints/json-text.js'
import { printable, quote, WeightSyncError } from '../../../errors.js'
import type { OpenVersion } from '../../../node/daemon-api.js'
import { mainTensors } from '../../../weights/tensors/file-names.js'
import type { Contents, EngineRoutes } from './routes.js'
import { differences, digestOf, START_FILES, type StartFacts, startFacts } from './start-files.js'

/** What a version needs an engine to have been started with. */
export interface Demands extends Contents {
  /** A digest of its tensors' names and shapes. */
  layout: string
  filesId: string
  /** Of the facts. It is empty if there are none. */
  digest: string
  /** When this daemon saw the facts change to these, or else 0. */
  since: number
  /** The model that an adapter was trained on. */
  base?: unknown
}

export const RESTART = 'Restart the engine on this version, or go back to the one before.'
export const CHANGED = `The config, the tokenizer or the chat template has changed since it started. ${RESTART}`
const HUB_ID = /^\w[\w.-]*\/[\w.-]+$/
export const refusal = (message: string): WeightSyncError => new WeightSyncError('not_serving', message)

export async function demandsOf(lease: OpenVersion, last: Demands | undefined): Promise<Demands> {
  const tensors = mainTensors(lease.source.layout.tensors)
  const owners = tensors.filter(({ tiedTo }) => tiedTo === undefined)
  const layout = digestOf(owners.map(({ name, shape }) => JSON.stringify([name, shape])).sort())
  if (last?.filesId === lease.filesId) return { ...last, layout, tensors }
  const files = await lease.files()
  const facts = startFacts(files)
  const digest = Object.keys(facts.parts).length > 0 ? digestOf(facts.parts) : ''
  const since = !last ? 0 : last.digest === digest ? last.since : Date.now()
  const adapter = parsePythonJson(decodeText(files.get('adapter_config.json') ?? new Uint8Array()))
  const base = isRecord(adapter) ? adapter.base_model_name_or_path : undefined
  return { layout, tensors, filesId: lease.filesId, facts, digest, since, base }
}

/** From a folder, or else from the Hugging Face cache. */
async function readStartFiles(place: string): Promise<Map<string, Uint8Array>> {
  const { HF_HUB_CACHE, HF_HOME, XDG_CACHE_HOME } = process.env
  const cache = HF_HUB_CACHE || join(HF_HOME || join(XDG_CACHE_HOME || join(homedir(), '.cache'), 'huggingface'), 'hub')
  const repository = join(cache, `models--${place.replaceAll('/', '--')}`)
  const commit = await readFile(join(repository, 'refs', 'main'), 'utf8').catch(() => undefined)
  const files = new Map<string, Uint8Array>()
  for (const folder of [place, ...(commit ? [join(repository, 'snapshots', commit.trim())] : [])]) {
    for (const name of START_FILES)
      await readFile(join(folder, name)).then(
        (bytes) => files.set(name, bytes),
        () => {},
      )
    if (files.size > 0) break
  }
  return files
}

interface Loaded {
  /** Whether any daemon has given it a whole model since it started. */
  isLabelled: boolean
  /** Of the version that it has, if this daemon knows them. */
  facts?: StartFacts
  /** The whole model's link in the mirror. */
  link?: string
}

/** Fails unless the engine has the config, the tokenizer and so on that the version comes with. */
export async function checkStart(routes: EngineRoutes, demands: Demands, loaded: Loaded): Promise<void> {
  const { place } = await routes.origin()
  const known = loaded.facts ? [loaded.facts] : []
  // The link leads to the newest version, and not to the one that the engine started on.
  const isLink = resolve(place) === loaded.link
  if (!(isLink && (loaded.isLabelled || (await routes.startedBefore?.(demands.since))))) {
    const files = await (routes.startFiles?.() ?? readStartFiles(place))
    if (files.size === 0 && !loaded.facts) {
      const cause = `It started on ${quote(place)}, where the daemon finds no config or tokenizer to compare.`
      throw refusal(`${cause} Start it on the mirror, or by an absolute path that the daemon can read.`)
    }
    if (files.size > 0) known.push(startFacts(files))
  }
  if (known.length === 0) throw refusal(CHANGED)
  const found = printable(differences(demands.facts, known).join(', '))
  if (found) throw refusal(`It started with another ${found}, and reads that only when it starts. ${RESTART}`)
}

/** A model's own name, whether it is given by its id on the Hub, its place in the cache or a folder. */
function shortName(name: string): string {
  const path = name.toLowerCase().replace(/^.*models--.+--([^/]+)\/snapshots\/.*/, '$1')
  return /([^/]+(\/checkpoint-\d+)?)\/*$/.exec(path)?.[1] ?? path
}

/** `whole` is the model that the engine has from this daemon. */
export async function checkBase(routes: EngineRoutes, { base }: Demands, whole = ''): Promise<void> {
  if (typeof base !== 'string' || !base) return
  const { place, names } = await routes.origin()
  const isSame = (name: string): boolean =>
    [name, base].every((each) => HUB_ID.test(each))
      ? name.toLowerCase() === base.toLowerCase()
      : shortName(name) === shortName(base)
  if ([place, ...names, whole].some(isSame)) return
  const remedy = `If they are the same, put ${quote(names[0])} in the adapter's base_model_name_or_path.`
  throw refusal(`The adapter was trained on ${quote(base)}, and the engine started on ${quote(place)}. ${remedy}`)
}
