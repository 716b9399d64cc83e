import type { Clock } from '../../clock.js'
import { invariant, WeightSyncError } from '../../errors.js'
import type { PieceReader } from '../../history/content/payload.js'
import { type ArrivingRoute, patchInPlace, replay } from '../../history/content/replay.js'
import type { VersionRecord } from '../../history/records/model-records.js'
import { idOf } from '../../history/records/record.js'
import { endOf, type Route, type WholeRoute } from '../../history/records/route.js'
import type { Allocate } from '../../weights/memory/arrays.js'
import type { Allowance, MemoryLedger } from '../../weights/memory/ledger.js'
import type { Coding, Workers } from '../../weights/patch/jobs.js'
import { Update } from '../../weights/patch/update.js'
import {
  arrayOf,
  emptyWeights,
  sourceOfWeights,
  tensorsOf,
  type Weights,
  writeBlock,
} from '../../weights/patch/weights.js'
import type { Layout, TensorSpec } from '../../weights/tensors/layout.js'
import type { DeltaOptions, Holder, Loaded, Lock, Opened, RebuildOptions, Staged, Staging, Switch } from './holder.js'

export interface MemoryHolderNeeds {
  clock: Clock
  workers: Workers
  stopped: AbortSignal
  memory: MemoryLedger
  allocate: Allocate
  /** Called in the tick in which a version goes live here. */
  onLive(): void
}

interface InMemory extends Loaded {
  readonly weights: Weights
}

const inMemory = (version: VersionRecord, weights: Weights): InMemory => ({
  version,
  weights,
  place: 'memory',
  source: sourceOfWeights(weights),
  tensors: () => tensorsOf(weights),
})

/** Keeps the live version in arrays, within the memory budget. */
export class MemoryHolder implements Holder {
  isWhole = true
  readonly #needs: MemoryHolderNeeds
  readonly #coding: Coding & { allocate: Allocate }
  /** Each settles when its use ends. */
  readonly #briefUses = new Set<Promise<void>>()
  #live: InMemory | undefined

  constructor(needs: MemoryHolderNeeds) {
    this.#needs = needs
    this.#coding = { clock: needs.clock, workers: needs.workers, signal: needs.stopped, allocate: needs.allocate }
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
    if (this.#briefUses.size > 0) return
    this.#needs.memory.require(modelBytes - (this.mayOverwrite ? this.#ownBytes() : 0), purpose)
  }

  open({ brief } = { brief: false }): Opened {
    invariant(this.#live && this.isWhole, 'only a whole live version is opened')
    const opened = this.#use(this.#live)
    if (!brief) return opened
    const { promise, resolve } = Promise.withResolvers<void>()
    this.#briefUses.add(promise)
    const release = (): void => {
      opened.release()
      this.#briefUses.delete(promise)
      resolve()
    }
    return { ...opened, release }
  }

  async rebuild(route: WholeRoute, read: PieceReader, options: RebuildOptions, purpose: string): Promise<Opened> {
    const allowance = await this.#allowance(purpose, route.base.modelBytes)
    try {
      allowance.take(route.base.modelBytes)
      return this.#use(inMemory(endOf(route), await replay(route, read, { ...this.#coding, ...options })))
    } finally {
      allowance.release()
    }
  }

  async stageDelta(purpose: string, { isJump }: DeltaOptions = {}): Promise<Staging & Pick<Update, 'copySpan'>> {
    const { memory, allocate } = this.#needs
    const base = this.#live
    invariant(base, 'a delta is staged on a live version')
    const allowance = await this.#allowance(purpose, base.version.modelBytes)
    const update = new Update(base.weights, allowance, allocate, this.#coding)
    const leased = (): TensorSpec[] => update.leased((array) => memory.isShared(array))
    return {
      hashes: update.hashes,
      put: (run, hashes, change) => update.put(run, hashes, change),
      copySpan: (span, target) => update.copySpan(span, target),
      prepare: () => update.unshare(leased()),
      discard: allowance.release,
      commit: async (version, lock) => {
        invariant(
          this.#live === base && (isJump || version.parent === idOf(base.version)),
          'a delta goes only onto its parent',
        )
        let unlock = await lock()
        // A lease may have been taken meanwhile, and copying is no work for under the lock.
        while (leased().length > 0) {
          unlock()
          await update.unshare(leased())
          unlock = await lock()
        }
        const done = this.#switchTo(version, () => update.apply(), allowance, unlock)
        return { ...done, sparseChanges: () => update.sparseChanges() }
      },
    }
  }

  async stageWhole(layout: Layout, purpose: string): Promise<Staging> {
    const { weights, staged } = await this.#stageCopy(layout.bytes, purpose, () =>
      emptyWeights(layout, this.#needs.allocate, this.#coding),
    )
    return {
      ...staged,
      put: (run, hashes, bytes) => {
        invariant(bytes instanceof Uint8Array, 'a whole copy is staged from whole blocks')
        writeBlock(arrayOf(weights, run.tensor.name), run, bytes)
        weights.hashes.set(hashes, run.index)
      },
    }
  }

  async stageRoute(route: ArrivingRoute, read: PieceReader, purpose: string): Promise<Staged> {
    return (await this.#stageCopy(route.base.modelBytes, purpose, () => replay(route, read, this.#coding))).staged
  }

  async overwrite(route: Route, read: PieceReader, lock: Lock, purpose: string): Promise<Switch> {
    const { clock } = this.#needs
    const version = endOf(route)
    const allowance = await this.#allowance(purpose, Infinity)
    const unlock = await lock()
    const began = clock.now()
    try {
      // A lease may have been taken while the lock was waited for.
      if (!this.mayOverwrite)
        throw new WeightSyncError(
          'over_budget',
          `${purpose} needs room that a lease has. Release leases, or raise --max-memory.`,
        )
      allowance.take(Math.max(0, version.modelBytes - this.#ownBytes()))
      const old = this.#live as InMemory
      invariant(route.base || route.deltas[0].parent === idOf(old.version), 'a delta goes only onto its parent')
      const before = { version: old.version, hashes: old.weights.hashes.slice() }
      this.isWhole = false
      let weights: Weights | undefined
      try {
        weights = await this.#replayOver(route, read, old)
      } finally {
        allowance.release()
        this.#replaceLive(weights && inMemory(version, weights))
        this.isWhole = true
      }
      return { before, lockMs: clock.now() - began, sparseChanges: () => undefined }
    } finally {
      allowance.release()
      unlock()
    }
  }

  adopt(loaded: Loaded): void {
    this.#replaceLive(loaded as InMemory)
    this.#needs.onLive()
  }

  vacate(): void {
    this.#replaceLive(undefined)
  }

  async #replayOver(route: Route, read: PieceReader, old: InMemory): Promise<Weights> {
    if (route.base)
      return replay(
        route,
        read,
        this.#coding,
        old.version.layout.hash === route.base.layout.hash ? old.weights : undefined,
      )
    for (const delta of route.deltas) await patchInPlace(old, delta, read, this.#coding)
    return old.weights
  }

  /** The bytes of the live arrays that no lease shares. */
  #ownBytes(): number {
    const arrays = [...(this.#live?.weights.arrays.values() ?? [])]
    return arrays.reduce((sum, array) => sum + (this.#needs.memory.isShared(array) ? 0 : array.byteLength), 0)
  }

  /** Brief uses end first, unless there is room for `bytes` even so. */
  async #allowance(purpose: string, bytes: number): Promise<Allowance> {
    if (!this.fitsBeside(bytes)) await Promise.all(this.#briefUses)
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
      this.#switchTo(version, () => weights, allowance, await lock())
    return { weights, staged: { hashes: weights.hashes, prepare: async () => {}, commit, discard: allowance.release } }
  }

  /** Within one tick, so that between ticks the live arrays are always whole. */
  #switchTo(version: VersionRecord, apply: () => Weights, allowance: Allowance, unlock: () => void): Switch {
    const began = this.#needs.clock.now()
    const before = this.#live && { version: this.#live.version, hashes: this.#live.weights.hashes }
    this.#replaceLive(inMemory(version, apply()))
    this.#needs.onLive()
    allowance.release()
    unlock()
    return { before, lockMs: this.#needs.clock.now() - began, sparseChanges: () => undefined }
  }

  #replaceLive(live: InMemory | undefined): void {
    this.#needs.memory.addUser(live?.weights.arrays.values() ?? [])
    this.#needs.memory.removeUser(this.#live?.weights.arrays.values() ?? [])
    this.#live = live
  }

  #use(loaded: InMemory): Opened {
    const arrays = [...loaded.weights.arrays.values()]
    this.#needs.memory.addUser(arrays)
    return { ...loaded, release: () => this.#needs.memory.removeUser(arrays.splice(0)) }
  }
}
