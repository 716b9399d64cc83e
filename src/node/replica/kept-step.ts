import type { Allowance, MemoryLedger } from '../../weights/memory/ledger.js'
import { Listing } from '../../weights/patch/listing.js'
import { type ListPatch, patchBytes } from '../../weights/patch/patch.js'
import { unitBytes } from '../../weights/tensors/dtypes.js'
import type { Block } from '../../weights/tensors/layout.js'
import type { Patch } from '../../weights/tensors/source.js'
import type { Step } from './holder.js'

/** Of the memory that is free, since other work cannot ask for it back. */
const MOST_SHARE = 1 / 8

/** A copy of the patches that go to a model on disk, so that clients get them with no second pass over its file. */
export class KeptStep {
  /** None once they have outgrown their share, or been forgotten. */
  step: (Step & { runs: Step['runs'][number][] }) | undefined
  readonly #memory: MemoryLedger
  readonly #allowance: Allowance

  constructor(from: string, memory: MemoryLedger) {
    this.step = { from, runs: [] }
    this.#memory = memory
    this.#allowance = memory.allowance('Keeping a step for clients')
  }

  add(run: Block, patch: Patch): void {
    if (!patch.indices) this.step?.runs.push({ run })
    else if (this.#allowance.taken + patchBytes(patch) > this.#memory.free * MOST_SHARE) this.forget()
    else if (this.step) {
      const width = unitBytes(run.tensor.dtype)
      const room = new Uint8Array(Listing.bytes(patch.indices.length, width))
      this.#allowance.take(patchBytes(patch))
      this.step.runs.push({ run, patch: Listing.copy(patch as ListPatch, width, room) })
    }
  }

  forget(): void {
    this.step = undefined
    this.#allowance.release()
  }
}
