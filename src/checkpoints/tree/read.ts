// Reads all the files of a folder as one model.
import { basename, dirname, join, posix } from 'node:path'
import { WeightSyncError } from '../../errors.js'
import { fileOf, isByteFile, MAIN, qualify } from '../../weights/tensors/file-names.js'
import { type TensorSpec, tensorBytes } from '../../weights/tensors/layout.js'
import { type Contents, parseStep, type StoredTensor } from '../checkpoint.js'
import { MAX_COMPANION_BYTES, WEIGHTS_FILE } from '../companions.js'
import { type ContentOptions, readContents } from '../contents.js'
import { type FileSet, readSmallFile } from '../input-file.js'
import { decodeText, isRecord, parsePythonJson } from '../json-text.js'
import { checkNoStandIn, RECOGNISE_BYTES } from '../recognise.js'
import { about, isForeign } from '../refusals.js'
import type { Source } from '../whole/check.js'
import { byteFileTensor } from './byte-file.js'
import { isLibraryFile, isUnparsedWeights, looksLikeWeights, safetensorsName } from './file-kinds.js'
import type { WeightsFile } from './find-weights.js'
import type { LeftOut } from './left-out.js'
import type { Patterns } from './list.js'
import type { FileFacts, Manifest } from './manifest.js'
import { byName, DEFAULT_SHARD_BYTES } from './plan.js'
import { type Survey, surveyFolder } from './survey.js'

export interface TreeOptions extends ContentOptions, Patterns {
  /** The tensors of the model that this is to be a version of. */
  head?: readonly TensorSpec[]
}

export interface Tree extends Contents {
  files: Map<string, Uint8Array>
  manifest: Manifest
  leftOut: LeftOut['all']
  /** Where its companions and its weights were read. */
  folder: string
  sources: Source[]
}

const from = (path: string, tensor: StoredTensor): StoredTensor => ({
  ...tensor,
  read: (offset, length) => about(path, () => tensor.read(offset, length)),
})

/** `file` names its tensor. */
function readByteFile(set: FileSet, path: string, file: string, { head }: TreeOptions): Promise<StoredTensor> {
  return about(path, async () => {
    const input = await set.open(path)
    const start = await input.copy(0, Math.min(input.size, RECOGNISE_BYTES))
    if (isUnparsedWeights(path) || looksLikeWeights(basename(path))) checkNoStandIn(start)
    return byteFileTensor(file, input, head?.find(({ name }) => name === qualify(file, ''))?.shape[0])
  })
}

/** Shards keep their names if they are safetensors, and lie beside their index. */
function shardsOf({ source }: WeightsFile, { tensors }: Contents): FileFacts['shards'] {
  const names = [...new Set(tensors.map(({ shard }) => shard ?? ''))].sort()
  if (!names.every((name) => /^[^/\\]+\.safetensors$/.test(name))) return undefined
  const places = new Map(names.map((name, at) => [name, at]))
  const of = tensors.toSorted(byName).map(({ shard }) => places.get(shard as string) as number)
  // A mirror's have its version's tag.
  const plain = names.map((name) => name.replace(/-v[\da-f]{12}(?=[-.])/, ''))
  return { index: posix.basename(source), names: new Set(plain).size < names.length ? names : plain, of }
}

/** The Trainer of Transformers keeps the step and the epoch beside the weights. */
async function addTrainerState(folder: string, contents: Contents): Promise<void> {
  const bytes = await readSmallFile(join(folder, 'trainer_state.json'), MAX_COMPANION_BYTES).catch(() => undefined)
  const state = bytes && parsePythonJson(decodeText(bytes))
  if (bytes && !isRecord(state)) contents.notes.push('Took no step from "trainer_state.json", which is not valid JSON.')
  if (!isRecord(state)) return
  contents.step ??= parseStep(String(state.global_step))
  if (typeof state.epoch === 'number') contents.metadata.epoch ??= String(state.epoch)
}

/** PyTorch's consolidation writes zero for a tensor with no dimensions, whose value is still in the ranks' shards. */
async function restoreScalars(set: FileSet, folder: string, contents: Contents, options: TreeOptions): Promise<void> {
  if (contents.format !== 'safetensors' || contents.tensors.every(({ shape }) => shape.length > 0)) return
  const ranks = await readContents(set, join(folder, 'sharded'), options, true).catch(() => undefined)
  for (const saved of ranks?.tensors.filter(({ shape }) => shape.length === 0) ?? []) {
    const own = contents.tensors.find(({ name, dtype }) => name === saved.name && dtype === saved.dtype)
    if (own?.shape.length === 0 && !(await own.read(0, tensorBytes(own))).some(Boolean)) Object.assign(own, saved)
  }
}

async function readMain(set: FileSet, { folder, main }: Survey, options: TreeOptions): Promise<[Contents, FileFacts]> {
  if (!main) {
    if (options.key === undefined) return [{ format: 'bytes', metadata: {}, tensors: [], notes: [] }, {}]
    throw new WeightSyncError('bad_argument', 'It has no main PyTorch file with keys to choose from; leave out --key.')
  }
  const source = join(folder, main.distributed ? posix.dirname(main.source) : main.source)
  const contents = await readContents(set, source, options, main.distributed)
  contents.tensors = contents.tensors.map((tensor) => from(source, tensor))
  await restoreScalars(set, folder, contents, options)
  const bytes = contents.tensors.reduce((sum, tensor) => sum + tensorBytes(tensor), 0)
  const staysWhole = main.source === WEIGHTS_FILE && bytes > DEFAULT_SHARD_BYTES
  const path = main.path !== WEIGHTS_FILE || staysWhole ? main.path : undefined
  return [contents, { path, shards: shardsOf(main, contents) }]
}

async function readSurveyed(set: FileSet, survey: Survey, options: TreeOptions): Promise<Tree> {
  const { folder, left } = survey
  const [main, mainFacts] = await readMain(set, survey, options)
  const facts = new Map([[MAIN, mainFacts]])
  const groups = [main.tensors]
  const sourceOf = (file: WeightsFile, tensors: StoredTensor[]): Source => ({
    path: join(folder, file.source),
    parts: [...new Set([file.source, ...file.parts])].map((part) => join(folder, part)),
    home: file === survey.main || isLibraryFile(file.path) ? join(folder, posix.dirname(file.path)) : undefined,
    isDistributed: file.distributed,
    tensors,
  })
  const sources = survey.bytes.map((name): Source => ({ path: join(folder, name), parts: [join(folder, name)] }))
  if (survey.main) sources.push(sourceOf(survey.main, main.tensors))
  for (const file of survey.others) {
    // A file under a name of its own is loaded by code of its own, which expects the names as they are.
    const keepPrefixes = options.keepPrefixes || !isLibraryFile(file.path)
    const path = join(folder, file.source)
    const contents = await readContents(set, path, { keepPrefixes })
    const { tensors, metadata, notes } = contents
    facts.set(file.path, { shards: shardsOf(file, contents), ...(Object.keys(metadata).length > 0 && { metadata }) })
    sources.push(sourceOf(file, tensors))
    main.notes.push(...notes.map((note) => `${file.source}: ${note}`))
    groups.push(
      tensors.map((tensor) => ({
        ...from(path, tensor),
        name: qualify(file.path, tensor.name),
        tiedTo: tensor.tiedTo && qualify(file.path, tensor.tiedTo),
      })),
    )
  }
  for (const path of survey.bytes) groups.push([await readByteFile(set, join(folder, path), path, options)])
  const files = new Map<string, Uint8Array>()
  for (const name of survey.companions) {
    const bytes = await about(join(folder, name), () => readSmallFile(join(folder, name), MAX_COMPANION_BYTES))
    files.set(name, new Uint8Array(bytes.buffer, bytes.byteOffset, bytes.length))
  }
  await addTrainerState(folder, main)
  return {
    ...main,
    format: !survey.main && survey.others.length > 0 ? 'safetensors' : main.format,
    tensors: groups.flat(),
    notes: [...main.notes, ...survey.notes, ...left.notes],
    files,
    manifest: { files: Object.fromEntries(facts), whole: true },
    leftOut: left.all,
    folder,
    sources,
  }
}

export async function readTree(set: FileSet, folder: string, options: TreeOptions): Promise<Tree> {
  const hasMain = options.head?.some(({ name }) => fileOf(name) === MAIN)
  const survey = await surveyFolder(folder, { ...options, hasMain })
  try {
    return await readSurveyed(set, survey, options)
  } catch (error) {
    if (!isForeign(error) || !survey.main?.unusual) throw error
    return readSurveyed(set, await surveyFolder(folder, { ...options, unparsed: true }), options)
  }
}

/** A lone file's versions often differ in name. It keeps the head's tensor, so as to travel as a delta. */
export async function readLoneBytes(set: FileSet, path: string, name: string, options: TreeOptions): Promise<Tree> {
  const [only, ...more] = (options.head ?? []).map(({ name }) => name)
  const isSame = only !== undefined && more.length === 0 && isByteFile(only)
  const file = isSame && posix.extname(fileOf(only)) === posix.extname(name) ? fileOf(only) : name
  const tensors = [await readByteFile(set, path, file, options)]
  const manifest = { files: isSame ? { [file]: { path: name } } : {} }
  return { ...loneTree({ format: 'bytes', metadata: {}, tensors, notes: [] }, path), manifest }
}

export function loneTree(contents: Contents, path: string): Tree {
  const [folder, name] = [dirname(path), basename(path)]
  const tensors = contents.format === 'bytes' ? undefined : contents.tensors
  const shards = new Set(tensors?.flatMap(({ shard }) => shard ?? []))
  const home = isLibraryFile(safetensorsName(name) ?? '') || /^consolidated\b/.test(name) ? folder : undefined
  const sources = [{ path, parts: [path, ...[...shards].map((shard) => join(folder, shard))], tensors, home }]
  return { ...contents, files: new Map(), manifest: { files: {} }, leftOut: [], folder, sources }
}
