import { quote, toWeightSyncError, WeightSyncError } from '../../errors.js'
import { sumBlocks, sumsAgree } from '../../weights/codecs/checksum.js'
import { scatter } from '../../weights/patch/patch.js'
import { unitBytes } from '../../weights/tensors/dtypes.js'
import { BLOCK_BYTES, type Block, type Layout, SPAN_BYTES } from '../../weights/tensors/layout.js'
import type { TensorSource, VersionSource } from '../../weights/tensors/source.js'
import { patchesIn } from './patch-log.js'
import { type Slot, slotBytes, type WorkingFile } from './working-file.js'

/** Where each span of a version lies. The version is one of the users of each slot, and of the file. */
export interface Placement {
  readonly file: WorkingFile
  readonly layout: Layout
  readonly blockSums: BigUint64Array
  readonly slots: Slot[]
  /** How much of each slot's log belongs to this version. */
  readonly logged: Uint32Array
}

export const logStart = ({ length }: Pick<Slot, 'length'>): number => (length + 7) & ~7

/**
 * One version's values in a working file. They never change, and every block that is read is checked against its sum.
 * Whoever makes one is its first user.
 */
export class FiledWeights implements TensorSource, VersionSource {
  readonly placement: Placement
  readonly layout: Layout
  readonly blockSums: BigUint64Array
  readonly ranges: TensorSource = this
  /** Told of each read that fails with `damaged`. */
  readonly watchers = new Set<() => void>()
  #users = 1

  constructor(placement: Placement) {
    this.placement = placement
    this.layout = placement.layout
    this.blockSums = placement.blockSums
  }

  /** Keeps it readable until the returned function is called. */
  use(): () => void {
    if (this.#users === 0) throw new WeightSyncError('released', 'That version is no longer held. Try the live one.')
    let isUsed = true
    this.#users++
    return () => {
      if (isUsed) this.release()
      isUsed = false
    }
  }

  /** For its first user. */
  release(): void {
    if (--this.#users > 0) return
    const { file, slots } = this.placement
    for (const slot of slots.splice(0)) file.leave(slot)
    file.removeUser()
  }

  /** Each result is the caller's own, so any number may read at once. */
  readonly read = async (name: string, offset: number, length: number): Promise<Uint8Array> => {
    const start = offset - (offset % BLOCK_BYTES)
    const parts: Uint8Array[] = []
    for (let at = start; at < offset + length; at += SPAN_BYTES - (at % SPAN_BYTES)) {
      const place = this.layout.spans.placeOf(name, at)
      const span = this.layout.spans.at(place) as Block
      const end = Math.min(span.length, Math.ceil((offset + length - span.offset) / BLOCK_BYTES) * BLOCK_BYTES)
      const memory = Buffer.allocUnsafeSlow(slotBytes(span.length) - logStart(span) + logStart({ length: end }))
      parts.push(await this.#load(place, span, memory, at - span.offset, end))
    }
    return (parts.length === 1 ? parts[0] : Buffer.concat(parts)).subarray(offset - start, offset - start + length)
  }

  readonly readBlock = ({ tensor, offset, length }: Block): Promise<Uint8Array> =>
    this.read(tensor.name, offset, length)

  /** It keeps two spans: the one that is being read, and the next. */
  readonly scan = (): TensorSource => {
    const { layout } = this
    const memories: Uint8Array[] = []
    let current: { place: number; bytes: Promise<Uint8Array> } | undefined
    let ahead: typeof current
    const start = (place: number): typeof current => {
      const span = layout.spans.at(place)
      if (!span) return undefined
      if ((memories[place % 2]?.length ?? 0) < slotBytes(span.length))
        memories[place % 2] = Buffer.allocUnsafeSlow(slotBytes(span.length))
      const bytes = this.readSpan(place, memories[place % 2])
      bytes.catch(() => {})
      return { place, bytes }
    }
    const spanAt = async (place: number): Promise<Uint8Array> => {
      if (current?.place !== place) {
        if (ahead?.place !== place) await ahead?.bytes.catch(() => {})
        current = ahead?.place === place ? ahead : start(place)
        ahead = start(place + 1)
      }
      return (current as NonNullable<typeof current>).bytes
    }
    const read: TensorSource['read'] = async (name, offset, length) => {
      if (length === 0) return new Uint8Array(0)
      const within = offset % SPAN_BYTES
      const first = (await spanAt(layout.spans.placeOf(name, offset))).subarray(within, within + length)
      if (first.length === length) return first
      const joined = Buffer.allocUnsafeSlow(length)
      joined.set(first)
      for (let done = first.length; done < length; done += SPAN_BYTES)
        joined.set((await spanAt(layout.spans.placeOf(name, offset + done))).subarray(0, length - done), done)
      return joined
    }
    return { layout, read }
  }

  /** `memory` has room for the span's slot, and the result lies at its start. */
  readSpan(place: number, memory: Uint8Array): Promise<Uint8Array> {
    const span = this.layout.spans.at(place) as Block
    return this.#load(place, span, memory, 0, span.length)
  }

  /** Whole blocks of a span, from `start` to before `end`. */
  async #load(place: number, span: Block, memory: Uint8Array, start: number, end: number): Promise<Uint8Array> {
    const { file, slots, logged } = this.placement
    const logAt = logStart({ length: end })
    const log = memory.subarray(logAt, logAt + logged[place])
    const width = unitBytes(span.tensor.dtype)
    await this.#checked(span, async () => {
      const { position } = slots[place]
      const isOneRead = end === span.length && log.length > 0
      await file.file.read(memory.subarray(start, isOneRead ? logAt + log.length : end), position + start)
      if (!isOneRead) await file.file.read(log, position + logStart(span))
      // What a patch has beyond the end falls outside the array, and is dropped.
      for (const patch of patchesIn(log, width)) scatter(memory.subarray(0, end), width, patch)
      return sumsAgree(sumBlocks(memory.subarray(start, end)), this.blockSums, span.index + start / BLOCK_BYTES)
    })
    return memory.subarray(start, end)
  }

  /** `read` says whether what it found is right. */
  async #checked({ tensor }: Block, read: () => Promise<boolean>): Promise<void> {
    const done = this.use()
    const fault = await read().then(
      (isRight) => (isRight ? undefined : 'its sum is wrong'),
      (error: unknown) => toWeightSyncError(error).message,
    )
    done()
    if (fault === undefined) return
    for (const tell of this.watchers) tell()
    throw new WeightSyncError(
      'damaged',
      `The working copy of tensor ${quote(tensor.name)} cannot be read from disk (${fault}). Try again, and if this goes on, check the disk.`,
    )
  }
}
