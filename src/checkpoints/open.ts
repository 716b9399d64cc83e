import { quote, WeightSyncError } from '../errors.js'
import { Layout, tensorBytes } from '../weights/layout.js'
import type { Checkpoint, Contents, StoredTensor } from './checkpoint.js'
import { readFileContents } from './file.js'
import { FileSet } from './input-file.js'
import { stripPrefixes, tieCopies } from './names.js'
import { about, naming, refusal } from './refusals.js'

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

/** Opens a file or a folder of any format that docs/checkpoints.md lists, going by content. Close the result. */
export async function openCheckpoint(path: string, options: OpenOptions = {}): Promise<Checkpoint> {
  const set = new FileSet(options.signal)
  try {
    const files = new Map<string, Uint8Array>()
    const contents = await readFileContents(await set.open(path))
    if (contents.tensors.length === 0) throw refusal('it holds no tensors.')
    contents.tensors = await tieCopies(contents)
    // SPFC is our own format, and its names are the model's.
    if (!options.keepPrefixes && !contents.format.startsWith('spfc')) contents.tensors = stripPrefixes(contents)
    const { tensors, ...facts } = contents
    const layout = new Layout(tensors)
    const read = readerOf(path, layout, tensors)
    return { ...facts, epoch: epochOf(contents), layout, files, read, close: () => set.close() }
  } catch (error) {
    await set.close()
    throw naming(path, error)
  }
}
