import { EventEmitter } from 'node:events'
import { hasCode } from '../../errors.js'
import { checkUnaltered } from '../../history/content/checks.js'
import { routeBytes, streamRoute } from '../../history/content/replay.js'
import { writeWhole } from '../../history/content/write-payload.js'
import {
  nameOf,
  refOf,
  type SnapshotRecord,
  sizeOf,
  snapshotDueAt,
  type VersionRecord,
} from '../../history/records/model-records.js'
import { idOf } from '../../history/records/record.js'
import { endOf, type WholeRoute } from '../../history/records/route.js'
import type { JobQueue } from '../../job-queue.js'
import type { VersionSource } from '../../weights/tensors/source.js'
import type { Opened } from '../replica/holder.js'
import type { Holding } from '../replica/holding.js'
import { backOff } from '../runtime/back-off.js'
import type { BackgroundJob } from '../runtime/tasks.js'

const RETRY_MS = { first: 5000, most: 60_000 }
/** After a dense step, followers and clients get the processor first, for about as long as they need to take it. */
const REST = { fromShare: 1 / 8, bytesPerMs: 400_000, mostMs: 5000 }

interface SnapshotsNeeds extends Holding {
  /** The node's models take turns here, since it keeps room for one snapshot. */
  snapshotQueue: JobQueue
}

/**
 * Makes a model's snapshots. Every node copies the very versions that their authors mark, so all make the same pieces,
 * and one writer's signature serves them all.
 */
export class Snapshots extends EventEmitter<{ changed: [] }> {
  readonly #needs: SnapshotsNeeds
  readonly #making: BackgroundJob
  /** The newest marked version, as it was live. Without it, the snapshot is made from the store. */
  #marked: Opened | undefined
  #failures = 0

  constructor(needs: SnapshotsNeeds) {
    super()
    this.#needs = needs
    const { tasks, snapshotQueue, replica, holder } = needs
    this.#making = tasks.job(() => snapshotQueue.run(() => this.makeDue(), tasks.signal))
    replica.on('settled', (head) => {
      const due = this.#due()
      const isLiveDue = due && replica.current && idOf(due) === idOf(head)
      if (isLiveDue) {
        this.#marked?.release()
        this.#marked = holder.open({ isBrief: true, isLight: true })
      }
      if (!due || (!this.#marked && this.#failures > 0)) return
      const { pieces, modelBytes } = head
      // With less memory the next step would wait for it.
      const mayRest = isLiveDue && holder.fitsBeside(modelBytes)
      if (mayRest && sizeOf(pieces) >= REST.fromShare * modelBytes)
        this.#making.within(Math.min(REST.mostMs, modelBytes / REST.bytesPerMs))
      else this.#making.now()
    })
  }

  get model(): string {
    return this.#needs.replica.model
  }

  /**
   * The version whose snapshot would let the store reclaim most, beyond its own size. Like the head, one that must stay
   * for a pin or an open round keeps the deltas before it until it has a snapshot itself.
   */
  bestCut(): { version: VersionRecord; gain: number } | undefined {
    const { history } = this.#needs.replica
    const routes = [...history.protectedIds()].flatMap((id) => history.route(id) ?? [])
    const cuts = routes.map((route) => {
      const version = endOf(route)
      const others = routes.filter(({ deltas }) => !deltas.includes(version))
      const kept = new Set(others.flatMap(({ base, deltas }) => [base, ...deltas]))
      const freed = route.deltas.filter((delta) => !kept.has(delta))
      const bytes = freed.reduce((sum, { pieces }) => sum + sizeOf(pieces), history.bytesOfRecords(freed))
      return { version, gain: bytes - (kept.has(route.base) ? version.modelBytes : 0) }
    })
    return cuts.filter(({ gain }) => gain > 0).sort((a, b) => b.gain - a.gain)[0]
  }

  /** Call it in the snapshots' queue. It never rejects. */
  async makeDue(): Promise<void> {
    const [due, marked] = [this.#due(), this.#marked]
    this.#marked = undefined
    const opened = due && marked && idOf(marked.version) === idOf(due) ? marked : undefined
    if (!opened) marked?.release()
    if (due) await this.#make(due, opened)
  }

  /** Of a version that is not marked. Call it in the snapshots' queue. It never rejects. */
  makeEarly(version: VersionRecord): Promise<void> {
    return this.#make(version, undefined)
  }

  /** Whether every route to it is damaged, and yet the live version is it, or leads to it by deltas. */
  isOnlyNearLive(version: VersionRecord): boolean {
    const { stored, replica, serving } = this.#needs
    if (replica.history.route(idOf(version), { intact: true })) return false
    return serving.isAt(refOf(version)) || (!!serving.sound && !!stored.path(idOf(serving.sound.version), version))
  }

  #route(): WholeRoute | undefined {
    const { history } = this.#needs.replica
    return history.head && history.route(idOf(history.head))
  }

  #due(): VersionRecord | undefined {
    const { history } = this.#needs.replica
    const { head } = history
    if (!head || history.baseOf(idOf(head))?.seq === snapshotDueAt(head)) return undefined
    return this.#route()?.deltas.find(({ seq }) => seq === snapshotDueAt(head))
  }

  async #make(version: VersionRecord, marked: Opened | undefined): Promise<void> {
    const { tasks, problems, replica, serving, holder } = this.#needs
    const isLive = serving.sound && serving.isAt(refOf(version))
    const opened = marked ?? (isLive ? holder.open({ isBrief: true, isLight: true }) : undefined)
    try {
      await (opened ? this.#write(version, opened.source).finally(opened.release) : this.#writeFromStore(version))
      this.#failures = 0
      this.emit('changed')
    } catch (error) {
      if (this.#failures === 0) problems.report(error, { model: this.model })
      if (hasCode(error, 'broken_invariant')) replica.setProblem(error)
      if (hasCode(error, 'checksum_mismatch')) tasks.spawn(replica.inTurn((turn) => turn.mend()))
      this.#making.within(backOff(this.#failures++, RETRY_MS))
    }
  }

  async #writeFromStore(version: VersionRecord): Promise<void> {
    const { tasks, stored, inTransit, replica } = this.#needs
    if (this.isOnlyNearLive(version)) {
      const opened = await replica.open(version, { signal: tasks.signal })
      return this.#write(version, opened.source).finally(opened.release)
    }
    return stored.along(version, tasks.signal, async (route, read) => {
      const source = await streamRoute(route, read)
      const giveBack = await inTransit.takeInTurn(routeBytes(route), `A snapshot of ${nameOf(version)}`, tasks.signal)
      await this.#write(version, source, source.finish).finally(giveBack)
    })
  }

  async #write(version: VersionRecord, source: VersionSource, finish?: () => Promise<void>): Promise<void> {
    const { clock, workers, tasks, identity, store, replica } = this.#needs
    const { model, history } = replica
    const reservation = store.reservation(`A snapshot of ${nameOf(version)}`)
    try {
      const written = await writeWhole(source, reservation, { clock, workers, signal: tasks.signal }, (span, _, sums) =>
        checkUnaltered(source, span, sums),
      )
      await finish?.()
      const pieces = await reservation.listed(written.pieces, version.modelBytes)
      await reservation.flush()
      const { credential } = identity
      const snapshot = await replica.sign<SnapshotRecord>({
        type: 'snapshot',
        model,
        version: refOf(version),
        pieces,
        credential,
      })
      await reservation.forRecords(history.bytesOfSnapshot(snapshot), () => history.addSnapshot(snapshot))
    } finally {
      await reservation.release()
    }
  }
}
