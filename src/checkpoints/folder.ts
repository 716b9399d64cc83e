// Finds the weights in a model folder, a Hugging Face cache entry or a DeepSpeed run.
import { readdir, stat } from 'node:fs/promises'
import { join } from 'node:path'
import { quote } from '../errors.js'
import { INDEX_FILE, WEIGHTS_FILE } from './companions.js'
import { readSmallFile } from './input-file.js'
import { decodeText } from './json-text.js'
import { MODEL_STATES_FILE, splitByNames } from './pytorch/deepspeed.js'
import { about, listNames, refusal, unsupported } from './refusals.js'
import { pathInside } from './sharded.js'

/** In the order in which Transformers looks for them. */
const USUAL_FILES = [WEIGHTS_FILE, INDEX_FILE, 'pytorch_model.bin', 'pytorch_model.bin.index.json']
const READABLE = /\.(safetensors|pt|pth|bin|ckpt|tar|spfc)(\.index(\.\w+)?\.json)?$/i
const TRAINING_STATE = /^(optimizer|scheduler|scaler|training_args|rng_state|random_states)|optim_states\.pt$/
export const SHARD = /-\d+-of-\d+(\.\w+)+$/

/** Whether a file's name suggests weights that we read, or their index. */
export function looksLikeWeights(name: string): boolean {
  return READABLE.test(name) && !TRAINING_STATE.test(name) && !name.startsWith('.')
}

export interface FolderWeights {
  /** The file of weights, or their index. */
  path: string
  /** Where the companion files are. */
  folder: string
  notes: string[]
}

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

function chooseUnusual(names: string[]): string {
  const readable = names.filter(looksLikeWeights)
  const whole = readable.filter((name) => !SHARD.test(name))
  const shard = readable.find((name) => SHARD.test(name))
  if (shard && !whole.some((name) => name.endsWith('.json'))) {
    throw refusal(`it has the shard ${quote(shard)} but no index; let its writer finish, or copy all of it again.`)
  }
  // One model is often there in two formats.
  const stems = new Set(whole.map((name) => name.replace(READABLE, '')))
  if (stems.size > 1) throw refusal(`it holds several checkpoints (${listNames(whole)}); give one of them.`)
  if (stems.size === 1) return whole.find((name) => name.includes('.safetensors')) ?? whole[0]
  if (names.some((name) => name.endsWith('.distcp'))) {
    throw unsupported(
      'it is a PyTorch distributed checkpoint; consolidate it with ' +
        '`python -m torch.distributed.checkpoint.format_utils dcp_to_torch FOLDER OUT.pt`.',
    )
  }
  const visible = names.filter((name) => !name.startsWith('.'))
  const holds = visible.length === 0 ? 'it is empty' : `it holds no weights, only ${listNames(visible)}`
  throw refusal(`${holds}; give a checkpoint's own file or folder.`)
}

export async function findInFolder(folder: string, followed = false): Promise<FolderWeights> {
  const names = (await readdir(folder)).sort()
  const [usual, shadowed] = USUAL_FILES.filter((name) => names.includes(name))
  if (usual) {
    const notes = shadowed === INDEX_FILE ? [`Read ${usual}, as Transformers would, and not the shards beside it.`] : []
    return { path: join(folder, usual), folder, notes }
  }

  const split = splitByNames(names)
  if (split) throw split
  if (names.includes(MODEL_STATES_FILE)) return { path: join(folder, MODEL_STATES_FILE), folder, notes: [] }
  // A PEFT adapter that was trained with DeepSpeed stands beside `latest`, and is the model that its user means.
  if (!followed && names.includes('latest') && !names.includes('adapter_model.safetensors')) {
    const latest = join(folder, 'latest')
    if (await isFolder(latest)) return findInFolder(latest, true)
    return { ...(await findInFolder(await followPointer(latest, folder), true)), folder }
  }
  if (!followed && names.includes('refs') && names.includes('snapshots')) {
    return findInFolder(await followPointer(join(folder, 'refs', 'main'), join(folder, 'snapshots')), true)
  }
  return { path: join(folder, chooseUnusual(names)), folder, notes: [] }
}
