import { WeightSyncError } from '../../errors.js'
import { readRange } from '../../node/runtime/read-range.js'
import type { FileRange } from '../../weights/tensors/source.js'
import type { ByteReader } from './byte-reader.js'
import type { TensorBytes } from './stream-source.js'

export interface RingFile {
  fd: number
  segments: number
  segmentBytes: number
}

/** The tensors of one upload, from a ring's file. The upload's body says how many bytes each segment in turn holds. */
export class RingReader implements TensorBytes {
  hasEnded = false
  readonly #fd: number
  readonly #bytes: number
  readonly #segmentBytes: number
  readonly #body: Pick<ByteReader, 'collect'>
  readonly #onTaken: () => void
  /** The ranges that are out, oldest first, with where each starts. Like the counts below, that is within the upload. */
  readonly #held = new Map<FileRange, number>()
  #position = 0
  #filled = 0
  #taken = 0

  /** `onTaken` is called for each segment in turn, once the client may write to it again. */
  constructor({ fd, segments, segmentBytes }: RingFile, body: Pick<ByteReader, 'collect'>, onTaken: () => void) {
    this.#fd = fd
    this.#bytes = segments * segmentBytes
    this.#segmentBytes = segmentBytes
    this.#body = body
    this.#onTaken = onTaken
  }

  async fill(target: Uint8Array): Promise<number> {
    let done = 0
    while (done < target.length && (await this.#has(1))) {
      const position = this.#position % this.#bytes
      const count = Math.min(target.length - done, this.#filled - this.#position, this.#bytes - position)
      readRange({ fd: this.#fd, position }, target.subarray(done, done + count))
      done += count
      this.#position += count
      this.#handBack()
    }
    return done
  }

  async locate(length: number): Promise<FileRange | undefined> {
    const position = this.#position % this.#bytes
    if (position + length > this.#bytes || !(await this.#has(length))) return undefined
    const range: FileRange = {
      ...{ fd: this.#fd, position, length },
      read: (target, offset) => readRange({ fd: range.fd, position: position + offset }, target),
      release: () => this.#held.delete(range) && this.#handBack(),
    }
    this.#held.set(range, this.#position)
    this.#position += length
    return range
  }

  async #has(length: number): Promise<boolean> {
    const segmentBytes = this.#segmentBytes
    while (this.#filled - this.#position < length && !this.hasEnded) {
      if (this.#filled - this.#taken >= this.#bytes) this.#held.keys().next().value?.hurry?.()
      const word = await this.#body.collect(4)
      this.hasEnded = word.length === 0
      if (this.hasEnded) break
      const count = word.length === 4 ? word.readUInt32LE() : 0
      if (count === 0 || count > segmentBytes || this.#filled % segmentBytes > 0) {
        const message = `After the header, send 4 bytes for each segment of the ring: ${segmentBytes}, or less for the last.`
        throw new WeightSyncError('malformed', message)
      }
      this.#filled += count
    }
    return this.#filled - this.#position >= length
  }

  #handBack(): void {
    const free = this.#held.values().next().value ?? this.#position
    const endOfNext = (): number => Math.min(this.#taken + this.#segmentBytes, this.#filled)
    while (this.#taken < this.#filled && endOfNext() <= free) {
      this.#taken = endOfNext()
      this.#onTaken()
    }
  }
}
