import { hasCode, WeightSyncError } from '../../errors.js'
import { falseRecordOf } from '../../history/content/checks.js'
import {
  nameOf,
  parentOf,
  refOf,
  type SnapshotRecord,
  type VersionRecord,
  type VersionRef,
} from '../../history/records/model-records.js'
import { idOf } from '../../history/records/record.js'
import { endOf } from '../../history/records/route.js'
import { type Applier, recordsUpTo } from './applier.js'
import { improves } from './choose-head.js'
import { cutShort, type FetchPlan, fetchPlans, firstStep } from './fetch-plan.js'
import { fetchLineage, type Lineage } from './lineage.js'
import type { Previewed } from './preview.js'
import type { Previews } from './previews.js'
import { ShortCuts, type ShortCutsNeeds } from './short-cuts.js'

/** More than lie between two snapshots. */
const OWN_ANCESTORS = 256
const MAX_DETOURS = 8
/** A writer vouches for its own snapshots, so it always has a route that others accept. */
const REMEDY = 'Start a writer that has this version, or publish a new one.'

/** What came with an announcement, not yet checked. */
export interface Announced {
  version: VersionRecord
  pieces: ReadonlyMap<string, Uint8Array>
}

export interface Target {
  version: VersionRef
  given?: Announced
  onBytes(done: number, total: number): void
  /** Given the checked lineage, up to its last version that may be the head. */
  onRecords(records: readonly VersionRecord[]): void
}

export interface CatchUpNeeds extends ShortCutsNeeds {
  applier: Applier
  previews: Previews
}

const keyOf = ({ base, snapshot }: FetchPlan): string => (base ? idOf(snapshot ?? base) : 'deltas')

/** One attempt to bring a replica to a version that another member has, by one route after another. */
export class CatchUp {
  readonly #needs: CatchUpNeeds
  readonly #target: Target
  readonly #shortCuts: ShortCuts
  readonly #gone = new Set<string>()
  /** The plans for which there was no room. */
  readonly #tooLarge = new Set<string>()
  #lineage: Lineage = { records: [], release: () => {} }
  #theirSnapshots: SnapshotRecord[] | undefined
  #previewed: (Previewed & { id: string }) | undefined
  #failure: unknown
  /** Whether the lineage goes on past this node's own branch. */
  #takesAll = false
  /** Whether no route has fitted beside this node's own branch, which has lost. */
  #mayStepBack = false
  /** Whether none has fitted with the records that lead to it. The log then begins at its whole copy. */
  #skipsPast = false
  /** A seed may be a version so old that the way on from it is gone. It must not go live for that. */
  #isJustSeeded = false

  constructor(needs: CatchUpNeeds, target: Target) {
    this.#needs = needs
    this.#target = target
    this.#shortCuts = new ShortCuts(needs, { suppliers: this.#suppliers, onBytes: target.onBytes })
  }

  /** Ends quietly if the head moves by other means meanwhile. */
  async run(): Promise<void> {
    const { deletions, replica, serving, holder, previews } = this.#needs
    try {
      await this.#aimAt(this.#target.version, this.#target.given?.version)
      const next = this.#lineage.records.find((version) => !deletions.covers(version)) ?? this.#last
      const previewed = await previews
        .complete(next, { suppliers: this.#suppliers, onBytes: this.#target.onBytes })
        ?.catch((error: WeightSyncError) => Promise.reject(this.#cannotFetch(error)))
      this.#previewed = previewed && { ...previewed, id: idOf(next) }
      await this.#shortCuts.lookForBase(this.#lineage.records)
      for (let detours = 0; this.#improves(this.#last); ) {
        if (!serving.isApart && this.#last.layout.hash !== replica.current?.version.layout.hash)
          holder.requireRoom(this.#last.modelBytes, `Loading ${nameOf(this.#last)}`)
        const plan = await this.#plan()
        if (plan.base && plan.isByBase) {
          await this.#shortCuts.takeBase(plan.base)
          continue
        }
        const { head } = replica.history
        const isDone = await this.#carryOut(plan).then(
          () => replica.history.head === head,
          (error: unknown) => this.#learnFrom(error, plan, detours++),
        )
        this.#shortCuts.release()
        if (isDone) return
      }
    } finally {
      previews.drop({ signedOnly: true })
      this.#shortCuts.release()
      this.#lineage.release()
    }
  }

  get #last(): VersionRecord {
    return this.#lineage.records[this.#lineage.records.length - 1]
  }

  readonly #suppliers = (): string[] => this.#needs.suppliers.of(this.#needs.replica.model, this.#target.version)

  readonly #improves = (version: VersionRecord): boolean => {
    const {
      authority,
      replica: {
        history: { head },
        isStranded,
      },
    } = this.#needs
    const cutOff = head && authority.isPastCutoff(head) ? { fallback: undefined } : undefined
    return (
      !this.#needs.deletions.covers(version) &&
      improves(refOf(version), { head: head && refOf(head), isStranded, cutOff }) &&
      !(cutOff && authority.isPastCutoff(version))
    )
  }

  async #aimAt(target: VersionRef, given?: VersionRecord): Promise<void> {
    const {
      authority,
      replica: { history, isStranded },
    } = this.#needs
    this.#lineage.release()
    this.#lineage = await fetchLineage(this.#needs, history, {
      target,
      given,
      suppliers: this.#suppliers(),
      all: isStranded || this.#takesAll,
    })
    const last = this.#last
    if (this.#needs.deletions.covers(last))
      throw new WeightSyncError('revoked', `Refused ${nameOf(last)}, which has been deleted.`, {
        details: { isDeleted: true },
      })
    // If it is cut off, its holders will step back to this.
    const { records } = this.#lineage
    this.#target.onRecords(records.slice(0, records.findLastIndex((each) => authority.mayBeHead(each)) + 1))
    if (authority.mayBeHead(last)) return
    if (!authority.isPastCutoff(last) && (await history.branch.includes(target))) return
    const mayBeNamed = !authority.isPastCutoff(last) && this.#suppliers().some((peer) => peer !== last.author)
    const message = `Refused ${nameOf(last)}: its author, ${last.author}, is no longer a writer.`
    throw new WeightSyncError('revoked', message, { details: { mayBeNamed } })
  }

  /** A snapshot may be left from a branch that was cut off, which says nothing against the target. */
  async #aimPast(further: VersionRef): Promise<void> {
    await this.#aimAt(further).catch((error: unknown) => {
      if (!hasCode(error, 'revoked', 'unavailable')) throw error
      return this.#aimAt(this.#target.version, this.#target.given?.version)
    })
  }

  async #plan(): Promise<FetchPlan> {
    const { pieces, records, replica, serving, holder, seeder } = this.#needs
    const best = (lineage: VersionRecord[], snapshots: SnapshotRecord[]): FetchPlan | undefined =>
      fetchPlans({
        ...{ lineage, snapshots, gone: this.#gone },
        live: replica.atHand && idOf(replica.atHand),
        missing: (some) => pieces.missing(some),
        sparesTraffic: seeder?.isInUse,
        costByBase: this.#shortCuts.costOf,
        isShortOfMemory: !serving.isApart && !holder.fitsBeside(this.#last.modelBytes),
      }).find((plan) => !this.#tooLarge.has(keyOf(plan)))
    // No snapshot can be much cheaper than one whole copy, or than deltas that are small beside the model.
    const simple = best(this.#lineage.records, [])
    const steps = simple && simple.deltas.length + (simple.base ? 1 : 0)
    const isCheap = simple && (steps === 1 || simple.cost < this.#last.modelBytes / 2)
    if (isCheap && !seeder?.isUnread(this.#last)) return simple
    if (!this.#theirSnapshots) {
      this.#theirSnapshots = await records.snapshots(replica.model, this.#bySnapshot(this.#suppliers()))
      // A fast writer may have moved on, and reclaimed the way to the target. Its newest snapshot is then the better aim.
      const [newest] = this.#theirSnapshots.toSorted((a, b) => b.version.seq - a.version.seq)
      if (newest && newest.version.seq > this.#last.seq) await this.#aimPast(newest.version)
    }
    const lineage = [...(await this.#ownAncestors()), ...this.#lineage.records]
    if (seeder?.isUnread(this.#last)) {
      await this.#shortCuts.readSeed(lineage, this.#theirSnapshots)
      this.#isJustSeeded = true
    }
    const plan = best(lineage, [...replica.history.snapshots.values(), ...this.#theirSnapshots])
    if (plan) return plan
    // Its own log may no longer reach back to the whole copy on which both branches rest.
    if (!this.#takesAll && !this.#failure && lineage[0].delta) {
      this.#takesAll = true
      await this.#aimAt(refOf(this.#last), this.#last)
      return this.#plan()
    }
    const head = replica.headRef
    const isOnward = lineage.some(({ parent }) => parent === head?.id)
    if (!this.#mayStepBack && this.#tooLarge.size > 0 && head && !isOnward) {
      this.#mayStepBack = true
      this.#tooLarge.clear()
      return this.#plan()
    }
    if (!this.#skipsPast && this.#tooLarge.size > 0) {
      this.#skipsPast = true
      this.#tooLarge.clear()
      return this.#plan()
    }
    throw (
      this.#failure ??
      new WeightSyncError(
        'unavailable',
        `No member that is online has a signed snapshot that leads to ${nameOf(this.#last)}. ${REMEDY}`,
      )
    )
  }

  /** Only a few are asked, so those that report the newest snapshots go first. */
  #bySnapshot(peers: string[]): string[] {
    const { suppliers, replica } = this.#needs
    return peers.sort((a, b) => suppliers.newestSnapshot(b, replica.model) - suppliers.newestSnapshot(a, replica.model))
  }

  /** Oldest first, up to where the lineage begins. */
  async #ownAncestors(): Promise<VersionRecord[]> {
    const { history } = this.#needs.replica
    const anchor = parentOf(this.#lineage.records[0])
    const from = anchor && (await history.record(anchor))
    const older: VersionRecord[] = []
    for await (const version of from ? history.branch.walk(from) : []) if (older.push(version) === OWN_ANCESTORS) break
    return older.reverse()
  }

  async #carryOut(whole: FetchPlan): Promise<void> {
    const {
      pieces,
      room,
      transfers,
      replica: { model, history },
      applier,
    } = this.#needs
    const { onBytes, given } = this.#target
    const { modelBytes, author } = this.#last
    const isOneStep = whole.deltas.length + (whole.base ? 1 : 0) === 1
    const lineage = this.#lineage.records.filter(({ seq }) => !this.#skipsPast || seq >= (whole.base?.seq ?? 0))
    const fits = (plan: FetchPlan): Promise<boolean> => {
      const records = plan.base ? recordsUpTo(lineage, endOf(plan)) : plan.deltas
      const bytes = pieces.roomFor(plan.pieces) + history.bytesToCommit({ records, route: plan })
      // Those that an earlier try has left need no room, and so must not count as room either.
      const letGo = pieces.claim(plan.pieces)
      return room.fits(bytes, modelBytes).finally(letGo)
    }
    let plan = isOneStep || (await fits(whole)) ? whole : firstStep(whole, this.#improves)
    // With no room for both branches, it leaves the one that has lost, for the whole copy on which the other rests.
    const stepsBack = this.#mayStepBack && plan.base && !this.#improves(plan.base)
    if (stepsBack) plan = cutShort(whole, 0)
    // The head or the roster may have changed while the plan was made.
    if (!this.#improves(this.#last)) return
    const ownBase = history.head && history.baseOf(idOf(history.head))
    const isNewCopy = plan.base && (plan.deltas.length === 0 || !ownBase || idOf(ownBase) !== idOf(plan.base))
    const reservation = room.reservation({
      purpose: `Fetching ${nameOf(endOf(plan))}`,
      incoming: { model, modelBytes },
      // A new whole copy frees the room of the one before it. But another model may take what a long route counts on.
      needsSnapshot: !isNewCopy || (plan === whole && !isOneStep),
    })
    const raw = new Set((plan.snapshot ?? plan.base)?.pieces.map(({ hash }) => hash))
    const fetch = { model, pieces: plan.pieces, suppliers: this.#suppliers, author, raw, onBytes, given: given?.pieces }
    const previewed = this.#previewed
    this.#previewed = undefined
    const onlyEnd = this.#isJustSeeded
    this.#isJustSeeded = false
    const improves = (version: VersionRecord): boolean =>
      this.#improves(stepsBack ? this.#last : version) && (!onlyEnd || version === endOf(plan))
    await transfers.run({ ...fetch, fetchedBytes: this.#shortCuts.takeCount() }, reservation, (transfer) =>
      applier.apply(plan, { transfer, reservation, lineage, improves, previewed }),
    )
  }

  #cannotFetch({ code, message }: WeightSyncError): WeightSyncError {
    return new WeightSyncError(code, `Cannot fetch ${nameOf(this.#last)}. ${message} ${REMEDY}`)
  }

  /** Throws, unless another route may do better. */
  #learnFrom(error: unknown, plan: FetchPlan, detours: number): false {
    const falseRecord = falseRecordOf(error)
    const isLost = hasCode(error, 'gone', 'unavailable')
    if (!isLost && !falseRecord && !hasCode(error, 'over_budget', 'disk_full')) throw error
    this.#failure ??= isLost ? this.#cannotFetch(error) : error
    if (isLost || falseRecord) this.#gone.add(falseRecord ?? String((error as WeightSyncError).details.hash))
    else this.#tooLarge.add(keyOf(plan))
    // With nobody to ask, another route would fare no better.
    if (hasCode(error, 'unavailable') || detours === MAX_DETOURS) throw this.#failure
    return false
  }
}
