// What the times of files say of the saves that they come from.
import { existsSync } from 'node:fs'
import { lstat } from 'node:fs/promises'
import { basename, dirname, join } from 'node:path'
import { isMetadataFile } from '../distributed/file-names.js'
import { listNames, refusal } from '../refusals.js'
import { isIndex, SHARD } from '../tree/file-kinds.js'

/** Whether this time is more than copying these bytes would explain. */
export const outlastsCopy = (ms: number, bytes: number): boolean => ms > 5000 + bytes / 20_000

const isMark = (path: string): boolean => isMetadataFile(basename(path)) || isIndex(basename(path))

/**
 * A save over an older one that breaks off leaves two bunches of times, with the index or metadata, which is written
 * last, among the old. A download's times are spread out. `paths` are the parts and that mark.
 */
export async function checkOneSave(paths: string[], areInTurn: boolean): Promise<void> {
  const files = await Promise.all(paths.map(async (path) => Object.assign(await lstat(path), { path })))
  // Git and the hub's client fetch only the files that have changed, and check them.
  const isFetched = ['.git', '.cache/huggingface'].some((name) => existsSync(join(dirname(paths[0]), name)))
  if (files.length < 3 || isFetched || files.some((file) => file.isSymbolicLink())) return
  const times = files.sort((a, b) => a.mtimeMs - b.mtimeMs).map(({ mtimeMs }) => mtimeMs)
  const gaps = times.slice(1).map((time, at) => time - times[at])
  const split = gaps.reduce((best, gap, at) => (gap > gaps[best] ? at : best), 0)
  const [gap, older, newer] = [gaps[split], files.slice(0, split + 1), files.slice(split + 1)]
  const [oldParts, newParts] = [older, newer].map((some) =>
    some.map(({ path }) => path).filter((path) => !isMark(path)),
  )
  // A file that was made only after the older ones may have taken as long to arrive as they did.
  const took =
    newer[0].birthtimeMs >= times[split] ? older.map((file) => file.mtimeMs - (file.birthtimeMs || Infinity)) : []
  const usual = Math.max(times[times.length - 1] - times[0] - gap, ...took)
  if (oldParts.length === 0 || newParts.length < newer.length || gap < 10 * usual || !outlastsCopy(gap, newer[0].size))
    return
  // Shards that are saved in turn are new from the first on. A download that was resumed has the last ones new.
  const first = oldParts.toSorted()[0]
  if (areInTurn && !newParts.every((path) => path < first && SHARD.test(path))) return
  const names = (some: string[]): string => listNames(some.map((path) => basename(path)))
  throw refusal(
    `it mixes two saves, since ${names(newParts)} changed ${Math.round(gap / 1000)} s after ${names(older.map(({ path }) => path))}; let its writer finish, or save again into an empty folder. If they are of one save, touch them all.`,
  )
}
