import { basename } from 'node:path'
import type { Contents } from './checkpoint.js'
import { isDataFile, isMetadataFile } from './distributed/file-names.js'
import { readDistributed } from './distributed/read.js'
import { kindOf, readWeightsFile } from './file.js'
import type { FileSet } from './input-file.js'
import { stripPrefixes, tieCopies } from './names.js'
import { checkNoPlaceholders } from './pytorch/deepspeed.js'
import { about, refusal } from './refusals.js'
import { readSharded } from './sharded.js'

export interface ContentOptions {
  /** Where the weights are in a training checkpoint: a key, or a path of keys joined by dots. */
  key?: string
  /** Keeps what wrappers put into names, such as `module.` and `_orig_mod.`. */
  keepPrefixes?: boolean
}

async function readFile(set: FileSet, path: string, key: string | undefined): Promise<Contents> {
  const file = await set.open(path)
  if (isDataFile(path) || isMetadataFile(basename(path))) {
    throw refusal('it is one file of a distributed checkpoint; give its folder.')
  }
  return (await kindOf(file)) === 'json' ? readSharded(file, key) : readWeightsFile(file, key)
}

/** A file of weights, an index of shards, or with `distributed` the folder of such a checkpoint. */
export function readContents(
  set: FileSet,
  path: string,
  { key, keepPrefixes }: ContentOptions,
  distributed = false,
): Promise<Contents> {
  return about(path, async () => {
    const contents = await (distributed ? readDistributed : readFile)(set, path, key)
    if (contents.tensors.length === 0) throw refusal("it holds no tensors; save the model's state_dict().")
    checkNoPlaceholders(contents.tensors)
    contents.tensors = await tieCopies(contents)
    // SPFC is our own format, and its names are the model's.
    if (!keepPrefixes && !contents.format.startsWith('spfc')) contents.tensors = stripPrefixes(contents)
    return contents
  })
}
