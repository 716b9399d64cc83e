// DIR/MODEL is a link to a complete folder under DIR/.versions/MODEL. Replacing the link is the switch.
import { existsSync } from 'node:fs'
import { chmod, lstat, mkdir, readdir, readlink, rename, rm, rmdir, stat, symlink } from 'node:fs/promises'
import { basename, dirname, join, relative } from 'node:path'
import { stampOf } from '../../../checkpoints/input-file.js'
import { writeCheckpoint } from '../../../checkpoints/write.js'
import { intactFiles, type ReuseFile } from '../../../checkpoints/write-safetensors.js'
import { quote, WeightSyncError } from '../../../errors.js'
import { escapeName } from '../../../history/folder/paths.js'
import { scanOf } from '../../../weights/tensors/source.js'
import type { OpenVersion } from '../../daemon-api.js'
import { fileFactsOf, shortId } from '../sink.js'
import { MirrorLinks } from './links.js'
import { ReplacedFolders } from './replaced.js'

const VERSIONS = '.versions'

/** One folder keeps others out: the mirror's own, or in one that is open to all, the one that holds the versions. */
export async function makeMirror(root: string): Promise<void> {
  await mkdir(dirname(root), { recursive: true })
  await mkdir(root, { recursive: true, mode: 0o750 })
  await mkdir(join(root, VERSIONS), { recursive: true, mode: (await stat(root)).mode & 0o001 ? 0o750 : 0o755 })
}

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

async function filesIn(folder: string): Promise<string[]> {
  const entries = await readdir(folder, { recursive: true, withFileTypes: true })
  return entries.flatMap((entry) => (entry.isDirectory() ? [] : relative(folder, join(entry.parentPath, entry.name))))
}

/** One model's link and folders. Call one method at a time. */
export class ModelFolders {
  readonly link: string
  readonly replaced: ReplacedFolders
  readonly #store: string
  readonly #links = new MirrorLinks()
  /** Of the live files. */
  #stamps = new Map<string, string>()

  constructor(
    readonly root: string,
    model: string,
    inUse: () => string[],
  ) {
    this.link = join(root, escapeName(model))
    this.#store = join(root, VERSIONS, escapeName(model))
    this.replaced = new ReplacedFolders(this.#store, inUse)
  }

  /** Makes the link lead to the leased version, and returns the folder behind it. A folder that is there is mended. */
  async show(lease: OpenVersion, makeRoom: () => Promise<void>, signal: AbortSignal): Promise<string> {
    const { version, source } = lease
    const tag = shortId(version.id)
    const folder = join(this.#store, `${version.seq}-${tag}`)
    await makeMirror(this.root)
    await mkdir(this.#store, { recursive: true })
    const current = await linked(this.link)
    await this.replaced.find(current, version.modelBytes)
    await makeRoom()

    const target = existsSync(folder) ? folder : join(this.#store, 'writing')
    const { reuse, keep } = this.#links.begin(source, target)
    const files = await lease.files()
    const options = { ...fileFactsOf(version), files, tag, reuse, signal }
    const otherBytes = [...files.values()].reduce((sum, { length }) => sum + length, 2 ** 16)
    let written = 0
    const write = (reuse: ReuseFile): Promise<unknown> =>
      writeCheckpoint(target, scanOf(source), { ...options, reuse, onBytes: (done) => (written = done) })
    if (target === folder) {
      const { intact, isWhole } = await intactFiles(folder, scanOf(source), options)
      for (const name of await filesIn(folder)) if (!intact.has(join(folder, name))) await rm(join(folder, name))
      if (!isWhole) await write(async (name) => intact.has(join(folder, name)))
    } else {
      await write(reuse).catch((error) => this.replaced.find(current, 0).then(() => Promise.reject(error)))
    }
    const stamps = new Map<string, string>()
    for (const name of await filesIn(target)) {
      // Some file systems have no modes.
      await chmod(join(target, name), 0o444).catch(() => {})
      stamps.set(name, await stampOf(join(target, name)))
    }
    await rename(target, folder)
    await keep(folder)
    if (current !== basename(folder)) {
      await this.#switchTo(folder, current)
      if (current) this.replaced.add(current, otherBytes + (target === folder ? version.modelBytes : written))
    }
    this.#stamps = stamps
    await this.replaced.find(basename(folder), version.modelBytes)
    return folder
  }

  /** Fails, once, if a live file has been written to, replaced or removed. A mode does not stop root. */
  async check(): Promise<void> {
    for (const [name, stamp] of this.#stamps) {
      if (stamp === (await stampOf(join(this.link, name)))) continue
      this.#stamps = new Map()
      throw new WeightSyncError('damaged', `${quote(join(this.link, name))} was changed, and is being mended.`)
    }
  }

  /** The link goes first, so that no loader starts on a folder that is going. What is not the mirror's own stays. */
  async remove(): Promise<void> {
    this.#stamps = new Map()
    if (await linked(this.link).catch(() => undefined)) await rm(this.link)
    await rm(this.#store, { recursive: true, force: true })
  }

  async #switchTo(folder: string, current: string | undefined): Promise<void> {
    const next = join(this.#store, 'link')
    // Windows cannot rename over a junction, so the folder is missing for an instant.
    const isWindows = process.platform === 'win32'
    await symlink(isWindows ? folder : relative(this.root, folder), next, 'junction')
    if (isWindows && current) await rmdir(this.link)
    await rename(next, this.link)
  }
}
