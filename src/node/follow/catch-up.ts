// One attempt to bring a replica to a version that another member has.
import { hasCode, WeightSyncError } from '../../errors.js'
import { checkChecksum, EntryCursor, stageDelta } from '../../history/content/payload.js'
import { checkLink, nameOf, patchInPlace, readWhole } from '../../history/content/replay.js'
import {
  beats,
  parentOf,
  payloadOf,
  refOf,
  sizeOf,
  type VersionRecord,
  type VersionRef,
} from '../../history/records/model-records.js'
import { idOf } from '../../history/records/record.js'
import { Update } from '../../weights/update.js'
import type { Network } from '../network.js'
import type { Replica } from '../replica/replica.js'
import { type Transfer, withTransfer } from '../transfer/transfer.js'
import { type FetchPlan, firstStep, planFetch } from './fetch-plan.js'
import { fetchLineage, fetchSnapshots } from './lineage.js'

/** More than lie between two snapshots. */
const OWN_ANCESTORS = 256

export interface Target {
  version: VersionRef
  /** Members whose head is this or later, the best placed first. */
  suppliers(): string[]
  /** What came with the announcement, not yet checked. */
  given?: { version: VersionRecord; pieces: ReadonlyMap<string, Uint8Array> }
  onBytes(done: number, total: number): void
}

export class CatchUp {
  readonly #network: Network
  readonly #replica: Replica
  readonly #target: Target
  readonly #gone = new Set<string>()
  /** The records that the log may lack. */
  #fresh: VersionRecord[] = []
  #counted = 0

  constructor(network: Network, replica: Replica, target: Target) {
    this.#network = network
    this.#replica = replica
    this.#target = target
  }

  /** Ends quietly if the head moves by other means meanwhile. */
  async run(): Promise<void> {
    const { signal, store } = this.#network.core
    const { model } = this.#replica
    const { version, suppliers, given, onBytes } = this.#target
    await this.#aimAt(version, given?.version)
    let failure: unknown
    let isTight = false
    while (this.#improves(this.#last)) {
      const whole = await this.#plan()
      // A run of deltas must not take the room of a snapshot that falls due within it.
      if (whole && !whole.base) isTight ||= store.lacksRoomFor(sizeOf(whole.pieces) + this.#last.modelBytes)
      const plan = whole && isTight ? firstStep(whole) : whole
      const last = this.#last
      if (!plan)
        throw (
          failure ??
          new WeightSyncError('unavailable', `No member that is online has a snapshot that leads to ${nameOf(last)}.`)
        )
      const raw = new Set((plan.snapshot ?? plan.base)?.pieces.map(({ hash }) => hash))
      const purpose = `Fetching ${nameOf(last)}`
      const fetch = {
        model,
        pieces: plan.pieces,
        suppliers,
        author: last.author,
        raw,
        onBytes,
        purpose,
        given: given?.pieces,
      }
      this.#counted = 0
      try {
        return await withTransfer(this.#network, fetch, signal, (transfer) =>
          plan.base ? this.#rebuild(plan, transfer) : this.#step(plan, transfer),
        )
      } catch (error) {
        const first = firstStep(plan)
        if (
          hasCode(error, 'over_budget') &&
          first.deltas.length < plan.deltas.length &&
          (!first.base || this.#improves(first.base))
        ) {
          isTight = true
          continue
        }
        if (!hasCode(error, 'gone', 'unavailable')) throw error
        failure = new WeightSyncError(error.code, `Cannot fetch ${nameOf(last)}. ${error.message}`)
        this.#gone.add(String(error.details.hash))
        // With nobody to ask, another route would fare no better.
        if (error.code === 'unavailable' || this.#gone.size > 8) throw failure
      }
    }
  }

  get #last(): VersionRecord {
    return this.#fresh[this.#fresh.length - 1]
  }

  async #aimAt(version: VersionRef, given?: VersionRecord): Promise<void> {
    const { authority } = this.#network.core
    const { history, live } = this.#replica
    const all = !live && history.head !== undefined
    this.#fresh = await fetchLineage(this.#network, history, version, {
      suppliers: this.#target.suppliers(),
      given,
      all,
    })
    const last = this.#last
    if (!authority.mayBeHead(last) && (authority.isPastCutoff(last) || !(await history.branch.includes(version)))) {
      throw new WeightSyncError(
        'revoked',
        `Refused ${nameOf(last)}: its author, ${last.author}, is no longer a writer.`,
      )
    }
    history.expectedBytes = last.modelBytes
  }

  #improves(version: VersionRecord): boolean {
    const { head } = this.#replica.history
    if (!head || beats(refOf(version), refOf(head))) return true
    return idOf(version) === idOf(head) ? !this.#replica.live : this.#network.core.authority.isPastCutoff(head)
  }

  async #plan(): Promise<FetchPlan | undefined> {
    const { history, live, model } = this.#replica
    const { pieces } = this.#network.core.store
    const situation = { live: live && idOf(live.version), has: (hash: string) => pieces.has(hash), gone: this.#gone }
    const simple = planFetch({ ...situation, lineage: this.#fresh, snapshots: [] })
    // No snapshot can be much cheaper than one whole copy, or than deltas that are small beside the model.
    const last = this.#last
    if (simple && (simple.deltas.length + (simple.base ? 1 : 0) === 1 || simple.cost < last.modelBytes / 2))
      return simple

    const theirs = await fetchSnapshots(this.#network, model, this.#target.suppliers())
    // A fast writer may have moved on, and reclaimed the way to the target. Its newest snapshot is then the better aim.
    const [newest] = theirs.toSorted((a, b) => b.version.seq - a.version.seq)
    if (newest && newest.version.seq > last.seq) await this.#aimAt(newest.version)

    const older: VersionRecord[] = []
    const anchor = parentOf(this.#fresh[0])
    const from = anchor && (await history.record(anchor))
    for await (const version of from ? history.branch.walk(from) : []) if (older.push(version) === OWN_ANCESTORS) break
    const snapshots = [...history.snapshots.values(), ...theirs]
    return planFetch({ ...situation, lineage: [...older.reverse(), ...this.#fresh], snapshots })
  }

  /** The records that lead from this node's log up to a version. */
  #recordsTo(version: VersionRecord): VersionRecord[] {
    return [...this.#fresh.filter(({ seq }) => seq < version.seq), version]
  }

  #takeCount(transfer: Transfer): number {
    const bytes = transfer.fetchedBytes - this.#counted
    this.#counted = transfer.fetchedBytes
    return bytes
  }

  /** Applies deltas one by one, so that a follower which cannot keep up still moves on. */
  async #step({ deltas }: FetchPlan, transfer: Transfer): Promise<void> {
    const { core } = this.#network
    const replica = this.#replica
    for (const version of deltas) {
      // A writer must not keep its own publishes waiting on the network. Others decode as the pieces come.
      if (core.role === 'writer') await transfer.stored(payloadOf(version))
      const apply = async (): Promise<boolean> => {
        const { live } = replica
        if (!live || idOf(live.version) !== version.parent) return false
        checkLink(live.version, version)
        const allowance = core.memory.allowance(`Applying ${nameOf(version)}`)
        try {
          const update = new Update(live.weights, allowance, core.options.sharedMemory ?? false)
          await stageDelta(update, new EntryCursor(version.pieces, transfer.read), { signal: core.signal })
          checkChecksum(update.hashes, version.checksum, nameOf(version))
          await transfer.stored(payloadOf(version))
          await replica.advance({
            records: [version],
            payloads: [version],
            next: update,
            fetchedBytes: this.#takeCount(transfer),
          })
          return true
        } finally {
          allowance.release()
        }
      }
      const applyOrMend = (): Promise<boolean> =>
        apply().catch(async (error: unknown) => {
          if (hasCode(error, 'checksum_mismatch', 'malformed') && (await replica.mend())) return apply()
          throw error
        })
      if (!(await replica.queue.run(applyOrMend, core.signal))) return
    }
  }

  /** Builds the weights aside, and makes live only the newest that it reaches. */
  async #rebuild(route: FetchPlan & { base: VersionRecord }, transfer: Transfer): Promise<void> {
    const { core } = this.#network
    const { base, snapshot } = route
    const pass = { signal: core.signal, shared: core.options.sharedMemory }
    const allowance = core.memory.allowance(`Loading ${nameOf(base)}`)
    try {
      allowance.take(base.modelBytes)
      const weights = await readWhole(route, transfer.read, pass)
      await transfer.stored(payloadOf(base, snapshot?.pieces))
      const reached = [base]
      let shortfall: unknown
      for (const delta of route.deltas) {
        shortfall = await transfer.stored(payloadOf(delta)).catch((error: unknown) => error)
        if (shortfall) break
        checkLink(base, delta)
        await patchInPlace(weights, delta, transfer.read, pass)
        await transfer.stored(payloadOf(delta))
        reached.push(delta)
      }
      const version = reached[reached.length - 1]
      await this.#replica.queue.run(async () => {
        if (!this.#improves(version)) return
        const payloads = snapshot ? reached.slice(1) : reached
        await this.#replica.advance({
          records: this.#recordsTo(version),
          payloads,
          snapshot,
          next: weights,
          fetchedBytes: this.#takeCount(transfer),
        })
      }, core.signal)
      if (shortfall) throw shortfall
    } finally {
      allowance.release()
    }
  }
}
