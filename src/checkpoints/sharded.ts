import { dirname, join } from 'node:path'
import { formatBytes, hasCode, quote } from '../errors.js'
import { MAX_TENSORS, tensorBytes } from '../weights/tensors/layout.js'
import { type Contents, isSlice, parseStep, type StoredTensor } from './checkpoint.js'
import { readWeightsFile } from './file.js'
import { FileSet, type InputFile } from './input-file.js'
import { decodeText, isRecord, keysInOrder, parsePythonJson } from './json-text.js'
import { about, damaged, listNames, refusal } from './refusals.js'

export const MAX_SHARDS = 4096
const MAX_INDEX_BYTES = 256 * 1024 * 1024

/** Joins a name that a file gave us to its folder. The name itself cannot lead outside; a link on disk is followed. */
export function pathInside(folder: string, name: string, what: string): string {
  const parts = name.split(/[/\\]/)
  if (/[\p{Cc}]|^[a-z]:/iu.test(name) || parts[0] === '' || parts.includes('..') || parts.at(-1) === '.') {
    throw refusal(`it names the ${what} ${quote(name)}, which is not inside its folder.`)
  }
  return join(folder, ...parts)
}

type IndexFacts = Partial<Pick<Contents, 'model' | 'step' | 'metadata'>>

/** A mirror keeps them there. */
function factsIn(given: unknown): IndexFacts {
  if (!isRecord(given)) return {}
  const texts = Object.entries(isRecord(given.metadata) ? given.metadata : {})
  return {
    ...(typeof given.model === 'string' && { model: given.model }),
    ...(typeof given.step === 'string' && { step: parseStep(given.step) }),
    metadata: Object.fromEntries(texts.filter((entry): entry is [string, string] => typeof entry[1] === 'string')),
  }
}

/** Each tensor's shard, in the index's order, and the size that the index gives for them all. */
async function readIndex(
  file: InputFile,
): Promise<{ map: Map<string, string>; totalBytes: number; facts: IndexFacts }> {
  if (file.size > MAX_INDEX_BYTES) {
    throw refusal(`it is over the limit of ${formatBytes(MAX_INDEX_BYTES)} for an index.`, 'too_large')
  }
  const text = decodeText(await file.copy(0, file.size))
  const index = parsePythonJson(text)
  if (index === undefined) throw refusal('it is cut short or is not valid JSON; copy or save it again.')
  const map = isRecord(index) ? index.weight_map : undefined
  if (!isRecord(map)) {
    throw refusal('it is JSON without a "weight_map", so neither weights nor their index; give the model folder.')
  }
  const names = keysInOrder(text, 'weight_map')
  if (names.length > MAX_TENSORS) throw refusal(`it lists over ${MAX_TENSORS} tensors, the limit.`, 'too_large')
  const unplaced = names.find((name) => typeof map[name] !== 'string')
  if (unplaced !== undefined) throw damaged(`it names no shard for tensor ${quote(unplaced)}`)
  const { total_size: total, weightsync } =
    isRecord(index) && isRecord(index.metadata) ? index.metadata : ({} as Record<string, unknown>)
  return {
    map: new Map(names.map((name) => [name, map[name] as string])),
    totalBytes: typeof total === 'number' ? total : 0,
    facts: factsIn(weightsync),
  }
}

/** The files that an index names. */
export async function shardsOf(index: string): Promise<string[]> {
  const set = new FileSet()
  try {
    return await about(index, async () => [...new Set((await readIndex(await set.open(index))).map.values())])
  } finally {
    await set.close()
  }
}

async function readShard(index: InputFile, name: string, key: string | undefined): Promise<Contents> {
  const path = pathInside(dirname(index.path), name, 'shard')
  try {
    const contents = await about(path, async () => readWeightsFile(await index.set.open(path), key))
    const tensors = contents.tensors.map(
      (tensor): StoredTensor => ({
        ...tensor,
        shard: name,
        read: (offset, length) => about(path, () => tensor.read(offset, length)),
      }),
    )
    return { ...contents, tensors }
  } catch (error) {
    if (!hasCode(error, 'not_found')) throw error
    throw refusal(`its shard ${quote(name)} is missing; let its writer finish, or copy the whole folder again.`)
  }
}

/** Unless HuggingFaceStorageWriter is told that a save is distributed, all its ranks write the same files. */
function checkOneWriter(tensors: StoredTensor[], totalBytes: number): void {
  if (tensors.length === 0 || !tensors.every(({ offsets }) => offsets)) return
  if (tensors.some(isSlice) || tensors.reduce((sum, tensor) => sum + tensorBytes(tensor), 0) < totalBytes) {
    throw refusal("its shards hold only one rank's part of the model; save it again, with save_distributed=True.")
  }
}

/** The weights of all the shards that an index names. Like Transformers, it also takes what the index forgot. */
export async function readSharded(index: InputFile, key: string | undefined): Promise<Contents> {
  const { map, totalBytes, facts } = await readIndex(index)
  const names = new Set(map.values())
  if (names.size > MAX_SHARDS) throw refusal(`it lists over ${MAX_SHARDS} shards, the limit.`, 'too_large')
  const shards: Contents[] = []
  const listed = new Map<string, StoredTensor>()
  const unlisted = new Map<string, StoredTensor>()
  for (const name of names) {
    const shard = await readShard(index, name, key)
    shards.push(shard)
    if (shard.step !== shards[0].step) {
      throw refusal(`its shard ${quote(name)} is from another step than the first; let its writer finish.`)
    }
    for (const tensor of shard.tensors) {
      if (map.get(tensor.name) === name) listed.set(tensor.name, tensor)
      else if (!map.has(tensor.name)) unlisted.set(tensor.name, tensor)
    }
    if (unlisted.size > MAX_TENSORS) throw refusal(`it has over ${MAX_TENSORS} tensors, the limit.`, 'too_large')
  }
  checkOneWriter([...listed.values(), ...unlisted.values()], totalBytes)

  const tensors = [...map].map(([name, shard]) => {
    const tensor = listed.get(name)
    if (tensor) return tensor
    throw refusal(`it puts tensor ${quote(name)} in ${quote(shard)}, which lacks it; copy the whole folder again.`)
  })
  const notes = [...new Set(shards.flatMap((shard) => shard.notes))]
  if (unlisted.size > 0) notes.push(`Also took what the index does not list: ${listNames([...unlisted.keys()])}.`)
  const first = shards[0] ?? { format: 'safetensors', metadata: {} }
  return {
    ...first,
    ...facts,
    metadata: { ...first.metadata, ...facts.metadata },
    tensors: [...tensors, ...unlisted.values()],
    notes,
  }
}
