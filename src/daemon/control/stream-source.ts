import { quote, WeightSyncError } from '../../errors.js'
import { unitBytes } from '../../weights/tensors/dtypes.js'
import type { Layout, TensorSpec } from '../../weights/tensors/layout.js'
import type { SparseRun, TensorSource } from '../../weights/tensors/source.js'
import type { ByteReader } from './byte-reader.js'
import { padded, patchBytes } from './frames.js'
import { type Spill, SpillFile } from './spill-file.js'

const SPILL_BYTES = 1024 * 1024

export type Sums = ReadonlyMap<string, BigUint64Array>

/** A part of an untied tensor, whose payload is next in the body: its bytes, or with a `count`, a patch. */
export interface Run {
  tensor: TensorSpec
  offset: number
  length: number
  count?: number
  isLast?: boolean
  /** Where the payload is in the spill file, once it waits there. */
  position?: number
}

const payloadBytes = ({ tensor, length, count }: Run): number =>
  count === undefined ? length : patchBytes(tensor, count)

/**
 * Tensors that arrive once, in the sender's order. What is asked for at the front of the body costs one copy. What a
 * request skips over waits in a temporary file.
 */
export class StreamSource implements TensorSource {
  readonly layout: Layout
  readonly #reader: ByteReader
  readonly #runs: AsyncIterator<Run, Sums>
  readonly #spill: SpillFile
  readonly #kept = new Set<string>()
  readonly #spilled = new Map<string, Run[]>()
  /** What is left of the run that the body is in. */
  #front: Run | undefined
  #sums: Sums | undefined
  #scratch = new Uint8Array(0)
  #passing: Uint8Array | undefined

  /** `runs` cover each untied tensor once, and in order within it. It returns once it has checked the body's end. */
  constructor(reader: ByteReader, layout: Layout, runs: AsyncIterator<Run, Sums>, spill: Spill) {
    this.layout = layout
    this.#reader = reader
    this.#runs = runs
    this.#spill = new SpillFile(spill)
  }

  /** Says that a tensor may be read more than once, as the owner of a tie may be. */
  keep(name: string): void {
    this.#kept.add(this.#ownerOf(name))
  }

  async read(name: string, offset: number, length: number): Promise<Uint8Array> {
    const bytes = this.#room(length)
    for (let done = 0; done < length; ) {
      const at = offset + done
      const run = await this.#find(name, at)
      if (run.count !== undefined) throw misread(name, 'whole, but came as a patch')
      const part = bytes.subarray(done, done + run.offset + run.length - at)
      await (run.position === undefined ? this.#take(part) : this.#spill.read(part, run.position + at - run.offset))
      done += part.length
    }
    return bytes
  }

  async patch(name: string, offset: number): Promise<SparseRun | undefined> {
    const run = await this.#find(name, offset)
    const { tensor, length, count, position } = run
    if (count === undefined) return undefined
    const [unit, skipped] = [unitBytes(tensor.dtype), offset - run.offset]
    const payload = this.#room(payloadBytes(run))
    await (position === undefined ? this.#take(payload) : this.#spill.read(payload, position))
    const all = new Uint32Array(payload.buffer, 0, count)
    // A reader that goes to and fro between the names of a tie comes back in the middle of a run.
    const indices = skipped === 0 ? all : all.filter((at) => at * unit >= skipped).map((at) => at - skipped / unit)
    const values = payload.subarray(padded(4 * count)).subarray((count - indices.length) * unit, count * unit)
    return { indices, values, length: length - skipped }
  }

  /** Reads the body to its end, and drops what nobody has asked for. */
  async sums(): Promise<Sums> {
    while (await this.#peek()) await this.#pass(payloadBytes(this.#front as Run))
    return this.#sums as Sums
  }

  close(): Promise<void> {
    return this.#spill.close()
  }

  #ownerOf(name: string): string {
    return this.layout.get(name)?.tiedTo ?? name
  }

  #room(length: number): Uint8Array {
    if (this.#scratch.length < length) this.#scratch = new Uint8Array(length)
    return this.#scratch.subarray(0, length)
  }

  async #peek(): Promise<Run | undefined> {
    if (this.#front || this.#sums) return this.#front
    const next = await this.#runs.next()
    if (next.done) this.#sums = next.value
    else this.#front = next.value
    return this.#front
  }

  /** The run that holds a byte: one that waits in the file, or the front, which then begins with that byte. */
  async #find(name: string, offset: number): Promise<Run> {
    const owner = this.#ownerOf(name)
    const holds = (run: Run): boolean => run.offset <= offset && offset < run.offset + run.length
    for (;;) {
      const waiting = this.#spilled.get(owner)?.findLast(holds)
      if (waiting) return waiting
      const run = await this.#peek()
      if (!run) throw misread(name, 'twice')
      const isWanted = run.tensor.name === owner && holds(run) && !this.#kept.has(owner)
      if (isWanted && run.offset === offset) return run
      await this.#putAside(isWanted && run.count === undefined ? { ...run, length: offset - run.offset } : run)
    }
  }

  /** Moves the front, or the start of it, to the file. */
  async #putAside(run: Run): Promise<void> {
    const position = await this.#spill.reserve(payloadBytes(run))
    const waiting = this.#spilled.get(run.tensor.name) ?? []
    this.#spilled.set(run.tensor.name, waiting)
    waiting.push({ ...run, position })
    await this.#pass(payloadBytes(run), position)
  }

  async #pass(length: number, position?: number): Promise<void> {
    this.#passing ??= new Uint8Array(SPILL_BYTES)
    let done = 0
    do {
      const part = this.#passing.subarray(0, length - done)
      await this.#take(part, done + part.length === length)
      if (position !== undefined) await this.#spill.write(part, position + done)
      done += part.length
    } while (done < length)
  }

  /** The last bytes are handed out only if the body ends as it should. */
  async #take(target: Uint8Array, endsPatch = true): Promise<void> {
    const run = this.#front as Run
    await this.#reader.fill(target)
    const isSpent = run.count === undefined ? target.length === run.length : endsPatch
    this.#front = isSpent
      ? undefined
      : { ...run, offset: run.offset + target.length, length: run.length - target.length }
    if (isSpent && run.isLast) await this.#peek()
  }
}

function misread(name: string, how: string): WeightSyncError {
  return new WeightSyncError('internal', `Tensor ${quote(name)} of an upload was read ${how}. This is a bug.`)
}
