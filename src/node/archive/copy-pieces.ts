import { WeightSyncError } from '../../errors.js'
import { nameOf, type PieceRef, sizeOf, type VersionRecord } from '../../history/records/model-records.js'
import { bare, isList } from '../../history/records/piece-list.js'
import { release } from '../../weights/memory/buffers.js'
import type { Holding } from '../replica/holding.js'
import type { Archive } from './archive.js'
import { eachAtOnce } from './objects.js'
import type { Stock } from './stock.js'

/** Their number bounds the memory of smaller pieces. Larger ones are counted. */
const LARGE_PIECE = 2 * 2 ** 20

/**
 * Puts those of a version's pieces that its shelf lacks. The store keeps them meanwhile only with room to spare, since
 * a publish must not fail for the archive's sake.
 */
export async function copyPieces(
  needs: Holding & { archive: Archive },
  stock: Stock,
  version: VersionRecord,
  named: readonly PieceRef[],
): Promise<void> {
  const { tasks, deletions, pieces, room, inTransit, replica, archive } = needs
  const shelf = archive.shelfOf(version)
  const lacking = new Map(
    pieces.expand(named).flatMap((piece) => (stock.hasPiece(piece) ? [] : [[piece.hash, bare(piece)]])),
  )
  let left = sizeOf([...lacking.values()])
  const copy = async (piece: PieceRef): Promise<void> => {
    const giveBack =
      piece.size > LARGE_PIECE ? await inTransit.takeInTurn(piece.size, 'Archiving a piece', tasks.signal) : undefined
    try {
      const bytes = deletions.covers(version) ? undefined : await pieces.get(piece.hash)
      if (!bytes) {
        const message = `A piece of ${nameOf(version)} has left this node before it was archived.`
        throw new WeightSyncError('gone', `${message} If that goes on, raise --max-disk, or publish less often.`)
      }
      await shelf.putPiece(stock, piece, bytes)
      release(bytes)
      left -= piece.size
      archive.pendingBytes -= piece.size
    } finally {
      giveBack?.()
    }
  }
  const lists = named.filter(isList).map((list) => pieces.expand([list]))
  const letGo = pieces.claim(named)
  const yieldRoom = (): void =>
    tasks.spawn(room.fits(2 * version.modelBytes, version.modelBytes).then((fits) => fits || letGo()))
  archive.pendingBytes += left
  replica.on('stored', yieldRoom)
  yieldRoom()
  try {
    await eachAtOnce(lacking.values(), copy)
    for (const [list, ...listed] of lists) if (!isList(list)) stock.lists.set(list.hash, listed)
  } finally {
    archive.pendingBytes -= left
    replica.off('stored', yieldRoom)
    letGo()
    await pieces.removeOrphans(lacking.keys())
  }
}
