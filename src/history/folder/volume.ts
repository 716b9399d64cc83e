import { mkdir, mkdtemp, open, readdir, readFile, rename, rm, stat, statfs } from 'node:fs/promises'
import { join } from 'node:path'
import { WeightSyncError } from '../../errors.js'
import { own, share } from '../../weights/memory/buffers.js'

/** A file without a name. It is never synced, and goes when it is closed or its process ends. */
export interface ScratchFile {
  /** Fills `target`. */
  read(target: Uint8Array, position: number): Promise<void>
  write(bytes: Uint8Array, position: number): Promise<void>
  /** Once what is under way has ended. */
  close(): Promise<void>
}

/**
 * The store's whole view of a file system. Paths are relative, with `/`. Written bytes are durable, and names once
 * their folder is synced.
 */
export interface Volume {
  /** Whether anything outlives the process. */
  readonly durable: boolean
  read(path: string): Promise<Uint8Array | undefined>
  /** The volume may keep a `share` of `bytes`, so the caller leaves them unchanged. */
  write(path: string, bytes: Uint8Array): Promise<void>
  append(path: string, bytes: Uint8Array): Promise<void>
  rename(from: string, to: string): Promise<void>
  /** A file, or a folder with all in it. */
  remove(path: string): Promise<void>
  makeFolder(path: string): Promise<void>
  /** Makes durable which names the folder holds. */
  syncFolder(path: string): Promise<void>
  /** Every file below a folder, by its path in the volume, with its size. */
  list(folder: string): Promise<Map<string, number>>
  freeBytes(): Promise<number>
  /** Absent from a volume that is in memory itself. */
  scratch?(): Promise<ScratchFile>
}

export function ifMissing<T>(fallback: T): (error: NodeJS.ErrnoException) => T {
  return (error) => {
    if (error.code === 'ENOENT') return fallback
    throw error
  }
}

export async function openScratch(folder: string): Promise<ScratchFile> {
  const own = await mkdtemp(join(folder, 'tmp-weights-'))
  const file = await open(join(own, 'file'), 'wx+', 0o600).finally(() =>
    // A network file system keeps the folder while the file is open.
    rm(own, { recursive: true }).catch(() => {}),
  )
  return {
    async read(target, position) {
      for (let done = 0; done < target.length; ) {
        const { bytesRead } = await file.read(target, done, target.length - done, position + done)
        if (bytesRead === 0) throw new WeightSyncError('io_error', 'A temporary file was cut short.')
        done += bytesRead
      }
    },
    async write(bytes, position) {
      for (let done = 0; done < bytes.length; )
        done += (await file.write(bytes, done, bytes.length - done, position + done)).bytesWritten
    },
    close: () => file.close().finally(() => rm(own, { recursive: true, force: true })),
  }
}

export function diskVolume(root: string): Volume {
  const at = (path: string): string => join(root, path)
  const writeAndSync = async (path: string, flags: string, bytes: Uint8Array = new Uint8Array()): Promise<void> => {
    const file = await open(at(path), flags, 0o600)
    try {
      for (let done = 0; done < bytes.length; ) done += (await file.write(bytes, done)).bytesWritten
      await file.sync()
    } finally {
      await file.close()
    }
  }
  const list = async (folder: string, found = new Map<string, number>()): Promise<Map<string, number>> => {
    const entries = await readdir(at(folder), { withFileTypes: true }).catch(ifMissing([]))
    await Promise.all(
      entries.map(async (entry) => {
        const path = `${folder}/${entry.name}`
        if (entry.isDirectory()) return list(path, found)
        const facts = await stat(at(path)).catch(ifMissing(undefined))
        return facts && found.set(path, facts.size)
      }),
    )
    return found
  }
  return {
    durable: true,
    read: (path) => readFile(at(path)).then(own, ifMissing(undefined)),
    write: (path, bytes) => writeAndSync(path, 'w', bytes),
    append: (path, bytes) => writeAndSync(path, 'a', bytes),
    rename: (from, to) => rename(at(from), at(to)),
    remove: (path) => rm(at(path), { force: true, recursive: true }),
    makeFolder: async (path) => void (await mkdir(at(path), { recursive: true, mode: 0o700 })),
    // Windows cannot open a folder to sync it.
    syncFolder: async (path) => (process.platform === 'win32' ? undefined : writeAndSync(path, 'r')),
    list: (folder) => list(folder),
    freeBytes: async () => {
      const { bavail, bsize, blocks } = await statfs(root)
      // Some network file systems report no size at all.
      return blocks === 0 ? Infinity : bavail * bsize
    },
    scratch: () => openScratch(root),
  }
}

/** Awaits `guard` before each change to a name or to a file that others may read. */
export function guardedVolume(volume: Volume, guard: () => Promise<void>): Volume {
  return {
    ...volume,
    append: (path, bytes) => guard().then(() => volume.append(path, bytes)),
    rename: (from, to) => guard().then(() => volume.rename(from, to)),
    remove: (path) => guard().then(() => volume.remove(path)),
  }
}

export function memoryVolume(): Volume {
  const files = new Map<string, Uint8Array[]>()
  const nothing = async (): Promise<void> => {}
  return {
    durable: false,
    read: async (path) => {
      const parts = files.get(path)
      return parts && (parts.length === 1 ? share(parts[0]) : Buffer.concat(parts))
    },
    write: async (path, bytes) => void files.set(path, [share(bytes)]),
    append: async (path, bytes) => void files.set(path, [...(files.get(path) ?? []), share(bytes)]),
    rename: async (from, to) => {
      const parts = files.get(from)
      if (!parts) throw Object.assign(new Error(`ENOENT: no file ${from}`), { code: 'ENOENT', syscall: 'rename' })
      files.delete(from)
      files.set(to, parts)
    },
    remove: async (path) => void files.delete(path),
    makeFolder: nothing,
    syncFolder: nothing,
    list: async (folder) =>
      new Map(
        [...files]
          .filter(([path]) => path.startsWith(`${folder}/`))
          .map(([path, parts]) => [path, parts.reduce((sum, part) => sum + part.length, 0)]),
      ),
    freeBytes: async () => Infinity,
  }
}
