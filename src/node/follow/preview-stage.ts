// Where a preview's weights wait for their signature.
import { eachPatch } from '../../history/content/delta.js'
import type { EntryCursor, PieceReader } from '../../history/content/payload.js'
import { readLayout } from '../../history/content/replay.js'
import { fillFrom, wholeCopy } from '../../history/content/whole-copy.js'
import type { VersionRecord } from '../../history/records/model-records.js'
import type { Coding } from '../../weights/patch/jobs.js'
import type { Holder, Loaded, Staging } from '../replica/holder.js'

/** What is known of a version before its pieces. */
export interface Subject extends Pick<VersionRecord, 'layout' | 'modelBytes'> {
  /** What a delta changes. A whole copy has none. */
  base?: Loaded
}

export interface Stage {
  staging: Staging
  /** Gives the sums of the result. */
  fill(entries: EntryCursor, coding: Coding): Promise<BigUint64Array>
}

/** Nothing, unless even the densest step would leave room for another. A whole copy is staged only in memory. */
export async function stageFor(
  subject: Subject,
  holder: Holder,
  read: PieceReader,
  purpose: string,
): Promise<Stage | undefined> {
  const { base, modelBytes } = subject
  if (!holder.fitsBeside(2 * modelBytes) || (base ? holder.live !== base : holder.live?.place === 'disk'))
    return undefined
  if (base) {
    const staging = await holder.stageDelta(purpose)
    return { staging, fill: (entries, coding) => eachPatch(base.source, [{ entries }], coding, staging.put) }
  }
  const layout = await readLayout(subject, read)
  const staging = await holder.stageWhole(layout, purpose)
  const { placeOf } = staging
  // Other work may have taken the memory meanwhile.
  if (!placeOf) return void staging.discard()
  const fill: Stage['fill'] = async (entries, coding) => {
    const sums = new BigUint64Array(layout.blocks.length)
    await fillFrom(wholeCopy(layout, entries, 'a preview'), placeOf, coding, ({ index }, _, sum) => {
      sums[index] = sum
    })
    return sums
  }
  return { staging, fill }
}
