// Finds a folder's files that travel tensor by tensor, and which of them is the model's main one.
import { join, posix } from 'node:path'
import { quote } from '../../errors.js'
import { WEIGHTS_FILE } from '../companions.js'
import { listNames, refusal, unsupported } from '../refusals.js'
import { shardsOf } from '../sharded.js'
import * as kinds from './file-kinds.js'
import type { LeftOut } from './left-out.js'
import type { Entry } from './list.js'

export interface WeightsFile {
  /** The file or the index to read, within the folder. */
  source: string
  /** Where it is rebuilt. */
  path: string
  /** The files that hold its tensors. */
  parts: string[]
  /** Taken for the main weights only for want of any other. */
  unusual?: boolean
  /** `source` is the first file of a distributed checkpoint, which is read by its folder. */
  distributed?: boolean
}

export interface Finding {
  root: string
  left: LeftOut
  notes: string[]
  isExcluded(path: string): boolean
}

/** Folders in which the hub's models keep their exports. */
const EXPORTS = /(^|\/)(onnx|openvino|coreml|original|gguf|tflite|mlx)\//

export const isWeights = ({ name }: Entry): boolean => kinds.looksLikeWeights(name) || kinds.isUnparsedWeights(name)

/** In the order in which Transformers looks: safetensors before PyTorch, and one file before an index. */
const preference = ({ name }: Entry): number => (name.includes('.safetensors') ? 0 : 2) + (kinds.isIndex(name) ? 1 : 0)

async function weightsFile(
  { root, isExcluded }: Finding,
  entry: Pick<Entry, 'path' | 'name' | 'folder'>,
  path: string,
): Promise<WeightsFile | undefined> {
  if (!kinds.isIndex(entry.name)) return { source: entry.path, path, parts: [entry.path] }
  const parts = (await shardsOf(join(root, entry.path))).map((name) => posix.join(entry.folder, name))
  const excluded = parts.filter((part) => !part.startsWith('..') && isExcluded(part))
  if (excluded.length === 0) return { source: entry.path, path, parts }
  if (excluded.length === parts.length) return undefined
  throw refusal(`its index needs ${listNames(excluded)}; exclude all the shards, or none.`, 'bad_argument')
}

/** Safetensors, and the PyTorch files whose libraries read safetensors too. */
export async function findParsed(finding: Finding, entries: Entry[]): Promise<WeightsFile[]> {
  const found = new Map<string, WeightsFile>()
  const indexes = entries.filter(({ name }) => kinds.isIndex(name))
  const listed = await Promise.all(indexes.map(({ path }) => shardsOf(join(finding.root, path)).catch(() => [])))
  const shards = new Set(indexes.flatMap(({ folder }, at) => listed[at].map((name) => posix.join(folder, name))))
  for (const entry of entries.toSorted((a, b) => preference(a) - preference(b))) {
    const name = kinds.safetensorsName(entry.name)
    if (name === undefined || found.has(entry.folder + name) || kinds.SHARD.test(entry.name)) continue
    if (shards.has(entry.path) && !kinds.isLibraryFile(name)) continue
    const file = await weightsFile(finding, entry, entry.folder + name)
    if (file) found.set(file.path, file)
    else finding.left.add('excluded', entry.path)
  }
  return [...found.values()].sort((a, b) => (a.path < b.path ? -1 : 1))
}

/** Returns the entries that are no second copy of any of `files`. Those of `files` themselves are among them. */
export function withoutCopies<E extends Entry>({ left, notes }: Finding, entries: E[], files: WeightsFile[]): E[] {
  const originals = files.filter(({ path }) => !EXPORTS.test(path))
  const modified = new Map(entries.map((entry) => [entry.path, entry.modified]))
  const exports = new Set<string>()
  const rest = entries.filter((entry) => {
    if (entry.included || originals.length === 0) return true
    const folder = EXPORTS.exec(entry.path)
    if (folder) return !exports.add(entry.path.slice(0, folder.index + folder[0].length))
    if (!isWeights(entry) && !entry.name.endsWith('.index.json')) return true
    const twin = originals.find(({ source, parts }) => {
      if (source === entry.path || parts.includes(entry.path) || posix.dirname(source) !== posix.dirname(entry.path))
        return false
      const isTheOriginal = files.some((file) => file.source === entry.path || file.parts.includes(entry.path))
      const name = kinds.safetensorsName(posix.basename(source)) ?? posix.basename(source)
      return isTheOriginal
        ? name === WEIGHTS_FILE && /^consolidated\b/.test(entry.name)
        : kinds.isCopyOf(entry.name, name)
    })
    if (!twin) return true
    left.add('copy', entry.path)
    if (
      kinds.looksLikeWeights(entry.name) &&
      !kinds.SHARD.test(entry.name) &&
      entry.modified > (modified.get(twin.source) ?? Infinity) + 2000
    ) {
      notes.push(
        `Read ${quote(twin.source)}, as its library would, though ${quote(entry.path)} is newer. To send the newer one, pass --exclude with the older one's name.`,
      )
    }
    return false
  })
  for (const folder of exports) left.add('copy', folder)
  return rest
}

function several(names: string[]): Error {
  return refusal(
    `it holds several checkpoints (${listNames(names)}); give one of them, or --include those that make one model.`,
  )
}

/** Refuses what is only a part of a model, or several versions of one. `loose` are in no file's `parts`. */
export function checkOneWholeModel(loose: Entry[], files: WeightsFile[]): void {
  const weights = loose.filter((entry) => isWeights(entry) && !entry.included)
  const shard = weights.find(({ name }) => kinds.SHARD.test(name) && kinds.looksLikeWeights(name))
  if (shard) {
    throw refusal(`it has the shard ${quote(shard.path)} but no index; let its writer finish, or copy all of it again.`)
  }
  const split = splitAcrossRanks([...weights.map(({ path }) => path), ...files.map(({ source }) => source)])
  if (split) throw split
}

export function splitAcrossRanks(paths: string[]): Error | undefined {
  const shares = kinds.rankShares(paths)
  if (shares.length === 0) return undefined
  return unsupported(
    `it holds several checkpoints (${listNames(shares)}), each one rank's share of a model; merge them with your framework's converter.`,
  )
}

/** The file whose tensors keep their plain names. Others at the top that are checkpoints of their own are refused. */
export function chooseMain(files: WeightsFile[], loose: Entry[], included: Set<string>): WeightsFile | undefined {
  const top = files.filter(({ path }) => !path.includes('/'))
  const [best] = top.toSorted((a, b) => kinds.rankAsMain(a.path) - kinds.rankAsMain(b.path) || 0)
  if (best && kinds.isLibraryFile(best.path)) return best
  const others = loose.filter(
    ({ folder, name }) =>
      folder === '' &&
      (kinds.looksLikeWeights(name) || (kinds.isUnparsedWeights(name) && kinds.namesACheckpoint(name))),
  )
  const names = [...top.map(({ source }) => source), ...others.map(({ name }) => name)].filter(
    (name) => !included.has(name),
  )
  const stems = [...new Set(names.map(kinds.stemOf))]
  const isSeries = new Set(stems.map((stem) => stem.replace(/\d+/g, '#'))).size < stems.length
  const allPyTorch = files.length === 0 && !loose.some(({ name }) => kinds.isUnparsedWeights(name))
  if (stems.length > 1 && (isSeries || allPyTorch || stems.every(kinds.namesACheckpoint))) throw several(names)
  return top.length === 1 ? best : undefined
}

/** The one PyTorch or SPFC checkpoint at the top, under a name that no library looks for. */
export async function findUnusual(finding: Finding, entries: Entry[]): Promise<WeightsFile | undefined> {
  const top = entries.filter(({ folder, name, included }) => folder === '' && kinds.looksLikeWeights(name) && !included)
  const whole = top.filter(({ name }) => !kinds.SHARD.test(name))
  if (new Set(whole.map(({ name }) => kinds.stemOf(name))).size !== 1) return undefined
  const file = await weightsFile(finding, whole[0], WEIGHTS_FILE)
  return file && { ...file, unusual: true }
}

/** The weights that a DeepSpeed run points at. */
export async function pointedAt(finding: Finding, path: string): Promise<WeightsFile | undefined> {
  const folder = path.slice(0, path.lastIndexOf('/') + 1)
  return weightsFile(finding, { path, folder, name: posix.basename(path) }, WEIGHTS_FILE)
}
