// Weights as an HTTP body, for the daemon and the CLI alike: a safetensors stream in which tied tensors travel once.

import { isRecord, parseJson } from '../../checkpoints/json-text.js'
import {
  encodeSafetensorsHeader,
  type HeaderFacts,
  LENGTH_BYTES,
  parseSafetensorsHeader,
  safetensorsHeaderLength,
} from '../../checkpoints/safetensors-header.js'
import { quote, WeightSyncError } from '../../errors.js'
import type { Version } from '../../node/api.js'
import type { UploadRoom } from '../../node/daemon-api.js'
import { fileFactsOf } from '../../node/sinks/sink.js'
import { type TensorSpec, tensorBytes } from '../../weights/tensors/layout.js'
import type { TensorSource } from '../../weights/tensors/source.js'
import { toJson } from '../json.js'
import { type ByteReader, truncated } from './byte-reader.js'
import type { Spill } from './spill-file.js'
import { type Run, StreamSource, type Sums } from './stream-source.js'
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

/** The caller closes `source`. */
export type Decoded = BodyFacts & { source: StreamSource; buffers?: string[] }

function ownMetadata(metadata: Record<string, string> = {}): Record<string, string> {
  return Object.fromEntries(Object.entries(metadata).filter(([key]) => ![FILES, VERSION, COMPLETE].includes(key)))
}

export function factsOf(version: Version): BodyFacts {
  return { version, ...fileFactsOf(version) }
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

export function decodeFiles(files: unknown): Map<string, Uint8Array> {
  if (!isRecord(files)) throw new WeightSyncError('malformed', `${FILES} must be the JSON text of an object.`)
  return new Map(
    Object.entries(files).map(([name, base64]) => {
      // Node's decoder skips what it does not know, which would store a damaged file in silence.
      if (typeof base64 === 'string' && !/[^\w+/=\s-]/.test(base64)) return [name, Buffer.from(base64, 'base64')]
      throw new WeightSyncError('malformed', `The companion file ${quote(name)} is not base64.`)
    }),
  )
}

export async function readHeaderText(reader: ByteReader, length: number, room?: UploadRoom): Promise<Buffer> {
  await room?.takeMemory(COPIES_OF_A_HEADER * length)
  const json = await reader.collect(length)
  if (json.length < length) throw truncated()
  return json
}

/** For a body that holds these untied tensors whole, in this order, and nothing else. */
export async function* wholeRuns(reader: ByteReader, tensors: readonly TensorSpec[]): AsyncGenerator<Run, Sums> {
  const stored = tensors.filter((spec) => tensorBytes(spec) > 0)
  for (const tensor of stored)
    yield { tensor, offset: 0, length: tensorBytes(tensor), isLast: tensor === stored.at(-1) }
  if (!(await reader.next())) return new Map()
  throw new WeightSyncError('malformed', 'The body goes on after its last tensor. Send one safetensors file.')
}

/** Reads the header, and leaves the tensors to `source`. */
export async function decodeWeights(
  reader: ByteReader,
  options: Spill & { length: number | undefined },
): Promise<Decoded> {
  const start = await reader.collect(LENGTH_BYTES)
  if (start.length < LENGTH_BYTES || start.readUInt32LE(4) !== 0) {
    const message = 'The body is not a safetensors file. Other formats go through "weightsync publish" or "convert".'
    throw new WeightSyncError('bad_checkpoint', message)
  }
  const json = await readHeaderText(reader, safetensorsHeaderLength(start), options.room)
  const header = parseSafetensorsHeader(json)
  const { layout, metadata, step, model, dataBytes, offsets } = header
  const startOf = ({ name }: TensorSpec): number => offsets.get(name) as number
  const inOrder = layout.owners.toSorted((a, b) => startOf(a) - startOf(b))
  const needed = LENGTH_BYTES + json.length + dataBytes
  const { length = needed } = options
  if (length !== needed) {
    const message = `The body has ${length} bytes, but its safetensors header describes ${needed}. Send one whole file.`
    throw new WeightSyncError(length < needed ? 'truncated' : 'malformed', message)
  }
  return {
    step,
    model,
    metadata: ownMetadata(metadata),
    files: metadata[FILES] === undefined ? undefined : decodeFiles(parseJson(metadata[FILES])),
    version: parseJson(metadata[VERSION] ?? '') as Version | undefined,
    source: new StreamSource(reader, layout, wholeRuns(reader, inOrder), options),
  }
}
