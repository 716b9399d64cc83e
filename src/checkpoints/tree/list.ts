// The files of a model's folder, and what their names and the user's patterns say against taking each.
import { readdir, readlink, realpath, stat } from 'node:fs/promises'
import { basename, dirname, join, resolve, sep } from 'node:path'
import ignore from 'ignore'
import { WeightSyncError } from '../../errors.js'
import { refusal } from '../refusals.js'
import { isDataFolder, looksLikeWeights, type Reason, reasonAgainstFile, reasonAgainstFolder } from './file-kinds.js'

const MAX_DEPTH = 6
const MAX_FOLDERS = 256

/** As lines of a .gitignore. */
export interface Patterns {
  /** Files to take that would be left out. */
  include?: readonly string[]
  /** Files to leave out, whatever else is said of them. */
  exclude?: readonly string[]
}

export interface Entry {
  /** A relative POSIX path. */
  path: string
  name: string
  /** With its last slash, or empty at the top. */
  folder: string
  size: number
  modified: number
  included: boolean
}

export type Unlisted = Reason | 'excluded' | 'link' | 'deep'

type Leave = (reason: Unlisted, path: string) => void

export function matcher(patterns: readonly string[] = []): (path: string) => boolean {
  if (!Array.isArray(patterns) || patterns.some((pattern) => typeof pattern !== 'string')) {
    throw new WeightSyncError('bad_argument', '`include` and `exclude` must be arrays of patterns.')
  }
  const rules = ignore({ ignorecase: false, allowRelativePaths: true })
  rules.add(patterns.map((pattern) => pattern.replace(/^\.\//, '/')))
  return (path) => rules.ignores(path)
}

/** A secret is never taken by a wildcard, by its folder, or by the name of a file at another depth. */
export function namesExactly(patterns: readonly string[] = []): (path: string) => boolean {
  return (path) => patterns.some((pattern) => pattern.replace(/^\.?\//, '') === path)
}

/** A downloaded folder could link to any private file, which would then be sent to peers. A hub cache links to blobs. */
async function mayFollow(root: string, link: string): Promise<boolean> {
  const target = await realpath(link)
  if (target.startsWith(root + sep)) return true
  const snapshots = link.lastIndexOf(`${sep}snapshots${sep}`)
  const blob = resolve(dirname(link), await readlink(link))
  return snapshots > 0 && snapshots < root.length && dirname(blob) === join(link.slice(0, snapshots), 'blobs')
}

/** A link that nothing vouches for. Its file may be read as weights, which proves it to be some, but not as bytes. */
export type Listed = Entry & { stray: boolean }

/** `leave` hears of all that is not listed. A folder from which nothing is taken is named once. */
export async function listFolder(folder: string, patterns: Patterns, leave: Leave): Promise<Listed[]> {
  const [isIncluded, isExcluded] = [matcher(patterns.include), matcher(patterns.exclude)]
  const isNamed = namesExactly(patterns.include)
  const root = await realpath(folder)
  const isNodes = async (path: string): Promise<boolean> => isDataFolder(await readdir(path).catch(() => []))
  if (await isNodes(root)) {
    throw refusal("it is a node's data folder, which holds its key; give a model's own folder, or `export` one first.")
  }
  const listed: Listed[] = []
  let folders = 0

  async function visit(prefix: string, depth: number, against: Reason | undefined, leave: Leave): Promise<void> {
    const entries = await readdir(join(root, prefix), { withFileTypes: true })
    for (const entry of entries.sort((a, b) => (a.name < b.name ? -1 : 1))) {
      const stats = await stat(join(root, prefix, entry.name)).catch(() => undefined)
      const path = prefix + entry.name + (stats?.isDirectory() ? '/' : '')
      let own = (stats?.isDirectory() ? reasonAgainstFolder : reasonAgainstFile)(entry.name)
      if (own !== 'hidden' && stats?.isDirectory() && (await isNodes(join(root, path)))) own = 'node'
      const isPrivate = own === 'secret' || own === 'node' || against === 'node'
      const included = own !== 'hidden' && (isPrivate ? !!stats?.isFile() && isNamed(path) : isIncluded(path))
      const reason = included ? undefined : own === 'node' ? own : (against ?? own)
      const stray =
        !!stats && entry.isSymbolicLink() && !included && !(await mayFollow(root, join(root, prefix, entry.name)))
      const say = (why: Unlisted): void => leave(why, path)
      if (isExcluded(path)) say('excluded')
      else if (own === 'hidden') say(own)
      else if (!stats || (stray && !looksLikeWeights(basename(path))) || !(stats.isFile() || stats.isDirectory()))
        say('link')
      else if (stats.isFile()) {
        const { size, mtimeMs: modified } = stats
        if (reason) say(reason)
        else listed.push({ path, name: entry.name, folder: prefix, size, modified, included, stray })
      } else if (reason && !patterns.include?.length) say(reason)
      else if (depth === MAX_DEPTH || (!reason && ++folders > MAX_FOLDERS)) say('deep')
      else {
        const [before, inside] = [listed.length, [] as Parameters<Leave>[]]
        await visit(path, depth + 1, reason, (...left) => inside.push(left))
        if (reason && listed.length === before) say(reason)
        else for (const left of inside) leave(...left)
      }
    }
  }
  await visit('', 0, undefined, leave)
  return listed
}
