import { once } from 'node:events'
import { mkdtemp, readdir, realpath, rm, symlink } from 'node:fs/promises'
import { connect, createServer } from 'node:net'
import { join } from 'node:path'
import { quote, WeightSyncError } from '../../errors.js'
import { sha256 } from '../records/record.js'

const PREFIX = 'lock-'
/** A socket's path holds about 104 bytes on macOS, and 108 on Linux. */
const MAX_SOCKET_PATH = 100

export const isLockFile = (name: string): boolean => name.startsWith(PREFIX)

async function listen(path: string): Promise<() => Promise<void>> {
  const server = createServer((socket) => socket.destroy()).unref()
  await once(server.listen(path), 'listening')
  return () => new Promise((resolve) => server.close(() => resolve()))
}

function answers(path: string): Promise<boolean> {
  return new Promise((resolve) => {
    const socket = connect(path, () => {
      socket.destroy()
      resolve(true)
    })
    socket.on('error', ({ code }: NodeJS.ErrnoException) =>
      resolve(!['ECONNREFUSED', 'ENOENT', 'ENOTSOCK'].includes(code ?? '')),
    )
  })
}

/** Whether a node on this machine has the folder. It says no where it cannot tell. */
export async function isLocked(dir: string): Promise<boolean> {
  const paths = (await readdir(dir).catch(() => [])).filter(isLockFile).map((name) => join(dir, name))
  const reachable = paths.filter((path) => Buffer.byteLength(path) <= MAX_SOCKET_PATH)
  return (await Promise.all(reachable.map(answers))).includes(true)
}

/**
 * Each contender listens on a socket of its own in the folder, then looks for another's that answers. The kernel
 * silences a dead process's socket, so nothing is ever stale, in containers that share the folder too. `id` is unique.
 */
export async function lockBySocket(dir: string, id: string): Promise<() => Promise<void>> {
  const inUse = new WeightSyncError(
    'folder_in_use',
    `Another node is using the data folder ${quote(dir)}. Stop it, or give this one a folder of its own with --dir.`,
  )
  const folder = await realpath(dir)
  if (process.platform === 'win32') {
    return listen(`\\\\.\\pipe\\weightsync-lock-${sha256(folder.toLowerCase())}`).catch(() => Promise.reject(inUse))
  }
  const own = `${PREFIX}${id}`
  const detour = Buffer.byteLength(join(folder, own)) > MAX_SOCKET_PATH ? await mkdtemp('/tmp/weightsync-') : undefined
  try {
    const reachable = detour ? join(detour, 'd') : folder
    if (detour) await symlink(folder, reachable)
    const close = await listen(join(reachable, own))
    const unlock = (): Promise<void> => close().then(() => rm(join(folder, own), { force: true }))
    for (const name of (await readdir(folder)).filter((entry) => isLockFile(entry) && entry !== own)) {
      if (await answers(join(reachable, name))) {
        await unlock()
        throw inUse
      }
      await rm(join(folder, name), { force: true })
    }
    return unlock
  } finally {
    if (detour) await rm(detour, { recursive: true, force: true })
  }
}
