// DIR/MODEL is a link to a complete folder under DIR/.versions/MODEL. Replacing the link is the switch.
import { randomBytes } from 'node:crypto'
import { lstat, mkdir, readdir, readlink, rename, rm, rmdir, stat, symlink } from 'node:fs/promises'
import { basename, join } from 'node:path'
import { writeCheckpoint } from '../checkpoints/write.js'
import { quote, WeightSyncError } from '../errors.js'
import { escapeName } from '../history/folder/paths.js'
import type { OpenVersion } from '../node/daemon-api.js'
import { scanOf } from '../weights/source.js'
import { factsOf } from './control/weights-body.js'
import type { MirrorLinks } from './mirror-links.js'
import { shortId } from './node-log.js'

const VERSIONS = '.versions'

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

/**
 * Makes the model's folder in the mirror hold the leased version, and returns its path. The folder that it replaces
 * stays until the next switch begins, for whoever is still loading from it.
 */
export async function mirrorVersion(
  mirror: string,
  lease: OpenVersion,
  links: MirrorLinks,
  signal: AbortSignal,
): Promise<string> {
  const { version } = lease
  const name = escapeName(version.model)
  const link = join(mirror, name)
  const store = join(mirror, VERSIONS, name)
  const usual = `${version.seq}-${shortId(version.id)}`
  const unique = randomBytes(4).toString('hex')
  await mkdir(store, { recursive: true })
  const current = await linked(link)
  if (current?.startsWith(usual) && (await stat(link).catch(() => undefined))) return link

  for (const entry of await readdir(store)) if (entry !== current) await tryToRemove(join(store, entry))
  const folder = (await readdir(store)).includes(usual) ? `${usual}-${unique}` : usual
  const staging = join(store, `writing-${unique}`)
  try {
    const { reuse, keep } = links.begin(lease.source, staging)
    const options = { ...factsOf(version), files: await lease.files(), reuse, signal }
    await writeCheckpoint(staging, scanOf(lease.source), options)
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
  return link
}
