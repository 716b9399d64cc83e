import { hasCode, quote, WeightSyncError } from '../../errors.js'
import { buffersOf, type Marked } from '../../history/content/buffer-marks.js'
import type { Sparsity } from '../../history/content/contribution.js'
import { EntryCursor, readAll } from '../../history/content/payload.js'
import { storedPieces } from '../../history/content/replay.js'
import type { ContributionRecord, PieceRef } from '../../history/records/model-records.js'
import { idOf } from '../../history/records/record.js'
import type { Unsent } from '../../history/store/carry-box.js'
import type { Reservation } from '../../history/store/reservation.js'
import { excludedOwners } from '../../weights/merge/merge.js'
import type { RoundPolicy } from '../api.js'
import type { Opened } from '../replica/holder.js'
import { mergeOf } from './merge-of.js'
import type { RoundNeeds } from './rounds.js'

/** For so many versions after its merge, a contribution can still come back if that loses a fork. */
const FORK_DEPTH = 4

type Sent = Unsent['sent'][number]

export interface Feedback {
  sparsity: Sparsity
  /** Stores what is left unsent, and gives the record to offer: an earlier one, if that was the same work. */
  keep(sent: Sent, unsent: PieceRef[], reservation: Reservation): Promise<ContributionRecord>
}

/**
 * A learner's error feedback. One file names what is unsent and the contributions that were taken out of it. One of
 * those that is neither on offer nor merged counts as unsent again, so no crash can lose it or count it twice.
 */
export class UnsentChanges {
  readonly #needs: RoundNeeds

  constructor(needs: RoundNeeds) {
    this.#needs = needs
  }

  /** For one contribution at a time. Nothing, unless the policy asks for sparse uploads. */
  async open(
    { version, source }: Opened,
    { topK, topKDecay, buffers, exclude }: RoundPolicy,
    marks: Marked,
  ): Promise<Feedback | undefined> {
    const { pieces, deletions, history } = this.#needs
    const { carried } = history.contributions
    const layout = version.layout.hash
    const deletedUpTo = deletions.of(history.model)?.last.seq ?? 0
    const isOfDeleted = carried.unsent?.sent.some(({ record }) => record.base.seq <= deletedUpTo)
    if (topK === null || carried.unsent?.layout !== layout || isOfDeleted) await carried.drop()
    if (topK === null) return undefined
    const before = await this.#sound()
    const fates = { open: [] as Sent[], returned: [] as Sent[], settled: [] as Sent[] }
    for (const sent of before?.sent ?? []) fates[await this.#fateOf(sent.record)].push(sent)
    const read = storedPieces(pieces)
    return {
      sparsity: {
        share: topK,
        decay: topKDecay,
        whole: new Set([
          ...excludedOwners(source.layout, [...buffers, ...exclude]),
          ...buffersOf(source.layout, version, marks),
        ]),
        unsent: new EntryCursor(before?.pieces ?? [], read),
        returned: fates.returned.map(({ record }) => new EntryCursor(record.pieces, read, 0)),
      },
      async keep(sent, unsent, reservation) {
        const earlier = before?.sent.find(({ work }) => work === sent.work)
        if (earlier) return earlier.record
        const next = { layout, pieces: unsent, sent: [...fates.open, sent] }
        await reservation.forRecords(carried.bytesOf(next), () => carried.keep(next))
        return sent.record
      },
    }
  }

  /** An upload can be read only once, so damage must be found before that. */
  async #sound(): Promise<Unsent | undefined> {
    const { problems, pieces, history } = this.#needs
    const { carried } = history.contributions
    const { unsent } = carried
    try {
      for (const each of unsent ? [unsent, ...unsent.sent.map(({ record }) => record)] : [])
        await readAll(each.pieces, storedPieces(pieces))
      return unsent
    } catch (error) {
      if (!hasCode(error, 'damaged')) throw error
      const message = `The changes to ${quote(history.model)} that this learner had yet to send are lost, and it begins afresh.`
      problems.report(new WeightSyncError('damaged', `${message} ${error.message}`), { model: history.model })
      await carried.drop()
      return undefined
    }
  }

  async #fateOf(record: ContributionRecord): Promise<'open' | 'returned' | 'settled'> {
    const { history } = this.#needs
    const { outgoing, mergedInto } = history.contributions.get(idOf(record)) ?? {}
    if (outgoing) return 'open'
    const merged = mergedInto ?? (await mergeOf(history, record))?.seq
    if (merged !== undefined) return (history.head?.seq ?? 0) - merged < FORK_DEPTH ? 'open' : 'settled'
    // With the records after its base gone, it may have been merged.
    return history.branch.floor > record.base.seq + 1 ? 'settled' : 'returned'
  }
}
