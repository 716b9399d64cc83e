import { quote, WeightSyncError } from '../../errors.js'
import type { Layout } from '../../weights/tensors/layout.js'
import type { FileRange, TensorSource } from '../../weights/tensors/source.js'
import { SPILL_BYTES, type Spill, SpillFile } from './spill-file.js'

export interface TensorBytes {
  /** Returns how many bytes it filled: fewer than fit only at the end. */
  fill(target: Uint8Array): Promise<number>
  /** Takes the next bytes without copying them, if they lie in one piece. */
  locate?(length: number): Promise<FileRange | undefined>
}

/**
 * Tensors that arrive once, in the sender's order. A read at the front of the stream costs one copy. What a read
 * skips over waits in a temporary file, at the offset that it had in the stream.
 */
export class StreamSource implements TensorSource {
  readonly layout: Layout
  readonly #reader: TensorBytes
  readonly #starts: ReadonlyMap<string, number>
  readonly #place: Spill
  readonly #spill: SpillFile
  readonly #kept = new Set<string>()
  /** For each tensor, the end of the last bytes that were handed out and not stored. */
  readonly #spent = new Map<string, number>()
  #position = 0
  #scratch = new Uint8Array(0)

  /** `starts` gives each owner's offset in what is left of `reader`. Together they cover it exactly. */
  constructor(reader: TensorBytes, layout: Layout, starts: ReadonlyMap<string, number>, spill: Spill) {
    this.layout = layout
    this.#reader = reader
    this.#starts = starts
    this.#place = spill
    this.#spill = new SpillFile(spill.dir)
  }

  /** Says that a tensor may be read more than once, as the owner of a tie may be. */
  keep(name: string): void {
    this.#kept.add(this.layout.get(name)?.tiedTo ?? name)
  }

  async read(name: string, offset: number, length: number): Promise<Uint8Array> {
    const owner = this.layout.get(name)?.tiedTo ?? name
    const start = (this.#starts.get(owner) as number) + offset
    if (length === 0) return new Uint8Array(0)
    if (start >= this.#position && !this.#kept.has(owner)) {
      await this.#spillUntil(start)
      this.#spent.set(owner, offset + length)
      return this.#take(length)
    }
    if (offset < (this.#spent.get(owner) ?? 0)) {
      throw new WeightSyncError('internal', `Tensor ${quote(name)} was read twice from a stream. This is a bug.`)
    }
    await this.#spillUntil(start + length)
    return this.#spill.read(this.#room(length), start)
  }

  async locate(name: string, offset: number, length: number): Promise<Uint8Array | FileRange> {
    const owner = this.layout.get(name)?.tiedTo ?? name
    const isNext = (this.#starts.get(owner) as number) + offset === this.#position && !this.#kept.has(owner)
    // The last bytes are read, so that the end of the body is checked.
    const range = isNext && this.#position + length < this.layout.bytes && (await this.#reader.locate?.(length))
    if (!range) return this.read(name, offset, length)
    this.#spent.set(owner, offset + length)
    this.#position += length
    return range
  }

  close(): Promise<void> {
    return this.#spill.close()
  }

  #room(length: number): Uint8Array {
    if (this.#scratch.length < length) this.#scratch = new Uint8Array(length)
    return this.#scratch.subarray(0, length)
  }

  async #take(length: number): Promise<Uint8Array> {
    const bytes = this.#room(length)
    const filled = await this.#reader.fill(bytes)
    this.#position += filled
    if (filled < length) {
      const message = `The body ends after ${this.#position} of the ${this.layout.bytes} bytes of tensors that its header lists. Send it whole.`
      throw new WeightSyncError('truncated', message)
    }
    if (this.#position === this.layout.bytes && (await this.#reader.fill(new Uint8Array(1))) > 0) {
      throw new WeightSyncError('malformed', 'The body goes on after its last tensor. Send one safetensors file.')
    }
    return bytes
  }

  async #spillUntil(end: number): Promise<void> {
    if (this.#position < end) await this.#place.take?.(end - this.#position)
    while (this.#position < end) {
      const at = this.#position
      await this.#spill.write(await this.#take(Math.min(SPILL_BYTES, end - at)), at)
    }
  }
}
