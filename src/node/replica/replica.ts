import { EventEmitter } from 'node:events'
import { hasCode, invariant, toWeightSyncError, WeightSyncError } from '../../errors.js'
import { readLayout, storedPieces } from '../../history/content/replay.js'
import { nameOf, refOf, type VersionRecord, type VersionRef } from '../../history/records/model-records.js'
import { type Body, type Envelope, idOf } from '../../history/records/record.js'
import { MAX_LEFT } from '../../history/store/branch.js'
import type { Commit, ModelHistory } from '../../history/store/model-history.js'
import type { Reservation } from '../../history/store/reservation.js'
import { JobQueue } from '../../job-queue.js'
import type { Layout } from '../../weights/tensors/layout.js'
import type { Problem } from '../api.js'
import { backOff } from '../runtime/back-off.js'
import type { BackgroundJob } from '../runtime/tasks.js'
import { sleep } from '../runtime/waiting.js'
import type { Loaded, Opened, OpenOptions, Staged } from './holder.js'
import type { HoldingNeeds } from './holding.js'
import type { Serving } from './serving.js'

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

/** The right to move the head and the live version, which one job has at a time. */
export interface Turn {
  /** Fails with `pending` if the head has moved but is not live. It will be, as soon as that can be done. */
  advance(advance: Advance): Promise<void>
  /** Makes the head live, if it is not and should be. */
  load(): Promise<void>
  /** The head's weights, for as long as the turn lasts. */
  openHead(signal: AbortSignal): Promise<Opened | undefined>
  /** If someone has written to the live tensors, reports that, puts them right, and says so. */
  mend(): Promise<boolean>
  /** Leaves the model with no head and no live version. */
  retire(): Promise<void>
}

interface ReplicaEvents {
  /** The head has moved. */
  stored: [VersionRecord]
  /** The new head is live too, if it is to be. `left` were on the branch before, and no longer are. */
  settled: [head: VersionRecord, left: VersionRecord[]]
  problem: [Problem]
  /** Any of those, or anything else that other members are told of. */
  changed: []
}

interface ReplicaNeeds extends HoldingNeeds {
  serving: Serving
}

/**
 * One model on this node. Its *head* is the newest stored version, and the *live* one is what readers see. They differ
 * for a moment at each version, for longer if loading fails, and for good on a channel or under a hold.
 */
export class Replica extends EventEmitter<ReplicaEvents> {
  readonly model: string
  readonly history: ModelHistory
  /** Why this node is behind. */
  problem: Problem | null = null
  /** What was fetched for the live version. */
  fetchedBytes = 0
  /** This node's own versions that were the last to lose a fork, newest first. */
  lost: VersionRef[] = []
  readonly #needs: ReplicaNeeds
  readonly #queue = new JobQueue()
  readonly #reloading: BackgroundJob
  readonly #mending: BackgroundJob
  readonly #turn: Turn = {
    advance: (advance) => this.#advance(advance),
    load: () => this.#load(),
    openHead: (signal) => this.#openHead(signal),
    mend: () => this.#mend(),
    retire: () => this.#retire(),
  }
  /** What the commits since the last switch have to tell. */
  #untold = { left: [] as VersionRecord[], fetchedBytes: 0 }
  /** The head's, if that is not live. */
  #layout: { hash: string; layout: Layout } | undefined
  #unreported: VersionRef[] = []
  #failedLoads = 0
  #halt: WeightSyncError | undefined

  constructor(needs: ReplicaNeeds) {
    super()
    this.model = needs.history.model
    this.history = needs.history
    this.#needs = needs
    // A failure has been shown as the problem, and has asked for the next try.
    this.#reloading = needs.tasks.job(() => this.inTurn((turn) => turn.load()).catch(() => {}))
    this.#mending = needs.tasks.job(async () => {
      const again = (): void => this.#mending.within(RELOAD_MS.most)
      await this.inTurn((turn) => turn.mend()).catch(() => needs.serving.isApart && again())
    })
  }

  get headRef(): VersionRef | undefined {
    return this.history.head && refOf(this.history.head)
  }

  /** The live version if it goes with the head and is there, and so may be built on. It stays that only within a turn. */
  get current(): Loaded | undefined {
    const { serving } = this.#needs
    return !serving.isApart && this.headRef && serving.isAt(this.headRef) ? serving.live : undefined
  }

  /** The newest version that it has finished with. */
  get settled(): VersionRecord | undefined {
    const { serving } = this.#needs
    return serving.isApart ? this.history.head : serving.live?.version
  }

  /** The head, if a delta can follow it here. */
  get atHand(): VersionRecord | undefined {
    const { head } = this.history
    if (!this.#needs.serving.isApart) return this.current?.version
    return head && this.history.route(idOf(head), { intact: true }) ? head : undefined
  }

  /** That of the `settled` version. */
  get layout(): Layout | undefined {
    const { live } = this.#needs.serving
    const hash = this.settled?.layout.hash
    return live?.version.layout.hash === hash
      ? live?.source.layout
      : this.#layout?.hash === hash
        ? this.#layout?.layout
        : undefined
  }

  /** Whether the head's weights cannot be had. That is tried again and again. */
  get isStranded(): boolean {
    return this.#needs.serving.isApart ? this.history.head !== undefined && !this.atHand : this.#failedLoads > 0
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

  /** Its own versions that have lost a fork since the last call. */
  takeLost(): VersionRef[] {
    return this.#unreported.splice(0)
  }

  requireLive(): Loaded {
    return this.#needs.serving.requireLive(this.problem)
  }

  lackOfHead(): WeightSyncError {
    return this.#needs.serving.lackOfHead(this.problem)
  }

  /** A retained version, by default the live one. It is not reclaimed until it is released. */
  open(wanted: VersionRecord | undefined, options: OpenOptions = {}): Promise<Opened> {
    return this.#needs.serving.open(() => wanted ?? this.requireLive().version, options)
  }

  async #advance({ staged, reservation, fetchedBytes, onPending, ...given }: Advance): Promise<void> {
    const { clock, tasks, signer, store } = this.#needs
    const head = given.records[given.records.length - 1]
    const left = await this.history.branch.leftBy(given.records)
    const commit = this.history.withinShare(given, store.budget)
    await reservation.forRecords(this.history.bytesToCommit(commit), () => this.history.commit(commit))
    this.#untold = { left: [...left, ...this.#untold.left], fetchedBytes }
    this.#noteLost(
      left.filter(({ author }) => author === signer.peer),
      head,
    )
    this.emit('stored', head)
    this.emit('changed')
    try {
      // An author lets word of a large change go out before it applies that, so that others fetch meanwhile.
      if (staged && head.author === signer.peer && (head.delta?.changed ?? 0) > SLOW_TO_APPLY) await sleep(clock, 1)
      await this.#settle(head, { staged, onPending })
    } catch (cause) {
      if (hasCode(cause, 'stopped', 'broken_invariant')) throw cause
      const message = `This node has stored ${nameOf(head)}, and it goes live once it can be loaded. ${toWeightSyncError(cause).message}`
      throw new WeightSyncError('pending', message, { cause, details: refOf(head) })
    }
    tasks.spawn(store.trim(this.history))
  }

  #noteLost(lost: VersionRecord[], head: VersionRecord): void {
    if (lost.length === 0) return
    this.lost = lost.map(refOf)
    this.#unreported = [...lost.map(refOf), ...this.#unreported].slice(0, MAX_LEFT)
    const more = lost.length > 1 ? ` and ${lost.length - 1} before it` : ''
    const message = `This node's ${nameOf(lost[0])}${more} lost a fork to version ${head.seq}. To bring those weights back, roll back to its id.`
    this.#needs.problems.report(new WeightSyncError('head_moved', message), { model: this.model })
  }

  async #load(): Promise<void> {
    const { head } = this.history
    if (head && !this.current) await this.#settle(head)
  }

  async #openHead(signal: AbortSignal): Promise<Opened | undefined> {
    const { head } = this.history
    if (head && this.#needs.serving.isApart) return this.open(head, { signal })
    await this.#load()
    return this.current && { ...this.current, release: () => {} }
  }

  async #mend(): Promise<boolean> {
    const { serving } = this.#needs
    const { live } = serving
    if (!live || !(await serving.check())) return false
    await (serving.isApart
      ? serving.moveTo(live.version, { onPending: (error) => serving.setProblem(error) })
      : this.#load())
    return true
  }

  async #retire(): Promise<void> {
    await this.#needs.serving.vacate(() => this.history.retire())
    this.#untold = { left: [], fetchedBytes: 0 }
    this.#failedLoads = 0
    this.problem = null
    this.lost = []
    this.emit('changed')
  }

  async #settle(head: VersionRecord, { staged, onPending }: Partial<Advance> = {}): Promise<void> {
    const { store, serving } = this.#needs
    const { left, fetchedBytes } = this.#untold
    const pending = (error: WeightSyncError): void => {
      this.setProblem(error)
      onPending?.(error)
    }
    const isNews = serving.isApart || !serving.live || idOf(serving.live.version) !== idOf(head)
    if (isNews) this.fetchedBytes = fetchedBytes
    if (!serving.isApart) {
      const move = { staged, onPending: pending, forked: left.length > 0, fetchedBytes }
      await serving.moveTo(head, move).catch((error: unknown) => {
        this.#reloading.within(backOff(this.#failedLoads++, RELOAD_MS))
        this.setProblem(error)
        throw error
      })
    } else if (!this.layout) {
      const layout = await readLayout(head, storedPieces(store.pieces)).catch(() => undefined)
      this.#layout = layout && { hash: head.layout.hash, layout }
    }
    invariant(this.history.head === head, 'the head stays where it is during a turn')
    this.#untold = { left: [], fetchedBytes: 0 }
    this.#failedLoads = 0
    // A head that stays apart is not loaded, so no failure to do that would say so.
    const lost = `Stored pieces of the head, ${nameOf(head)}, are lost. Start a member that has it, or publish a new one.`
    if (this.isStranded) this.setProblem(new WeightSyncError('damaged', lost))
    else this.problem = null
    if (isNews) this.emit('settled', head, left)
    this.emit('changed')
  }
}
