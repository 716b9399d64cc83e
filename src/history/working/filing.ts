import { invariant } from '../../errors.js'
import type { BlockChange } from '../../weights/codecs/block-codec.js'
import { copyInto } from '../../weights/memory/buffers.js'
import { applyPatch } from '../../weights/patch/weights.js'
import { unitBytes } from '../../weights/tensors/dtypes.js'
import type { Block, Layout } from '../../weights/tensors/layout.js'
import { FiledWeights, logStart, type Placement, REWRITTEN, UNCHANGED } from './filed-weights.js'
import { entryBytes, type PlacedPatch, writeEntry } from './patch-log.js'
import { logRoom, type Slot, slotBytes, type WorkingFile } from './working-file.js'

const WRITES_IN_FLIGHT = 2
/** The first logs end at so many different lengths, so that each step rewrites some spans and no step all. */
const PHASES = 8

/** The room that a whole copy takes in a working file. */
export function filedBytes({ spans }: Layout): number {
  let bytes = 0
  for (const { length } of spans) bytes += slotBytes(length)
  return bytes
}

/**
 * A version on its way into a working file, beside its base if it has one. A span that changes little gets a patch in
 * its log. One that changes much, or whose log is full, is written to another slot.
 */
export class Filing {
  readonly hashes: BigUint64Array
  readonly #placement: Placement
  readonly #base: FiledWeights | undefined
  readonly #leaveBase: (() => void) | undefined
  readonly #writes = new Set<Promise<void>>()
  readonly #memories: Uint8Array[] = []
  /** Logs of the base that it has added to, and how long they were. */
  readonly #extended: [Slot, number][] = []
  #patches: PlacedPatch[] = []
  /** The span that is being put, once any of it has come as new bytes. */
  #bytes: Uint8Array | undefined
  #failure: { error: unknown } | undefined
  #isOver = false

  constructor(file: WorkingFile, from: FiledWeights | Layout) {
    this.#base = from instanceof FiledWeights ? from : undefined
    this.#leaveBase = this.#base?.use()
    const layout = from instanceof FiledWeights ? from.layout : from
    const { length } = layout.spans
    this.hashes = new BigUint64Array(layout.blocks.length)
    this.#placement = {
      ...{ file, layout, hashes: this.hashes },
      slots: [],
      logged: new Uint32Array(length),
      steps: new Int32Array(length),
    }
    file.addUser()
  }

  /** Takes every block, in order and in runs. New bytes are not needed once this call has ended. */
  async put(run: Block, hashes: readonly bigint[], change: BlockChange): Promise<void> {
    const { layout, slots } = this.#placement
    const place = slots.length
    const span = layout.spans.at(place) as Block
    const start = run.offset - span.offset
    const width = unitBytes(run.tensor.dtype)
    this.hashes.set(hashes, run.index)
    if (change instanceof Uint8Array) {
      this.#bytes ??= await (this.#base && run.length < span.length ? this.#readBase(place, span) : this.#memory(span))
      copyInto(this.#bytes.subarray(start, start + run.length), change)
    } else if (change !== 'unchanged') this.#patches.push({ ...change, first: start / width })
    if (start + run.length < span.length) return
    const [patches, bytes] = [this.#patches, this.#bytes]
    this.#patches = []
    this.#bytes = undefined
    if (!bytes && patches.length === 0) return this.#keep(place)
    if (!bytes && entryBytes(patches, width, 0) <= logRoom(span.length)) return this.#patch(place, span, patches)
    return this.#rewrite(span, bytes ?? (await this.#readBase(place, span)), patches)
  }

  /** Waits for the writes. After that nothing can fail. */
  async flush(): Promise<void> {
    await Promise.all(this.#writes)
    if (this.#failure) throw this.#failure.error
  }

  /** After `flush`. The caller is the first user of the result. */
  finish(): FiledWeights {
    const { slots, layout } = this.#placement
    invariant(!this.#isOver && slots.length === layout.spans.length, 'every span is put, once')
    this.#isOver = true
    this.#leaveBase?.()
    return new FiledWeights(this.#placement)
  }

  /** Does nothing after `finish`. */
  discard(): void {
    if (this.#isOver) return
    this.#isOver = true
    const giveBack = (): void => {
      for (const [slot, logged] of this.#extended) slot.logged = logged
      new FiledWeights(this.#placement).release()
      this.#leaveBase?.()
    }
    if (this.#writes.size === 0) giveBack()
    else void Promise.all(this.#writes).then(giveBack)
  }

  #keep(place: number): void {
    const { slots, logged } = (this.#base as FiledWeights).placement
    slots[place].users++
    this.#add(slots[place], logged[place], UNCHANGED)
  }

  async #patch(place: number, span: Block, patches: PlacedPatch[]): Promise<void> {
    const width = unitBytes(span.tensor.dtype)
    const length = entryBytes(patches, width, logRoom(span.length))
    const { slots, logged } = (this.#base as FiledWeights).placement
    const slot = slots[place]
    // Another version may have gone on from the base first.
    if (slot.logged === logged[place] && slot.logged + length <= slot.limit) {
      this.#extended.push([slot, slot.logged])
      slot.logged += length
      slot.users++
      this.#add(slot, slot.logged, logged[place])
      const memory = await this.#memory(span)
      writeEntry(memory.subarray(0, length), patches, width)
      return this.#write(memory, length, slot.position + logStart(span) + logged[place])
    }
    // This step's patch stays one, so that it can be handed to local clients.
    const memory = await this.#readBase(place, span)
    writeEntry(memory.subarray(logStart(span), logStart(span) + length), patches, width)
    const fresh = await this.#placement.file.newSlot(span.length)
    fresh.logged = length
    this.#add(fresh, length, 0)
    this.#write(memory, logStart(span) + length, fresh.position)
  }

  async #rewrite(span: Block, memory: Uint8Array, patches: PlacedPatch[]): Promise<void> {
    const { file, slots } = this.#placement
    const width = unitBytes(span.tensor.dtype)
    for (const patch of patches) applyPatch(memory.subarray(patch.first * width, span.length), width, patch)
    const slot = await file.newSlot(span.length)
    slot.limit = Math.ceil((slot.limit * (PHASES - (slots.length % PHASES))) / PHASES)
    this.#add(slot, 0, REWRITTEN)
    this.#write(memory, span.length, slot.position)
  }

  #add(slot: Slot, logged: number, step: number): void {
    const place = this.#placement.slots.push(slot) - 1
    this.#placement.logged[place] = logged
    this.#placement.steps[place] = step
  }

  async #readBase(place: number, span: Block): Promise<Uint8Array> {
    const memory = await this.#memory(span)
    await (this.#base as FiledWeights).readSpan(place, memory)
    return memory
  }

  /** With room for the span's slot. */
  async #memory({ length }: Block): Promise<Uint8Array> {
    while (this.#writes.size >= WRITES_IN_FLIGHT) await Promise.race(this.#writes)
    if (this.#failure) throw this.#failure.error
    const memory = this.#memories.pop()
    return memory && memory.length >= slotBytes(length) ? memory : Buffer.alloc(slotBytes(length))
  }

  #write(memory: Uint8Array, length: number, position: number): void {
    const write: Promise<void> = this.#placement.file.file
      .write(memory.subarray(0, length), position)
      .catch((error: unknown) => {
        this.#failure ??= { error }
      })
      .finally(() => {
        this.#writes.delete(write)
        this.#memories.push(memory)
      })
    this.#writes.add(write)
  }
}
