import { posix } from 'node:path'
import { toWeightSyncError, WeightSyncError } from '../../errors.js'
import { upgraded } from '../format-1/records.js'
import { type Envelope, jsonBytesOf, sha256 } from '../records/record.js'
import type { Volume } from './volume.js'

const TEMPORARY = /\.tmp\d+$/
const BLOCK_BYTES = 4096
const COUNTED_FOLDERS = ['pieces', 'models']

/** What a file takes of a disk: whole blocks, and its entry in a folder. */
export function footprint(volume: Volume, size: number): number {
  return volume.durable ? Math.ceil(size / BLOCK_BYTES) * BLOCK_BYTES + 128 : size + 256
}

const sealedLength = (jsonBytes: number): number => 2 * (66 + jsonBytes)
export const sealedBytes = (value: unknown): number => sealedLength(Buffer.byteLength(JSON.stringify(value)))
export const sealedRecordBytes = (record: Envelope): number => sealedLength(jsonBytesOf(record))

function isSealed(line: Buffer): boolean {
  return line.at(-1) === 0x0a && line.toString('latin1', 0, 65) === `${sha256(line.subarray(65, -1))} `
}

export const isDiskFull = (error: unknown): boolean => toWeightSyncError(error).code === 'disk_full'

/** For a write that may wait until there is room. */
export function unlessDiskFull(error: unknown): void {
  if (!isDiskFull(error)) throw error
}

/** Safe ways to write a volume's files, and a running count of the space that they take. */
export class Files {
  readonly volume: Volume
  /** Files whose one damaged copy was passed over. They are mended unless the volume is only being read. */
  readonly repaired: string[] = []
  readonly readOnly: boolean
  /** Whether a write has ever failed for want of space. */
  ranOutOfSpace = false
  readonly #sizes = new Map<string, number>()
  readonly #byFolder = new Map<string, Set<string>>()
  readonly #folders = new Map<string, Promise<void>>()
  readonly #countedFolders = new Set<string>()
  #used = 0
  #temporaries = 0

  constructor(volume: Volume, readOnly = false) {
    this.volume = volume
    this.readOnly = readOnly
  }

  /** Counts what is there, and clears away what a crash left half written. */
  async scan(): Promise<void> {
    for (const folder of COUNTED_FOLDERS) {
      for (const [path, size] of await this.volume.list(folder)) {
        if (!TEMPORARY.test(path)) this.#count(path, size)
        else if (!this.readOnly) await this.volume.remove(path).catch(() => this.#count(path, size))
      }
    }
  }

  get used(): number {
    return this.#used
  }

  sizeOf(path: string): number | undefined {
    return this.#sizes.get(path)
  }

  /** The files that lie in the folder itself. */
  in(folder: string): string[] {
    return [...(this.#byFolder.get(folder) ?? [])]
  }

  under(folder: string): string[] {
    return [...this.#sizes.keys()].filter((path) => path.startsWith(`${folder}/`))
  }

  /** Atomic, and durable once the folder is synced. */
  async place(path: string, bytes: Uint8Array): Promise<void> {
    await this.#makeFolder(posix.dirname(path))
    const temporary = `${path}.tmp${this.#temporaries++}`
    try {
      await this.volume.write(temporary, bytes)
      await this.volume.rename(temporary, path)
    } catch (error) {
      this.ranOutOfSpace ||= isDiskFull(error)
      await this.volume.remove(temporary).catch(() => this.#count(temporary, bytes.length))
      throw error
    }
    this.#count(path, bytes.length)
  }

  /** Atomic and durable. */
  async replace(path: string, bytes: Uint8Array): Promise<void> {
    await this.place(path, bytes)
    await this.volume.syncFolder(posix.dirname(path))
  }

  /** Durable, for a file that exists. A failure may leave some of the bytes. */
  async append(path: string, bytes: Uint8Array): Promise<void> {
    this.#count(path, (this.#sizes.get(path) ?? 0) + bytes.length)
    await this.volume.append(path, bytes).catch((error: unknown) => {
      this.ranOutOfSpace ||= isDiskFull(error)
      throw error
    })
  }

  /** The file is unlisted at once, and listed again if it turns out to stay. */
  async remove(path: string): Promise<void> {
    const size = this.#sizes.get(path)
    this.#count(path, undefined)
    await this.volume.remove(path).catch((error: unknown) => {
      this.#count(path, this.#sizes.get(path) ?? size)
      throw error
    })
  }

  /** Durable. One that has gone with its folder needs nothing more. */
  async removeForGood(path: string): Promise<void> {
    if (!this.#sizes.has(path)) return
    await this.remove(path)
    await this.volume.syncFolder(posix.dirname(path))
  }

  /** The files with the shortest paths go last. */
  async removeFolder(folder: string): Promise<void> {
    for (const path of this.under(folder).sort((a, b) => b.length - a.length)) await this.remove(path)
    const isWithin = (path: string): boolean => `${path}/`.startsWith(`${folder}/`)
    // What was made or written there in the meantime goes with it.
    await this.volume.remove(folder).finally(() => {
      for (const path of this.#folders.keys()) if (isWithin(path)) this.#folders.delete(path)
    })
    for (const path of this.under(folder)) this.#count(path, undefined)
    for (const path of this.#byFolder.keys()) if (isWithin(path)) this.#byFolder.delete(path)
    for (const path of this.#countedFolders)
      if (isWithin(path) && this.#countedFolders.delete(path)) this.#used -= BLOCK_BYTES
  }

  /** A sealed file is one line, `SHA-256 JSON`, twice over: damage to either half loses nothing. */
  writeSealed(path: string, value: unknown): Promise<void> {
    const json = JSON.stringify(value)
    return this.replace(path, Buffer.from(`${sha256(json)} ${json}\n`.repeat(2)))
  }

  async readSealed<T>(path: string): Promise<T | undefined> {
    const stored = await this.volume.read(path)
    if (!stored) return undefined
    // The files at the top of the folder are not scanned, and count from when they are first read.
    if (!this.#sizes.has(path) && !path.includes('/')) this.#count(path, stored.length)
    const bytes = Buffer.from(stored.buffer, stored.byteOffset, stored.length)
    const middle = bytes.length >> 1
    const halves = [bytes.subarray(0, middle), bytes.subarray(middle)].filter(isSealed)
    // In a file that was cut short, the first copy no longer ends in the middle.
    const whole = halves[0] ?? [bytes.subarray(0, bytes.indexOf(0x0a) + 1)].find(isSealed)
    if (!whole) {
      throw new WeightSyncError('damaged', `The data folder's file ${path} is damaged. Restore it from a backup.`)
    }
    const value: T = upgraded(JSON.parse(whole.toString('utf8', 65)))
    if (halves.length < 2) {
      if (!this.repaired.includes(path)) this.repaired.push(path)
      if (!this.readOnly) await this.writeSealed(path, value).catch(unlessDiskFull)
    }
    return value
  }

  #makeFolder(folder: string): Promise<void> {
    if (folder === '.') return Promise.resolve()
    let made = this.#folders.get(folder)
    if (!made) {
      const parent = posix.dirname(folder)
      made = this.#makeFolder(parent)
        .then(() => this.volume.makeFolder(folder))
        .then(() => this.volume.syncFolder(parent))
      this.#folders.set(folder, made)
      made.catch(() => this.#folders.delete(folder))
    }
    return made
  }

  #count(path: string, size: number | undefined): void {
    const before = this.#sizes.get(path)
    if (before !== undefined) this.#used -= footprint(this.volume, before)
    const siblings = this.#byFolder.get(posix.dirname(path)) ?? new Set()
    this.#byFolder.set(posix.dirname(path), siblings)
    if (size === undefined) {
      siblings.delete(path)
      this.#sizes.delete(path)
      return
    }
    this.#used += footprint(this.volume, size)
    this.#sizes.set(path, size)
    siblings.add(path)
    for (let at = posix.dirname(path); this.volume.durable && !this.#countedFolders.has(at); at = posix.dirname(at)) {
      this.#countedFolders.add(at)
      this.#used += BLOCK_BYTES
    }
  }
}
