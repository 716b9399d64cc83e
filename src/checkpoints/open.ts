import { basename } from 'node:path'
import { quote, WeightSyncError } from '../errors.js'
import { Layout, tensorBytes } from '../weights/tensors/layout.js'
import type { Checkpoint, Contents, StoredTensor } from './checkpoint.js'
import { type ContentOptions, readContents } from './contents.js'
import { isFolder } from './folder.js'
import { FileSet } from './input-file.js'
import { about, isForeign, naming } from './refusals.js'
import { isUnparsedWeights } from './tree/file-kinds.js'
import { matcher, type Patterns } from './tree/list.js'
import { loneTree, readLoneBytes, readTree, type Tree, type TreeOptions } from './tree/read.js'
import { withholdSecrets } from './tree/withhold.js'
import { checkWhole } from './whole/check.js'

export interface OpenOptions extends ContentOptions, Patterns {
  /** Takes what is known to be only a part of a model, such as one shard. */
  partial?: boolean
  /** Stops the opening, and every later read. */
  signal?: AbortSignal
}

type Options = OpenOptions &
  TreeOptions & {
    /** Takes a lone file of a format that is not parsed, in place of refusing it. */
    bytes?: boolean
    /** Nothing of it goes to anybody, so it may be a part of a model, and hold secrets. */
    isLocal?: boolean
    /** Its companion files are not wanted. */
    weightsOnly?: boolean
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

async function readLoneFile(set: FileSet, path: string, options: Options): Promise<Tree> {
  const name = basename(path)
  if (matcher(options.include)(name)) return readLoneBytes(set, path, name, options)
  try {
    return loneTree(await readContents(set, path, options), path)
  } catch (error) {
    if (!options.bytes || !isForeign(error)) throw error
    const { code, message, details } = error as WeightSyncError
    if (isUnparsedWeights(name) || details.isModel) return readLoneBytes(set, path, name, options)
    throw new WeightSyncError(code, `${message} To take it byte for byte, name it with --include.`, { details })
  }
}

/** Opens a file or a folder of any format that docs/checkpoints.md lists, going by content. Close the result. */
export async function openCheckpoint(path: string, options: Options = {}): Promise<Checkpoint> {
  if (typeof path !== 'string' || path === '' || path.includes('\0')) {
    throw new WeightSyncError('bad_argument', 'Give the path of a checkpoint file or folder.')
  }
  const set = new FileSet(options.signal)
  try {
    const lone = (await isFolder(path)) ? undefined : basename(path)
    const contents = await (lone ? readLoneFile : readTree)(set, path, options)
    if (!options.isLocal) await checkWhole(set, contents, options)
    if (options.weightsOnly) contents.files.clear()
    if (!options.isLocal) await withholdSecrets(contents, lone, options)
    const { tensors, folder, sources, ...facts } = contents
    const layout = new Layout(tensors)
    return {
      ...facts,
      epoch: epochOf(contents),
      layout,
      read: readerOf(path, layout, tensors),
      close: () => set.close(),
    }
  } catch (error) {
    await set.close()
    throw naming(path, error)
  }
}
