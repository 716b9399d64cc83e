// A whole version as a delta against another model's weights, and the way back from that to the version's own pieces.
import { hasCode } from '../../errors.js'
import { packedBy } from '../../framing/entries.js'
import { decodeBlock } from '../../weights/codecs/block-codec.js'
import { copyOf } from '../../weights/memory/buffers.js'
import type { Coding } from '../../weights/patch/jobs.js'
import type { Layout } from '../../weights/tensors/layout.js'
import { type BlockSource, scanOf, type TensorSource } from '../../weights/tensors/source.js'
import type { Base } from '../records/base.js'
import { type PieceRef, refOf, sizeOf, type VersionRecord } from '../records/model-records.js'
import { encodePieceList, MAX_LISTED_PIECES } from '../records/piece-list.js'
import { sha256 } from '../records/record.js'
import type { Reservation } from '../store/reservation.js'
import { alignedTo, samplesOf } from './aligned.js'
import { EntryCursor, type PieceReader } from './payload.js'
import { writeDelta, writeWhole } from './write-payload.js'

/** A whole copy travels compressed, so a difference that is a larger share of it saves nothing. */
const MOST_SHARE = 3 / 4

/** Stores how a whole copy, which is in the store, differs from `base`. Gives nothing if that is not worth keeping. */
export async function writeDifference(
  whole: { layout: Layout; pieces: readonly PieceRef[]; read: PieceReader },
  base: { version: VersionRecord; source: TensorSource },
  reservation: Reservation,
  coding: Coding,
): Promise<Base | undefined> {
  const { layout } = whole
  if (layout.bytes === 0) return undefined
  const aligned = alignedTo(layout, scanOf(base.source))
  const cursor = new EntryCursor(whole.pieces, whole.read)
  const source: BlockSource = {
    layout,
    readBlock: async ({ index }) => (await cursor.take(index))?.bytes as Uint8Array,
  }
  const tooLarge = new Error('The difference is too large.')
  let [bytes, count] = [0, 0]
  const add: Reservation['add'] = async (piece, hash) => {
    bytes += piece.length
    if (bytes > MOST_SHARE * layout.bytes || ++count > MAX_LISTED_PIECES) throw tooLarge
    return reservation.add(piece, hash)
  }
  const written = await writeDelta(aligned, source, { add }, coding).catch((error: unknown) =>
    error === tooLarge ? undefined : Promise.reject(error),
  )
  if (!written) return undefined
  const { pieces } = written
  const list = await reservation.add(encodePieceList(pieces))
  const { model, checksum } = base.version
  const samples = await samplesOf(aligned)
  return { model, version: refOf(base.version), checksum, samples, list, bytes: sizeOf([list, ...pieces]) }
}

/** What a difference makes of weights in its layout. Where those are not the base's, the blocks are simply wrong. */
export function withDifference(aligned: TensorSource, pieces: readonly PieceRef[], read: PieceReader): BlockSource {
  const cursor = new EntryCursor(pieces, read)
  const readBlock: BlockSource['readBlock'] = async ({ index, tensor, offset, length }) => {
    const entry = await cursor.take(index)
    const before = await aligned.read(tensor.name, offset, length)
    try {
      return entry ? copyOf(decodeBlock(tensor.dtype, before, entry)) : before
    } catch (error) {
      if (hasCode(error, 'malformed')) return before
      throw error
    }
  }
  return { layout: aligned.layout, readBlock }
}

/** Cuts weights into the pieces of a whole copy, and stores those that are among the `signed`. Gives their hashes. */
export async function writeWanted(
  source: BlockSource,
  signed: readonly PieceRef[],
  reservation: Reservation,
  coding: Coding,
): Promise<string[]> {
  const wanted = new Set(signed.map(({ hash }) => hash))
  const pieceBytes = packedBy(signed.reduce((most, { size }) => Math.max(most, size), 0))
  const add: Reservation['add'] = async (bytes, hash = sha256(bytes)) =>
    wanted.has(hash) ? reservation.add(bytes, hash) : { hash, size: bytes.length }
  const { pieces } = await writeWhole(source, { add }, { ...coding, pieceBytes })
  await reservation.flush()
  return pieces.flatMap(({ hash }) => (wanted.has(hash) ? hash : []))
}
