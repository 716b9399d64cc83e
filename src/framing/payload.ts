import type { TensorSource } from '../weights/tensors/source.js'
import type { Entry } from './entries.js'
import { MAGIC, type SpfcHeader } from './spfc-fields.js'
import { parseBytes, parseIndex } from './spfc-read.js'
import { parseDelta } from './spfc-v2-body.js'

/** SPFC 1 has no names, so its layout is F32 tensors named "0", "1" and so on. */
export type Payload = SpfcHeader & { format: 1 | 2 } & (
    | { kind: 'checkpoint'; source: TensorSource }
    | { kind: 'delta'; base: string; checksum: string; entries: Entry[] }
  )

export function hasSpfcMagic(bytes: Uint8Array): boolean {
  return MAGIC.every((byte, index) => bytes[index] === byte)
}

/**
 * Parses a push. Entries, and reads within one block, are views into `bytes` and may be unaligned. A checkpoint's
 * checksum is verified here. A delta's layout is only a claim, of any size: compare it with the model's before using
 * its `blocks`.
 */
export function parsePayload(bytes: Uint8Array): Payload {
  const index = parseBytes(parseIndex(bytes.length), bytes)
  const { format, model, step, metadata, layout } = index
  const header = { format, model, step, metadata, layout }
  if (index.kind === 'delta') {
    const body = parseBytes(parseDelta(bytes.length, index.body, layout), bytes)
    return { ...header, kind: 'delta', base: index.base, ...body }
  }
  parseBytes(index.verify(), bytes)
  const read: TensorSource['read'] = async (name, offset, length) =>
    parseBytes(index.values(name, offset, length), bytes)
  return { ...header, kind: 'checkpoint', source: { layout, read } }
}
