import { join } from 'node:path'
import { quote, WeightSyncError } from '../errors.js'
import { Layout, tensorBytes } from '../weights/layout.js'
import { type Checkpoint, type Contents, parseStep, type StoredTensor } from './checkpoint.js'
import { collectCompanions } from './collect-companions.js'
import { MAX_COMPANION_BYTES } from './companions.js'
import { kindOf, readWeightsFile } from './file.js'
import { findInFolder, isFolder, SHARD } from './folder.js'
import { FileSet, readSmallFile } from './input-file.js'
import { decodeText, isRecord, parseJson } from './json-text.js'
import { stripPrefixes, tieCopies } from './names.js'
import { checkNoPlaceholders } from './pytorch/deepspeed.js'
import { about, naming, refusal } from './refusals.js'
import { readSharded } from './sharded.js'

export interface OpenOptions {
  /** Where the weights are in a training checkpoint: a key, or a path of keys joined by dots. */
  key?: string
  /** Keeps a leading `module.` or `_orig_mod.` in names. */
  keepPrefixes?: boolean
  /** Stops the opening, and every later read. */
  signal?: AbortSignal
}

function readerOf(path: string, layout: Layout, tensors: StoredTensor[]): Checkpoint['read'] {
  const byName = new Map(tensors.map((tensor) => [tensor.name, tensor]))
  return async (name, offset, length) => {
    const tensor = byName.get(layout.get(name)?.tiedTo ?? name)
    if (!tensor || !(offset >= 0 && length >= 0 && offset + length <= tensorBytes(tensor))) {
      throw new WeightSyncError('bad_argument', `There are no ${length} bytes at ${offset} in tensor ${quote(name)}.`)
    }
    if (length === 0) return new Uint8Array()
    const bytes = await about(path, () => tensor.read(offset, length))
    // Callers lay wider arrays over the result, and expect `slice` to copy, which a Buffer's does not.
    return bytes.byteOffset % 8 === 0 ? new Uint8Array(bytes.buffer, bytes.byteOffset, length) : new Uint8Array(bytes)
  }
}

function epochOf({ metadata }: Contents): number | undefined {
  return /^\d{1,15}(\.\d+)?$/.test(metadata.epoch ?? '') ? Number(metadata.epoch) : undefined
}

/** A file of weights, or an index of shards. */
function readContents(set: FileSet, path: string, { key, keepPrefixes }: OpenOptions): Promise<Contents> {
  return about(path, async () => {
    const file = await set.open(path)
    const contents = await ((await kindOf(file)) === 'json' ? readSharded(file, key) : readWeightsFile(file, key))
    if (contents.tensors.length === 0) throw refusal("it holds no tensors; save the model's state_dict().")
    checkNoPlaceholders(contents.tensors)
    if (SHARD.test(path)) contents.notes.push('By its name this is one shard of several; give its folder to read all.')
    contents.tensors = await tieCopies(contents)
    // SPFC is our own format, and its names are the model's.
    if (!keepPrefixes && !contents.format.startsWith('spfc')) contents.tensors = stripPrefixes(contents)
    return contents
  })
}

/** The Trainer of Transformers keeps the step and the epoch beside the weights. */
async function addTrainerState(folder: string, contents: Contents): Promise<void> {
  const bytes = await readSmallFile(join(folder, 'trainer_state.json'), MAX_COMPANION_BYTES).catch(() => undefined)
  const state = bytes && parseJson(decodeText(bytes))
  if (!isRecord(state)) return
  if (typeof state.global_step === 'number') contents.step ??= parseStep(String(state.global_step))
  if (typeof state.epoch === 'number') contents.metadata.epoch ??= String(state.epoch)
}

/** Opens a file or a folder of any format that docs/checkpoints.md lists, going by content. Close the result. */
export async function openCheckpoint(path: string, options: OpenOptions = {}): Promise<Checkpoint> {
  if (typeof path !== 'string' || path === '' || path.includes('\0')) {
    throw new WeightSyncError('bad_argument', 'Give the path of a checkpoint file or folder.')
  }
  const set = new FileSet(options.signal)
  try {
    const found = (await isFolder(path)) ? await findInFolder(path) : undefined
    const contents = await readContents(set, found?.path ?? path, options)
    const layout = new Layout(contents.tensors)
    let files = new Map<string, Uint8Array>()
    if (found) {
      contents.notes.push(...found.notes)
      files = await collectCompanions(found.folder, found.path, contents.notes)
      await addTrainerState(found.folder, contents)
    }
    const { tensors, ...facts } = contents
    const read = readerOf(found?.path ?? path, layout, tensors)
    return { ...facts, epoch: epochOf(contents), layout, files, read, close: () => set.close() }
  } catch (error) {
    await set.close()
    throw naming(path, error)
  }
}
