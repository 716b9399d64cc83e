// Weights as an HTTP body, for the daemon and the CLI alike: a safetensors stream in which tied tensors travel once.
import { isRecord, parseJson } from '../../checkpoints/json-text.js'
import {
  encodeSafetensorsHeader,
  type HeaderFacts,
  LENGTH_BYTES,
  parseSafetensorsHeader,
  type SafetensorsHeader,
  safetensorsHeaderLength,
} from '../../checkpoints/safetensors-header.js'
import { quote, WeightSyncError } from '../../errors.js'
import type { Version } from '../../node/api.js'
import type { UploadRoom } from '../../node/daemon-api.js'
import { type TensorSpec, tensorBytes } from '../../weights/tensors/layout.js'
import type { TensorSource } from '../../weights/tensors/source.js'
import { toJson } from '../json.js'
import type { ByteReader } from './byte-reader.js'
import { StreamSource, type TensorBytes } from './stream-source.js'
import type { Body } from './write-chunks.js'

const FILES = 'weightsync.files'
const VERSION = 'weightsync.version'
const COMPLETE = 'weightsync.complete'
/** Whole elements of every dtype. */
const CHUNK_BYTES = 3 * 512 * 1024
/** A header is in memory as its bytes, as text, as parsed JSON, and as the files in it. */
const COPIES_OF_A_HEADER = 4

export interface BodyFacts extends HeaderFacts {
  files?: ReadonlyMap<string, Uint8Array>
  version?: Version
  complete?: boolean
}

function ownMetadata(metadata: Record<string, string> = {}): Record<string, string> {
  return Object.fromEntries(Object.entries(metadata).filter(([key]) => ![FILES, VERSION, COMPLETE].includes(key)))
}

export function factsOf(version: Version): BodyFacts {
  const { model, metadata, step } = version
  return { version, model, metadata, step: step === undefined ? undefined : BigInt(step) }
}

/** `tensors` with `tiedTo` are named in the metadata, and not read. */
export function encodeWeights(tensors: readonly TensorSpec[], read: TensorSource['read'], facts: BodyFacts): Body {
  const metadata = ownMetadata(facts.metadata)
  if (facts.files) {
    const files = [...facts.files].map(([name, bytes]) => [name, Buffer.from(bytes).toString('base64')])
    metadata[FILES] = JSON.stringify(Object.fromEntries(files))
  }
  if (facts.version) metadata[VERSION] = toJson(facts.version)
  if (facts.complete !== undefined) metadata[COMPLETE] = String(facts.complete)
  const header = encodeSafetensorsHeader(tensors, { ...facts, metadata, omitTied: true })
  async function* chunks(): AsyncGenerator<Uint8Array> {
    yield header.bytes
    for (const spec of tensors) {
      const bytes = spec.tiedTo === undefined ? tensorBytes(spec) : 0
      for (let offset = 0; offset < bytes; offset += CHUNK_BYTES) {
        yield await read(spec.name, offset, Math.min(CHUNK_BYTES, bytes - offset))
      }
    }
  }
  return { length: header.bytes.length + header.dataBytes, chunks: chunks() }
}

function decodeFiles(text: string | undefined): Map<string, Uint8Array> | undefined {
  if (text === undefined) return undefined
  const files = parseJson(text)
  if (!isRecord(files)) throw new WeightSyncError('malformed', `${FILES} must be the JSON text of an object.`)
  return new Map(
    Object.entries(files).map(([name, base64]) => {
      // Node's decoder skips what it does not know, which would store a damaged file in silence.
      if (typeof base64 === 'string' && !/[^\w+/=\s-]/.test(base64)) return [name, Buffer.from(base64, 'base64')]
      throw new WeightSyncError('malformed', `The companion file ${quote(name)} in ${FILES} is not base64.`)
    }),
  )
}

async function readHeader(reader: ByteReader, room: UploadRoom | undefined): Promise<Buffer> {
  const start = await reader.collect(LENGTH_BYTES)
  if (start.length < LENGTH_BYTES || start.readUInt32LE(4) !== 0) {
    const message = 'The body is not a safetensors file. Other formats go through "weightsync publish" or "convert".'
    throw new WeightSyncError('bad_checkpoint', message)
  }
  const length = safetensorsHeaderLength(start)
  await room?.takeMemory(COPIES_OF_A_HEADER * length)
  const json = await reader.collect(length)
  if (json.length === length) return json
  throw new WeightSyncError('truncated', 'The body ends inside its safetensors header. Send it whole.')
}

/** `bytes` is how much of the body that took. */
export async function decodeHeader(
  reader: ByteReader,
  room: UploadRoom | undefined,
): Promise<{ header: SafetensorsHeader; facts: BodyFacts; bytes: number }> {
  const json = await readHeader(reader, room)
  const header = parseSafetensorsHeader(json)
  const { metadata, step, model } = header
  const facts = {
    step,
    model,
    metadata: ownMetadata(metadata),
    files: decodeFiles(metadata[FILES]),
    version: parseJson(metadata[VERSION] ?? '') as Version | undefined,
  }
  return { header, facts, bytes: LENGTH_BYTES + json.length }
}

/** Reads the header, and leaves the tensors to `source`, which the caller closes. They follow it, unless a `ring` has them. */
export async function decodeWeights(
  reader: ByteReader,
  options: { length: number | undefined; spillDir: string; room?: UploadRoom; ring?: TensorBytes },
): Promise<BodyFacts & { source: StreamSource }> {
  const { header, facts, bytes } = await decodeHeader(reader, options.room)
  const { layout, offsets, dataBytes } = header
  const needed = bytes + dataBytes
  const { length = needed, spillDir, room, ring } = options
  if (!ring && length !== needed) {
    const message = `The body has ${length} bytes, but its safetensors header describes ${needed}. Send one whole file.`
    throw new WeightSyncError(length < needed ? 'truncated' : 'malformed', message)
  }
  return {
    ...facts,
    source: new StreamSource(ring ?? reader, layout, offsets, { dir: spillDir, take: room?.takeDisk }),
  }
}
