// One checkpoint under a watched path, by names and file stamps alone.
import { readdir, stat } from 'node:fs/promises'
import { join } from 'node:path'
import { withoutLeftovers } from '../../checkpoints/distributed/native.js'
import { isFolder } from '../../checkpoints/folder.js'
import { stampOf } from '../../checkpoints/input-file.js'
import { shardsOf } from '../../checkpoints/sharded.js'
import { isLibraryFile } from '../../checkpoints/tree/file-kinds.js'
import type { Patterns } from '../../checkpoints/tree/list.js'
import { surveyFolder } from '../../checkpoints/tree/survey.js'

export interface Found {
  /** What to publish: a file or a folder. */
  path: string
  /** Its main file of weights, their index, or else its folder. This is its identity. */
  weights: string
  numbered: boolean
  /** The step that its name gives. */
  step?: bigint
  /** For each file with weights, text that changes whenever the file does. */
  stamps: Map<string, string>
  /** Those files, by the set of shards that each is in. By default they are one set. */
  sets?: string[][]
  /** As a stamp, for the small files that travel with it, and for all that is in its folder. */
  companions: string
  surroundings: string
  modified: number
  /** Of its weights. */
  bytes: number
  /** For the files in it. */
  patterns: Patterns
  /** A library would take this folder for a model. */
  isModel: boolean
}

async function inFolder(
  path: string,
  patterns: Patterns,
): Promise<Pick<Found, 'weights' | 'isModel'> & { sets: string[][]; small: string[]; top: string[] }> {
  const { folder, main, others, bytes, companions } = await surveyFolder(path, patterns)
  const sets = [...[main ?? [], others].flat().map(({ parts }) => parts), ...bytes.map((name) => [name])]
  const paths = sets.map((names) => names.map((name) => join(folder, name)))
  if (main?.distributed) paths[0] = await withoutLeftovers(paths[0])
  const top = await readdir(path)
  return {
    weights: main ? join(folder, main.source) : path,
    isModel: main
      ? !main.unusual && isLibraryFile(main.path)
      : companions.some((name) => /^(model_index|modules)\.json$/.test(name)),
    sets: paths,
    small: companions.map((name) => join(folder, name)),
    top: top.sort().map((name) => join(path, name)),
  }
}

async function inFile(path: string): ReturnType<typeof inFolder> {
  const shards = /\.json$/i.test(path) ? (await shardsOf(path)).map((name) => join(path, '..', name)) : [path]
  return { weights: path, isModel: false, sets: [shards], small: [], top: [] }
}

/** Throws while the path holds no whole model, as when its writer has only begun. */
export async function examine(path: string, patterns: Patterns): Promise<Found> {
  const folder = await isFolder(path)
  const { small, top, ...found } = await (folder ? inFolder(path, patterns) : inFile(path))
  const files = found.sets.flat()
  const stamps = new Map(await Promise.all(files.map(async (file) => [file, await stampOf(file)] as const)))
  const companions = (await Promise.all(small.map(stampOf))).join()
  const surroundings = companions + (await Promise.all(top.map(stampOf))).join()
  const modified = (await stat(found.weights === path ? files[0] : found.weights)).mtimeMs
  const bytes = (await Promise.all(files.map((file) => stat(file).catch(() => {})))).reduce(
    (sum, file) => sum + (file?.size ?? 0),
    0,
  )
  return { ...found, bytes, path, numbered: false, stamps, companions, surroundings, modified, patterns }
}
