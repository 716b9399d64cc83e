// From stored pieces to a version's weights: patches along a path, arrays from a route, or a stream of blocks.
import { WeightSyncError } from '../../errors.js'
import { LARGE_PIECE_BYTES } from '../../framing/entries.js'
import { checksumOf } from '../../weights/codecs/checksum.js'
import type { Allocate } from '../../weights/memory/arrays.js'
import { eachBlock } from '../../weights/pacing.js'
import type { Coding } from '../../weights/patch/jobs.js'
import { emptyWeights, runIn, sourceOfWeights, type Weights, writeRun } from '../../weights/patch/weights.js'
import type { Layout } from '../../weights/tensors/layout.js'
import { blocksOf, type HeldSource, type PatchVisitor, scanOf } from '../../weights/tensors/source.js'
import { allocate } from '../../weights/tensors/tensors.js'
import { nameOf, type SnapshotRecord, type VersionRecord } from '../records/model-records.js'
import { onward, type Path, type WholeRoute } from '../records/route.js'
import type { PieceStore } from '../store/piece-store.js'
import { blaming, type CheckedSource, checkChecksum, checked, hasSums, judgeOf } from './checks.js'
import { eachPatch, withDeltas } from './delta.js'
import { decodeLayout } from './layout-piece.js'
import { type DirectedEntries, EntryCursor, type PieceReader } from './payload.js'
import { FILL_AHEAD, fillFrom, type WholeCopy, wholeCopy } from './whole-copy.js'

export function storedPieces(pieces: PieceStore): PieceReader {
  return async ({ hash }) => {
    const bytes = await pieces.get(hash)
    if (bytes) return bytes
    throw new WeightSyncError('damaged', `The stored piece ${hash.slice(0, 12)} is damaged or missing.`)
  }
}

export async function readLayout(
  version: Pick<VersionRecord, 'layout' | 'modelBytes'>,
  read: PieceReader,
): Promise<Layout> {
  return decodeLayout(await read(version.layout), version.modelBytes)
}

/** `from` is the version that the path leaves. */
export function entriesAlong(from: VersionRecord, { undone, done }: Path, read: PieceReader): DirectedEntries[] {
  const deltas = [...undone, ...done]
  return deltas.map((delta, at) => {
    if (delta.layout.hash !== from.layout.hash || delta.modelBytes !== from.modelBytes)
      throw new WeightSyncError('bad_record', `The delta of ${nameOf(delta)} has another layout than its parent.`)
    return { entries: new EntryCursor(delta.pieces, read, deltas.length === 1 ? 1 : 0), isBack: at < undone.length }
  })
}

/** Hands `visit` the patches that lead along a path, checks what they come to, and gives its sums. */
export async function followPath(
  from: { version: VersionRecord; source: HeldSource },
  path: Path,
  read: PieceReader,
  coding: Coding,
  visit: PatchVisitor = () => {},
): Promise<BigUint64Array> {
  const { to } = path
  const entries = (): DirectedEntries[] => entriesAlong(from.version, path, read)
  if (!hasSums(to)) {
    const result = checked(withDeltas(blocksOf(scanOf(from.source)), entries()), to)
    await eachBlock(result.layout, coding, result.readBlock).then(result.finish)
  }
  const check = (sums: BigUint64Array): BigUint64Array => {
    if (hasSums(to)) checkChecksum(checksumOf(sums), to.checksum, nameOf(to))
    return sums
  }
  return eachPatch(from.source, entries(), coding, visit).then(check).catch(blaming(to))
}

/** Takes the weights along a path. After a failure they are no version. */
export async function patchInPlace(
  { version, weights }: { version: VersionRecord; weights: Weights },
  path: Path,
  read: PieceReader,
  coding: Coding,
): Promise<Weights> {
  const from = { version, source: sourceOfWeights(weights) }
  return { ...weights, blockSums: await followPath(from, path, read, coding, (...run) => writeRun(weights, ...run)) }
}

function copyOn(
  { base, snapshot }: Omit<WholeRoute, 'deltas'>,
  layout: Layout,
  read: PieceReader,
  ahead = 1,
): WholeCopy {
  return wholeCopy(layout, new EntryCursor((snapshot ?? base).pieces, read, ahead), nameOf(base))
}

export function wholeSource(route: Omit<WholeRoute, 'deltas'>, layout: Layout, read: PieceReader): CheckedSource {
  return checked(copyOn(route, layout, read), route.base, route.snapshot)
}

/** Deltas that are still arriving may end early, and so does the route. */
export type ArrivingRoute = Omit<WholeRoute, 'deltas'> & {
  deltas: readonly VersionRecord[] | AsyncIterable<VersionRecord>
}

/** Spreads the progress over a route's passes. Call `next` before each delta. */
export function overRoute(route: ArrivingRoute, coding: Coding): Coding & { next(): void } {
  const steps = 1 + (Array.isArray(route.deltas) ? route.deltas.length : 0)
  let step = 0
  return {
    ...coding,
    onBytes: (done, bytes) => coding.onBytes?.(step * bytes + done, steps * bytes),
    next: () => void step++,
  }
}

/** Into new arrays, or `into` those of a version with the same layout. */
export async function replay(
  route: ArrivingRoute,
  read: PieceReader,
  coding: Coding & { allocate?: Allocate },
  into?: Weights,
): Promise<Weights> {
  const overall = overRoute(route, coding)
  const layout = into?.layout ?? (await readLayout(route.base, read))
  const { blockSums, blame, see, check } = judgeOf(layout, route.base, route.snapshot)
  const empty = into ?? (await emptyWeights(layout, coding.allocate ?? ((spec) => allocate(spec)), coding))
  let weights: Weights = { ...empty, blockSums }
  await fillFrom(copyOn(route, layout, read, FILL_AHEAD), (block) => runIn(empty, block), overall, see)
    .then(check)
    .catch(blame)
  for await (const delta of route.deltas) {
    overall.next()
    weights = await patchInPlace({ version: route.base, weights }, onward([delta]), read, overall)
  }
  return weights
}

/** What reading them all at once keeps in memory: a piece of each. */
export function streamingBytes(payloads: readonly (VersionRecord | SnapshotRecord)[]): number {
  const largest = ({ pieces }: VersionRecord | SnapshotRecord): number =>
    pieces.reduce((most, { size, lists = 0 }) => Math.max(most, size, Math.min(lists, LARGE_PIECE_BYTES)), 0)
  return payloads.reduce((sum, payload) => sum + largest(payload), 0)
}

/** The same for `streamRoute`, which reads the whole copy ahead. */
export function routeBytes({ base, snapshot, deltas }: WholeRoute): number {
  return 2 * streamingBytes([snapshot ?? base]) + streamingBytes(deltas)
}

/** The same weights as `replay` gives, a block at a time, for where there is no room for them. */
export async function streamRoute(route: WholeRoute, read: PieceReader): Promise<CheckedSource> {
  const whole = wholeSource(route, await readLayout(route.base, read), read)
  if (route.deltas.length === 0) return whole
  const path = onward(route.deltas)
  const patched = withDeltas(whole, entriesAlong(route.base, path, read))
  return checked({ ...patched, finish: () => whole.finish().then(patched.finish) }, path.to)
}
