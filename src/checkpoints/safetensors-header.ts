// The start of a safetensors file or stream, to bytes and back:  header length u64 LE | JSON header | tensor bytes
import { isUtf8 } from 'node:buffer'
import { formatBytes, quote, WeightSyncError } from '../errors.js'
import { type DType, unitBytes } from '../weights/tensors/dtypes.js'
import { formatShape, Layout, type TensorSpec, tensorBytes } from '../weights/tensors/layout.js'
import { parseStep } from './checkpoint.js'
import { isRecord, keysInOrder, parseJson, stringifyInOrder } from './json-text.js'

export const LENGTH_BYTES = 8
/** The limit of the safetensors library itself. */
export const MAX_HEADER_BYTES = 100_000_000
/** A stream is not read by that library, and has all of a model's tensors under one header. */
const MAX_STREAM_HEADER_BYTES = 300_000_000

const METADATA = '__metadata__'
const STEP = 'weightsync.step'
const MODEL = 'weightsync.model'
/** A JSON object: each tied name, and its owner. */
const TIED = 'weightsync.tied'
/** A JSON array of all names. Without it, tied names that have no entry of their own come last. */
const ORDER = 'weightsync.order'
const OUR_KEYS = [STEP, MODEL, TIED, ORDER]

export interface HeaderFacts {
  metadata?: Record<string, string>
  step?: bigint
  model?: string
}

export interface Placement {
  /** Where each tensor that has bytes begins, counted from the end of the header. */
  offsets: Map<string, number>
  dataBytes: number
}

export interface SafetensorsHeader extends HeaderFacts, Placement {
  /** In the header's order. Only names whose bytes were left out are tied in it. */
  layout: Layout
  /** Without the keys that hold the other members. */
  metadata: Record<string, string>
  /** Tied names that have bytes of their own, and their owners, which may be in another shard. */
  copies: Map<string, string>
}

function malformed(detail: string): WeightSyncError {
  return new WeightSyncError('bad_checkpoint', `The safetensors header is damaged (${detail}); copy or save it again.`)
}

function checkHeaderSize(bytes: number, limit: number): number {
  if (bytes <= limit) return bytes
  throw new WeightSyncError(
    'too_large',
    `The safetensors header of ${formatBytes(bytes)} is over the limit of ${limit / 1e6} MB.`,
  )
}

/** From the first `LENGTH_BYTES` bytes, the length of the JSON that follows them. */
export function safetensorsHeaderLength(start: Uint8Array, limit = MAX_STREAM_HEADER_BYTES): number {
  return checkHeaderSize(
    Number(new DataView(start.buffer, start.byteOffset, LENGTH_BYTES).getBigUint64(0, true)),
    limit,
  )
}

function textMap(value: unknown, what: string): Map<string, string> {
  if (isRecord(value) && Object.values(value).every((member) => typeof member === 'string')) {
    return new Map(Object.entries(value as Record<string, string>))
  }
  throw malformed(`${what} must map text to text`)
}

/** Every byte belongs to exactly one tensor, as the format demands. */
function place(layout: Layout, header: Record<string, unknown>): Placement {
  const ranges = layout.tensors.map((spec) => {
    const range = (header[spec.name] as Record<string, unknown>).data_offsets
    if (!Array.isArray(range) || range.length !== 2 || !range.every((n) => Number.isSafeInteger(n) && n >= 0)) {
      throw malformed(`tensor ${quote(spec.name)} has no valid data_offsets`)
    }
    const [start, end] = range as [number, number]
    if (end - start !== tensorBytes(spec)) {
      const needs = `${spec.dtype} ${formatShape(spec.shape)} needs ${tensorBytes(spec)} bytes`
      throw malformed(`tensor ${quote(spec.name)} has ${end - start} bytes, but ${needs}`)
    }
    return { name: spec.name, start, end }
  })
  let last = { name: '', end: 0 }
  for (const range of ranges.filter(({ start, end }) => end > start).sort((a, b) => a.start - b.start)) {
    if (range.start < last.end) throw malformed(`the offsets of ${quote(last.name)} and ${quote(range.name)} overlap`)
    if (range.start > last.end) throw malformed(`the offsets leave a gap before tensor ${quote(range.name)}`)
    last = range
  }
  return { offsets: new Map(ranges.map(({ name, start }) => [name, start])), dataBytes: last.end }
}

function withTies(stored: Layout, ties: Map<string, string>, order: unknown): Layout {
  const specs = [...stored.tensors]
  for (const [name, tiedTo] of ties) {
    const owner = stored.get(tiedTo)
    if (owner && !stored.get(name)) specs.push({ ...owner, name, tiedTo })
  }
  if (specs.length === stored.tensors.length) return stored
  const places = new Map(Array.isArray(order) ? order.map((name, index) => [name, index]) : [])
  return new Layout(specs.sort((a, b) => (places.get(a.name) ?? places.size) - (places.get(b.name) ?? places.size)))
}

/** `json` is what follows the length. The caller checks `dataBytes` against the bytes that really come. */
export function parseSafetensorsHeader(json: Uint8Array): SafetensorsHeader {
  const text = isUtf8(json) ? new TextDecoder().decode(json) : ''
  const header = parseJson(text)
  if (!isRecord(header)) throw malformed('it is not a JSON object in UTF-8')
  const names = keysInOrder(text).filter((name) => name !== METADATA)
  const stored = new Layout(
    names.map((name) => {
      const entry = header[name]
      if (!isRecord(entry) || typeof entry.dtype !== 'string') throw malformed(`${quote(name)} describes no tensor`)
      return { name, dtype: entry.dtype as DType, shape: entry.shape as number[] }
    }),
  )
  const metadata = textMap(header[METADATA] ?? {}, METADATA)
  const ties = textMap(parseJson(metadata.get(TIED) ?? '{}'), TIED)
  return {
    ...place(stored, header),
    layout: withTies(stored, ties, parseJson(metadata.get(ORDER) ?? '[]')),
    copies: new Map([...ties].filter(([name]) => stored.get(name))),
    metadata: Object.fromEntries([...metadata].filter(([key]) => !OUR_KEYS.includes(key))),
    step: parseStep(metadata.get(STEP)),
    model: metadata.get(MODEL),
  }
}

/**
 * `bytes` is the length and the padded JSON.
 *
 * With `omitTied`, for streams, tied tensors have no bytes and the rest follow in the given order. Without it, for
 * files, every name has bytes, and wider dtypes come first so that programs which map the file find each one aligned.
 */
export function encodeSafetensorsHeader(
  tensors: readonly TensorSpec[],
  options: HeaderFacts & { omitTied?: boolean } = {},
): Placement & { bytes: Uint8Array } {
  if (tensors.some(({ name }) => name === METADATA)) {
    throw new WeightSyncError('bad_tensor', `safetensors reserves the name ${METADATA}. Rename that tensor.`)
  }
  const tied = tensors.filter((spec) => spec.tiedTo !== undefined)
  const stored = options.omitTied ? tensors.filter((spec) => spec.tiedTo === undefined) : tensors
  const offsets = new Map<string, number>()
  let dataBytes = 0
  for (const spec of options.omitTied ? stored : stored.toSorted((a, b) => unitBytes(b.dtype) - unitBytes(a.dtype))) {
    offsets.set(spec.name, dataBytes)
    dataBytes += tensorBytes(spec)
  }

  const metadata = new Map(Object.entries(options.metadata ?? {}).filter(([key]) => !OUR_KEYS.includes(key)))
  if (options.step !== undefined) metadata.set(STEP, String(options.step))
  if (options.model !== undefined) metadata.set(MODEL, options.model)
  if (tied.length > 0) metadata.set(TIED, stringifyInOrder(tied.map(({ name, tiedTo }) => [name, tiedTo])))
  if (stored.length < tensors.length) metadata.set(ORDER, JSON.stringify(tensors.map(({ name }) => name)))

  const entries = stored.map((spec): [string, unknown] => {
    const start = offsets.get(spec.name) as number
    return [spec.name, { dtype: spec.dtype, shape: spec.shape, data_offsets: [start, start + tensorBytes(spec)] }]
  })
  const json = stringifyInOrder([[METADATA, Object.fromEntries(metadata)], ...entries])
  const length = checkHeaderSize(
    Math.ceil(Buffer.byteLength(json) / 8) * 8,
    options.omitTied ? MAX_STREAM_HEADER_BYTES : MAX_HEADER_BYTES,
  )
  const bytes = Buffer.alloc(LENGTH_BYTES + length, ' ')
  bytes.writeBigUInt64LE(BigInt(length))
  bytes.write(json, LENGTH_BYTES)
  return { bytes, offsets, dataBytes }
}
