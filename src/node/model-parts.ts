import { WeightSyncError } from '../errors.js'
import { makeAck } from '../framing/ack.js'
import type { Position } from '../history/records/member-records.js'
import {
  beats,
  type ContributionRecord,
  type ReceiptRecord,
  refOf,
  type VersionRef,
} from '../history/records/model-records.js'
import { idOf } from '../history/records/record.js'
import { changedNames } from '../weights/weights.js'
import type { ModelEvents, ModelStatus } from './api.js'
import { Follower } from './follow/follower.js'
import type { Network } from './network.js'
import { Announcer } from './publish/announcer.js'
import { Publisher } from './publish/publisher.js'
import { Clients } from './replica/attached-clients.js'
import { toVersion } from './replica/public-version.js'
import { type Applied, Replica } from './replica/replica.js'
import { Intake } from './rounds/intake.js'
import { Learner } from './rounds/learner.js'
import { Merger } from './rounds/merger.js'
import { OpenRound } from './rounds/open-round.js'
import { Chore } from './runtime/waiting.js'
import { Upkeep } from './upkeep/repair.js'

/** A node that has caught up once stays ready through a lag this short, or readiness would flap at every version. */
const TOLERATED_LAG_MS = 30_000
const REVIEW_MS_PER_MEMBER = 2

export type EmitModel = <K extends keyof ModelEvents>(type: K, detail: ModelEvents[K]['detail']) => void

/** Wires the parts that serve one model to one another. */
export class ModelParts {
  readonly network: Network
  readonly replica: Replica
  readonly follower: Follower
  readonly publisher: Publisher
  readonly upkeep: Upkeep
  readonly announcer: Announcer
  readonly clients: Clients
  readonly merger: Merger
  readonly intake: Intake
  readonly learner: Learner
  readonly #emit: EmitModel
  readonly #reviewing: Chore
  #fetchedBytes = 0
  #caughtUp = false
  #behindSince: number | undefined

  constructor(network: Network, model: string, emit: EmitModel) {
    const { core, exchange } = network
    const changed = (): void => {
      this.announcer.soon()
      core.changes.notify()
    }
    const replica = new Replica(core, model, {
      stored: (version) => this.announcer.stored(version),
      applied: (applied) => {
        this.#applied(applied)
        changed()
      },
      problemChanged: () => {
        this.#reportProblem()
        changed()
      },
      fetchMissing: (pieces, signal) => this.follower.fetch(pieces, signal),
    })
    const deliver = async (learner: string, receipt: ReceiptRecord): Promise<void> => {
      await (learner === core.peer ? this.learner.take(receipt) : exchange.request(learner, 'receipt', { receipt }))
    }
    const offer = async (
      writer: string,
      contribution: ContributionRecord,
      attempt: number,
    ): Promise<ReceiptRecord | null> =>
      writer === core.peer
        ? this.intake.offer(contribution, attempt)
        : (await exchange.request(writer, 'offer', { contribution, attempt })).body.receipt
    this.network = network
    this.replica = replica
    this.#emit = emit
    this.#reviewing = new Chore(core, async () => this.#review())
    this.follower = new Follower(network, replica, (done, total) => emit('progress', { phase: 'fetch', done, total }))
    this.publisher = new Publisher(core, replica)
    this.upkeep = new Upkeep(network, replica, this.follower, changed)
    this.announcer = new Announcer(network, replica, () => this.position())
    this.clients = new Clients(changed)
    const round = new OpenRound(network, replica, deliver)
    this.merger = new Merger(network, replica, this.publisher, round)
    this.intake = new Intake(network, replica, round, () => this.merger.review())
    this.learner = new Learner(network, replica, offer)
  }

  /** A head that cannot be loaded is a problem to report, and no reason not to start. */
  async load(): Promise<void> {
    const { replica } = this
    const { core } = this.network
    for (const message of replica.history.damage)
      core.report(new WeightSyncError('damaged', message), { model: replica.model })
    await replica.queue.run(() => replica.restore()).catch((error: unknown) => replica.setProblem(error))
    this.upkeep.repair()
  }

  /** Call it when what other members report has changed. A review reads every report, so one serves for many. */
  review(reported?: VersionRef): void {
    const { head } = this.replica.history
    if (reported && beats(reported, head && refOf(head))) this.follower.review()
    this.#reviewing.within(REVIEW_MS_PER_MEMBER * this.network.board.members.size)
  }

  get live(): VersionRef | null {
    return this.replica.live ? refOf(this.replica.live.version) : null
  }

  /** Whether this node, and every client of it, holds the version that is live. */
  get clientsHold(): boolean {
    return this.clients.slowest(this.live)?.id === this.live?.id
  }

  position(): Position {
    const { model, history, problem, live } = this.replica
    return {
      model,
      // A head that this node cannot load is not one that it can supply.
      head: history.head && (live || !problem) ? refOf(history.head) : null,
      applied: this.clients.slowest(this.live),
      bytes: this.#fetchedBytes,
      snapshot: this.network.supplier.vouchedSnapshots(model)[0]?.version.seq ?? 0,
      problem: problem && { code: problem.code, message: problem.message, time: Date.parse(problem.time) },
    }
  }

  status(): ModelStatus {
    const { live, problem, history, leases } = this.replica
    const lag = this.#lag()
    const tolerated = this.#caughtUp && !problem && performance.now() - (this.#behindSince ?? 0) < TOLERATED_LAG_MS
    return {
      seq: live?.version.seq ?? 0,
      id: this.live?.id ?? null,
      checksum: live?.version.checksum ?? null,
      modelBytes: live?.version.modelBytes ?? 0,
      lag,
      ready: live !== undefined && this.network.neighbours.settled && this.clientsHold && (lag === 0 || tolerated),
      problem,
      transfer: this.follower.transfer,
      pins: Object.fromEntries([...history.pins].map(([name, version]) => [name, { ...version }])),
      leases,
    }
  }

  #review(): void {
    this.#lag()
    this.follower.review()
    this.upkeep.adopt()
    this.merger.review()
  }

  #lag(): number {
    const { head } = this.replica.history
    const known = [this.follower.best, head && refOf(head)].filter((version) => version && beats(version, this.live))
    const lag = Math.max(0, ...known.map((version) => Math.max(1, (version?.seq ?? 0) - (this.live?.seq ?? 0))))
    this.#behindSince = lag === 0 ? undefined : (this.#behindSince ?? performance.now())
    this.#caughtUp ||= lag === 0 && this.live !== null && this.network.exchange.links.size > 0
    return lag
  }

  #reportProblem(): void {
    const { core } = this.network
    const { problem, model, history } = this.replica
    const version = problem?.code === 'pending' && history.head ? refOf(history.head) : this.follower.best
    if (!problem || !version) return
    core.emit(
      'ack',
      makeAck({ from: core.peer, bytesReceived: 0, validFormat: true, error: problem, version: { model, ...version } }),
    )
  }

  #applied(applied: Applied): void {
    const { core } = this.network
    const { before, live, forked, lost, lockMs, fetchedBytes } = applied
    this.upkeep.afterVersion()
    if (before && idOf(before.version) === idOf(live.version)) return
    const version = toVersion(live.version)
    const changed = changedNames(
      before?.version.layout.hash === live.version.layout.hash ? before.weights : undefined,
      live.weights,
    )
    this.#fetchedBytes = fetchedBytes
    this.#behindSince = undefined
    this.#lag()
    this.clients.record(applied, changed)
    this.#emit('version', { version, changed, forked })
    core.emit('version', { version, changed, forked, lockMs, fetchedBytes })
    if (version.author !== core.peer)
      core.emit('ack', makeAck({ from: version.author, bytesReceived: fetchedBytes, validFormat: true, version }))
    if (lost.length > 0) {
      const detail = { lost: lost.map(toVersion), head: version }
      this.#emit('superseded', detail)
      core.emit('superseded', detail)
    }
    this.merger.review()
    this.learner.review()
  }
}
