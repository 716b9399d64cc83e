import { mkdir, readdir, rm } from 'node:fs/promises'
import { dirname, join, resolve } from 'node:path'
import { privateKeyFromProtobuf, privateKeyToProtobuf } from '@libp2p/crypto/keys'
import type { PrivateKey } from '@libp2p/interface'
import type { Clock } from '../../clock.js'
import { quote, toWeightSyncError, WeightSyncError } from '../../errors.js'
import { upgradedRules } from '../format-1/records.js'
import { keyFromSeed } from '../records/keys.js'
import type { Credential, DismissalRecord, RosterRecord } from '../records/member-records.js'
import type { Rule } from '../records/rules.js'
import { Files } from './files.js'
import { HostLock, isHostFile } from './host-lock.js'
import { isLockFile, lockBySocket } from './socket-lock.js'
import { diskVolume, guardedVolume, memoryVolume } from './volume.js'

export const FOLDER_FORMAT = 2

/** The daemon's own files, and what file systems and desktops put into an empty folder. */
const HARMLESS = /^(settings\.json|control|tmp|format\.tmp|lost\+found$|\.)/
const TEMPORARY = /^(format|key|membership|rules|members)\.tmp\d+$/

/** The file `membership`. */
export interface Membership {
  peer: string
  mesh: string
  credential: Credential | null
  /** Where members were when this node joined. */
  contacts: string[]
}

/** The file `rules`: what the owner has decided, and the writers. */
export async function readRules(files: Files): Promise<{ rosters: RosterRecord[]; rules: (Rule | DismissalRecord)[] }> {
  const all = upgradedRules((await files.readSealed<(RosterRecord | Rule | DismissalRecord)[]>('rules')) ?? [])
  return { rosters: all.filter((each) => each.type === 'roster'), rules: all.filter((each) => each.type !== 'roster') }
}

export interface DataFolder {
  files: Files
  /** Fires if another host takes the folder over. Nothing more can be written then. */
  lost?: AbortSignal
  close(): Promise<void>
}

/** Says whether it is a data folder already. */
async function checkFormat(dir: string): Promise<boolean> {
  const stored = await new Files(diskVolume(dir), true).readSealed<{ format: number }>('format')
  if (stored && stored.format !== 1 && stored.format !== FOLDER_FORMAT) {
    throw new WeightSyncError(
      'future_format',
      `The data folder ${quote(dir)} has format ${stored.format}, and this release reads format ${FOLDER_FORMAT}. ` +
        'It was left untouched. Upgrade weightsync.',
    )
  }
  return stored !== undefined
}

function folderError(dir: string, error: unknown): WeightSyncError {
  const cause = toWeightSyncError(error)
  if (cause.code !== 'io_error') return cause
  return new WeightSyncError(
    'bad_folder',
    `${quote(dir)} cannot be the data folder (${cause.message}). Choose another with --dir.`,
    { cause },
  )
}

/** Makes the folder if need be, and locks it. Without a path, the files are in memory. */
export async function openDataFolder(
  path: string | undefined,
  env: Clock & { randomBytes(length: number): Buffer },
): Promise<DataFolder> {
  if (path === undefined) return { files: new Files(memoryVolume()), close: async () => {} }
  if (path === '')
    throw new WeightSyncError('bad_argument', 'The path of the data folder is empty. Give one, or leave it out.')
  const dir = resolve(path)
  let close: DataFolder['close'] | undefined
  try {
    const made = await mkdir(dir, { recursive: true, mode: 0o700 })
    for (let at = dir; made && at !== dirname(made); at = dirname(at)) await diskVolume(dirname(at)).syncFolder('.')
    const names = await readdir(dir)
    const foreign = (await checkFormat(dir))
      ? undefined
      : names.find((name) => !HARMLESS.test(name) && !isLockFile(name) && !isHostFile(name))
    if (foreign !== undefined) {
      throw new WeightSyncError(
        'bad_folder',
        `${quote(dir)} holds ${quote(foreign)} and is not a weightsync data folder. Choose an empty or new one with --dir.`,
      )
    }
    const id = env.randomBytes(6).toString('hex')
    const unlock = await lockBySocket(dir, id)
    close = unlock
    const lock = await HostLock.take(dir, id, env)
    close = () => lock.release().finally(unlock)
    for (const name of names.filter((entry) => TEMPORARY.test(entry))) await rm(join(dir, name), { force: true })
    const files = new Files(guardedVolume(diskVolume(dir), () => lock.confirm()))
    // All files of format 1 can be read as they are. This one write only keeps earlier releases out.
    if ((await files.readSealed<{ format: number }>('format'))?.format !== FOLDER_FORMAT)
      await files.writeSealed('format', { format: FOLDER_FORMAT })
    return { files, lost: lock.lost, close }
  } catch (error) {
    await close?.()
    throw folderError(dir, error)
  }
}

/** Takes no lock and changes nothing, so a daemon may be running. */
export async function readDataFolder(path: string): Promise<Files> {
  const dir = resolve(path)
  const exists = await checkFormat(dir).catch((error: unknown) => Promise.reject(folderError(dir, error)))
  if (exists) return new Files(diskVolume(dir), true)
  throw new WeightSyncError(
    'bad_folder',
    `${quote(dir)} is not a weightsync data folder. Name the right one with --dir.`,
  )
}

export async function readKey(files: Files): Promise<PrivateKey | undefined> {
  const stored = await files.readSealed<{ key: string }>('key')
  return stored && privateKeyFromProtobuf(Buffer.from(stored.key, 'base64'))
}

export async function readOrMakeKey(files: Files, randomBytes: (length: number) => Buffer): Promise<PrivateKey> {
  const stored = await readKey(files)
  if (stored) return stored
  if (await files.readSealed('membership')) {
    throw new WeightSyncError(
      'bad_folder',
      'The data folder belongs to a member, but holds no key. Pass the `privateKey` that it was made with, or restore its `key` file.',
    )
  }
  const key = keyFromSeed(randomBytes(32))
  await files.writeSealed('key', { key: Buffer.from(privateKeyToProtobuf(key)).toString('base64') })
  return key
}
