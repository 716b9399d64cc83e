import { WeightSyncError } from '../errors.js'
import { RAW, UNCHANGED } from '../weights/codecs/block-codec.js'
import { checksumOf, hashBlock } from '../weights/format-1/xxh3.js'
import { BLOCK_BYTES, type Layout, tensorBytes } from '../weights/tensors/layout.js'
import { ENTRY_HEADER_BYTES, type Entry, type EntryHeader, readEntryHeader, writeEntryHeader } from './entries.js'
import { checkEnd, checkRoom, malformed, type Parser, readRange } from './spfc-fields.js'

/** The end marker is the header of an entry that no model has, and the checksum is that entry's bytes. */
const END: EntryHeader = { block: 0xffff_ffff, codec: UNCHANGED, length: 8 }
export const TRAILER_BYTES = ENTRY_HEADER_BYTES + END.length

/** A parsed entry takes far more memory than the smallest encoded one. */
const MAX_DELTA_ENTRIES = 2 ** 20

export function encodeEntryHeader(header: EntryHeader): Uint8Array {
  const bytes = Buffer.allocUnsafe(ENTRY_HEADER_BYTES)
  writeEntryHeader(bytes, 0, header)
  return bytes
}

/** `hashes` holds the hash of every block of the resulting weights. */
export function encodeTrailer(hashes: BigUint64Array): Uint8Array {
  return Buffer.concat([encodeEntryHeader(END), Buffer.from(checksumOf(hashes), 'hex')])
}

function* parseTrailer(size: number, position: number): Parser<string> {
  const bytes = yield* readRange(size, position, TRAILER_BYTES, 'the end marker and the checksum')
  if (!sameHeader(readEntryHeader(bytes), END)) throw malformed(`the end marker is not at byte ${position}`)
  checkEnd(size, position + TRAILER_BYTES)
  return Buffer.from(bytes.subarray(ENTRY_HEADER_BYTES)).toString('hex')
}

function sameHeader(a: EntryHeader, b: EntryHeader): boolean {
  return a.block === b.block && a.codec === b.codec && a.length === b.length
}

/** Counts without `layout.blocks`, which a header could make as long as it liked. */
function countBlocks(bytes: number): number {
  return Math.ceil(bytes / BLOCK_BYTES)
}

/**
 * A checkpoint's entries are raw and all present, so its layout says where each lies. `starts` holds the position of
 * the first value of each tensor that has bytes of its own.
 */
export function* locateCheckpoint(
  size: number,
  body: number,
  layout: Layout,
): Parser<{ starts: Map<string, number>; checksum: string }> {
  const starts = new Map<string, number>()
  let position = body
  for (const owner of layout.owners) {
    starts.set(owner.name, position + ENTRY_HEADER_BYTES)
    position += tensorBytes(owner) + countBlocks(tensorBytes(owner)) * ENTRY_HEADER_BYTES
  }
  checkRoom(size, body, position - body, "the tensors' values")
  return { starts, checksum: yield* parseTrailer(size, position) }
}

/** Reads every entry of a checkpoint that `locateCheckpoint` has passed. */
export function* verifyCheckpoint(body: number, layout: Layout, checksum: string): Parser<void> {
  const hashes = new BigUint64Array(layout.blocks.length)
  let position = body
  for (const { index, length } of layout.blocks) {
    const entry = yield { position, length: ENTRY_HEADER_BYTES + length }
    if (!sameHeader(readEntryHeader(entry), { block: index, codec: RAW, length })) {
      throw malformed(`the entry at byte ${position} should hold the ${length} raw bytes of block ${index}`)
    }
    hashes[index] = hashBlock(entry.subarray(ENTRY_HEADER_BYTES))
    position += entry.length
  }
  checkResult(hashes, checksum)
}

export function checkResult(hashes: BigUint64Array, expected: string): void {
  const actual = checksumOf(hashes)
  if (actual === expected) return
  throw new WeightSyncError(
    'checksum_mismatch',
    `The SPFC data is damaged: it gives weights with checksum ${actual}, but promises ${expected}. Get a fresh copy.`,
  )
}

/** The entries keep the bytes that the parser is sent. Their contents can be checked only against the base. */
export function* parseDelta(
  size: number,
  body: number,
  layout: Layout,
): Parser<{ entries: Entry[]; checksum: string }> {
  const blocks = layout.owners.reduce((sum, owner) => sum + countBlocks(tensorBytes(owner)), 0)
  const entries: Entry[] = []
  for (let position = body, previous = -1; ; ) {
    const header = yield* readRange(size, position, ENTRY_HEADER_BYTES, 'an entry or the end marker')
    const { block, codec, length } = readEntryHeader(header)
    if (block === END.block) return { entries, checksum: yield* parseTrailer(size, position) }
    if (block <= previous) throw malformed(`block ${block} follows block ${previous}, but blocks must ascend`)
    if (block >= blocks) throw malformed(`it patches block ${block} of a model that has ${blocks} blocks`)
    if (codec === UNCHANGED) throw malformed(`block ${block} is unchanged, and should have been left out`)
    if (length > BLOCK_BYTES) throw malformed(`the entry for block ${block} is larger than a block`)
    if (entries.length === MAX_DELTA_ENTRIES) {
      throw new WeightSyncError('too_large', `The delta changes over ${MAX_DELTA_ENTRIES} blocks, which is the limit.`)
    }
    position += ENTRY_HEADER_BYTES
    entries.push({ block, codec, bytes: yield* readRange(size, position, length, `block ${block}`) })
    position += length
    previous = block
  }
}
