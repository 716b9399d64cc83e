import { lstat, mkdir, readdir } from 'node:fs/promises'
import { join } from 'node:path'
import { quote } from '../errors.js'
import { type TensorSpec, tensorBytes } from '../weights/layout.js'
import type { TensorSource } from '../weights/source.js'
import { INDEX_FILE, isWeightsName, shardName, WEIGHTS_FILE } from './companions.js'
import { stringifyInOrder } from './json-text.js'
import { about, refusal } from './refusals.js'
import { encodeSafetensorsHeader, type HeaderFacts } from './safetensors-header.js'
import { MAX_SHARDS } from './sharded.js'
import { type CreateFile, type StagedFile, writeStaged } from './staging.js'

/** Transformers refuses a file whose `format` is anything else. */
const FRAMEWORKS = ['pt', 'tf', 'flax', 'mlx']
const DEFAULT_SHARD_BYTES = 5_000_000_000

type Shards = Map<string, readonly TensorSpec[]>

/** Reads each block once, and writes it under its own name and under every name that is tied to it. */
async function fillShards(create: CreateFile, shards: Shards, source: TensorSource, facts: HeaderFacts): Promise<void> {
  const format = FRAMEWORKS.find((name) => name === facts.metadata?.format) ?? 'pt'
  const places = new Map(source.layout.owners.map(({ name }) => [name, [] as [StagedFile, number][]]))
  for (const [path, tensors] of shards) {
    const { bytes, offsets } = encodeSafetensorsHeader(tensors, { ...facts, metadata: { ...facts.metadata, format } })
    const file = await create(path)
    await file.write(bytes, 0)
    for (const { name, tiedTo } of tensors) {
      places.get(tiedTo ?? name)?.push([file, bytes.length + (offsets.get(name) as number)])
    }
  }
  for (const { tensor, offset, length } of source.layout.blocks) {
    const bytes = await source.read(tensor.name, offset, length)
    for (const [file, start] of places.get(tensor.name) ?? []) await file.write(bytes, start + offset)
  }
}

export function writeSafetensorsFile(path: string, source: TensorSource, facts: HeaderFacts): Promise<void> {
  return writeStaged(async (create) => {
    await fillShards(create, new Map([[path, source.layout.tensors]]), source, facts)
  })
}

/** A tensor is never split, so one that is over the limit has a shard to itself. */
function splitIntoShards(tensors: readonly TensorSpec[], maxBytes: number): TensorSpec[][] {
  const shards: TensorSpec[][] = [[]]
  let bytes = 0
  for (const spec of tensors) {
    if (bytes > 0 && bytes + tensorBytes(spec) > maxBytes) {
      shards.push([])
      bytes = 0
    }
    shards[shards.length - 1].push(spec)
    bytes += tensorBytes(spec)
  }
  if (shards.length > MAX_SHARDS) {
    throw refusal(`That shard size makes more than ${MAX_SHARDS} shards. Choose a larger one.`, 'bad_argument')
  }
  return shards
}

function indexOf(shards: TensorSpec[][], names: string[]): Uint8Array {
  const total = shards.flat().reduce((sum, spec) => sum + tensorBytes(spec), 0)
  const map = shards.flatMap((tensors, index) => tensors.map(({ name }) => [name, names[index]] as const))
  return Buffer.from(`{\n  "metadata":{"total_size":${total}},\n  "weight_map":${stringifyInOrder(map, '\n    ')}\n}\n`)
}

/** Makes the folders on the way to a file. One that is a link could lead outside, so it is refused. */
async function clearWay(folder: string, name: string): Promise<void> {
  let path = folder
  for (const part of name.split('/').slice(0, -1)) {
    path = join(path, part)
    const stats = await lstat(path).catch(() => undefined)
    if (!stats) await mkdir(path)
    else if (!stats.isDirectory())
      throw refusal(`${quote(part)} is a file or a link, not a folder; move it.`, 'bad_folder')
  }
  const stats = await lstat(join(folder, name)).catch(() => undefined)
  if (stats?.isDirectory()) throw refusal(`a folder stands where ${quote(name)} belongs; move it.`, 'bad_folder')
}

export function writeSafetensorsFolder(
  folder: string,
  source: TensorSource,
  options: HeaderFacts & { files?: ReadonlyMap<string, Uint8Array>; maxShardBytes?: number },
): Promise<void> {
  const shards = splitIntoShards(source.layout.tensors, options.maxShardBytes ?? DEFAULT_SHARD_BYTES)
  const names = shards.length === 1 ? [WEIGHTS_FILE] : shards.map((_, index) => shardName(index + 1, shards.length))
  const written = shards.length === 1 ? names : [...names, INDEX_FILE]
  const companions = [...(options.files ?? [])]
  const prepare = async (): Promise<string[]> => {
    await mkdir(folder, { recursive: true })
    for (const name of [...written, ...companions.map(([name]) => name)]) await clearWay(folder, name)
    const entries = await readdir(folder, { withFileTypes: true })
    const stale = entries.filter((entry) => !entry.isDirectory() && isWeightsName(entry.name))
    return stale.filter(({ name }) => !written.includes(name)).map(({ name }) => join(folder, name))
  }
  // The file that makes the folder loadable comes last.
  return writeStaged(async (create) => {
    const stale = await about(folder, prepare, 'write')
    for (const [name, bytes] of companions) await (await create(join(folder, name))).write(bytes, 0)
    await fillShards(create, new Map(names.map((name, index) => [join(folder, name), shards[index]])), source, options)
    if (shards.length > 1) await (await create(join(folder, INDEX_FILE))).write(indexOf(shards, names), 0)
    return { stale }
  })
}
