import { hasCode, toWeightSyncError, WeightSyncError } from '../../errors.js'
import { alteredError, encodeLayout, writeWhole } from '../../history/content/payload.js'
import { nameOf } from '../../history/content/replay.js'
import { refOf, type SnapshotRecord } from '../../history/records/model-records.js'
import { idOf } from '../../history/records/record.js'
import { isPiece } from '../../history/store/piece-store.js'
import type { Store } from '../../history/store/store.js'
import { sourceOfWeights } from '../../weights/weights.js'
import type { Follower } from '../follow/follower.js'
import { fetchLineage, fetchSnapshots } from '../follow/lineage.js'
import type { Network } from '../network.js'
import type { Held, Replica } from '../replica/replica.js'
import { Chore } from '../runtime/waiting.js'

const AUDIT_EVERY_MS = 60_000
const REPAIR_AFTER_MS = { first: 250, most: 15_000 }
const AFTER_FAILURE_MS = 5000
/** A snapshot, and the deltas that can come before the next one is due. */
const ROOM_IN_MODELS = 3

/** A model's background work: snapshots, repairs of the store, and checks that nobody has written to the live tensors. */
export class Upkeep {
  readonly #network: Network
  readonly #replica: Replica
  readonly #follower: Follower
  readonly #changed: () => void
  readonly #repairing: Chore
  readonly #adopting: Chore
  #writing: { seq: number; done: Promise<void> } | undefined
  #failedAt = -Infinity
  #asked = ''
  #repairAfterMs = REPAIR_AFTER_MS.first

  constructor(network: Network, replica: Replica, follower: Follower, changed: () => void) {
    this.#network = network
    this.#replica = replica
    this.#follower = follower
    this.#changed = changed
    const { core } = network
    this.#repairing = new Chore(core, () => this.#repair())
    this.#adopting = new Chore(core, () => this.#adopt())
    const audit: Chore = new Chore(core, async () => {
      audit.within(AUDIT_EVERY_MS)
      await replica.queue.run(() => replica.mend(), core.signal)
    })
    audit.within(AUDIT_EVERY_MS)
    const [first, ...others] = this.#missing()
    if (!first) return
    const more = others.length > 0 ? `, and of ${others.length} more` : ''
    const message = `Stored pieces of ${nameOf(first.version)} are missing${more}. They will be fetched again from a member that has them.`
    core.report(new WeightSyncError('damaged', message), { model: replica.model })
  }

  /** Call it when a version has gone live. It takes the next turn in the queue, ahead of the next version. */
  afterVersion(): void {
    if (this.#isDue()) this.#snapshot(() => this.#isDue())
  }

  /** Call it when pieces may be missing, or someone who has them may have come. */
  repair(): void {
    this.#repairAfterMs = REPAIR_AFTER_MS.first
    this.#repairing.within(50)
  }

  /** Call it when a member may have a writer's signature for a snapshot that this node made for itself. */
  adopt(): void {
    this.#adopting.now()
  }

  /** Every node copies its own memory at the versions that their authors mark, so all make the same pieces. */
  #isDue(): boolean {
    const { live, history } = this.#replica
    if (!live?.version.delta || performance.now() - this.#failedAt < AFTER_FAILURE_MS) return false
    const dueAt = live.version.seq - live.version.delta.run
    return Math.max(history.route(idOf(live.version))?.base.seq ?? 0, this.#writing?.seq ?? 0) < dueAt
  }

  #snapshot(isNeeded: () => boolean): void {
    const { core } = this.#network
    const replica = this.#replica
    const begin = async (): Promise<void> => {
      await this.#writing?.done
      if (!replica.live || !isNeeded()) return
      const held = await replica.hold(replica.live.version, {})
      const done = this.#write(held).finally(() => {
        held.release()
        this.#writing = undefined
      })
      this.#writing = { seq: held.version.seq, done }
      core.spawn(done)
      const { modelBytes } = held.version
      // The next version would have to copy what the snapshot is reading. Without room for that, it waits. So it does
      // if it could take the snapshot's place on disk, for only the snapshot lets the deltas before it be reclaimed.
      if (core.memory.used + modelBytes > core.memory.budget || core.store.lacksRoomFor(ROOM_IN_MODELS * modelBytes))
        await done
    }
    core.spawn(replica.queue.run(begin, core.signal))
  }

  async #write({ version, weights }: Held): Promise<void> {
    const { core } = this.#network
    const { model, history } = this.#replica
    const reservation = core.store.reservation(`A snapshot of ${nameOf(version)}`)
    try {
      const pieces = await writeWhole(
        sourceOfWeights(weights),
        reservation,
        { signal: core.signal },
        (block, _, hash) => {
          if (hash !== weights.hashes[block.index]) throw alteredError(block.tensor.name)
        },
      )
      await reservation.flush()
      const body = { type: 'snapshot', model, version: refOf(version), pieces, credential: core.credential } as const
      await history.addSnapshot(await core.signer.sign<SnapshotRecord>(body))
      this.#changed()
      this.adopt()
    } catch (error) {
      this.#failedAt = performance.now()
      core.report(error, { model })
      if (hasCode(error, 'checksum_mismatch'))
        core.spawn(this.#replica.queue.run(() => this.#replica.mend(), core.signal))
    } finally {
      await reservation.release()
    }
  }

  async #adopt(): Promise<void> {
    const { core, board, supplier } = this.#network
    const { model, history } = this.#replica
    const vouched = supplier.vouchedSnapshots(model)[0]?.version.seq ?? 0
    const own = [...history.snapshots.values()].filter(({ version }) => version.seq > vouched)
    if (own.length === 0) return
    const oldest = Math.min(...own.map(({ version }) => version.seq))
    const peers = board
      .followers(model)
      .filter(({ positions }) => (positions.get(model)?.position.snapshot ?? 0) >= oldest)
    const question = JSON.stringify([
      own.map(idOf),
      core.authority.roster?.counter,
      peers.map(({ positions }) => positions.get(model)?.position.snapshot),
    ])
    if (peers.length === 0 || question === this.#asked) return
    this.#asked = question
    const { links } = this.#network.exchange
    const nearestFirst = peers.map(({ peer }) => peer).sort((a, b) => Number(links.has(b)) - Number(links.has(a)))
    for (const snapshot of await fetchSnapshots(this.#network, model, nearestFirst)) {
      const held = history.snapshots.get(snapshot.version.id)
      if (
        !held ||
        supplier.isVouched(held) ||
        String(held.pieces.map(({ hash }) => hash)) !== String(snapshot.pieces.map(({ hash }) => hash))
      )
        continue
      await history.addSnapshot(snapshot).finally(core.store.pieces.hold(snapshot.pieces))
      this.#changed()
    }
  }

  /** Soon at first, since a member that has just connected may not have said yet what it holds. */
  #repairLater(): void {
    this.#repairing.within(this.#repairAfterMs)
    this.#repairAfterMs = Math.min(REPAIR_AFTER_MS.most, 2 * this.#repairAfterMs)
  }

  #missing(): ReturnType<Store['missing']> {
    return this.#network.core.store.missing(this.#replica.history)
  }

  /** No version can be loaded without its layout, which the live weights can spell out again. */
  async #rewriteLayout(): Promise<void> {
    const { pieces } = this.#network.core.store
    const { live } = this.#replica
    if (!live || pieces.has(live.version.layout.hash)) return
    const bytes = encodeLayout(live.weights.layout)
    if (!isPiece(bytes, live.version.layout.hash)) return
    await pieces.put(live.version.layout.hash, bytes)
    await pieces.sync()
  }

  async #fetchLostRecords(): Promise<void> {
    const { history, model } = this.#replica
    for (let lost = await history.lostRecord(); lost; lost = await history.lostRecord()) {
      const suppliers = this.#network.board.followers(model).map(({ peer }) => peer)
      const lineage = await fetchLineage(this.#network, history, lost, { suppliers, all: false })
      await history.recover(lineage[lineage.length - 1])
    }
  }

  async #repair(): Promise<void> {
    const { core } = this.#network
    const replica = this.#replica
    const { history } = replica
    await this.#rewriteLayout()
    await this.#fetchLostRecords().catch(() => this.#repairLater())
    const missing = this.#missing()
    if (missing.length === 0 && (replica.live || !history.head)) return
    const failure = await this.#follower
      .fetch(missing.flatMap(({ pieces }) => pieces))
      .catch((error: unknown) => toWeightSyncError(error))
    if (failure) this.#repairLater()
    if (!replica.live) {
      const restore = async (): Promise<void> => (replica.live ? undefined : replica.restore())
      await replica.queue.run(restore, core.signal).catch((error: unknown) => {
        replica.setProblem(error)
        this.#repairLater()
      })
      return
    }
    // With no one to fetch from, the live weights are the only whole copy, and would not outlive a restart.
    const isAtRisk = (): boolean => {
      const head = replica.live?.version
      return head !== undefined && !history.route(idOf(head), true)
    }
    if (failure && isAtRisk()) this.#snapshot(isAtRisk)
  }
}
