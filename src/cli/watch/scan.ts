// Finds the checkpoints under a watched path, by names and file stamps alone.
import { readdir, readFile, stat } from 'node:fs/promises'
import { basename, dirname, join, parse } from 'node:path'
import { parseStep } from '../../checkpoints/checkpoint.js'
import { findInFolder, isFolder, looksLikeWeights, SHARD } from '../../checkpoints/folder.js'
import { decodeText, isRecord, parseJson } from '../../checkpoints/json-text.js'

const INDEX = /\.json$/i
const UNFINISHED = /^\.|^_?te?mp|[._-](te?mp|part|partial|incomplete)\b/i
const NATURAL = new Intl.Collator('en', { numeric: true })

export interface Found {
  /** What to publish: a file or a folder. */
  path: string
  /** Its file of weights, or their index. This is its identity. */
  weights: string
  numbered: boolean
  /** The step that its name gives. */
  step?: bigint
  /** For each file with tensors, text that changes whenever the file does. */
  stamps: Map<string, string>
  /** The same for all else in its folder. */
  surroundings: string
  modified: number
}

async function stampOf(path: string): Promise<string> {
  const stats = await stat(path, { bigint: true }).catch(() => undefined)
  return stats ? `${stats.ino} ${stats.size} ${stats.mtimeNs}` : 'missing'
}

async function tensorFiles(weights: string): Promise<string[]> {
  if (!INDEX.test(weights)) return [weights]
  const index = parseJson(decodeText(await readFile(weights)))
  const shards = isRecord(index) && isRecord(index.weight_map) ? new Set(Object.values(index.weight_map)) : []
  return [...shards].map((shard) => join(dirname(weights), String(shard)))
}

function stepIn(name: string): bigint | undefined {
  const [, named, alone] = /(?:step|iter|checkpoint|ckpt)s?[-_=]?(\d+)|^(\d+)$/i.exec(name) ?? []
  return parseStep(named ?? alone)
}

/** Undefined while the path holds no weights, as when its writer has only begun. */
async function examine(path: string, numbered: boolean): Promise<Found | undefined> {
  try {
    const folder = await isFolder(path)
    const weights = folder ? (await findInFolder(path)).path : path
    const files = await tensorFiles(weights)
    const stamps = new Map(await Promise.all(files.map(async (file) => [file, await stampOf(file)] as const)))
    const others = folder
      ? await Promise.all((await readdir(path)).sort().map((name) => stampOf(join(path, name))))
      : []
    const step = numbered ? stepIn(folder ? basename(path) : parse(path).name) : undefined
    const modified = (await stat(weights)).mtimeMs
    return { path, weights, numbered, step, stamps, surroundings: others.join(), modified }
  } catch {
    return undefined
  }
}

async function examineAll(root: string, names: string[], numbered: boolean): Promise<Found[]> {
  const found: Found[] = []
  for (const name of names) {
    const one = await examine(join(root, name), numbered)
    if (one) found.push(one)
  }
  return found
}

/**
 * Oldest first. A run folder's checkpoints are its folders whose names end in a number, and its files with a number
 * in their names. Files such as best.pt and last.pt count only when there are no numbered ones, which they repeat.
 */
export async function scan(root: string): Promise<Found[]> {
  const whole = await examine(root, false)
  const entries = await readdir(root).catch(() => [])
  const names = entries.filter((name) => !UNFINISHED.test(name)).sort(NATURAL.compare)
  const files = names.filter((name) => looksLikeWeights(name) && !SHARD.test(name) && !INDEX.test(name))
  const numberedFiles = files.filter((name) => /\d/.test(name) && !name.startsWith('mp_rank_'))
  const folders: string[] = []
  for (const name of names) if (/\d$/.test(name) && (await isFolder(join(root, name)))) folders.push(name)

  const inOrder = names.filter((name) => folders.includes(name) || numberedFiles.includes(name))
  const numbered = await examineAll(root, inOrder, true)
  const plain = whole ? [whole] : numbered.length > 0 ? [] : await examineAll(root, files, false)
  const others = plain
    .filter(({ weights }) => weights === root || !UNFINISHED.test(basename(weights)))
    .filter(({ weights }) => !numbered.some((found) => found.weights === weights))
    .sort((a, b) => a.modified - b.modified)
  const newest = numbered.at(-1)?.modified ?? 0
  return [
    ...others.filter(({ modified }) => modified < newest),
    ...numbered,
    ...others.filter(({ modified }) => modified >= newest),
  ]
}
