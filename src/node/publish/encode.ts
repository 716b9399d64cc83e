// A proposal's weights, into the store as pieces and into the holder as the next version.
import {
  type Streaming,
  type Written,
  wholeBytes,
  writeDelta,
  writeWhole,
} from '../../history/content/write-payload.js'
import { sizeOf, type VersionRecord } from '../../history/records/model-records.js'
import type { Reservation } from '../../history/store/reservation.js'
import { hasNonFinite } from '../../weights/codecs/block-codec.js'
import type { Coding } from '../../weights/patch/jobs.js'
import type { Loaded, Staging } from '../replica/holder.js'
import { finiteGuard } from './guards.js'
import type { Proposal } from './proposal.js'

/**
 * A snapshot is due once two or more deltas add up to a `share` of the model, and to `bytes`. A delta also costs a
 * record, a file and a request, so it counts as at least `leastBytes`, and as `leastShare` of what is due.
 */
const SNAPSHOT_AFTER = { share: 1 / 2, bytes: 256 * 1024, leastBytes: 2622, leastShare: 1 / 250 }

export type Content = Pick<VersionRecord, 'delta' | 'pieces'> & Pick<Written, 'blockSums'>

export interface Destination {
  reservation: Reservation
  /** There is none for a version that will not go live here. */
  staging: Staging | undefined
  coding: Coding & { streaming?: Streaming }
}

export async function encodeDelta(
  parent: Loaded,
  { source, allowNonFinite }: Proposal,
  { reservation, staging, coding }: Destination,
): Promise<Content> {
  const { version } = parent
  const guard = finiteGuard(allowNonFinite ? undefined : parent)
  let changed = 0
  let sumSquares = 0
  const written = await writeDelta(parent.source, source, reservation, coding, async (run, patch, facts) => {
    changed += facts.changed
    sumSquares += facts.movement
    if (facts.nonFinite) await guard(run.tensor.name)
    await staging?.put(run, patch)
  })
  const due = Math.max(SNAPSHOT_AFTER.bytes, version.modelBytes * SNAPSHOT_AFTER.share)
  const counted = Math.max(
    sizeOf(written.pieces),
    SNAPSHOT_AFTER.leastBytes,
    Math.ceil(due * SNAPSHOT_AFTER.leastShare),
  )
  const run = (version.delta?.run ?? 0) + 1
  const runBytes = (version.delta?.runBytes ?? 0) + counted
  const isDue = run >= 2 && runBytes >= due
  const movement = Math.min(Number.MAX_VALUE, Math.sqrt(sumSquares)) || 0
  return {
    ...written,
    delta: { changed, movement, run: isDue ? 0 : run, runBytes: isDue ? 0 : runBytes },
  }
}

export async function encodeWhole(
  parent: Loaded | undefined,
  { source, allowNonFinite }: Proposal,
  { reservation, staging, coding }: Destination,
): Promise<Content> {
  await reservation.reserve(wholeBytes(source.layout))
  const guard = finiteGuard(allowNonFinite ? undefined : parent)
  const placeOf = staging?.placeOf
  const written = await writeWhole(source, reservation, { ...coding, placeOf }, async (span, values) => {
    if (!placeOf) await staging?.put(span, { values })
    if (parent && hasNonFinite(span.tensor.dtype, values)) await guard(span.tensor.name)
  })
  return { ...written, delta: null }
}
