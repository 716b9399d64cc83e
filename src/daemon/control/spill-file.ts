import { randomBytes } from 'node:crypto'
import { type FileHandle, open, unlink } from 'node:fs/promises'
import { join } from 'node:path'
import { WeightSyncError } from '../../errors.js'

export const SPILL_BYTES = 1024 * 1024

export interface Spill {
  dir: string
  /** Awaited before so many more bytes are written there. */
  take?(bytes: number): Promise<void>
}

/** Where an upload's bytes wait. It is made on first use, and has no name once it is open, so no crash leaves it behind. */
export class SpillFile {
  readonly #dir: string
  #file: Promise<FileHandle> | undefined

  constructor(dir: string) {
    this.#dir = dir
  }

  async write(bytes: Uint8Array, position: number): Promise<void> {
    const file = await this.#open()
    for (let done = 0; done < bytes.length; ) {
      done += (await file.write(bytes, done, bytes.length - done, position + done)).bytesWritten
    }
  }

  async read(target: Uint8Array, position: number): Promise<Uint8Array> {
    for (let done = 0; done < target.length; ) {
      const { bytesRead } = await (await this.#open()).read(target, done, target.length - done, position + done)
      if (bytesRead === 0) throw new WeightSyncError('io_error', 'A temporary file was cut short. Try again.')
      done += bytesRead
    }
    return target
  }

  async close(): Promise<void> {
    await (await this.#file?.catch(() => undefined))?.close()
  }

  #open(): Promise<FileHandle> {
    if (this.#file) return this.#file
    const path = join(this.#dir, `tmp-weights-${randomBytes(8).toString('hex')}`)
    this.#file = open(path, 'wx+', 0o600).then((file) => unlink(path).then(() => file))
    return this.#file
  }
}
