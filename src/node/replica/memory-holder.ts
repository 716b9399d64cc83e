import { invariant, WeightSyncError } from '../../errors.js'
import type { PieceReader } from '../../history/content/payload.js'
import { type ArrivingRoute, followPath, patchInPlace, replay } from '../../history/content/replay.js'
import type { VersionRecord } from '../../history/records/model-records.js'
import { idOf } from '../../history/records/record.js'
import { endOf, type Path, type WholeRoute } from '../../history/records/route.js'
import type { Allocate } from '../../weights/memory/arrays.js'
import type { Allowance, MemoryLedger } from '../../weights/memory/ledger.js'
import type { Coding } from '../../weights/patch/jobs.js'
import { Update } from '../../weights/patch/update.js'
import { emptyWeights, runIn, sourceOfWeights, tensorsOf, type Weights, writeRun } from '../../weights/patch/weights.js'
import type { TypedArray } from '../../weights/tensors/dtypes.js'
import type { Layout } from '../../weights/tensors/layout.js'
import { ArrayLeases } from './array-leases.js'
import type { Holder, Loaded, Lock, Opened, OpenOptions, Staged, Staging, Step } from './holder.js'

export interface MemoryHolderNeeds {
  coding: Coding
  memory: MemoryLedger
  allocate: Allocate
  /** Whether somebody will ask for the patches of the next version. */
  wantsStep(): boolean
  /** Called in the tick in which a version goes live here. */
  onLive(): void
}

interface InMemory extends Loaded {
  readonly weights: Weights
  step?: Step
  /** What the step's patches lie in. */
  slabs: TypedArray[]
}

/** Keeps the live version in arrays, within the memory budget. */
export class MemoryHolder implements Holder {
  isWhole = true
  readonly #needs: MemoryHolderNeeds
  readonly #coding: Coding & { allocate: Allocate }
  readonly #leases: ArrayLeases
  #live: InMemory | undefined
  /** Versions share arrays, so this holds for all from then on. */
  #isExposed = false

  constructor(needs: MemoryHolderNeeds) {
    this.#needs = needs
    this.#coding = { ...needs.coding, allocate: needs.allocate }
    this.#leases = new ArrayLeases(needs.memory)
  }

  get live(): Loaded | undefined {
    return this.#live
  }

  get mayOverwrite(): boolean {
    return this.#live !== undefined && this.#ownBytes() === this.#live.version.modelBytes
  }

  fitsBeside(modelBytes: number): boolean {
    return modelBytes <= this.#needs.memory.free
  }

  /** Whether it fits if the live version gives up its room. */
  fitsInPlace(modelBytes: number): boolean {
    return this.mayOverwrite && this.fitsBeside(modelBytes - this.#ownBytes())
  }

  requireRoom(modelBytes: number, purpose: string): void {
    if (this.#leases.brief.length > 0) return
    this.#needs.memory.require(modelBytes - (this.mayOverwrite ? this.#ownBytes() : 0), purpose)
  }

  open(options: OpenOptions = {}): Opened {
    invariant(this.#live && this.isWhole, 'only a whole live version is opened')
    return this.#lease(this.#live, options)
  }

  async openAlong(path: Path, read: PieceReader, options: OpenOptions, purpose: string): Promise<Opened> {
    const [live, base] = [this.#live as InMemory, this.open() as InMemory & Opened]
    const coding = { ...this.#coding, ...options }
    const update = new Update(base.weights, {
      ...this.#needs,
      coding,
      allowance: this.#needs.memory.allowance(purpose),
    })
    try {
      const sums = await followPath(live, path, read, coding, (...run) => update.put(...run))
      if (options.inMemory) await update.unshare([...update.patches.keys()])
      const loaded = this.#loaded(path.to, await update.finish(sums), options.inMemory ? undefined : [base, update])
      return this.#lease(loaded, { ...options, isLight: !options.inMemory }, update)
    } finally {
      update.release()
      base.release()
    }
  }

  async rebuild(route: WholeRoute, read: PieceReader, options: OpenOptions, purpose: string): Promise<Opened> {
    const allowance = await this.#allowance(purpose, route.base.modelBytes)
    try {
      allowance.take(route.base.modelBytes)
      return this.#lease(this.#loaded(endOf(route), await replay(route, read, { ...this.#coding, ...options })), {})
    } finally {
      allowance.release()
    }
  }

  async stageDelta(purpose: string): Promise<Staging & Pick<Update, 'copySpan'>> {
    const base = this.#live
    invariant(base, 'a delta is staged on a live version')
    const allowance = await this.#allowance(purpose, base.version.modelBytes)
    const update = new Update(base.weights, { ...this.#needs, allowance })
    let weights: Weights
    const prepare = async (sums: BigUint64Array): Promise<void> => {
      await this.#leases.protectFrom(update)
      weights = await update.finish(sums)
    }
    const commit: Staged['commit'] = async (version, lock) => {
      invariant(this.#live === base, 'a delta goes only onto its base')
      let unlock = await lock()
      // A lease may have been taken meanwhile, and copying is no work for under the lock.
      while (!this.#leases.areSafeFrom(update)) {
        unlock()
        await prepare(weights.blockSums)
        unlock = await lock()
      }
      this.#leases.giveUndo(update)
      return this.#switch(unlock, update, async () => {
        await update.apply()
        // The patches may stay as long as a whole next version still fits.
        const keepsStep = this.#needs.wantsStep() && this.fitsBeside(version.modelBytes - allowance.taken)
        return this.#loaded(version, weights, keepsStep ? [base, update] : undefined)
      })
    }
    return {
      ...{ prepare, commit },
      put: (run, patch) => update.put(run, patch),
      copySpan: (span, target) => update.copySpan(span, target),
      discard: () => update.release(),
    }
  }

  async stageWhole(layout: Layout, purpose: string): Promise<Staging> {
    const { weights, staged } = await this.#stageCopy(layout.bytes, purpose, () =>
      emptyWeights(layout, this.#needs.allocate, this.#coding),
    )
    return {
      ...staged,
      put: (run, patch) => writeRun(weights, run, patch),
      placeOf: (run) => runIn(weights, run),
      prepare: async (sums) => weights.blockSums.set(sums),
    }
  }

  async stageRoute(route: ArrivingRoute, read: PieceReader, purpose: string): Promise<Staged> {
    return (await this.#stageCopy(route.base.modelBytes, purpose, () => replay(route, read, this.#coding))).staged
  }

  async overwrite(way: WholeRoute | Path, read: PieceReader, lock: Lock, purpose: string): Promise<number> {
    const version = 'to' in way ? way.to : endOf(way)
    const allowance = await this.#allowance(purpose, Infinity)
    const unlock = await lock()
    try {
      // A lease may have been taken while the lock was waited for.
      if (!this.mayOverwrite)
        throw new WeightSyncError(
          'over_budget',
          `${purpose} needs room that a lease has. Release leases, or raise --max-memory.`,
        )
      allowance.take(Math.max(0, version.modelBytes - this.#ownBytes()))
    } catch (error) {
      unlock()
      throw error
    }
    const old = this.#live as InMemory
    const into = old.version.layout.hash === version.layout.hash ? old.weights : undefined
    return this.#switch(unlock, allowance, async () => {
      const writing = 'to' in way ? patchInPlace(old, way, read, this.#coding) : replay(way, read, this.#coding, into)
      return this.#loaded(version, await writing)
    })
  }

  forgetStep(): void {
    if (!this.#live) return
    this.#live.step = undefined
    this.#needs.memory.removeUser(this.#live.slabs.splice(0))
  }

  vacate(): void {
    this.#replaceLive(undefined)
  }

  #loaded(version: VersionRecord, weights: Weights, [from, update]: [Loaded, Update] | [] = []): InMemory {
    const tensors: Loaded['tensors'] = () => {
      this.#isExposed = true
      return tensorsOf(weights)
    }
    const step = from && update && { from: idOf(from.version), runs: [...update.runs()] }
    const slabs = [...(update?.slabs ?? [])]
    const source = Object.defineProperty(sourceOfWeights(weights), 'isExposed', { get: () => this.#isExposed })
    return { version, weights, place: 'memory', source, tensors, step, slabs }
  }

  #lease(loaded: InMemory, options: OpenOptions, overlay?: Update): Opened {
    return { ...loaded, ...this.#leases.take(loaded.weights, loaded.slabs, options, overlay?.patches) }
  }

  /** The bytes of the live arrays that no lease shares. */
  #ownBytes(): number {
    const arrays = [...(this.#live?.weights.arrays.values() ?? [])]
    return arrays.reduce((sum, array) => sum + (this.#needs.memory.isShared(array) ? 0 : array.byteLength), 0)
  }

  /** The last step makes way, and brief uses end first, unless there is room for `bytes` even so. */
  async #allowance(purpose: string, bytes: number): Promise<Allowance> {
    if (!this.fitsBeside(bytes)) this.forgetStep()
    if (!this.fitsBeside(bytes)) await Promise.all(this.#leases.brief)
    return this.#needs.memory.allowance(purpose)
  }

  async #stageCopy(
    bytes: number,
    purpose: string,
    make: () => Promise<Weights>,
  ): Promise<{ weights: Weights; staged: Staged }> {
    const allowance = await this.#allowance(purpose, bytes)
    allowance.take(bytes)
    const weights = await make().catch((error: unknown) => {
      allowance.release()
      throw error
    })
    const commit: Staged['commit'] = async (version, lock) =>
      this.#switch(await lock(), allowance, async () => this.#loaded(version, weights))
    return { weights, staged: { commit, discard: allowance.release } }
  }

  /** Under the lock. If `write` fails, no version is live. */
  async #switch(unlock: () => void, room: { release(): void }, write: () => Promise<InMemory>): Promise<number> {
    const { clock } = this.#coding
    const began = clock.now()
    let live: InMemory | undefined
    this.isWhole = false
    try {
      live = await write()
      return clock.now() - began
    } finally {
      this.#replaceLive(live)
      if (live) this.#needs.onLive()
      room.release()
      this.isWhole = true
      unlock()
    }
  }

  #replaceLive(live: InMemory | undefined): void {
    const { memory } = this.#needs
    if (live) memory.addUser([...live.weights.arrays.values(), ...live.slabs])
    this.forgetStep()
    memory.removeUser(this.#live?.weights.arrays.values() ?? [])
    this.#live = live
  }
}
