// DIR/MODEL is a link to a complete folder under DIR/.versions/MODEL. Replacing the link is the switch.
import { randomBytes } from 'node:crypto'
import { lstat, mkdir, readdir, readlink, rename, rm, rmdir, stat, symlink } from 'node:fs/promises'
import { basename, join } from 'node:path'
import { writeCheckpoint } from '../../../checkpoints/write.js'
import { quote, WeightSyncError } from '../../../errors.js'
import { escapeName } from '../../../history/folder/paths.js'
import type { OpenVersion } from '../../../node/daemon-api.js'
import { scanOf } from '../../../weights/tensors/source.js'
import { factsOf } from '../../control/weights-body.js'
import { shortId } from '../../log/node-log.js'
import type { MirrorLinks } from './links.js'
import { beingRead } from './readers.js'

const VERSIONS = '.versions'
/** The most folders of a model that stay because a process is reading them. */
const MAX_READ = 8

/** A network file system keeps a folder in which a reader has a file open. It is tried again at the next version. */
const tryToRemove = (path: string): Promise<void> => rm(path, { recursive: true, force: true }).catch(() => {})

/** The name of the folder that the link leads to, if there is a link. */
async function linked(link: string): Promise<string | undefined> {
  const stats = await lstat(link).catch(() => undefined)
  if (!stats) return undefined
  const target = stats.isSymbolicLink() ? await readlink(link) : ''
  if (target.split(/[/\\]/).includes(VERSIONS)) return basename(target)
  await rmdir(link).catch(() => {
    throw new WeightSyncError('bad_folder', `${quote(link)} is in the way, and is not the mirror's own. Move it.`)
  })
  return undefined
}

export interface MirrorOptions {
  links: MirrorLinks
  /** How many replaced folders stay, for whoever is still loading from them. The one being replaced is the first. */
  spare: number
  /** Folders that stay as well. */
  inUse: readonly string[]
  signal: AbortSignal
}

/** Removes what nobody needs, of all but the current folder. */
async function sweep(store: string, current: string | undefined, { spare, inUse }: MirrorOptions): Promise<void> {
  const entries = (await readdir(store)).filter((entry) => entry !== current && !inUse.includes(join(store, entry)))
  const timed = async (entry: string): Promise<[string, number]> => [entry, (await lstat(join(store, entry))).mtimeMs]
  const folders = await Promise.all(entries.filter((entry) => /^\d/.test(entry)).map(timed))
  const newestFirst = folders.sort((a, b) => b[1] - a[1]).map(([entry]) => entry)
  const endOf = (entry: string): string => join(VERSIONS, basename(store), entry)
  const older = newestFirst.slice(spare - 1)
  const read = await beingRead(older.map(endOf))
  const kept = [
    ...newestFirst.slice(0, spare - 1),
    ...older.filter((entry) => read.has(endOf(entry))).slice(0, MAX_READ),
  ]
  for (const entry of entries) if (!kept.includes(entry)) await tryToRemove(join(store, entry))
}

/** The link goes first, so that no loader starts on a folder that is going. What is not the mirror's own stays. */
export async function removeFromMirror(mirror: string, model: string): Promise<void> {
  const name = escapeName(model)
  const link = join(mirror, name)
  if (await linked(link).catch(() => undefined)) await rm(link)
  await rm(join(mirror, VERSIONS, name), { recursive: true, force: true })
}

/** Makes the model's link in the mirror lead to the leased version. Returns the link, and the folder behind it. */
export async function mirrorVersion(
  mirror: string,
  lease: OpenVersion,
  options: MirrorOptions,
): Promise<{ path: string; folder: string }> {
  const { links, signal } = options
  const { version } = lease
  const name = escapeName(version.model)
  const link = join(mirror, name)
  const store = join(mirror, VERSIONS, name)
  const usual = `${version.seq}-${shortId(version.id)}`
  const unique = randomBytes(4).toString('hex')
  await mkdir(store, { recursive: true })
  const current = await linked(link)
  if (current?.startsWith(usual) && (await stat(link).catch(() => undefined)))
    return { path: link, folder: join(store, current) }

  await sweep(store, current, options)
  const folder = (await readdir(store)).includes(usual) ? `${usual}-${unique}` : usual
  const staging = join(store, `writing-${unique}`)
  try {
    const { reuse, keep } = links.begin(lease.source, staging)
    const facts = { ...factsOf(version), files: await lease.files(), reuse, signal }
    await writeCheckpoint(staging, scanOf(lease.source), facts)
    await rename(staging, join(store, folder))
    await keep(join(store, folder))
  } finally {
    await tryToRemove(staging)
  }

  const next = join(store, `link-${unique}`)
  if (process.platform === 'win32') {
    // Windows cannot rename over a junction, so the folder is missing for an instant.
    await symlink(join(store, folder), next, 'junction')
    if (current) await rmdir(link)
  } else {
    await symlink(join(VERSIONS, name, folder), next)
  }
  await rename(next, link)
  return { path: link, folder: join(store, folder) }
}
