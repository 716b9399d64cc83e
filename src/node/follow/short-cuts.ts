import { hasCode, toWeightSyncError, WeightSyncError } from '../../errors.js'
import { alignedTo } from '../../history/content/aligned.js'
import { withDifference, writeWanted } from '../../history/content/difference.js'
import { decodeLayout } from '../../history/content/layout-piece.js'
import { storedPieces } from '../../history/content/replay.js'
import { type Base, listedBytes } from '../../history/records/base.js'
import {
  describe,
  nameOf,
  type PieceRef,
  type SnapshotRecord,
  type VersionRecord,
} from '../../history/records/model-records.js'
import { decodePieceList } from '../../history/records/piece-list.js'
import { idOf } from '../../history/records/record.js'
import type { Reservation } from '../../history/store/reservation.js'
import type { Layout } from '../../weights/tensors/layout.js'
import { type BlockSource, blocksOf, scanOf, type TensorSource } from '../../weights/tensors/source.js'
import type { Transfer, TransferPlan } from '../transfer/transfer.js'
import type { FollowNeeds } from './following.js'
import type { Seeder } from './seeder.js'

export interface ShortCutsNeeds extends FollowNeeds {
  seeder: Seeder | undefined
}

type Supply = Pick<TransferPlan, 'suppliers' | 'onBytes'>

/** No route begins before it. */
const lastWhole = (lineage: readonly VersionRecord[]): VersionRecord | undefined =>
  lineage.findLast(({ delta }) => !delta)

/**
 * Makes the pieces of a whole copy here, for one catch-up: from a seed, or from a base and the difference. Only pieces
 * whose hashes are signed are stored, so what follows is an ordinary fetch of those that are still missing.
 */
export class ShortCuts {
  readonly #needs: ShortCutsNeeds
  readonly #supply: Supply
  /** The versions whose base has been tried. */
  readonly #tried = new Set<string>()
  readonly #claims: (() => void)[] = []
  #uncounted = 0

  constructor(needs: ShortCutsNeeds, supply: Supply) {
    this.#needs = needs
    this.#supply = supply
  }

  /** Call it before `costOf`. */
  async lookForBase(lineage: readonly VersionRecord[]): Promise<void> {
    const whole = lastWhole(lineage)
    const base = whole?.base
    if (base) await this.#needs.bases.hearOf(base, this.#needs.stopped)
  }

  /** About what it takes to fetch to get a whole version's pieces by way of its base. Infinity if there is no way. */
  readonly costOf = (version: VersionRecord): number => {
    const { bases, seeder } = this.#needs
    const { base } = version
    if (!base || this.#tried.has(idOf(version))) return Infinity
    if (bases.find(base)) return base.bytes
    const likeness = seeder?.likeness(version, base) ?? 0
    if (likeness === 1 || bases.isComing(base, version.model)) return base.bytes
    return likeness > 0 ? base.bytes + (1 - likeness) * version.modelBytes : Infinity
  }

  /** Stores what the seed has of any whole copy that leads to the last of `lineage`. */
  async readSeed(lineage: readonly VersionRecord[], snapshots: readonly SnapshotRecord[]): Promise<void> {
    const last = lineage[lineage.length - 1]
    const copies = [...snapshots, lastWhole(lineage) ?? []].flat()
    // A copy whose lists have been reclaimed cannot be used, and says nothing against the others.
    const unlessGone = (error: unknown): Promise<never> | [] => (hasCode(error, 'gone') ? [] : Promise.reject(error))
    let wanted: PieceRef[] = []
    for (const { pieces } of copies) wanted = wanted.concat(await this.#expand(last, pieces).catch(unlessGone))
    if (wanted.length === 0) return
    const layout = await this.#fetching(last, (transfer) => this.#layoutOf(last, transfer))
    await this.#needs.seeder?.read(last, layout, (aligned) => this.#make(last, blocksOf(aligned), wanted, []))
  }

  /** For a version that has a cost. Whatever goes wrong, it has none afterwards. */
  async takeBase(version: VersionRecord): Promise<void> {
    const { stopped, problems, pieces, bases, seeder } = this.#needs
    const base = version.base as Base
    const likeness = seeder?.likeness(version, base) ?? 0
    this.#tried.add(idOf(version))
    try {
      const held = likeness === 1 ? bases.find(base) : await bases.waitFor(base, version.model, stopped)
      if (!held && likeness === 0) return
      const { layout, difference } = await this.#fetchDifference(version, base)
      const signed = await this.#expand(version, version.pieces)
      const make = (aligned: TensorSource): Promise<string[]> =>
        this.#make(version, withDifference(aligned, difference, storedPieces(pieces)), signed)
      if (!held) return await seeder?.read(version, layout, make, base)
      const opened = await bases.open(held, stopped)
      await make(alignedTo(layout, scanOf(opened.source))).finally(opened.release)
      if (!pieces.hasAll(signed))
        throw new WeightSyncError('wrong_base', 'The difference does not give all of the signed pieces.')
    } catch (cause) {
      stopped.throwIfAborted()
      const { code, message } = toWeightSyncError(cause)
      const failure = `Could not make ${nameOf(version)} from its base, ${describe(base.model, base.version)}`
      problems.report(new WeightSyncError(code, `${failure}, so it is fetched without. ${message}`), {
        model: version.model,
      })
      this.release()
    }
  }

  /** The bytes that have come over the wire since the last call. */
  takeCount(): number {
    const bytes = this.#uncounted
    this.#uncounted = 0
    return bytes
  }

  /** The pieces stay, as those of a broken transfer do, until their room is needed. */
  release(): void {
    for (const letGo of this.#claims.splice(0)) letGo()
  }

  #reservation(version: VersionRecord): Reservation {
    const { model, modelBytes } = version
    const purpose = `Fetching ${nameOf(version)}`
    return this.#needs.room.reservation({ purpose, incoming: { model, modelBytes }, needsSnapshot: false })
  }

  #fetching<T>(version: VersionRecord, work: (transfer: Transfer) => Promise<T>): Promise<T> {
    const plan = { ...this.#supply, model: version.model, author: version.author, pieces: [] }
    return this.#needs.transfers.run(plan, this.#reservation(version), (transfer) =>
      work(transfer).finally(() => {
        this.#uncounted += transfer.takeCount()
      }),
    )
  }

  async #fetch(transfer: Transfer, pieces: readonly PieceRef[]): Promise<void> {
    this.#claims.push(this.#needs.pieces.claim(pieces))
    await transfer.fetch(pieces)
    await transfer.stored(pieces)
  }

  #expand(version: VersionRecord, named: readonly PieceRef[]): Promise<readonly PieceRef[]> {
    this.#claims.push(this.#needs.pieces.claim(named))
    return this.#fetching(version, (transfer) => transfer.expand(named))
  }

  async #layoutOf({ layout, modelBytes }: VersionRecord, transfer: Transfer): Promise<Layout> {
    await this.#fetch(transfer, [layout])
    return decodeLayout(await transfer.read(layout), modelBytes)
  }

  #fetchDifference(version: VersionRecord, base: Base): Promise<{ layout: Layout; difference: PieceRef[] }> {
    return this.#fetching(version, async (transfer) => {
      await this.#fetch(transfer, [base.list])
      const difference = decodePieceList(await transfer.read(base.list), listedBytes(base))
      await this.#fetch(transfer, difference)
      return { layout: await this.#layoutOf(version, transfer), difference }
    })
  }

  /** Room for the `expected` pieces is reserved first, or refused. */
  async #make(
    version: VersionRecord,
    source: BlockSource,
    signed: readonly PieceRef[],
    expected = signed,
  ): Promise<string[]> {
    const { clock, workers, stopped, pieces } = this.#needs
    const reservation = this.#reservation(version)
    this.#claims.push(pieces.claim(signed))
    try {
      await reservation.expect(expected)
      return await writeWanted(source, signed, reservation, { clock, workers, signal: stopped })
    } finally {
      await reservation.release()
    }
  }
}
