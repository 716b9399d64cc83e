// Rebuilds weights from pieces, in arrays that nobody else can see yet.
import { WeightSyncError } from '../../errors.js'
import { decodeBlock, RAW } from '../../weights/block-codec.js'
import { hashBlock } from '../../weights/checksum.js'
import type { Layout } from '../../weights/layout.js'
import { arrayOf, blockOf, emptyWeights, type Weights, writeBlock } from '../../weights/weights.js'
import { describe, refOf, type VersionRecord } from '../records/model-records.js'
import type { Route } from '../store/model-history.js'
import type { PieceStore } from '../store/piece-store.js'
import { checkChecksum, decodeLayout, EntryCursor, eachBlock, type Pass, type PieceReader } from './payload.js'

export const nameOf = (version: VersionRecord): string => describe(version.model, refOf(version))

export function storedPieces(pieces: PieceStore): PieceReader {
  return async ({ hash }) => {
    const bytes = await pieces.get(hash)
    if (bytes) return bytes
    throw new WeightSyncError('damaged', `The stored piece ${hash.slice(0, 12)} is damaged or missing.`)
  }
}

export async function readLayout(version: VersionRecord, read: PieceReader): Promise<Layout> {
  return decodeLayout(await read(version.layout), version.modelBytes)
}

export async function readWhole(
  { base, snapshot }: Pick<Route, 'base' | 'snapshot'>,
  read: PieceReader,
  pass: Pass & { shared?: boolean },
): Promise<Weights> {
  const weights = await emptyWeights(await readLayout(base, read), pass.shared ?? false)
  const cursor = new EntryCursor(snapshot?.pieces ?? base.pieces, read)
  await eachBlock(weights.layout, pass, async (block) => {
    const entry = await cursor.take(block.index)
    if (entry?.codec !== RAW || entry.bytes.length !== block.length) {
      throw new WeightSyncError(
        'malformed',
        `The whole copy of ${nameOf(base)} lacks the raw bytes of block ${block.index}.`,
      )
    }
    writeBlock(arrayOf(weights, block.tensor.name), block, entry.bytes)
    weights.hashes[block.index] = hashBlock(entry.bytes)
  })
  await cursor.finish()
  checkChecksum(weights.hashes, base.checksum, nameOf(base))
  return weights
}

/** Turns the parent's weights into the version's. After a failure they are neither. */
export async function patchInPlace(
  weights: Weights,
  version: VersionRecord,
  read: PieceReader,
  pass: Pass,
): Promise<void> {
  const cursor = new EntryCursor(version.pieces, read)
  await eachBlock(weights.layout, pass, async (block) => {
    const entry = await cursor.take(block.index)
    if (!entry) return
    const { hash, result, patch } = decodeBlock(block.tensor.dtype, blockOf(weights, block), entry.codec, entry.bytes)
    writeBlock(arrayOf(weights, block.tensor.name), block, patch ?? result)
    weights.hashes[block.index] = hash
  })
  await cursor.finish()
  checkChecksum(weights.hashes, version.checksum, nameOf(version))
}

export function checkLink(parent: VersionRecord, delta: VersionRecord): void {
  if (delta.layout.hash === parent.layout.hash && delta.modelBytes === parent.modelBytes) return
  throw new WeightSyncError('bad_record', `The delta of ${nameOf(delta)} has another layout than its parent.`)
}

export async function replay(route: Route, read: PieceReader, pass: Pass & { shared?: boolean }): Promise<Weights> {
  const total = route.base.modelBytes * (route.deltas.length + 1)
  const passAt = (step: number): Pass => ({
    ...pass,
    onBytes: (done, bytes) => pass.onBytes?.(step * bytes + done, total),
  })
  const weights = await readWhole(route, read, passAt(0))
  for (const [index, delta] of route.deltas.entries()) {
    checkLink(route.base, delta)
    await patchInPlace(weights, delta, read, passAt(index + 1))
  }
  return weights
}
