// A slot's log. An entry has a count and its own length, each as u32, and then a listing of so many changes.
import { Listing } from '../../weights/patch/listing.js'
import { type ListPatch, shift } from '../../weights/patch/patch.js'

const HEADER_BYTES = 8
/** Tiny patches are padded, so that no read has more than this many to apply. */
const MOST_ENTRIES = 32

export function entryBytes({ indices }: ListPatch, width: number, room: number): number {
  return Math.max(HEADER_BYTES + Listing.bytes(indices.length, width), Listing.aligned(Math.floor(room / MOST_ENTRIES)))
}

/** `entry` has the length that `entryBytes` gives. */
export function writeEntry(entry: Uint8Array, patch: ListPatch, width: number): void {
  new Uint32Array(entry.buffer, entry.byteOffset, 2).set([patch.indices.length, entry.length])
  const { indices, origin = 0 } = Listing.copy(patch, width, entry.subarray(HEADER_BYTES))
  shift(indices, 0, indices, 0 - origin)
}

/** Oldest first. It ends early at damage, which the blocks' sums then show. */
export function* patchesIn(log: Uint8Array, width: number): Iterable<ListPatch> {
  for (let at = 0; at + HEADER_BYTES <= log.length; ) {
    const [count, length] = new Uint32Array(log.buffer, log.byteOffset + at, 2)
    if (length % 8 !== 0 || length > log.length - at || count > length) return
    if (HEADER_BYTES + Listing.bytes(count, width) > length) return
    yield Listing.patchIn(log.subarray(at + HEADER_BYTES), count, width)
    at += length
  }
}
