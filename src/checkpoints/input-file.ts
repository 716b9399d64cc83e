import type { BigIntStats } from 'node:fs'
import { constants, type FileHandle, open, stat } from 'node:fs/promises'
import { cutShort, damaged, refusal } from './refusals.js'

export const READ_AHEAD_BYTES = 4 * 1024 * 1024
/** For one zip entry, and for all that are held at a time. */
export const MAX_INFLATED_BYTES = 256 * 1024 * 1024
/** One system call reads less than 2 GiB. */
const MAX_CALL_BYTES = 2 ** 30
/** Of the files that a checkpoint may have thousands of. */
const MAX_OPEN_AMONG_MANY = 32
/** A part of a file that is this small is read at once. */
const SMALL_PART_BYTES = 128 * 1024

/** A file, or a part of one that is laid out as a file of its own. */
export type FileBytes = Pick<InputFile, 'size' | 'set' | 'require' | 'copy' | 'view'>

interface Handle {
  read(target: Buffer, at: number, length: number, position: number): Promise<{ bytesRead: number }>
  stat(options: { bigint: true }): Promise<BigIntStats>
}

/** The one read-ahead buffer of a checkpoint, however many shards it has. */
interface Window {
  readonly buffer: Buffer
  file?: InputFile
  start: number
  end: number
}

/** Remembers the last thing that was made, so that memory holds one of them at a time. */
class LastMade {
  #last: { owner: object; index: number; bytes: Uint8Array } | undefined

  async get(owner: object, index: number, make: () => Promise<Uint8Array>): Promise<Uint8Array> {
    if (this.#last?.owner !== owner || this.#last.index !== index) {
      this.#last = undefined
      this.#last = { owner, index, bytes: await make() }
    }
    return this.#last.bytes
  }
}

/** Keeps the entries that were inflated last, since tensors may take turns in looking into a few storages. */
class Inflated {
  readonly #held = new Map<object, Uint8Array>()
  #bytes = 0

  async get(entry: object, size: number, inflate: () => Promise<Uint8Array>): Promise<Uint8Array> {
    const held = this.#held.get(entry)
    if (held) return held
    for (const [oldest, { buffer }] of this.#held) {
      if (this.#bytes + size <= MAX_INFLATED_BYTES) break
      this.#held.delete(oldest)
      this.#bytes -= buffer.byteLength
    }
    const bytes = await inflate()
    this.#held.set(entry, bytes)
    // A tiny entry is a view of one of zlib's chunks, and holds all of it.
    this.#bytes += bytes.buffer.byteLength
    return bytes
  }

  clear(): void {
    this.#held.clear()
    this.#bytes = 0
  }
}

/** An open file that must stay as it was. Replacing it by rename is harmless: the old one is read to its end. */
export class InputFile {
  readonly size: number
  readonly #handle: Handle
  readonly #modified: bigint
  readonly #window: Window

  constructor(
    readonly path: string,
    readonly set: FileSet,
    handle: Handle,
    stats: BigIntStats,
    window: Window,
  ) {
    this.size = Number(stats.size)
    this.#handle = handle
    this.#modified = stats.mtimeNs
    this.#window = window
  }

  /** Fails unless the file reaches `end`. */
  require(end: number): void {
    if (end > this.size) throw cutShort(`it has ${this.size} bytes and needs ${end}`)
  }

  /** Bytes that the caller may keep. */
  async copy(position: number, length: number): Promise<Buffer> {
    this.require(position + length)
    return this.#fill(Buffer.allocUnsafeSlow(length), position)
  }

  /** Bytes that are valid until the next `view` of any file in the set. Reading forward reads ahead, up to `end`. */
  async view(position: number, length: number, end = this.size): Promise<Buffer> {
    if (length > READ_AHEAD_BYTES) return this.copy(position, length)
    this.require(position + length)
    const window = this.#window
    const onward = window.file === this && position >= window.start && position <= window.end + 4096
    if (!onward || position + length > window.end) {
      const size = onward ? Math.min(READ_AHEAD_BYTES, end - position) : length
      window.file = undefined
      await this.#fill(window.buffer.subarray(0, size), position)
      Object.assign(window, { file: this, start: position, end: position + size })
    }
    return window.buffer.subarray(position - window.start, position - window.start + length)
  }

  part(start: number, size: number): FileBytes {
    this.require(start + size)
    const require = (end: number): void => {
      if (end > size) throw damaged(`its part at byte ${start} has ${size} bytes and needs ${end}`)
    }
    const view = async (position: number, length: number): Promise<Buffer> => {
      require(position + length)
      if (size > SMALL_PART_BYTES) return this.view(start + position, length, start + size)
      return (await this.view(start, size, start + size)).subarray(position, position + length)
    }
    const copy = async (position: number, length: number): Promise<Buffer> => {
      require(position + length)
      return size > SMALL_PART_BYTES ? this.copy(start + position, length) : Buffer.from(await view(position, length))
    }
    return { size, set: this.set, require, view, copy }
  }

  async #fill(target: Buffer, position: number): Promise<Buffer> {
    this.set.signal?.throwIfAborted()
    let done = 0
    while (done < target.length) {
      const part = target.subarray(done, done + MAX_CALL_BYTES)
      const { bytesRead } = await this.#handle.read(part, 0, part.length, position + done)
      if (bytesRead === 0) break
      done += bytesRead
    }
    // A write stamps the file before its bytes land, so a check after reading sees every write that we could have read.
    const { size, mtimeNs } = await this.#handle.stat({ bigint: true })
    if (done < target.length || Number(size) !== this.size || mtimeNs !== this.#modified) {
      throw refusal('the file changed while it was being read; try again once its writer has finished.', 'busy')
    }
    return target
  }
}

/** Without O_NONBLOCK, opening a named pipe waits for a writer. */
const openToRead = (path: string): Promise<FileHandle> => open(path, constants.O_RDONLY | constants.O_NONBLOCK)

/** Keeps open the few files that were used last. One call runs at a time. */
class RecentHandles {
  readonly #open = new Map<string, FileHandle>()
  #closed = false

  async take(path: string): Promise<FileHandle> {
    const handle = this.#open.get(path) ?? (await openToRead(path))
    this.#open.delete(path)
    this.#open.set(path, handle)
    await this.#keep(this.#closed ? 0 : MAX_OPEN_AMONG_MANY)
    return handle
  }

  close(): Promise<void> {
    this.#closed = true
    return this.#keep(0)
  }

  async #keep(count: number): Promise<void> {
    for (const [path, handle] of this.#open) {
      if (this.#open.size <= count) return
      this.#open.delete(path)
      await handle.close()
    }
  }
}

/** The open files of one checkpoint, and the buffers that they share. */
export class FileSet {
  readonly gathered = new LastMade()
  readonly inflated = new Inflated()
  readonly #handles: FileHandle[] = []
  readonly #recent = new RecentHandles()
  readonly #window: Window = { buffer: Buffer.allocUnsafeSlow(READ_AHEAD_BYTES), start: 0, end: 0 }

  constructor(readonly signal?: AbortSignal) {}

  async open(path: string): Promise<InputFile> {
    const handle = await openToRead(path)
    this.#handles.push(handle)
    return this.#fileOf(path, handle)
  }

  /** Such a file is closed while others are read, so one that is replaced meanwhile counts as changed. */
  openAmongMany(path: string): Promise<InputFile> {
    return this.#fileOf(path, {
      read: async (...range) => (await this.#recent.take(path)).read(...range),
      stat: async (options) => (await this.#recent.take(path)).stat(options),
    })
  }

  async #fileOf(path: string, handle: Handle): Promise<InputFile> {
    const stats = await handle.stat({ bigint: true })
    if (!stats.isFile()) throw refusal('it is not a regular file; save the weights to one first.')
    return new InputFile(path, this, handle, stats, this.#window)
  }

  async close(): Promise<void> {
    this.#window.file = undefined
    this.inflated.clear()
    await Promise.all([this.#recent, ...this.#handles.splice(0)].map((handle) => handle.close()))
  }
}

/** Changes if anybody writes to the file or replaces it. Empty while it is missing. */
export async function stampOf(path: string): Promise<string> {
  const stats = await stat(path, { bigint: true }).catch(() => undefined)
  return stats ? `${stats.ino} ${stats.size} ${stats.mtimeNs}` : ''
}

export async function readSmallFile(path: string, maxBytes: number): Promise<Buffer> {
  const set = new FileSet()
  try {
    const file = await set.open(path)
    if (file.size > maxBytes) throw refusal(`it is over the limit of ${maxBytes} bytes for such a file.`, 'too_large')
    return await file.copy(0, file.size)
  } finally {
    await set.close()
  }
}
