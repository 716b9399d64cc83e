import { EventEmitter } from 'node:events'
import type { Clock } from '../../clock.js'
import { hasCode, invariant, quote, toWeightSyncError, WeightSyncError } from '../../errors.js'
import { nameOf, refOf, type VersionRecord, type VersionRef } from '../../history/records/model-records.js'
import { type Body, type Envelope, idOf, type Signer } from '../../history/records/record.js'
import type { Route } from '../../history/records/route.js'
import type { Commit, ModelHistory } from '../../history/store/model-history.js'
import type { Reservation } from '../../history/store/reservation.js'
import type { Store } from '../../history/store/store.js'
import { JobQueue } from '../../job-queue.js'
import type { Coding, Workers } from '../../weights/patch/jobs.js'
import type { Problem } from '../api.js'
import { backOff } from '../runtime/back-off.js'
import type { Problems } from '../runtime/problems.js'
import type { BackgroundJob, Spawner } from '../runtime/tasks.js'
import { sleep } from '../runtime/waiting.js'
import type { Holder, Loaded, Lock, Opened, RebuildOptions, Staged, Switch } from './holder.js'
import { alteredIn, findAltered, makeLive } from './loading.js'
import type { Readers } from './readers.js'
import type { StoredVersions } from './stored-versions.js'

const RELOAD_MS = { first: 250, most: 15_000 }
/** Changed elements that take a millisecond or more to scatter. */
const SLOW_TO_APPLY = 200_000

/** A new head, with all that it takes to store it and make it live. */
export interface Advance extends Commit {
  /** Without one, the version is loaded from the store once it is the head. */
  staged: Staged | undefined
  reservation: Reservation
  fetchedBytes: number
  /** Called if readers keep it from going live in time. It still will, once they let go. */
  onPending?: (error: WeightSyncError) => void
}

export interface Applied extends Switch {
  live: Loaded
  /** The versions that were on the branch when the one before was live, and no longer are. */
  left: VersionRecord[]
  /** Whether the version that was live before is not an ancestor of this one. */
  forked: boolean
  fetchedBytes: number
}

/** The right to move the head and the live version, which one job has at a time. */
export interface Turn {
  /** Fails with `pending` if the head has moved but is not live. It will be, as soon as that can be done. */
  advance(advance: Advance): Promise<void>
  /** Makes the head live, if it is not. */
  load(): Promise<void>
  /** If someone has written to the live tensors, reports that, puts them right, and says so. */
  mend(): Promise<boolean>
  /** Leaves the model with no head and no live version. */
  retire(): Promise<void>
}

interface ReplicaEvents {
  /** The head has moved. */
  stored: [VersionRecord]
  /** Another version is live, and the lock has been released. */
  applied: [Applied]
  problem: [Problem]
  /** Any of those, or anything else that other members are told of. */
  changed: []
}

interface ReplicaNeeds {
  clock: Clock
  workers: Workers
  tasks: Spawner
  problems: Problems
  signer: Signer
  store: Pick<Store, 'trim' | 'budget'>
  history: ModelHistory
  stored: StoredVersions
  holder: Holder
  /** Those who read the holder's tensors. It changes only within a turn. */
  readers(): Readers
  isFollowed: boolean
}

/**
 * One model on this node. Its *head* is the newest stored version, and the *live* one is what readers see. They differ
 * for a moment at each version, and for longer if loading fails. Nothing else moves either.
 */
export class Replica extends EventEmitter<ReplicaEvents> {
  readonly model: string
  readonly history: ModelHistory
  /** Why this node is behind. */
  problem: Problem | null = null
  /** What was fetched for the live version. */
  fetchedBytes = 0
  readonly #needs: ReplicaNeeds
  readonly #coding: Coding
  readonly #queue = new JobQueue()
  readonly #reloading: BackgroundJob
  readonly #mending: BackgroundJob
  readonly #turn: Turn = {
    advance: (advance) => this.#advance(advance),
    load: () => this.#load(),
    mend: () => this.#mend(),
    retire: () => this.#retire(),
  }
  /** What the commits since the last switch have to tell. */
  #untold: Pick<Applied, 'left' | 'fetchedBytes'> = { left: [], fetchedBytes: 0 }
  #failedLoads = 0
  #isAltered = false
  #halt: WeightSyncError | undefined

  constructor(needs: ReplicaNeeds) {
    super()
    this.model = needs.history.model
    this.history = needs.history
    this.#needs = needs
    this.#coding = { clock: needs.clock, workers: needs.workers, signal: needs.tasks.signal }
    // A failure has been shown as the problem, and has asked for the next try.
    this.#reloading = needs.tasks.job(() => this.inTurn((turn) => turn.load()).catch(() => {}))
    this.#mending = needs.tasks.job(async () => void (await this.inTurn((turn) => turn.mend()).catch(() => {})))
  }

  get headRef(): VersionRef | undefined {
    return this.history.head && refOf(this.history.head)
  }

  get live(): Loaded | undefined {
    return this.#needs.holder.live
  }

  /** The live version if it is the head, and so may be built on. It stays that only within a turn. */
  get current(): Loaded | undefined {
    const {
      live,
      history: { head },
    } = this
    return live && head && idOf(live.version) === idOf(head) && !this.#isAltered ? live : undefined
  }

  /** Whether the head could not be loaded. That is tried again and again. */
  get isStranded(): boolean {
    return this.#failedLoads > 0
  }

  /** Whether a broken invariant has stopped the model. */
  get isHalted(): boolean {
    return this.#halt !== undefined
  }

  /** The signal ends the wait for the turn. */
  inTurn<T>(work: (turn: Turn) => Promise<T>, signal = this.#needs.tasks.signal): Promise<T> {
    const job = async (): Promise<T> => {
      if (this.#halt) throw this.#halt
      return work(this.#turn).catch((error: unknown) => {
        if (hasCode(error, 'broken_invariant')) this.setProblem(error)
        throw error
      })
    }
    return this.#queue.run(job, signal)
  }

  /** Every record about this model is signed here, so that a model which has stopped signs nothing. */
  async sign<R extends Envelope>(body: Body<R>): Promise<R> {
    if (this.#halt) throw this.#halt
    return this.#needs.signer.sign<R>(body)
  }

  /** Something has changed that may let the head be loaded. */
  retryLoading(): void {
    if (this.isStranded) this.#reloading.now()
  }

  /** The live version may have been damaged. */
  mendSoon(): void {
    this.#mending.now()
  }

  setProblem(error: unknown): void {
    const before = this.problem
    const isRepeat = error instanceof Error && before?.message === error.message
    if (this.#halt || isRepeat || (!before && error === undefined)) return
    if (hasCode(error, 'broken_invariant')) this.#halt = error
    this.problem = error === undefined ? null : this.#needs.problems.report(error, { model: this.model })
    if (this.problem) this.emit('problem', this.problem)
    this.emit('changed')
  }

  requireLive(): Loaded {
    return this.#require(this.live)
  }

  requireCurrent(): Loaded {
    return this.#require(this.current)
  }

  /** A retained version, by default the live one. It is not reclaimed until it is released. */
  async open(wanted: VersionRecord | undefined, options: RebuildOptions = {}): Promise<Opened> {
    const { holder, readers, stored } = this.#needs
    while (!holder.isWhole) (await readers().enter(options.signal))()
    const version = wanted ?? this.requireLive().version
    const unprotect = this.history.protect(idOf(version))
    try {
      const opened =
        holder.live && idOf(holder.live.version) === idOf(version) && !this.#isAltered
          ? holder.open()
          : await stored.along(version, options.signal, (route, read) =>
              holder.rebuild(route, read, options, `Rebuilding ${nameOf(version)}`),
            )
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

  #require(loaded: Loaded | undefined): Loaded {
    this.#needs.tasks.signal.throwIfAborted()
    if (loaded) return loaded
    if (this.history.head)
      throw new WeightSyncError(
        'damaged',
        `The stored weights of ${quote(this.model)} cannot be loaded. ${this.problem?.message ?? ''}`,
      )
    const remedy = this.#needs.isFollowed
      ? 'Publish one, or wait for the first.'
      : 'This node does not follow it (--model).'
    throw new WeightSyncError(
      'not_found',
      `Model ${quote(this.model)} has no version here${this.history.log.bytes > 0 ? '' : ' yet'}. ${remedy}`,
    )
  }

  async #advance({ staged, reservation, fetchedBytes, onPending, ...given }: Advance): Promise<void> {
    const { clock, tasks, signer, store } = this.#needs
    const head = given.records[given.records.length - 1]
    await staged?.prepare()
    const left = await this.history.branch.leftBy(given.records)
    const commit = this.history.withinShare(given, store.budget)
    await reservation.forRecords(this.history.bytesToCommit(commit), () => this.history.commit(commit))
    this.#untold = { left: [...left, ...this.#untold.left], fetchedBytes }
    this.emit('stored', head)
    this.emit('changed')
    try {
      // An author lets word of a large change go out before it applies that, so that others fetch meanwhile.
      if (head.author === signer.peer && (head.delta?.changed ?? 0) > SLOW_TO_APPLY) await sleep(clock, 1)
      await this.#switch((lock) => (staged ? staged.commit(head, lock) : this.#fromStore(head, lock)), onPending)
    } catch (cause) {
      if (hasCode(cause, 'stopped', 'broken_invariant')) throw cause
      const message = `This node has stored ${nameOf(head)}, and it goes live once it can be loaded. ${toWeightSyncError(cause).message}`
      throw new WeightSyncError('pending', message, { cause, details: refOf(head) })
    }
    tasks.spawn(store.trim(this.history))
  }

  async #load(): Promise<void> {
    const { head } = this.history
    if (head && !this.current) await this.#switch((lock) => this.#fromStore(head, lock))
  }

  async #mend(): Promise<boolean> {
    const { live } = this
    const altered = live && (await findAltered(live, this.#coding))
    if (!live || altered === undefined) return false
    if (!this.#isAltered) this.#needs.problems.report(alteredIn(live, altered), { model: this.model })
    this.#isAltered = true
    await this.#load()
    return true
  }

  async #retire(): Promise<void> {
    const { holder, readers } = this.#needs
    const unlock = holder.live && (await readers().exclude(holder.live.version, () => {}))
    await this.history
      .retire()
      .then(() => holder.vacate())
      .finally(unlock)
    this.#untold = { left: [], fetchedBytes: 0 }
    this.#failedLoads = 0
    this.#isAltered = false
    this.problem = null
    this.emit('changed')
  }

  async #fromStore(head: VersionRecord, lock: Lock): Promise<Switch> {
    const { holder, stored } = this.#needs
    const atHand = this.live && !this.#isAltered ? idOf(this.live.version) : undefined
    const step: Route | undefined = this.history.routeFrom(atHand, idOf(head), { intact: true })
    if (step && !step.base && step.deltas.length === 1 && this.#failedLoads < 2)
      return makeLive(holder, head, step, stored.reader(), this.#coding, lock)
    holder.requireRoom(head.modelBytes, `Loading ${nameOf(head)}`)
    return stored.along(head, this.#coding.signal, (route, read) =>
      makeLive(holder, head, route, read, this.#coding, lock),
    )
  }

  async #switch(work: (lock: Lock) => Promise<Switch>, onPending?: Advance['onPending']): Promise<void> {
    const head = this.history.head as VersionRecord
    const pending = (error: WeightSyncError): void => {
      this.setProblem(error)
      onPending?.(error)
    }
    const done = await work(() => this.#needs.readers().exclude(head, pending)).catch((error: unknown) => {
      this.#reloading.within(backOff(this.#failedLoads++, RELOAD_MS))
      this.setProblem(error)
      throw error
    })
    const { live } = this
    invariant(live && idOf(live.version) === idOf(head) && this.history.head === head, 'what goes live is the head')
    const untold = this.#untold
    this.#untold = { left: [], fetchedBytes: 0 }
    this.#failedLoads = 0
    this.#isAltered = false
    this.problem = null
    if (!done.before || idOf(done.before.version) !== idOf(head)) {
      this.fetchedBytes = untold.fetchedBytes
      this.emit('applied', { ...done, ...untold, live, forked: untold.left.length > 0 })
    }
    this.emit('changed')
  }
}
