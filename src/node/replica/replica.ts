import { quote, WeightSyncError } from '../../errors.js'
import { alteredError, type Pass, type PieceReader } from '../../history/content/payload.js'
import { nameOf, replay, storedPieces } from '../../history/content/replay.js'
import { type PieceRef, refOf, type SnapshotRecord, type VersionRecord } from '../../history/records/model-records.js'
import { idOf } from '../../history/records/record.js'
import { type ModelHistory, piecesOf } from '../../history/store/model-history.js'
import { Serial } from '../../job-queue.js'
import { ReadWriteLock } from '../../weights/lock.js'
import { Update } from '../../weights/update.js'
import { findAltered, type Weights } from '../../weights/weights.js'
import type { Problem } from '../api.js'
import type { Core } from '../core.js'
import { raceSignal, withSignals } from '../runtime/waiting.js'

const DEFAULT_LOCK_MS = 5000
const MAX_LOST_VERSIONS = 1000
const MAX_DETOURS = 4

export interface Live {
  readonly version: VersionRecord
  readonly weights: Weights
}

export interface Held extends Live {
  release(): void
}

/** A new head, with all that it takes to store it and make it live. */
export interface Advance {
  /** Without a gap, oldest first, up to the new head. */
  records: VersionRecord[]
  /** Those whose own pieces are stored. */
  payloads: VersionRecord[]
  snapshot?: SnapshotRecord
  next: Update | Weights
  fetchedBytes: number
  /** Called if readers keep it from going live in time. It still will, once they let go. */
  onPending?: (error: WeightSyncError) => void
}

export interface Applied {
  before: Live | undefined
  live: Live
  update: Update | undefined
  forked: boolean
  /** This node's own versions that are no longer on the branch. */
  lost: VersionRecord[]
  lockMs: number
  fetchedBytes: number
}

export interface ReplicaHooks {
  /** The stored head has moved. */
  stored(version: VersionRecord): Promise<void>
  applied(applied: Applied): void
  problemChanged(): void
  fetchMissing(pieces: PieceRef[], signal?: AbortSignal): Promise<void>
}

/** One model's live weights, and the only code that changes them. */
export class Replica {
  readonly history: ModelHistory
  readonly lock = new ReadWriteLock()
  /** Whatever moves the head takes its turn here. */
  readonly queue = new Serial()
  live: Live | undefined
  /** Why this node is behind. */
  problem: Problem | null = null
  leases = 0
  /** Fires while readers are holding up a version. */
  stuck = new AbortController()
  readonly #core: Core
  readonly #hooks: ReplicaHooks

  constructor(core: Core, model: string, hooks: ReplicaHooks) {
    this.#core = core
    this.#hooks = hooks
    this.history = core.store.history(model)
  }

  get model(): string {
    return this.history.model
  }

  /** Reads from the store, and turns to peers for what is damaged or missing there. */
  reader(signal?: AbortSignal): PieceReader {
    const read = storedPieces(this.#core.store.pieces)
    return (piece) =>
      read(piece).catch(async (error: unknown) => {
        await this.#hooks.fetchMissing([piece], signal).catch(() => {})
        return read(piece).catch(() => Promise.reject(error))
      })
  }

  setProblem(error: unknown): void {
    const before = this.problem
    const repeated = before && error instanceof Error && before.message === error.message
    if (repeated || (!before && error === undefined)) return
    this.problem = error === undefined ? null : this.#core.report(error, { model: this.model })
    this.#hooks.problemChanged()
  }

  /** Makes the stored head live, from the store. Call it in the queue. */
  async restore(): Promise<void> {
    const { head } = this.history
    if (!head) return
    const held = await this.#rebuild(head, { signal: this.#core.signal })
    try {
      await this.#install(head, held.weights, { forked: false, lost: [], fetchedBytes: 0 })
    } finally {
      held.release()
    }
  }

  /** If someone has written to the live tensors, reports that and puts them right. Call it in the queue. */
  async mend(): Promise<boolean> {
    const altered = this.live && (await findAltered(this.live.weights, this.#core.signal))
    if (altered === undefined) return false
    this.#core.report(alteredError(altered), { model: this.model })
    await this.restore()
    return true
  }

  /** Call it in the queue. Once the store has the version, only the node's stopping can keep it from going live. */
  async advance({ records, payloads, snapshot, next, fetchedBytes, onPending }: Advance): Promise<void> {
    const { memory, store, peer } = this.#core
    const head = records[records.length - 1]
    const before = this.history.branch
    if (next instanceof Update)
      await next.unshare(
        next.leased((array) => memory.isShared(array)),
        true,
      )
    await this.history.commit(records, payloads, snapshot)
    await this.#hooks.stored(head)

    const { branch } = this.history
    const left: VersionRecord[] = []
    if (before.head && head.parent !== idOf(before.head)) {
      for await (const version of before.walk()) {
        if (version.seq < branch.floor || left.length === MAX_LOST_VERSIONS || (await branch.includes(refOf(version))))
          break
        left.push(version)
      }
    }
    const lost = left.filter(({ author }) => author === peer)
    await this.#install(head, next, { forked: left.length > 0, lost, fetchedBytes }, onPending)
    this.#core.spawn(store.trim(this.history))
  }

  /** Weights that will not change or be reclaimed until they are released. */
  async hold(version: VersionRecord, pass: Pass): Promise<Held> {
    const { live } = this
    // The live arrays are patched within one tick, so between ticks they are always whole.
    return live && idOf(live.version) === idOf(version) ? this.#holding(live) : this.#rebuild(version, pass)
  }

  requireLive(): Live {
    this.#core.signal.throwIfAborted()
    if (this.live) return this.live
    if (this.history.head) {
      throw new WeightSyncError(
        'damaged',
        `The stored weights of ${quote(this.model)} cannot be loaded. ${this.problem?.message ?? ''}`,
      )
    }
    const remedy = this.#core.follows(this.model)
      ? 'Publish one, or wait for the first.'
      : 'This node does not follow it (--model).'
    throw new WeightSyncError('not_found', `Model ${quote(this.model)} has no version here yet. ${remedy}`)
  }

  #holding({ version, weights }: Live): Held {
    const { memory } = this.#core
    const unprotect = this.history.protect(idOf(version))
    let arrays = [...weights.arrays.values()]
    memory.hold(arrays)
    return {
      version,
      weights,
      release: () => {
        memory.drop(arrays)
        arrays = []
        unprotect()
      },
    }
  }

  async #rebuild(version: VersionRecord, pass: Pass, detours = 0): Promise<Held> {
    const { memory, store, options } = this.#core
    const route = this.history.route(idOf(version), true) ?? this.history.route(idOf(version))
    if (!route) {
      throw new WeightSyncError(
        'gone',
        `The weights of ${nameOf(version)} are not retained on this node. Pin the versions that must stay.`,
      )
    }
    const allowance = memory.allowance(`Rebuilding ${nameOf(version)}`)
    const releases = [this.history.protect(idOf(version)), store.pieces.hold(piecesOf(route)), allowance.release]
    try {
      allowance.take(version.modelBytes)
      const weights = await replay(route, this.reader(pass.signal), { ...pass, shared: options.sharedMemory })
      return this.#holding({ version, weights })
    } catch (error) {
      if (!(error instanceof WeightSyncError) || error.code !== 'damaged') throw error
      // The piece at fault is no longer listed, so an intact route is another one.
      if (!this.history.route(idOf(version), true) || detours === MAX_DETOURS) {
        const remedy = 'It is fetched again once a member that has it is online.'
        throw new WeightSyncError('damaged', `Cannot rebuild ${nameOf(version)}. ${error.message} ${remedy}`, {
          cause: error,
        })
      }
    } finally {
      for (const release of releases) release()
    }
    return this.#rebuild(version, pass, detours + 1)
  }

  async #install(
    version: VersionRecord,
    next: Update | Weights,
    facts: Pick<Applied, 'forked' | 'lost' | 'fetchedBytes'>,
    onPending?: Advance['onPending'],
  ): Promise<void> {
    const { memory } = this.#core
    const update = next instanceof Update ? next : undefined
    const leased = (): ReturnType<Update['leased']> => update?.leased((array) => memory.isShared(array)) ?? []
    let unlock = await this.#lockAlone(version, onPending)
    // A lease may have been taken meanwhile, and copying is no work for under the lock.
    while (leased().length > 0) {
      unlock()
      await update?.unshare(leased(), false)
      unlock = await this.#lockAlone(version, onPending)
    }
    const started = performance.now()
    const before = this.live
    const live = { version, weights: next instanceof Update ? next.apply() : next }
    memory.hold(live.weights.arrays.values())
    memory.drop(before?.weights.arrays.values() ?? [])
    this.live = live
    unlock()
    const lockMs = performance.now() - started
    if (this.stuck.signal.aborted) this.stuck = new AbortController()
    this.problem = null
    this.#hooks.applied({ ...facts, before, live, update, lockMs })
  }

  async #lockAlone(version: VersionRecord, onPending: Advance['onPending']): Promise<() => void> {
    const { signal, options } = this.#core
    const ms = options.lockTimeout ?? DEFAULT_LOCK_MS
    if (this.lock.readers === 0) return this.lock.write()
    const held = (): string => `${this.lock.readers} reader(s) have held the lock for over ${ms / 1000} s`
    const error = (): Error =>
      new WeightSyncError(
        'pending',
        `${held()}, so ${nameOf(version)} is stored but not live yet. It is applied once they let go. Use checkout() for long requests.`,
        { details: refOf(version) },
      )
    for (;;) {
      const readersLeft = this.lock.presentReadersLeft()
      try {
        return await withSignals([signal], (waiting) => this.lock.write(waiting), { ms, error })
      } catch (pending) {
        signal.throwIfAborted()
        this.setProblem(pending)
        onPending?.(pending as WeightSyncError)
        this.stuck.abort(
          new WeightSyncError(
            'busy',
            `An earlier version of ${quote(this.model)} is pending: ${held()}. Try again once they let go.`,
          ),
        )
        // Trying again any sooner would hold up every other reader for nothing.
        await raceSignal(readersLeft, signal)
      }
    }
  }
}
