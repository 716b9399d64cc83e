import { constants } from 'node:fs'
import { mkdir, open, readdir, rename, rm, stat, writeFile } from 'node:fs/promises'
import { dirname, join, relative, sep } from 'node:path'
import { buffer } from 'node:stream/consumers'
import { printable, quote, toWeightSyncError, WeightSyncError } from '../../../errors.js'
import { diskVolume, ifMissing } from '../../../history/folder/volume.js'
import { JobQueue } from '../../../job-queue.js'
import { systemEnv } from '../../runtime/system-env.js'
import type { Bucket, StoredObject } from '../bucket.js'

const PAGE = 1000
/** Node has four threads for files, and a share that hangs must leave some to the node's own store. */
const AT_ONCE = 2
/** Less the umask. Other users of the machine are kept out. */
const MODE = { folder: 0o770, file: 0o660 }

export function folderBucket(root: string): Bucket {
  const queue = new JobQueue(AT_ONCE)
  const inTurn = <T>(signal: AbortSignal, work: () => Promise<T>): Promise<T> =>
    queue.run(work, signal).catch((cause: NodeJS.ErrnoException) => {
      if (cause.syscall === undefined) throw cause
      const isDenied = ['EACCES', 'EPERM', 'EROFS'].includes(cause.code ?? '')
      const { code } = toWeightSyncError(cause)
      const remedy = isDenied
        ? "Give this node's user access to it."
        : code === 'disk_full'
          ? 'Free some space there.'
          : 'Check that it is a folder, and mounted.'
      const message = `The archive ${quote(root)} cannot be used (${printable(cause.message)}). ${remedy}`
      throw new WeightSyncError(isDenied ? 'forbidden' : code, message, { cause })
    })

  const get = async (key: string, most: number): Promise<Uint8Array> => {
    // A named pipe would else hold the thread for ever.
    const file = await open(join(root, key), constants.O_RDONLY | constants.O_NONBLOCK)
    return buffer(file.createReadStream({ end: most, highWaterMark: Math.min(most + 1, 2 ** 21) }))
  }

  const put = async (key: string, bytes: Uint8Array): Promise<void> => {
    const path = join(root, key)
    const partial = `${path}.${systemEnv.randomBytes(6).toString('hex')}`
    await mkdir(dirname(path), { recursive: true, mode: MODE.folder })
    try {
      await writeFile(partial, bytes, { flag: 'wx', mode: MODE.file, flush: true })
      await rename(partial, path)
    } catch (error) {
      await rm(partial, { force: true })
      throw error
    }
    await diskVolume(root).syncFolder(dirname(key))
  }

  const list = async (folder: string, after = ''): ReturnType<Bucket['list']> => {
    const entries = await readdir(join(root, folder), { recursive: true, withFileTypes: true }).catch(ifMissing([]))
    const keys = entries
      .flatMap((entry) =>
        entry.isFile() ? relative(root, join(entry.parentPath, entry.name)).replaceAll(sep, '/') : [],
      )
      .filter((key) => key > after)
      .sort()
    const page: StoredObject[] = []
    for (const key of keys.slice(0, PAGE)) {
      const facts = await stat(join(root, key)).catch(ifMissing(undefined))
      if (facts) page.push({ key, size: facts.size, modified: facts.mtimeMs })
    }
    return { page, next: keys.length > PAGE ? keys[PAGE - 1] : undefined }
  }

  return {
    location: root,
    get: (key, most, signal) => inTurn(signal, () => get(key, most).catch(ifMissing(undefined))),
    put: (key, bytes, signal) => inTurn(signal, () => put(key, bytes)),
    list: (folder, next, signal) => inTurn(signal, () => list(folder, next)),
    folders: (signal) => inTurn(signal, () => readdir(root).catch(ifMissing([]))),
    remove: (key, signal) => inTurn(signal, () => rm(join(root, key), { force: true })),
    close: () => {},
  }
}
