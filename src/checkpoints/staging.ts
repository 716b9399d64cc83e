import { randomBytes } from 'node:crypto'
import { chmod, type FileHandle, open, rename, rm, stat } from 'node:fs/promises'
import { dirname, join } from 'node:path'
import { about } from './refusals.js'

/** The disk starts on so many bytes while more are written. Left alone, it would start only at the last `fsync`. */
const FLUSH_BYTES = 32 * 2 ** 20

/** A file that is being written under a temporary name. */
export class StagedFile {
  #unflushed = 0
  /** One that has failed stays, since the system tells of a lost write only once. */
  #flushing: Promise<void> | undefined

  constructor(
    readonly path: string,
    readonly temporary: string,
    readonly handle: FileHandle,
  ) {}

  write(bytes: Uint8Array, position: number): Promise<void> {
    const work = async (): Promise<void> => {
      for (let done = 0; done < bytes.length; ) {
        done += (await this.handle.write(bytes, done, bytes.length - done, position + done)).bytesWritten
      }
      this.#unflushed += bytes.length
      if (this.#unflushed >= FLUSH_BYTES && !this.#flushing) this.#flush()
    }
    return about(this.path, work, 'write')
  }

  async finish(): Promise<void> {
    await this.#flushing
    await this.handle.sync()
    await this.handle.close()
  }

  #flush(): void {
    this.#unflushed = 0
    this.#flushing = this.handle.datasync().then(() => {
      this.#flushing = undefined
    })
    this.#flushing.catch(() => {})
  }
}

async function syncFolder(path: string): Promise<void> {
  // Windows cannot open a folder, and some network file systems cannot sync one.
  if (process.platform === 'win32') return
  const handle = await open(path, 'r')
  try {
    await handle.sync()
  } catch (error) {
    if (!['EINVAL', 'ENOTSUP'].includes((error as NodeJS.ErrnoException).code ?? '')) throw error
  } finally {
    await handle.close()
  }
}

export type CreateFile = (path: string) => Promise<StagedFile>

/**
 * Runs `fill`, and only once all the files that it made are whole and synced, renames them into place, in the order
 * of their making. Then it removes `stale`. If `fill` fails, what was there before is untouched.
 */
export async function writeStaged(
  fill: (create: CreateFile) => Promise<{ stale: string[] } | undefined>,
): Promise<void> {
  const files: StagedFile[] = []
  const create: CreateFile = async (path) => {
    const temporary = join(dirname(path), `.weightsync-${randomBytes(6).toString('hex')}.tmp`)
    const file = new StagedFile(path, temporary, await about(path, () => open(temporary, 'wx'), 'write'))
    files.push(file)
    // Replacing a private file must not open it to others.
    const old = await stat(path).catch(() => undefined)
    if (old?.isFile()) await chmod(temporary, old.mode & 0o777).catch(() => {})
    return file
  }
  try {
    const { stale = [] } = (await fill(create)) ?? {}
    for (const file of files) await about(file.path, () => file.finish(), 'write')
    for (const { path, temporary } of files) await about(path, () => rename(temporary, path), 'write')
    for (const path of stale) await about(path, () => rm(path, { force: true }), 'write')
    for (const folder of new Set(files.map(({ path }) => dirname(path)))) {
      await about(folder, () => syncFolder(folder), 'write')
    }
  } catch (error) {
    await Promise.allSettled(files.map(({ handle, temporary }) => handle.close().finally(() => rm(temporary))))
    throw error
  }
}
