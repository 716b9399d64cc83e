import { randomBytes } from 'node:crypto'
import { type FileHandle, open, unlink } from 'node:fs/promises'
import { join } from 'node:path'
import { WeightSyncError } from '../../errors.js'
import type { UploadRoom } from '../../node/daemon-api.js'

export interface Spill {
  spillDir: string
  room?: UploadRoom
}

/** Where an upload's bytes wait. It is made on first use, and has no name once it is open, so no crash leaves it behind. */
export class SpillFile {
  readonly #place: Spill
  #file: Promise<FileHandle> | undefined
  #end = 0

  constructor(place: Spill) {
    this.#place = place
  }

  /** The position of so many new bytes, which count against the disk's budget. */
  async reserve(length: number): Promise<number> {
    if (length > 0) await this.#place.room?.takeDisk(length)
    this.#end += length
    return this.#end - length
  }

  async write(bytes: Uint8Array, position: number): Promise<void> {
    for (let done = 0; done < bytes.length; ) {
      done += (await (await this.#open()).write(bytes, done, bytes.length - done, position + done)).bytesWritten
    }
  }

  async read(target: Uint8Array, position: number): Promise<void> {
    for (let done = 0; done < target.length; ) {
      const { bytesRead } = await (await this.#open()).read(target, done, target.length - done, position + done)
      if (bytesRead === 0) throw new WeightSyncError('io_error', 'A temporary file was cut short. Try again.')
      done += bytesRead
    }
  }

  async close(): Promise<void> {
    await (await this.#file?.catch(() => undefined))?.close()
  }

  #open(): Promise<FileHandle> {
    if (this.#file) return this.#file
    const path = join(this.#place.spillDir, `tmp-weights-${randomBytes(8).toString('hex')}`)
    this.#file = open(path, 'wx+', 0o600).then((file) => unlink(path).then(() => file))
    return this.#file
  }
}
