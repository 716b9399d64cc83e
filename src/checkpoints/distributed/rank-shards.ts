// The safetensors form: each rank's files, whose headers say where in its tensor each chunk begins.
import { join } from 'node:path'
import { quote } from '../../errors.js'
import { DTYPES } from '../../weights/tensors/dtypes.js'
import type { TensorSpec } from '../../weights/tensors/layout.js'
import type { StoredTensor } from '../checkpoint.js'
import { kindOf } from '../file.js'
import type { FileSet } from '../input-file.js'
import { about, damaged, listNames, refusal } from '../refusals.js'
import { readSafetensors } from '../safetensors-file.js'
import { FINISH_OR_COPY, shardNumbers } from './file-names.js'
import type { Chunk, SavedState, TensorType } from './saved.js'

/** Each costs about 600 bytes of memory. */
const MAX_CHUNKS = 2_000_000

interface Gathered {
  name: string
  /** Its shape is as far as its chunks reach: nothing records the whole. */
  type: TensorType
  /** With the empty ones. */
  chunks: Chunk[]
}

export function typeOfShard({ dtype, shape }: TensorSpec): TensorType {
  const { bits } = DTYPES[dtype]
  if (bits >= 8) return { dtype, elementBytes: bits / 8, shape }
  if (dtype !== 'F4' || shape[shape.length - 1] % 2 !== 0) throw damaged(`PyTorch saves no such tensor of ${dtype}`)
  return { dtype, elementBytes: 1, shape: shape.with(-1, shape[shape.length - 1] / 2) }
}

function gather(tensors: Map<string, Gathered>, file: string, path: string, tensor: StoredTensor): void {
  const { name, offsets, read } = tensor
  if (!offsets) throw damaged(`its header does not say where its part of ${quote(name)} belongs`)
  const { shape: sizes, ...element } = typeOfShard(tensor)
  const known = tensors.get(name) ?? { name, type: { ...element, shape: sizes }, chunks: [] }
  if (known.type.dtype !== element.dtype || known.type.shape.length !== sizes.length) {
    throw refusal(
      `its ${quote(name)} is not the same tensor as in ${quote(known.chunks[0].file)}; if an older save left files here, remove them.`,
    )
  }
  known.type = { ...element, shape: known.type.shape.map((size, axis) => Math.max(size, offsets[axis] + sizes[axis])) }
  known.chunks.push({
    offsets,
    sizes,
    file,
    open: async () => (offset, length) => about(path, () => read(offset, length)),
  })
  tensors.set(name, known)
}

/**
 * A rank writes no file for which it has no tensor, so one that is not there need not be lost. It is, if every tensor
 * in the files that all ranks have is split among them all.
 */
function doubtsAbout(files: string[], tensors: Gathered[]): string[] {
  const ranks = shardNumbers(files[files.length - 1]).rank
  const writers = new Map<number, Set<number>>()
  for (const { rank, file } of files.map(shardNumbers)) writers.set(file, (writers.get(file) ?? new Set()).add(rank))
  const isCommon = (name: string): boolean => writers.get(shardNumbers(name).file)?.size === ranks
  const count = ranks === 1 ? 'one rank' : `${ranks} ranks`
  const last = `Read the shards of ${count}. This form does not record how many there were, so check that the last is not missing.`
  const partial = files.find((name) => !isCommon(name))
  if (partial === undefined) return [last]
  let rank = 1
  while (writers.get(shardNumbers(partial).file)?.has(rank)) rank++
  const lacking = listNames([partial.replace(/\d+/, String(rank).padStart(5, '0'))])
  const common = tensors.filter(({ chunks }) => isCommon(chunks[0].file))
  if (common.length > 0 && common.every(({ chunks }) => chunks.length === ranks)) {
    throw refusal(`its file ${lacking} is missing; ${FINISH_OR_COPY}.`)
  }
  return [last, `There is no ${lacking}. That is right only if its rank had no tensor for that file.`]
}

/** `files` are sorted. */
export async function readRankShards(set: FileSet, folder: string, files: string[]): Promise<SavedState> {
  const tensors = new Map<string, Gathered>()
  let [describedBytes, chunks] = [0, 0]
  for (const name of files) {
    const path = join(folder, name)
    await about(path, async () => {
      const file = await set.openAmongMany(path)
      if (file.size >= 4 && String(await file.copy(0, 4)) === 'PK\x03\x04') {
        throw refusal(
          'values that are no tensors were saved into it, so it is no safetensors file; give HuggingFaceStorageWriter only tensors.',
        )
      }
      await kindOf(file)
      const contents = await readSafetensors(file)
      for (const tensor of contents.tensors) gather(tensors, name, path, tensor)
      describedBytes += file.size
      chunks += contents.tensors.length
    })
    if (chunks > MAX_CHUNKS) {
      throw refusal(`it has over ${MAX_CHUNKS} shards of tensors, the limit; consolidate it first.`, 'too_large')
    }
  }
  // Which rank has a replicated tensor is chance, so the files' order is not kept.
  const values = [...tensors.values()].sort((a, b) => (a.name < b.name ? -1 : 1))
  const notes = doubtsAbout(files, values)
  return {
    format: 'distributed-safetensors',
    values,
    describedBytes,
    chunksOf: async (name) => tensors.get(name)?.chunks.filter(({ sizes }) => !sizes.includes(0)) ?? [],
    counterOf: async () => undefined,
    notes: () => notes,
  }
}
