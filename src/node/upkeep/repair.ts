import { WeightSyncError } from '../../errors.js'
import { encodeLayout } from '../../history/content/layout-piece.js'
import { nameOf, type VersionRecord } from '../../history/records/model-records.js'
import { idOf } from '../../history/records/record.js'
import { piecesOf } from '../../history/records/route.js'
import { isPiece } from '../../history/store/piece-store.js'
import type { JobQueue } from '../../job-queue.js'
import type { Following } from '../follow/following.js'
import { backOff } from '../runtime/back-off.js'
import type { BackgroundJob } from '../runtime/tasks.js'
import type { Snapshots } from './snapshots.js'

/** Soon at first, since a member that has just connected may not have said yet what it has. */
const RETRY_MS = { first: 250, most: 15_000 }

interface RepairNeeds extends Following {
  /** Where snapshots take their turns. */
  snapshotQueue: JobQueue
  snapshots: Snapshots
}

/** Brings back what the store has lost of a model. */
export class Repair {
  readonly #needs: RepairNeeds
  readonly #repairing: BackgroundJob
  #failures = 0

  constructor(needs: RepairNeeds) {
    this.#needs = needs
    this.#repairing = needs.tasks.job(() => this.#repair().catch((error: unknown) => this.#later(error)))
  }

  /** Tells what was found amiss when the folder was opened. */
  reportDamage(): void {
    const {
      problems,
      store,
      replica: { model, history },
    } = this.#needs
    const [first, ...others] = store.missing(history)
    const more = others.length > 0 ? `, and of ${others.length} more` : ''
    const missing =
      first &&
      `Stored pieces of ${nameOf(first.version)} are missing${more}. They will be fetched again from a member that has them.`
    for (const message of [missing ?? [], history.damage].flat())
      problems.report(new WeightSyncError('damaged', message), { model })
  }

  /** Call it when pieces may be missing, or someone who has them may have come. */
  soon(): void {
    this.#failures = 0
    this.#repairing.within(50)
  }

  #later(error?: unknown): void {
    const { problems, replica } = this.#needs
    if (error && this.#failures === 0) problems.report(error, { model: replica.model })
    this.#repairing.within(backOff(this.#failures++, RETRY_MS))
  }

  async #repair(): Promise<void> {
    const { tasks, store, transfers, snapshotQueue, replica, snapshots } = this.#needs
    const { model, history } = replica
    await store.pieces.retryUnreadable()
    await this.#rewriteLayout()
    const hasRecords = await this.#fetchLostRecords().then(
      () => true,
      () => false,
    )
    const missing = store.missing(history).flatMap(({ pieces }) => pieces)
    const hasPieces =
      missing.length === 0 ||
      (await transfers.fetchMissing(model, missing).then(
        () => true,
        () => false,
      ))
    replica.retryLoading()
    for (const version of this.#mustStay())
      if (this.#isAtRisk(version))
        await snapshotQueue.run(async () => this.#isAtRisk(version) && snapshots.makeEarly(version), tasks.signal)
    if (!hasRecords || !hasPieces) this.#later()
  }

  /** The head first, which may have lost even its place among the retained versions. */
  #mustStay(): VersionRecord[] {
    const { history } = this.#needs.replica
    const others = [...history.protectedIds()].flatMap((id) => history.retained.get(id)?.version ?? [])
    return [...new Map([history.head ?? [], others].flat().map((version) => [idOf(version), version])).values()]
  }

  /**
   * With no one to fetch from, the live weights are the only way to it, and would not outlive a restart. Or the way to
   * it leads through a lost companion file of an earlier version, so that nobody else could follow it.
   */
  #isAtRisk(version: VersionRecord): boolean {
    const { store, replica, snapshots } = this.#needs
    const route = replica.history.route(idOf(version), { intact: true })
    if (!route) return snapshots.isOnlyNearLive(version)
    return store.pieces.hasAll(version.files) && !store.pieces.hasAll(piecesOf(route))
  }

  /** No version can be loaded without its layout, which the live weights can spell out again. */
  async #rewriteLayout(): Promise<void> {
    const {
      store: { pieces },
      serving: { live },
    } = this.#needs
    if (!live || pieces.has(live.version.layout.hash)) return
    const bytes = encodeLayout(live.source.layout)
    if (!isPiece(bytes, live.version.layout.hash)) return
    await pieces.put(live.version.layout.hash, bytes)
    await pieces.sync()
  }

  async #fetchLostRecords(): Promise<void> {
    const {
      suppliers,
      records,
      replica: { model, history },
    } = this.#needs
    for (let lost = await history.lostRecord(); lost; lost = await history.lostRecord()) {
      const [record] = await records.versions(model, lost, 1, suppliers.of(model))
      if (!record) throw new WeightSyncError('unavailable', 'No member that is online has the record.')
      await history.recover(record)
    }
  }
}
