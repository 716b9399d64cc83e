import type { FileBytes } from '../input-file.js'

/** Walks a file's structure. Any step past its end fails as cut short. */
export class Cursor {
  at = 0
  #held: Buffer = Buffer.alloc(0)
  #heldAt = 0

  constructor(readonly file: Pick<FileBytes, 'size' | 'require' | 'copy'>) {}

  skip(length: number): void {
    this.at += length
    this.file.require(this.at)
  }

  async take(length: number): Promise<Buffer> {
    const start = this.at
    this.skip(length)
    if (start < this.#heldAt || this.at > this.#heldAt + this.#held.length) {
      this.#held = await this.file.copy(start, Math.min(Math.max(length, 2 ** 16), this.file.size - start))
      this.#heldAt = start
    }
    return this.#held.subarray(start - this.#heldAt, this.at - this.#heldAt)
  }

  async uint(length: number, isBigEndian = false): Promise<number> {
    const bytes = await this.take(length)
    return bytes[isBigEndian ? 'reduce' : 'reduceRight']((sum, byte) => sum * 256 + byte, 0)
  }
}
