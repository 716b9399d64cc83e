// A folder from torch.distributed.checkpoint.
import { readdir } from 'node:fs/promises'
import { quote } from '../../errors.js'
import type { Contents, StoredTensor } from '../checkpoint.js'
import type { FileSet } from '../input-file.js'
import { progressOf, storedShape } from '../pytorch/read.js'
import { unsupported } from '../refusals.js'
import { Assembler } from './assembler.js'
import { chooseWeights } from './choose.js'
import { distributedFiles } from './file-names.js'
import { readNative } from './native.js'
import { readRankShards } from './rank-shards.js'
import type { SavedState, TensorType } from './saved.js'
import { checkTiling } from './tiling.js'

export async function contentsOf(state: SavedState, key: string | undefined): Promise<Contents> {
  const notes: string[] = []
  const { weights, under } = chooseWeights(state, key, notes)
  const assembler = new Assembler()
  const tensors: StoredTensor[] = []
  for (const [name, value] of weights) {
    if ('fault' in value) throw unsupported(`tensor ${quote(name)} ${value.fault}.`)
    const type = value.type as TensorType
    const chunks = await state.chunksOf(value.name, type)
    checkTiling(value.name, type.shape, chunks)
    tensors.push({ name, dtype: type.dtype, shape: storedShape(type), read: assembler.reader(type, chunks) })
  }
  // Beside the weights, at the top, or where torchtitan keeps them.
  const places = [under.slice(0, -1), [], ['meta'], ['train_state']]
  const progress = await progressOf(async (name) => {
    let counter: string | undefined
    for (const keys of places) counter ??= await state.counterOf([...keys, name].join('.'))
    return counter
  })
  return { format: state.format, tensors, ...progress, notes: [...notes, ...state.notes()] }
}

export async function readDistributed(set: FileSet, folder: string, key: string | undefined): Promise<Contents> {
  const { metadata, data } = distributedFiles(await readdir(folder))
  return contentsOf(
    await (metadata.length > 0 ? readNative(set, folder, metadata) : readRankShards(set, folder, data)),
    key,
  )
}
