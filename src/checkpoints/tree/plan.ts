// Which files a model's tensors are written to.
import { posix } from 'node:path'
import { quote, WeightSyncError } from '../../errors.js'
import { fileOf, isByteFile, MAIN, nameInFile } from '../../weights/tensors/file-names.js'
import { type Layout, type TensorSpec, tensorBytes } from '../../weights/tensors/layout.js'
import { FolderNames, WEIGHTS_FILE } from '../companions.js'
import { unwrapName } from '../names.js'
import { refusal } from '../refusals.js'
import { MAX_HEADER_BYTES } from '../safetensors-header.js'
import { MAX_SHARDS } from '../sharded.js'
import { type FileFacts, MANIFEST_FILE, type Manifest } from './manifest.js'

export const DEFAULT_SHARD_BYTES = 5_000_000_000
/** The names under which Transformers and Diffusers also look for an index. */
const SHARDABLE = /^((?:.*\/)?(?:model|diffusion_pytorch_model))(\.\w+)?\.safetensors$/

/** Under its name in the file. `source` is the model's tensor that has its bytes. */
export type PlacedTensor = TensorSpec & { source: string }

/** One safetensors file, or its shards. */
export interface WeightsPlan {
  file: string
  path: string
  shards: Map<string, PlacedTensor[]>
  index?: string
  metadata?: Record<string, string>
}

export interface FolderPlan {
  weights: WeightsPlan[]
  bytes: { path: string; tensor: TensorSpec }[]
  /** Every file, companions too. */
  paths: string[]
}

type Sharding = Pick<WeightsPlan, 'shards' | 'index'>

export const byName = (a: TensorSpec, b: TensorSpec): number => (a.name < b.name ? -1 : 1)

/** Whether a file holds a part, or an older form, of the weights that are written to `path`. */
export function isFormOf(path: string, name: string): boolean {
  const [, stem, variant = ''] = SHARDABLE.exec(path) ?? []
  const unsharded = name.replace(/-\d{5,}-of-\d{5,}(?=\.safetensors$)/, '')
  return name === path || (stem !== undefined && [path, `${stem}.safetensors.index${variant}.json`].includes(unsharded))
}

/** At least what it takes in a header, unless its name is full of escapes. */
const headerBytes = ({ name, shape, tiedTo }: PlacedTensor): number =>
  80 + Buffer.byteLength(tiedTo === undefined ? name : name + name + tiedTo) + shape.join().length

/** A tensor is never split, so one that is over the limit has a shard to itself. A full header also ends a shard. */
function splitBySize(path: string, tensors: PlacedTensor[], maxBytes: number): Sharding {
  const [, stem, variant = ''] = SHARDABLE.exec(path) ?? []
  const parts: PlacedTensor[][] = [[]]
  let [bytes, header] = [0, 0]
  for (const spec of tensors) {
    const isFull = (bytes > 0 && bytes + tensorBytes(spec) > maxBytes) || header + headerBytes(spec) > MAX_HEADER_BYTES
    if (stem !== undefined && isFull) {
      parts.push([])
      bytes = 0
      header = 0
    }
    parts[parts.length - 1].push(spec)
    bytes += tensorBytes(spec)
    header += headerBytes(spec)
  }
  if (parts.length === 1) return { shards: new Map([[path, tensors]]) }
  if (parts.length > MAX_SHARDS) {
    throw refusal(`That shard size makes more than ${MAX_SHARDS} shards. Choose a larger one.`, 'bad_argument')
  }
  const padded = (number: number): string => String(number).padStart(5, '0')
  const nameOf = (at: number): string => `${stem}${variant}-${padded(at + 1)}-of-${padded(parts.length)}.safetensors`
  return {
    shards: new Map(parts.map((part, at) => [nameOf(at), part])),
    index: `${stem}.safetensors.index${variant}.json`,
  }
}

/** Undefined if the tensors are no longer those that were sharded. */
function splitAsBefore(path: string, tensors: PlacedTensor[], { shards }: FileFacts): Sharding | undefined {
  if (shards?.of.length !== tensors.length || shards.names.length > MAX_SHARDS) return undefined
  const beside = (name: string): string => posix.join(posix.dirname(path), name)
  const parts = new Map(shards.names.map((name) => [beside(name), [] as PlacedTensor[]]))
  const places = new Map(tensors.toSorted(byName).map((tensor, at) => [tensor, shards.names[shards.of[at]]]))
  for (const tensor of tensors) {
    const name = places.get(tensor)
    if (name === undefined) return undefined
    parts.get(beside(name))?.push(tensor)
  }
  return { shards: parts, index: beside(shards.index) }
}

function planWeights(file: string, specs: TensorSpec[], facts: FileFacts, maxShardBytes?: number): WeightsPlan {
  const rename = (name: string): string => (facts.unwrap ? unwrapName(nameInFile(name)) : nameInFile(name))
  const tensors = specs.map(({ name, dtype, shape, tiedTo }) => ({
    ...{ name: rename(name), dtype, shape, source: tiedTo ?? name },
    tiedTo: tiedTo !== undefined && fileOf(tiedTo) === file ? rename(tiedTo) : undefined,
  }))
  if (new Set(tensors.map(({ name }) => name)).size < tensors.length) {
    return planWeights(file, specs, { ...facts, unwrap: false }, maxShardBytes)
  }
  const path = facts.path ?? (file || WEIGHTS_FILE)
  const usualBytes = file === MAIN && facts.path === undefined ? DEFAULT_SHARD_BYTES : Infinity
  const before = maxShardBytes === undefined ? splitAsBefore(path, tensors, facts) : undefined
  return {
    file,
    path,
    metadata: facts.metadata,
    ...(before ?? splitBySize(path, tensors, maxShardBytes ?? usualBytes)),
  }
}

const tagged = (name: string, tag: string): string => name.replace(/(-\d+-of-\d+)?(\.\w+)?\.safetensors$/, `-v${tag}$&`)

/** Throws unless every system could write all the files inside one folder. Names may come from a peer. */
export function planFolder(
  { tensors }: Pick<Layout, 'tensors'>,
  companions: Iterable<string>,
  manifest: Manifest | undefined,
  { maxShardBytes, tag }: { maxShardBytes?: number; tag?: string } = {},
): FolderPlan {
  const facts = new Map(Object.entries(manifest?.files ?? {}))
  const parsed = new Map<string, TensorSpec[]>()
  const bytes: FolderPlan['bytes'] = []
  for (const tensor of tensors) {
    const file = fileOf(tensor.name)
    if (isByteFile(tensor.name)) bytes.push({ path: facts.get(file)?.path ?? file, tensor })
    else if (!parsed.get(file)?.push(tensor)) parsed.set(file, [tensor])
  }
  if (tensors.length === 0) parsed.set(MAIN, [])
  const weights = [...parsed].map(([file, specs]) => planWeights(file, specs, facts.get(file) ?? {}, maxShardBytes))
  for (const plan of weights)
    if (tag && plan.index) plan.shards = new Map([...plan.shards].map(([name, specs]) => [tagged(name, tag), specs]))
  const paths = [
    ...[...companions].filter((name) => name !== MANIFEST_FILE),
    ...bytes.map(({ path }) => path),
    ...weights.flatMap(({ shards, index }) => [...shards.keys(), ...(index === undefined ? [] : [index])]),
  ]
  const names = new FolderNames()
  for (const path of paths) {
    const fault = names.claim(path)
    if (fault) throw new WeightSyncError('bad_argument', `A model cannot have the file ${quote(path)}: ${fault}.`)
  }
  return { weights, bytes, paths }
}
