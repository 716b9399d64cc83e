import { crc32 } from 'node:zlib'
import { formatBytes, hasCode, quote, WeightSyncError } from '../errors.js'
import type { DType } from '../weights/tensors/dtypes.js'
import { Layout, MAX_NAME_BYTES, MAX_TENSORS, type TensorSpec } from '../weights/tensors/layout.js'
import {
  decodeText,
  encodeModelId,
  encodeStep,
  encodeText,
  MAGIC,
  malformed,
  type Parser,
  PREAMBLE_BYTES,
  readRange,
  type SpfcHeader,
  type SpfcLabels,
  uint,
  viewOf,
} from './spfc-fields.js'

const MAX_HEADER_BYTES = 64 * 1024 * 1024
const MAX_METADATA_KEYS = 65_535
const IS_DELTA = 1
const HAS_STEP = 2

/** `base` is the checksum of the weights that a delta patches. A checkpoint has none. */
export type Spfc2Header = SpfcHeader & { base: string | undefined }

function headerTooLarge(bytes: number): WeightSyncError {
  return new WeightSyncError(
    'too_large',
    `The SPFC header has ${bytes} bytes, over the limit of ${formatBytes(MAX_HEADER_BYTES)}. Use less metadata.`,
  )
}

/** Everything before the first entry. With `base`, it begins a delta. */
export function encodeSpfc2Header({ model, step, metadata }: SpfcLabels, layout: Layout, base?: string): Uint8Array {
  const fields = [uint(1, (base === undefined ? 0 : IS_DELTA) | (step == null ? 0 : HAS_STEP))]
  const addText = (lengthBytes: 1 | 2 | 4, bytes: Uint8Array) => fields.push(uint(lengthBytes, bytes.length), bytes)
  if (base !== undefined) fields.push(Buffer.from(base, 'hex'))
  if (step != null) fields.push(encodeStep(step))
  fields.push(...encodeModelId(model))

  if (metadata != null && Object.prototype.toString.call(metadata) !== '[object Object]') {
    throw new WeightSyncError('bad_argument', 'The metadata must be a plain object of strings.')
  }
  const pairs = Object.entries(metadata ?? {})
  if (pairs.length > MAX_METADATA_KEYS) {
    throw new WeightSyncError('too_large', `The metadata has over ${MAX_METADATA_KEYS} keys. Use fewer.`)
  }
  fields.push(uint(2, pairs.length))
  for (const [key, value] of pairs) {
    addText(4, encodeText(key, 'A metadata key', MAX_HEADER_BYTES))
    addText(4, encodeText(value, `The metadata value for ${quote(key)}`, MAX_HEADER_BYTES))
  }

  const numbers = new Map<string | undefined, number>(layout.tensors.map(({ name }, index) => [name, index + 1]))
  fields.push(uint(4, layout.tensors.length))
  for (const { name, dtype, shape, tiedTo } of layout.tensors) {
    addText(2, encodeText(name, "A tensor's name", MAX_NAME_BYTES))
    addText(1, Buffer.from(dtype))
    fields.push(uint(1, shape.length), ...shape.map((size) => uint(8, size)), uint(4, numbers.get(tiedTo) ?? 0))
  }

  const header = Buffer.concat(fields)
  if (header.length > MAX_HEADER_BYTES) throw headerTooLarge(header.length)
  return Buffer.concat([MAGIC, uint(4, 2), uint(4, header.length), uint(4, crc32(header)), header])
}

/** Reads the fields of a header that has arrived whole, so that running out of bytes means a false count. */
class FieldReader {
  readonly #bytes: Buffer
  #offset = 0

  constructor(bytes: Uint8Array) {
    this.#bytes = Buffer.from(bytes.buffer, bytes.byteOffset, bytes.length)
  }

  get left(): number {
    return this.#bytes.length - this.#offset
  }

  take(length: number): Buffer {
    const start = this.#advance(length)
    return this.#bytes.subarray(start, start + length)
  }

  uint(bytes: 1 | 2 | 4): number {
    return this.#bytes.readUIntBE(this.#advance(bytes), bytes)
  }

  u64(): bigint {
    return this.#bytes.readBigUInt64BE(this.#advance(8))
  }

  text(lengthBytes: 1 | 2 | 4, what: string): string {
    return decodeText(this.take(this.uint(lengthBytes)), what)
  }

  #advance(length: number): number {
    if (length > this.left) throw malformed('its header is too short for the counts in it')
    this.#offset += length
    return this.#offset - length
  }
}

function readMetadata(reader: FieldReader): Record<string, string> {
  const pairs = new Map<string, string>()
  for (let left = reader.uint(2); left > 0; left--) {
    const key = reader.text(4, 'a metadata key')
    if (pairs.has(key)) throw malformed(`the metadata key ${quote(key)} stands twice`)
    pairs.set(key, reader.text(4, 'a metadata value'))
  }
  return Object.fromEntries(pairs)
}

function readLayout(reader: FieldReader): Layout {
  const count = reader.uint(4)
  if (count > reader.left) throw malformed(`its header is too short for ${count} tensors`)
  if (count > MAX_TENSORS) {
    throw new WeightSyncError('too_large', `The SPFC data has ${count} tensors, over the limit of ${MAX_TENSORS}.`)
  }
  const tensors = Array.from({ length: count }, () => ({
    name: reader.text(2, "a tensor's name"),
    dtype: reader.text(1, "a tensor's dtype") as DType,
    shape: Array.from({ length: reader.uint(1) }, () => Number(reader.u64())),
    tie: reader.uint(4),
  }))
  const specs = tensors.map(({ tie, ...spec }): TensorSpec => {
    if (tie > count) throw malformed(`tensor ${quote(spec.name)} is tied to number ${tie} of ${count}`)
    return tie === 0 ? spec : { ...spec, tiedTo: tensors[tie - 1].name }
  })
  try {
    return new Layout(specs)
  } catch (cause) {
    if (!hasCode(cause, 'bad_tensor')) throw cause
    throw new WeightSyncError('malformed', `The SPFC header is malformed. ${cause.message}`, { cause })
  }
}

/** Reads from after the preamble. `body` is the position of the first entry. */
export function* parseSpfc2Header(size: number): Parser<Spfc2Header & { body: number }> {
  const prefix = viewOf(yield* readRange(size, PREAMBLE_BYTES, 8, "the header's length and CRC"))
  const [length, crc] = [prefix.getUint32(0), prefix.getUint32(4)]
  if (length > MAX_HEADER_BYTES) throw headerTooLarge(length)
  const start = PREAMBLE_BYTES + 8
  const bytes = yield* readRange(size, start, length, 'the header')
  if (crc32(bytes) !== crc) {
    throw new WeightSyncError('checksum_mismatch', 'The SPFC header is damaged: it fails its CRC. Get a fresh copy.')
  }

  const reader = new FieldReader(bytes)
  const flags = reader.uint(1)
  if (flags & ~(IS_DELTA | HAS_STEP)) throw malformed(`its header has the unknown flags ${flags}`)
  const base = flags & IS_DELTA ? reader.take(8).toString('hex') : undefined
  const step = flags & HAS_STEP ? reader.u64() : undefined
  const model = reader.text(2, 'the model id')
  const metadata = readMetadata(reader)
  const layout = readLayout(reader)
  if (reader.left > 0) throw malformed(`its header has ${reader.left} bytes after the last tensor`)
  return { model, step, metadata, layout, base, body: start + length }
}
