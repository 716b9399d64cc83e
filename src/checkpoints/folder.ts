// Follows the pointers of a Hugging Face cache entry or a DeepSpeed run to a model's folder.
import { readdir, stat } from 'node:fs/promises'
import { join } from 'node:path'
import { quote } from '../errors.js'
import { INDEX_FILE, WEIGHTS_FILE } from './companions.js'
import { readSmallFile } from './input-file.js'
import { decodeText } from './json-text.js'
import { MODEL_STATES_FILE, splitByNames } from './pytorch/deepspeed.js'
import { about, refusal } from './refusals.js'
import { pathInside } from './sharded.js'
import { looksLikeWeights } from './tree/file-kinds.js'

/** In the order in which Transformers looks for them. */
const USUAL_FILES = [WEIGHTS_FILE, INDEX_FILE, 'pytorch_model.bin', 'pytorch_model.bin.index.json']

export async function isFolder(path: string): Promise<boolean> {
  return (await stat(path).catch(() => undefined))?.isDirectory() ?? false
}

/** The subfolder of `parent` that a one-line file names. */
function followPointer(pointer: string, parent: string): Promise<string> {
  return about(pointer, async () => {
    const name = decodeText(await readSmallFile(pointer, 4096)).trim()
    if (name === '') throw refusal('it is empty, and should name a folder; give that folder instead.')
    const folder = pathInside(parent, name, 'folder')
    if (await isFolder(folder)) return folder
    throw refusal(`it names the folder ${quote(name)}, which is missing; give a checkpoint's own folder instead.`)
  })
}

async function weightsOfTag(tag: string): Promise<string> {
  const { weights } = await resolveFolder(tag, true)
  if (weights) return weights
  const names = await readdir(tag)
  const readable = names.filter(looksLikeWeights)
  const name = USUAL_FILES.find((usual) => names.includes(usual)) ?? (readable.length === 1 ? readable[0] : undefined)
  if (name !== undefined) return join(tag, name)
  throw refusal(`its "latest" names ${quote(tag)}, which does not hold one checkpoint; give a checkpoint's own folder.`)
}

/** `weights` is the file of the main weights, where a run's own rules say which that is. */
export async function resolveFolder(folder: string, followed = false): Promise<{ folder: string; weights?: string }> {
  const names = await readdir(folder)
  if (USUAL_FILES.some((name) => names.includes(name))) return { folder }
  const split = splitByNames(names)
  if (split) throw split
  if (names.includes(MODEL_STATES_FILE)) return { folder, weights: join(folder, MODEL_STATES_FILE) }
  // A PEFT adapter that was trained with DeepSpeed stands beside `latest`, and is the model that its user means.
  if (!followed && names.includes('latest') && !names.includes('adapter_model.safetensors')) {
    const latest = join(folder, 'latest')
    if (await isFolder(latest)) return resolveFolder(latest, true)
    return { folder, weights: await weightsOfTag(await followPointer(latest, folder)) }
  }
  if (!followed && names.includes('refs') && names.includes('snapshots')) {
    return resolveFolder(await followPointer(join(folder, 'refs', 'main'), join(folder, 'snapshots')), true)
  }
  return { folder }
}
