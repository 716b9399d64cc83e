// A new version may follow one whose weights are not here: a higher head that could not be fetched, or one that is lost.
// What it takes over must come from that version, and never from an older one that happens to be at hand.
import { hasCode, WeightSyncError } from '../../errors.js'
import { decodeLayout, encodeLayout } from '../../history/content/layout-piece.js'
import type { PieceReader } from '../../history/content/payload.js'
import { nameOf, type VersionRecord } from '../../history/records/model-records.js'
import { idOf, sha256 } from '../../history/records/record.js'
import type { Layout } from '../../weights/tensors/layout.js'
import type { Loaded } from '../replica/holder.js'
import type { Holding } from '../replica/holding.js'

export function lackOf(version: VersionRecord, { replica }: Pick<Holding, 'replica'>): WeightSyncError {
  if (idOf(version) === replica.headRef?.id) return replica.lackOfHead()
  const message = `This publish needs the weights of ${nameOf(version)}, which this node has yet to fetch.`
  return new WeightSyncError('unavailable', `${message} Publish all the weights.`)
}

/** It has the version's layout, and fails with `error` when it is read. There is none if no member gives the layout. */
export async function standInFor(
  version: VersionRecord,
  error: unknown,
  read: PieceReader,
): Promise<Loaded | undefined> {
  const bytes = await read(version.layout).catch((cause) => (hasCode(cause, 'damaged') ? null : Promise.reject(cause)))
  if (!bytes) return undefined
  const lack = (): never => {
    throw error
  }
  const layout = decodeLayout(bytes, version.modelBytes)
  const source = { layout, blockSums: new BigUint64Array(), read: async () => lack(), readBlock: async () => lack() }
  return { version, place: 'disk', source, tensors: lack }
}

/** For weights that could not be fitted to the version, since its layout is not at hand. */
export function requireLayoutOf(version: VersionRecord, given: Layout): void {
  if (sha256(encodeLayout(given)) === version.layout.hash) return
  throw new WeightSyncError(
    'unavailable',
    `These weights have other tensors than ${nameOf(version)}, or another order, and no member that is online has its layout. Start one, or publish with --new-layout (newLayout) to replace all that it has.`,
  )
}
