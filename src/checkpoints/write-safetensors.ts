import { lstat, mkdir, readdir } from 'node:fs/promises'
import { join, posix } from 'node:path'
import { quote } from '../errors.js'
import { MAIN } from '../weights/tensors/file-names.js'
import { type TensorSpec, tensorBytes } from '../weights/tensors/layout.js'
import type { TensorSource } from '../weights/tensors/source.js'
import { FileSet } from './input-file.js'
import { stringifyInOrder } from './json-text.js'
import { about, refusal } from './refusals.js'
import { encodeSafetensorsHeader, type HeaderFacts } from './safetensors-header.js'
import { type StagedFile, writeStaged } from './staging.js'
import { byteFileWriter } from './tree/byte-file.js'
import { type Companions, MANIFEST_FILE, manifestIn } from './tree/manifest.js'
import { type FolderPlan, isFormOf, type PlacedTensor, planFolder, type WeightsPlan } from './tree/plan.js'

/** Transformers refuses a file whose `format` is anything else. */
const FRAMEWORKS = ['pt', 'tf', 'flax', 'mlx']

/** Says whether it has put a file with this header and these tensors of the source into the folder by other means. */
export type ReuseFile = (name: string, header: Uint8Array, tensors: readonly string[]) => Promise<boolean>

function headerOf(tensors: PlacedTensor[], facts: HeaderFacts): ReturnType<typeof encodeSafetensorsHeader> {
  const format = FRAMEWORKS.find((name) => name === facts.metadata?.format) ?? 'pt'
  return encodeSafetensorsHeader(tensors, { ...facts, metadata: { ...facts.metadata, format } })
}

type Target = Pick<StagedFile, 'path' | 'write'>

/** Reads each span that is wanted once, and writes it to every place that it has. */
class Places {
  readonly #writers = new Map<string, ((block: Uint8Array, offset: number) => Promise<void>)[]>()

  async addSafetensors(
    file: Target,
    tensors: PlacedTensor[],
    { bytes, offsets }: ReturnType<typeof headerOf>,
  ): Promise<void> {
    await file.write(bytes, 0)
    for (const { name, source } of tensors) {
      const start = bytes.length + (offsets.get(name) as number)
      this.#add(source, (block, offset) => file.write(block, start + offset))
    }
  }

  addBytes(file: Target, tensor: TensorSpec): void {
    this.#add(tensor.tiedTo ?? tensor.name, byteFileWriter(file.path, tensorBytes(tensor), file.write.bind(file)))
  }

  async fill(source: TensorSource): Promise<void> {
    for (const { tensor, offset, length } of source.layout.spans) {
      const writers = this.#writers.get(tensor.name)
      if (!writers) continue
      const span = await source.read(tensor.name, offset, length)
      for (const write of writers) await write(span, offset)
    }
  }

  #add(owner: string, write: (block: Uint8Array, offset: number) => Promise<void>): void {
    if (!this.#writers.get(owner)?.push(write)) this.#writers.set(owner, [write])
  }
}

export function writeSafetensorsFile(path: string, source: TensorSource, facts: HeaderFacts): Promise<void> {
  const tensors = source.layout.tensors.map((spec) => ({ ...spec, source: spec.tiedTo ?? spec.name }))
  return writeStaged(async (create) => {
    const places = new Places()
    await places.addSafetensors(await create(path), tensors, headerOf(tensors, facts))
    await places.fill(source)
  })
}

/** For a model that is one file of a format that is not parsed. */
export function writeByteFile(path: string, source: TensorSource): Promise<void> {
  return writeStaged(async (create) => {
    const places = new Places()
    places.addBytes(await create(path), source.layout.tensors[0])
    await places.fill(source)
  })
}

function indexOf({ shards }: WeightsPlan, facts: HeaderFacts | undefined): Uint8Array {
  const total = [...shards.values()].flat().reduce((sum, spec) => sum + tensorBytes(spec), 0)
  const map = [...shards].flatMap(([path, tensors]) => tensors.map(({ name }) => [name, posix.basename(path)] as const))
  const weightsync = facts && { model: facts.model, step: facts.step?.toString(), metadata: facts.metadata }
  const metadata = JSON.stringify({ total_size: total, weightsync })
  return Buffer.from(`{\n  "metadata":${metadata},\n  "weight_map":${stringifyInOrder(map, '\n    ')}\n}\n`)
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

/** Returns the older forms of the weights, which a library might load in place of the new ones. */
async function prepare(folder: string, { paths, weights }: FolderPlan): Promise<string[]> {
  await mkdir(folder, { recursive: true })
  for (const name of paths) await clearWay(folder, name)
  const stale: string[] = []
  for (const { path } of weights) {
    for (const entry of await readdir(join(folder, posix.dirname(path)), { withFileTypes: true })) {
      const name = posix.join(posix.dirname(path), entry.name)
      if (!entry.isDirectory() && isFormOf(path, name) && !paths.includes(name)) stale.push(join(folder, name))
    }
  }
  return stale
}

interface FolderOptions extends HeaderFacts {
  files?: Companions
  maxShardBytes?: number
  tag?: string
  /** With it, the facts of sharded weights go into their index, so that a shard changes only with its tensors. */
  reuse?: ReuseFile
}

/** The files that make the folder loadable come last. */
async function fillFolder(
  plan: FolderPlan,
  source: TensorSource,
  { files = new Map(), reuse, ...facts }: FolderOptions,
  inFolder: (name: string) => Promise<Target>,
): Promise<void> {
  for (const [name, bytes] of files) if (name !== MANIFEST_FILE) await (await inFolder(name)).write(bytes, 0)
  const places = new Places()
  for (const { path, tensor } of plan.bytes)
    if (!(await reuse?.(path, new Uint8Array(0), [tensor.name]))) places.addBytes(await inFolder(path), tensor)
  const isInIndex = ({ file, index }: WeightsPlan): boolean => file === MAIN && !!index && !!reuse
  for (const weights of plan.weights) {
    const { file, shards, metadata } = weights
    const hasFacts = file === MAIN && !isInIndex(weights)
    for (const [path, tensors] of shards) {
      const header = headerOf(
        tensors,
        hasFacts ? { ...facts, metadata: { ...metadata, ...facts.metadata } } : { metadata },
      )
      const names = tensors.map(({ source: name }) => name)
      if (!(await reuse?.(path, header.bytes, names)))
        await places.addSafetensors(await inFolder(path), tensors, header)
    }
  }
  await places.fill(source)
  for (const weights of plan.weights)
    if (weights.index)
      await (await inFolder(weights.index)).write(indexOf(weights, isInIndex(weights) ? facts : undefined), 0)
}

const planOf = ({ layout }: TensorSource, options: FolderOptions): FolderPlan =>
  planFolder(layout, options.files?.keys() ?? [], manifestIn(options.files), options)

export function writeFolder(folder: string, source: TensorSource, options: FolderOptions): Promise<void> {
  const plan = planOf(source, options)
  return writeStaged(async (create) => {
    const stale = await about(folder, () => prepare(folder, plan), 'write')
    await fillFolder(plan, source, options, (name) => create(join(folder, name)))
    return { stale }
  })
}

/** The paths of the files that hold, byte for byte, what `writeFolder` would write with a `reuse`. */
export async function intactFiles(
  folder: string,
  source: TensorSource,
  options: FolderOptions & { signal: AbortSignal },
): Promise<{ intact: Set<string>; isWhole: boolean }> {
  const set = new FileSet()
  const unmatched = new Map<string, number>()
  const compare = async (name: string): Promise<Target> => {
    const path = join(folder, name)
    const file = await set.openAmongMany(path).catch(() => undefined)
    unmatched.set(path, file?.size ?? Infinity)
    const write: Target['write'] = async (bytes, position) => {
      options.signal.throwIfAborted()
      const there = await file?.view(position, bytes.length, position + bytes.length).catch(() => undefined)
      unmatched.set(path, there?.equals(bytes) ? (unmatched.get(path) as number) - bytes.length : Infinity)
    }
    return { path, write }
  }
  const reuse: ReuseFile = async () => false
  await fillFolder(planOf(source, options), source, { ...options, reuse }, compare).finally(() => set.close())
  const intact = new Set([...unmatched].flatMap(([path, bytes]) => (bytes === 0 ? path : [])))
  return { intact, isWhole: intact.size === unmatched.size }
}
