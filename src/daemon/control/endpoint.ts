// Where the control API listens, and how a client finds it.

import { randomBytes } from 'node:crypto'
import {
  chmod,
  lstat,
  mkdtemp,
  readFile,
  realpath,
  rename,
  rm,
  rmdir,
  stat,
  symlink,
  writeFile,
} from 'node:fs/promises'
import type { Server } from 'node:net'
import { tmpdir } from 'node:os'
import { dirname, join, resolve } from 'node:path'
import { quote, WeightSyncError } from '../../errors.js'
import { isLocked } from '../../history/folder/socket-lock.js'

const ENDPOINT_FILE = 'control.json'
const SOCKET_FILE = 'control.sock'
/** The shortest `sun_path` of the systems that Node runs on, less its final zero. */
const MAX_SOCKET_PATH = 103

export interface Endpoint {
  socket: string
  token?: string
}

const fits = (path: string): boolean => Buffer.byteLength(path) <= MAX_SOCKET_PATH

/** A daemon has its folder from its start, and listens only once it has joined and loaded its models. */
export async function noDaemon(dir: string, cause?: unknown): Promise<WeightSyncError> {
  const message = (await isLocked(dir))
    ? `A node has ${quote(dir)}, but takes no commands yet. If a daemon is starting there, try again once its log says that it is ready. A node inside a program takes none.`
    : `No daemon is running on ${quote(dir)}. Start one with "weightsync run", or name its folder with --dir.`
  return new WeightSyncError('no_daemon', message, { cause })
}

export async function findEndpoint(dir: string): Promise<Endpoint> {
  try {
    const folder = await realpath(dir)
    const file = join(folder, ENDPOINT_FILE)
    const { socket, token } = JSON.parse(await readFile(file, 'utf8')) as Endpoint
    if (process.platform === 'win32') return { socket, token }
    const path = resolve(folder, socket)
    // A temporary folder that a dead daemon left may since have been made again by another user.
    if ((await stat(path)).uid !== (await stat(file)).uid) throw new Error('The socket belongs to another user.')
    return { socket: path, token }
  } catch (cause) {
    if ((cause as NodeJS.ErrnoException).code !== 'EACCES') throw await noDaemon(dir, cause)
    throw new WeightSyncError(
      'forbidden',
      `${quote(dir)} belongs to another user. Run this as the daemon's user, or use the folder of its --readers.`,
    )
  }
}

function listen(server: Server, path: string): Promise<void> {
  return new Promise((done, fail) => {
    server.once('error', fail)
    // The socket is bound before `listen` returns, so it is never open to others.
    const umask = process.umask(0o077)
    try {
      server.listen(path, () => done())
    } finally {
      process.umask(umask)
    }
  })
}

/**
 * Listens, then tells clients where. Returns what cleans up, for after the server has closed. The caller holds the
 * folder's lock. The usual endpoint file stays from run to run, so that a daemon can start on a full disk.
 * One that `isShared` is open to all who can enter the folder.
 */
export async function openEndpoint(
  server: Server,
  dir: string,
  { token, isShared }: { token?: string; isShared?: boolean },
): Promise<() => Promise<void>> {
  const usual = join(await realpath(dir), SOCKET_FILE)
  const file = join(dir, ENDPOINT_FILE)
  // A server removes the name that it was bound to when it closes, whoever has that name by then.
  const bound = join(dirname(usual), `control.${randomBytes(2).toString('hex')}`)
  await rm(usual, { force: true })
  let socket = SOCKET_FILE
  let elsewhere = false
  if (process.platform === 'win32') {
    socket = `\\\\.\\pipe\\weightsync-${randomBytes(16).toString('hex')}`
    await listen(server, socket)
  } else {
    elsewhere = !fits(usual)
    if (elsewhere && isShared)
      throw new WeightSyncError(
        'bad_folder',
        `--readers: ${quote(dir)} is too long a path for a socket. Name a shorter one.`,
      )
    if (elsewhere) {
      const parent = fits(join(tmpdir(), 'weightsync-XXXXXX', SOCKET_FILE)) ? tmpdir() : '/tmp'
      socket = resolve(await mkdtemp(join(parent, 'weightsync-')), SOCKET_FILE)
      await symlink(socket, usual)
    }
    await rm(bound, { force: true })
    await listen(server, elsewhere ? socket : bound)
    if (!elsewhere) await rename(bound, usual)
    await chmod(usual, isShared ? 0o666 : 0o600)
  }
  const content = `${JSON.stringify({ socket, token })}\n`
  if (content !== (await readFile(file, 'utf8').catch(() => undefined))) {
    const temporary = join(dir, `tmp-${ENDPOINT_FILE}`)
    await writeFile(temporary, content, { mode: 0o600 })
    if (isShared) await chmod(temporary, 0o644)
    await rename(temporary, file)
  }
  const inodeOf = async (): Promise<number | undefined> => (await lstat(usual).catch(() => undefined))?.ino
  const ours = await inodeOf()
  return async () => {
    // A host that has taken the folder over has put its own there.
    if ((await inodeOf()) === ours) {
      await rm(usual, { force: true })
      if (socket !== SOCKET_FILE) await rm(file, { force: true })
    }
    if (elsewhere) await rmdir(dirname(socket)).catch(() => {})
  }
}
