import { quote, WeightSyncError } from '../errors.js'
import { BLOCK_BYTES, type Layout, tensorBytes } from '../weights/tensors/layout.js'
import type { TensorSource } from '../weights/tensors/source.js'
import { ENTRY_HEADER_BYTES } from './entries.js'
import { MAGIC, type Parser, PREAMBLE_BYTES, readRange, type SpfcHeader, viewOf } from './spfc-fields.js'
import { parseSpfc1 } from './spfc-v1.js'
import { locateCheckpoint, verifyCheckpoint } from './spfc-v2-body.js'
import { parseSpfc2Header } from './spfc-v2-header.js'

/** Gives `length` bytes, or fewer only at the end of the data. They must stay valid until the next call. */
export type ReadAt = (position: number, length: number) => Promise<Uint8Array>

/** A checkpoint whose structure is sound, and whose values have not been read. */
export interface CheckpointIndex extends SpfcHeader {
  kind: 'checkpoint'
  format: 1 | 2
  /** Reads every value once, if the format has a checksum. */
  verify(): Parser<void>
  /** A range of a tensor. It is the very bytes that the parser is sent, unless it spans entries. */
  values(name: string, offset: number, length: number): Parser<Uint8Array>
}

interface DeltaIndex extends SpfcHeader {
  kind: 'delta'
  format: 2
  base: string
  body: number
}

function valueReader(format: 1 | 2, layout: Layout, starts: Map<string, number>): CheckpointIndex['values'] {
  const run = format === 1 ? Number.POSITIVE_INFINITY : BLOCK_BYTES
  return function* (name, offset, length) {
    const spec = layout.get(name)
    if (!spec || offset < 0 || offset + length > tensorBytes(spec)) {
      throw new WeightSyncError('bad_argument', `The checkpoint has no ${length} bytes at ${offset} of ${quote(name)}.`)
    }
    const start = starts.get(spec.tiedTo ?? name) as number
    const positionOf = (at: number) => start + at + Math.floor(at / run) * ENTRY_HEADER_BYTES
    if (length > 0 && (offset % run) + length <= run) return yield { position: positionOf(offset), length }
    const joined = new Uint8Array(length)
    for (let done = 0; done < length; ) {
      const at = offset + done
      const part = yield { position: positionOf(at), length: Math.min(length - done, run - (at % run)) }
      joined.set(part, done)
      done += part.length
    }
    return joined
  }
}

/** Reads the structure of `size` bytes of SPFC, in either format. */
export function* parseIndex(size: number): Parser<CheckpointIndex | DeltaIndex> {
  const magic = yield { position: 0, length: Math.min(size, MAGIC.length) }
  if (magic.some((byte, index) => byte !== MAGIC[index])) {
    const found = Buffer.from(magic).toString('hex')
    throw new WeightSyncError(
      'bad_magic',
      `The data is not SPFC: its magic is 0x${found}, not "SPFC". Encode it with weightsync/spfc or weightsync convert.`,
    )
  }
  const format = viewOf(yield* readRange(size, 0, PREAMBLE_BYTES, 'the magic and the version')).getUint32(4)
  if (format === 1) {
    const { starts, ...header } = yield* parseSpfc1(size)
    return { ...header, kind: 'checkpoint', format, *verify() {}, values: valueReader(format, header.layout, starts) }
  }
  if (format !== 2) {
    throw new WeightSyncError(
      'unsupported_version',
      `The data is SPFC version ${format}, and only versions 1 and 2 are supported. Write one of those, or upgrade weightsync.`,
    )
  }
  const { base, body, ...header } = yield* parseSpfc2Header(size)
  if (base !== undefined) return { ...header, kind: 'delta', format, base, body }
  const { starts, checksum } = yield* locateCheckpoint(size, body, header.layout)
  return {
    ...header,
    kind: 'checkpoint',
    format,
    verify: () => verifyCheckpoint(body, header.layout, checksum),
    values: valueReader(format, header.layout, starts),
  }
}

/** Runs a parser on bytes in memory, sending it views. */
export function parseBytes<T>(parser: Parser<T>, bytes: Uint8Array): T {
  let state = parser.next()
  while (!state.done) {
    const { position, length } = state.value
    state = parser.next(new Uint8Array(bytes.buffer, bytes.byteOffset + position, length))
  }
  return state.value
}

async function parseRanges<T>(parser: Parser<T>, readAt: ReadAt): Promise<T> {
  let state = parser.next()
  while (!state.done) {
    const { position, length } = state.value
    const bytes = length === 0 ? new Uint8Array(0) : await readAt(position, length)
    if (bytes.length !== length) {
      throw new WeightSyncError(
        'truncated',
        'The SPFC data shrank while it was being read. Try again once it is whole.',
      )
    }
    state = parser.next(bytes)
  }
  return state.value
}

/**
 * Opens a checkpoint of any size, in either format, reading only its structure. The source's first read verifies all
 * of an SPFC 2 checkpoint, a block at a time, so no damaged value is ever handed out. A delta is refused.
 */
export async function openSpfc(
  size: number,
  readAt: ReadAt,
): Promise<SpfcHeader & { format: 1 | 2; source: TensorSource }> {
  const index = await parseRanges(parseIndex(size), readAt)
  if (index.kind === 'delta') {
    throw new WeightSyncError(
      'unsupported_checkpoint',
      'The SPFC data is a delta, not a whole checkpoint. Push it to a node that holds its base.',
    )
  }
  const { format, model, step, metadata, layout } = index
  // With no values there may never be a read.
  if (layout.bytes === 0) await parseRanges(index.verify(), readAt)
  let verified = false
  const read: TensorSource['read'] = async (name, offset, length) => {
    if (!verified) await parseRanges(index.verify(), readAt)
    verified = true
    return parseRanges(index.values(name, offset, length), readAt)
  }
  return { format, model, step, metadata, layout, source: { layout, read } }
}
