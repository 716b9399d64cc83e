import { hasCode, WeightSyncError } from '../../errors.js'
import { falseRecordOf } from '../../history/content/checks.js'
import { routeBytes, streamRoute } from '../../history/content/replay.js'
import { describe, nameOf, parentOf, type VersionRecord, type VersionRef } from '../../history/records/model-records.js'
import type { WholeRoute } from '../../history/records/route.js'
import { eachBlock } from '../../weights/pacing.js'
import { type FetchPlan, fetchPlans } from './fetch-plan.js'
import type { FollowNeeds } from './following.js'

/** More than lie between two snapshots. */
const ANCESTORS = 256
const MAX_DETOURS = 8

/** Fetches a version that this node has skipped or reclaimed, and retains it. The head stays where it is. */
export class PastFetch {
  readonly #needs: FollowNeeds

  constructor(needs: FollowNeeds) {
    this.#needs = needs
  }

  /** `first` is a member that is likely to retain it, as those that serve it are. The caller protects the version. */
  async fetch(target: VersionRef, first: string | undefined): Promise<void> {
    const { authority, noticeboard, pieces, suppliers, records, history } = this.#needs
    const isLikely = (peer: string): number =>
      Number(peer === first) + Number(noticeboard.positionOf(peer, history.model)?.applied?.id === target.id)
    const peers = (): string[] => suppliers.of(history.model).sort((a, b) => isLikely(b) - isLikely(a))
    const lineage = await this.#lineage(target, peers())
    const version = lineage[lineage.length - 1]
    if (authority.isPastCutoff(version) && !(await history.branch.includes(target)))
      throw new WeightSyncError(
        'revoked',
        `Refused ${nameOf(version)}: its author, ${version.author}, is no longer a writer.`,
      )
    const snapshots = [...history.snapshots.values(), ...(await records.snapshots(history.model, peers(), target.seq))]
    const gone = new Set<string>()
    for (let detours = 0; ; detours++) {
      const [plan] = fetchPlans({ lineage, live: undefined, snapshots, missing: (some) => pieces.missing(some), gone })
      if (!plan?.base || detours > MAX_DETOURS) throw unavailable(history.model, target)
      try {
        return await this.#carryOut(plan, version, peers)
      } catch (error) {
        if (!hasCode(error, 'gone', 'unavailable') && !falseRecordOf(error)) throw error
        gone.add(falseRecordOf(error) ?? String((error as WeightSyncError).details.hash))
      }
    }
  }

  /** Oldest first. */
  async #lineage(target: VersionRef, peers: string[]): Promise<VersionRecord[]> {
    const { records, history } = this.#needs
    const found: VersionRecord[] = []
    for (let next: VersionRef | undefined = target; next && found.length < ANCESTORS; ) {
      const own: VersionRecord | undefined = await history.record(next)
      const batch: VersionRecord[] = own
        ? [own]
        : await records.versions(history.model, next, ANCESTORS - found.length, peers)
      found.push(...batch)
      next = batch.length > 0 && batch.every(({ delta }) => delta) ? parentOf(batch[batch.length - 1]) : undefined
    }
    if (found.length === 0) throw unavailable(history.model, target)
    return found.reverse()
  }

  #carryOut(plan: FetchPlan & WholeRoute, version: VersionRecord, suppliers: () => string[]): Promise<void> {
    const { coding, room, inTransit, transfers, history } = this.#needs
    const { model, modelBytes } = version
    const purpose = `Fetching ${nameOf(version)}`
    const reservation = room.reservation({ purpose, incoming: { model, modelBytes }, needsSnapshot: true })
    const raw = new Set((plan.snapshot ?? plan.base).pieces.map(({ hash }) => hash))
    const commit = { records: [plan.base, ...plan.deltas], route: plan }
    return transfers.run(
      { model, pieces: plan.pieces, suppliers, raw, direct: true },
      reservation,
      async (transfer) => {
        await transfer.stored(plan.pieces)
        const source = await streamRoute(plan, transfer.read)
        const giveBack = await inTransit.takeInTurn(routeBytes(plan), purpose, coding.signal)
        await eachBlock(source.layout, coding, source.readBlock).then(source.finish).finally(giveBack)
        await transfer.stored(plan.pieces)
        await reservation.forRecords(history.bytesToCommit(commit), () => history.retain(commit))
      },
    )
  }
}

function unavailable(model: string, target: VersionRef): WeightSyncError {
  const remedy = 'Start the writer that promoted it, or promote another.'
  return new WeightSyncError('unavailable', `No member that is online retains ${describe(model, target)}. ${remedy}`)
}
