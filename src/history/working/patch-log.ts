// A slot's log. An entry has the XXH3 of its rest, a count, its length, the indices and the values, each part aligned to 8.
import type { BlockPatch } from '../../weights/codecs/block-codec.js'
import { hashBlock } from '../../weights/codecs/xxh3.js'

const HEADER_BYTES = 16
/** Tiny patches are padded, so that no read has more than this many to apply. */
const MOST_ENTRIES = 32

const aligned = (bytes: number): number => (bytes + 7) & ~7

const hashField = (entry: Uint8Array): BigUint64Array => new BigUint64Array(entry.buffer, entry.byteOffset, 1)

/** A patch whose indices count from so many units into the span. */
export type PlacedPatch = BlockPatch & { first: number }

export function entryBytes(patches: readonly PlacedPatch[], width: number, room: number): number {
  const count = patches.reduce((sum, { indices }) => sum + indices.length, 0)
  return Math.max(HEADER_BYTES + aligned(4 * count) + aligned(width * count), aligned(Math.floor(room / MOST_ENTRIES)))
}

/** `entry` has the length that `entryBytes` gives. */
export function writeEntry(entry: Uint8Array, patches: readonly PlacedPatch[], width: number): void {
  const count = patches.reduce((sum, { indices }) => sum + indices.length, 0)
  const words = new Uint32Array(entry.buffer, entry.byteOffset + 8, 2 + count)
  words.set([count, entry.length])
  let at = 0
  for (const { first, indices, values } of patches) {
    for (let i = 0; i < indices.length; i++) words[2 + at + i] = first + indices[i]
    entry.set(values, HEADER_BYTES + aligned(4 * count) + at * width)
    at += indices.length
  }
  hashField(entry)[0] = hashBlock(entry.subarray(8))
}

export const isSound = (entry: Uint8Array): boolean => hashField(entry)[0] === hashBlock(entry.subarray(8))

/** Oldest first. It ends early at damage, which the blocks' hashes then show. */
export function* patchesIn(log: Uint8Array, width: number): Iterable<BlockPatch> {
  for (let at = 0; at + HEADER_BYTES <= log.length; ) {
    const [count, length] = new Uint32Array(log.buffer, log.byteOffset + at + 8, 2)
    const values = HEADER_BYTES + Math.ceil(count / 2) * 8
    if (length % 8 !== 0 || length > log.length - at || values + width * count > length) return
    yield {
      indices: new Uint32Array(log.buffer, log.byteOffset + at + HEADER_BYTES, count),
      values: log.subarray(at + values, at + values + width * count),
    }
    at += length
  }
}
