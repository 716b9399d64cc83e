// A proposal's weights, into the store as pieces and into the holder as the next version.
import { encodeLayout } from '../../history/content/layout-piece.js'
import { type Streaming, wholeBytes, writeDelta, writeWhole } from '../../history/content/write-payload.js'
import { sizeOf, type VersionRecord } from '../../history/records/model-records.js'
import type { Reservation } from '../../history/store/reservation.js'
import { hasNonFinite } from '../../weights/codecs/block-codec.js'
import type { Coding } from '../../weights/patch/jobs.js'
import type { Loaded, Staging } from '../replica/holder.js'
import { finiteGuard } from './guards.js'
import type { Proposal } from './proposal.js'

/** A snapshot is due after this many deltas, or once two or more add up to half the model and to `bytes`. */
const SNAPSHOT_AFTER = { deltas: 100, bytes: 256 * 1024 }

export type Content = Pick<VersionRecord, 'delta' | 'pieces' | 'layout'>

export interface Destination {
  reservation: Reservation
  staging: Staging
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
  const pieces = await writeDelta(parent.source, source, reservation, coding, {
    change: staging.put,
    span: ({ tensor }, encoded) => {
      changed += encoded.changed
      sumSquares += encoded.movement
      return encoded.nonFinite && guard(tensor.name)
    },
  })
  const run = (version.delta?.run ?? 0) + 1
  const runBytes = (version.delta?.runBytes ?? 0) + sizeOf(pieces)
  const isDue =
    run >= SNAPSHOT_AFTER.deltas || (run >= 2 && runBytes >= Math.max(SNAPSHOT_AFTER.bytes, version.modelBytes / 2))
  const movement = Math.min(Number.MAX_VALUE, Math.sqrt(sumSquares)) || 0
  return {
    pieces,
    layout: version.layout,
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
  const pieces = await writeWhole(source, reservation, coding, async (run, hashes, bytes) => {
    await staging.put(run, hashes, bytes)
    if (parent && hasNonFinite(run.tensor.dtype, bytes)) await guard(run.tensor.name)
  })
  return { pieces, layout: await reservation.add(encodeLayout(source.layout)), delta: null }
}
