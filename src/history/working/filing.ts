import { invariant } from '../../errors.js'
import { applyPatch, type ListPatch } from '../../weights/patch/patch.js'
import { unitBytes } from '../../weights/tensors/dtypes.js'
import type { Block, Layout } from '../../weights/tensors/layout.js'
import type { Patch } from '../../weights/tensors/source.js'
import { FiledWeights, logStart, type Placement } from './filed-weights.js'
import { entryBytes, writeEntry } from './patch-log.js'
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
  readonly #placement: Placement
  readonly #base: FiledWeights | undefined
  readonly #leaveBase: (() => void) | undefined
  readonly #writes = new Set<Promise<void>>()
  readonly #memories: Uint8Array[] = []
  /** Logs of the base that it has added to, and how long they were. */
  readonly #extended: [Slot, number][] = []
  #failure: { error: unknown } | undefined
  #isOver = false

  constructor(file: WorkingFile, from: FiledWeights | Layout) {
    this.#base = from instanceof FiledWeights ? from : undefined
    this.#leaveBase = this.#base?.use()
    const layout = from instanceof FiledWeights ? from.layout : from
    const [blockSums, logged] = [new BigUint64Array(layout.blocks.length), new Uint32Array(layout.spans.length)]
    this.#placement = { file, layout, blockSums, slots: [], logged }
    file.addUser()
  }

  /** Takes spans, in order. Those that it is not given stay the base's. */
  async put(span: Block, patch: Patch): Promise<void> {
    const place = this.#placement.layout.spans.placeOf(span.tensor.name, span.offset)
    this.#keepUpTo(place)
    if (patch.indices && this.#log(place, span, patch as ListPatch))
      return this.#append(place, span, patch as ListPatch)
    const memory = await this.#memory(span)
    if (patch.indices) await (this.#base as FiledWeights).readSpan(place, memory)
    applyPatch(memory.subarray(0, span.length), span.offset, span, patch)
    const slot = await this.#placement.file.newSlot(span.length)
    if (!patch.indices) slot.limit = Math.ceil((slot.limit * (PHASES - (place % PHASES))) / PHASES)
    this.#add(slot, 0)
    this.#write(memory, span.length, slot.position)
  }

  /** Call it once all have been put. It waits for the writes, and after that nothing can fail. */
  async flush(blockSums: BigUint64Array): Promise<void> {
    this.#keepUpTo(this.#placement.layout.spans.length)
    this.#placement.blockSums.set(blockSums)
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

  #keepUpTo(end: number): void {
    for (let place = this.#placement.slots.length; place < end; place++) {
      invariant(this.#base, 'a whole copy is given every span')
      const { slots, logged } = this.#base.placement
      slots[place].users++
      this.#add(slots[place], logged[place])
    }
  }

  /** Takes room for the patch in the log of the base's slot, if there is any. */
  #log(place: number, span: Block, patch: ListPatch): boolean {
    const length = entryBytes(patch, unitBytes(span.tensor.dtype), logRoom(span.length))
    const { slots, logged } = (this.#base as FiledWeights).placement
    const slot = slots[place]
    // Another version may have gone on from the base first.
    if (slot.logged !== logged[place] || slot.logged + length > slot.limit) return false
    this.#extended.push([slot, slot.logged])
    slot.logged += length
    slot.users++
    this.#add(slot, slot.logged)
    return true
  }

  async #append(place: number, span: Block, patch: ListPatch): Promise<void> {
    const start = (this.#base as FiledWeights).placement.logged[place]
    const length = this.#placement.logged[place] - start
    const memory = await this.#memory(span)
    writeEntry(memory.subarray(0, length), patch, unitBytes(span.tensor.dtype))
    this.#write(memory, length, this.#placement.slots[place].position + logStart(span) + start)
  }

  #add(slot: Slot, logged: number): void {
    this.#placement.logged[this.#placement.slots.push(slot) - 1] = logged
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
