// Rebuilds a version's weights from a route: into arrays, or as a stream of blocks.

import { hasCode, WeightSyncError } from '../../errors.js'
import { LARGE_PIECE_BYTES } from '../../framing/entries.js'
import { RAW } from '../../weights/codecs/block-codec.js'
import { hashBlock } from '../../weights/codecs/xxh3.js'
import type { Allocate } from '../../weights/memory/arrays.js'
import { eachBlock } from '../../weights/pacing.js'
import type { Coding } from '../../weights/patch/jobs.js'
import type { ChangeVisitor } from '../../weights/patch/span-codec.js'
import { arrayOf, emptyWeights, sourceOfWeights, type Weights, writeBlock } from '../../weights/patch/weights.js'
import type { Layout } from '../../weights/tensors/layout.js'
import type { TensorSource, VersionSource } from '../../weights/tensors/source.js'
import { allocate } from '../../weights/tensors/tensors.js'
import { nameOf, type SnapshotRecord, type VersionRecord } from '../records/model-records.js'
import { idOf } from '../records/record.js'
import type { Route, WholeRoute } from '../records/route.js'
import type { PieceStore } from '../store/piece-store.js'
import { eachChange, PatchedSource } from './delta.js'
import { decodeLayout } from './layout-piece.js'
import { checkChecksum, EntryCursor, type PieceReader } from './payload.js'

/** Call `finish` after the last block. Until it has passed, the blocks may not be the version's. */
export interface CheckedSource extends VersionSource {
  finish(): Promise<void>
}

export function storedPieces(pieces: PieceStore): PieceReader {
  return async ({ hash }) => {
    const bytes = await pieces.get(hash)
    if (bytes) return bytes
    throw new WeightSyncError('damaged', `The stored piece ${hash.slice(0, 12)} is damaged or missing.`)
  }
}

/** The id of the version or snapshot whose pieces, though sound, do not give the weights that were signed. */
export function falseRecordOf(error: unknown): string | undefined {
  return error instanceof WeightSyncError ? (error.details.falseRecord as string | undefined) : undefined
}

function blaming(record: VersionRecord | SnapshotRecord): (error: unknown) => never {
  return (error) => {
    if (hasCode(error, 'checksum_mismatch', 'malformed', 'truncated')) error.details.falseRecord ??= idOf(record)
    throw error
  }
}

function checkLink(parent: VersionRecord, delta: VersionRecord): void {
  if (delta.layout.hash === parent.layout.hash && delta.modelBytes === parent.modelBytes) return
  throw new WeightSyncError('bad_record', `The delta of ${nameOf(delta)} has another layout than its parent.`)
}

export function wholeSource(
  { base, snapshot }: Omit<WholeRoute, 'deltas'>,
  layout: Layout,
  read: PieceReader,
): CheckedSource {
  const cursor = new EntryCursor(snapshot?.pieces ?? base.pieces, read)
  const hashes = new BigUint64Array(layout.blocks.length)
  const blame = blaming(snapshot ?? base)
  return {
    layout,
    hashes,
    async readBlock({ index, length }) {
      const entry = await cursor.take(index).catch(blame)
      if (entry?.codec !== RAW || entry.bytes.length !== length) {
        return blame(
          new WeightSyncError('malformed', `The whole copy of ${nameOf(base)} lacks the raw bytes of block ${index}.`),
        )
      }
      hashes[index] = hashBlock(entry.bytes)
      return entry.bytes
    },
    finish: () =>
      cursor
        .finish()
        .then(() => checkChecksum(hashes, base.checksum, nameOf(base)))
        .catch(blame),
  }
}

export async function readLayout(version: VersionRecord, read: PieceReader): Promise<Layout> {
  return decodeLayout(await read(version.layout), version.modelBytes)
}

/** Hands each block of a version to `visit`, decoded against its parent's, and then checks what they came to. */
export async function decodeDelta(
  parent: { version: VersionRecord; source: TensorSource & VersionSource },
  version: VersionRecord,
  read: PieceReader,
  coding: Coding & { rehash?: boolean },
  visit: ChangeVisitor,
): Promise<void> {
  checkLink(parent.version, version)
  const hashes = new BigUint64Array(parent.source.hashes.length)
  await eachChange(parent.source, new EntryCursor(version.pieces, read), coding, (run, made, change) => {
    hashes.set(made, run.index)
    return visit(run, made, change)
  })
    .then(() => checkChecksum(hashes, version.checksum, nameOf(version)))
    .catch(blaming(version))
}

/** Turns the parent's weights into the version's. After a failure they are neither. */
export function patchInPlace(
  parent: { version: VersionRecord; weights: Weights },
  version: VersionRecord,
  read: PieceReader,
  coding: Coding,
): Promise<void> {
  const { weights } = parent
  const source = sourceOfWeights(weights)
  return decodeDelta({ ...parent, source }, version, read, coding, (run, hashes, change) => {
    if (change !== 'unchanged') writeBlock(arrayOf(weights, run.tensor.name), run, change)
    weights.hashes.set(hashes, run.index)
  })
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

/** One pass for each step, into new arrays or `into` those of a version with the same layout. */
export async function replay(
  route: ArrivingRoute,
  read: PieceReader,
  coding: Coding & { allocate?: Allocate },
  into?: Weights,
): Promise<Weights> {
  const overall = overRoute(route, coding)
  const source = wholeSource(route, into?.layout ?? (await readLayout(route.base, read)), read)
  const weights = into ?? (await emptyWeights(source.layout, coding.allocate ?? allocate, coding))
  await eachBlock(source.layout, overall, async (block) =>
    writeBlock(arrayOf(weights, block.tensor.name), block, await source.readBlock(block)),
  )
  await source.finish()
  weights.hashes.set(source.hashes)
  for await (const delta of route.deltas) {
    overall.next()
    await patchInPlace({ version: route.base, weights }, delta, read, overall)
  }
  return weights
}

/** What `streamRoute` keeps in memory: a piece of each delta, and two of the whole copy. */
export function streamingBytes({ base, snapshot, deltas }: Route): number {
  const largest = ({ pieces }: VersionRecord | SnapshotRecord): number =>
    pieces.reduce((most, { size, lists = 0 }) => Math.max(most, size, Math.min(lists, LARGE_PIECE_BYTES)), 0)
  return deltas.reduce((sum, delta) => sum + largest(delta), base ? 2 * largest(snapshot ?? base) : 0)
}

/** The same weights as `replay` gives, a block at a time, for where there is no room for them. */
export async function streamRoute(route: WholeRoute, read: PieceReader): Promise<CheckedSource> {
  return streamDeltas(wholeSource(route, await readLayout(route.base, read), read), route.base, route.deltas, read)
}

/** What the deltas make of `start`, which gives the weights of `base`. */
export function streamDeltas(
  start: CheckedSource,
  base: VersionRecord,
  deltas: readonly VersionRecord[],
  read: PieceReader,
): CheckedSource {
  let source = start
  for (const delta of deltas) {
    checkLink(base, delta)
    const [parent, cursor, blame] = [source, new EntryCursor(delta.pieces, read, false), blaming(delta)]
    const patched = new PatchedSource(parent, cursor)
    const check = (): void => checkChecksum(patched.hashes, delta.checksum, nameOf(delta))
    source = {
      layout: patched.layout,
      hashes: patched.hashes,
      readBlock: (block) => patched.readBlock(block).catch(blame),
      finish: () => parent.finish().then(() => cursor.finish().then(check).catch(blame)),
    }
  }
  return source
}
