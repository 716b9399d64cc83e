import { EventEmitter } from 'node:events'
import { hasCode, invariant, quote, WeightSyncError } from '../../errors.js'
import { cannotBeUndone } from '../../history/content/delta.js'
import { nameOf, refOf, type VersionRecord } from '../../history/records/model-records.js'
import { idOf } from '../../history/records/record.js'
import { lacksMemory } from '../../weights/memory/ledger.js'
import type { Problem } from '../api.js'
import type { Holder, Loaded, Lock, Opened, OpenOptions, Staged } from './holder.js'
import type { HoldingNeeds } from './holding.js'
import { alteredIn, findAltered, makeLive } from './loading.js'
import type { Readers } from './readers.js'
import type { StoredVersions } from './stored-versions.js'

export interface Applied {
  live: Loaded
  before: { version: VersionRecord; blockSums: BigUint64Array } | undefined
  lockMs: number
  /** Whether the version that was live before is not an ancestor of this one. */
  forked: boolean
  fetchedBytes: number
}

export interface Move extends Partial<Pick<Applied, 'forked' | 'fetchedBytes'>> {
  /** Without one, the version is loaded from the store. */
  staged?: Staged
  /** Called if readers keep it from going live in time. It still will, once they let go. */
  onPending(error: WeightSyncError): void
}

interface ServingEvents {
  /** Another version is live, and the lock has been released. */
  applied: [Applied]
  /** Anything that other members are told of. */
  changed: []
}

interface ServingNeeds extends HoldingNeeds {
  stored: StoredVersions
  holder: Holder
  readers: Readers
}

/** The live version: the one that readers and clients get, and the only one whose weights a node holds. */
export class Serving extends EventEmitter<ServingEvents> {
  /** On a channel or under a hold it does not go with the head. It changes only within a turn. */
  isApart: boolean
  /** Why it is not at its target, while it is apart. */
  problem: Problem | null = null
  readonly #needs: ServingNeeds
  #isAltered = false
  #failures = 0

  constructor(needs: ServingNeeds) {
    super()
    this.#needs = needs
    this.isApart = needs.channel !== undefined || this.isHeld
  }

  get live(): Loaded | undefined {
    return this.#needs.holder.live
  }

  /** The live version, unless it is being written to, or is known to have been. */
  get sound(): Loaded | undefined {
    return this.#needs.holder.isWhole && !this.#isAltered ? this.live : undefined
  }

  get isHeld(): boolean {
    return this.#needs.history.served?.isHeld ?? false
  }

  isAt({ id }: { id: string }): boolean {
    return this.live !== undefined && idOf(this.live.version) === id && !this.#isAltered
  }

  /** `problem` says why the head cannot be loaded. */
  requireLive(problem?: Problem | null): Loaded {
    const { coding, channel, history } = this.#needs
    coding.signal.throwIfAborted()
    if (this.live) return this.live
    if (!this.isApart || !history.head) throw this.lackOfHead(problem)
    const why = this.problem?.message ?? `Promote one to the channel ${quote(channel ?? '')}, or wait for it to load.`
    throw new WeightSyncError('not_found', `This node serves no version of ${quote(history.model)} yet. ${why}`)
  }

  lackOfHead(problem: Problem | null | undefined): WeightSyncError {
    const { identity, deletions, history } = this.#needs
    const model = quote(history.model)
    if (history.head)
      return new WeightSyncError(
        'damaged',
        `The stored weights of ${model} cannot be loaded. ${problem?.message ?? ''}`,
      )
    const remedy = identity.follows(history.model)
      ? 'Publish one, or wait for the first.'
      : 'This node does not follow it (--model).'
    const yet = deletions.of(history.model) ? '' : ' yet'
    return new WeightSyncError('not_found', `Model ${model} has no version here${yet}. ${remedy}`)
  }

  setProblem(error: unknown): void {
    const { problems, history } = this.#needs
    if ((error instanceof Error ? error.message : undefined) === this.problem?.message) return
    this.problem = error === undefined ? null : problems.report(error, { model: history.model })
    this.emit('changed')
  }

  /** The retained version that `choose` gives once the live one is whole. It is not reclaimed until it is released. */
  async open(choose: () => VersionRecord, options: OpenOptions): Promise<Opened> {
    const { history, holder, readers } = this.#needs
    while (!holder.isWhole) (await readers.enter(options.signal))()
    const version = choose()
    const unprotect = history.protect(idOf(version))
    try {
      const opened = this.isAt(refOf(version)) ? holder.open(options) : await this.#openOther(version, options)
      const release = (): void => {
        opened.release()
        unprotect()
      }
      return { ...opened, release }
    } catch (error) {
      unprotect()
      throw error
    }
  }

  /** Call it in a turn. It goes to any retained version, forwards or backwards, with no other going live on the way. */
  async moveTo(version: VersionRecord, { staged, onPending, forked, fetchedBytes = 0 }: Move): Promise<void> {
    const { readers } = this.#needs
    const before = this.live && { version: this.live.version, blockSums: this.live.source.blockSums }
    const isForked = forked ?? (before !== undefined && !(await this.#isOnward(before.version, version)))
    const lock: Lock = () => readers.exclude(version, onPending)
    const lockMs = await (staged?.commit(version, lock) ?? this.#load(version, lock)).catch((error: unknown) => {
      this.#failures++
      throw error
    })
    const { live } = this
    invariant(live && idOf(live.version) === idOf(version), 'what goes live is what was asked for')
    this.#failures = 0
    this.#isAltered = false
    this.problem = null
    if (!before || idOf(before.version) !== idOf(version))
      this.emit('applied', { live, before, lockMs, forked: isForked, fetchedBytes })
    this.emit('changed')
  }

  /** Call it in a turn. If someone has written to the live tensors, it reports that, and says so. */
  async check(): Promise<boolean> {
    const { coding, problems, history } = this.#needs
    const { live } = this
    const tensor = live && (await findAltered(live, coding))
    if (!live || tensor === undefined) return false
    if (!this.#isAltered) problems.report(alteredIn(live, tensor), { model: history.model })
    this.#isAltered = true
    return true
  }

  /** Call it in a turn. Readers are kept out from before `first` until no version is live. */
  async vacate(first?: () => Promise<void>): Promise<void> {
    const { holder, readers } = this.#needs
    const unlock = holder.live && (await readers.exclude(holder.live.version, () => {}))
    await Promise.resolve(first?.())
      .then(() => holder.vacate())
      .finally(unlock)
    this.#failures = 0
    this.#isAltered = false
    this.emit('changed')
  }

  async #isOnward(from: VersionRecord, to: VersionRecord): Promise<boolean> {
    const { branch } = this.#needs.history
    return from.seq <= to.seq && (await branch.includes(refOf(from))) && branch.includes(refOf(to))
  }

  async #load(version: VersionRecord, lock: Lock): Promise<number> {
    const { coding, stored, holder } = this.#needs
    const path = this.sound && this.#failures < 2 ? stored.path(idOf(this.sound.version), version) : undefined
    try {
      if (path) return await stored.onPath(path, coding.signal, (read) => makeLive(holder, path, read, coding, lock))
    } catch (error) {
      const isLong = path && path.done.length + path.undone.length > 1
      const isAltered = hasCode(error, 'checksum_mismatch') && (await this.check())
      if (!isAltered && !cannotBeUndone(error) && !(isLong && lacksMemory(error))) throw error
    }
    holder.requireRoom(version.modelBytes, `Loading ${nameOf(version)}`)
    return stored.along(version, coding.signal, (route, read) => makeLive(holder, route, read, coding, lock))
  }

  async #openOther(version: VersionRecord, options: OpenOptions): Promise<Opened> {
    const { stored, holder } = this.#needs
    const { inMemory, leavesFree, signal } = options
    const purpose = `Rebuilding ${nameOf(version)}`
    const from = this.sound
    const isNoWay = inMemory
      ? from?.place === 'disk'
      : leavesFree && !holder.fitsBeside(version.modelBytes + leavesFree)
    const path = from && !isNoWay ? stored.path(idOf(from.version), version) : undefined
    const nearby =
      path &&
      (await stored
        .onPath(path, signal, (read) => holder.openAlong(path, read, options, purpose))
        // The way from a whole copy does not depend on the live weights, and has the last word.
        .catch((error: unknown) =>
          hasCode(error, 'broken_invariant') ? Promise.reject(error) : signal?.throwIfAborted(),
        ))
    return nearby || stored.along(version, signal, (route, read) => holder.rebuild(route, read, options, purpose))
  }
}
