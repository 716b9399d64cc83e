// Reads an upload that is a patch stream. It checks each frame's place and size; the node checks indices and sums.
import { isUtf8 } from 'node:buffer'
import { z } from 'zod'
import { isRecord, parseJson } from '../../checkpoints/json-text.js'
import { quote, WeightSyncError } from '../../errors.js'
import { unitBytes } from '../../weights/tensors/dtypes.js'
import { Layout, SPAN_BYTES, type TensorSpec, tensorBytes } from '../../weights/tensors/layout.js'
import { bytesOf } from '../../weights/tensors/tensors.js'
import type { ByteReader } from './byte-reader.js'
import { check } from './call.js'
import {
  decodeHeader,
  FRAME,
  type FrameHeader,
  HEADER_BYTES,
  MAX_PATCH_BYTES,
  MAX_RUN_BYTES,
  padded,
  patchBytes,
} from './frames.js'
import type { Spill } from './spill-file.js'
import { type Run, StreamSource, type Sums } from './stream-source.js'
import { type Decoded, decodeFiles, readHeaderText } from './weights-body.js'

/** It has the companion files too. */
const MAX_LISTING_BYTES = 300e6

const texts = z.custom<Record<string, string>>(
  (value) => isRecord(value) && Object.values(value).every((member) => typeof member === 'string'),
  'it must map names to text',
)
const LISTING = z.strictObject({
  tensors: z.array(z.custom<TensorSpec & { buffer?: unknown }>(isRecord, 'it must list objects')),
  metadata: texts.optional(),
  files: texts.optional(),
})

function malformed(fault: string): WeightSyncError {
  return new WeightSyncError('malformed', `The patch stream ${fault}. See docs/control-api.md.`)
}

async function nextFrame(reader: ByteReader): Promise<FrameHeader> {
  const words = new Uint32Array(HEADER_BYTES / 4)
  await reader.fill(bytesOf(words))
  const frame = decodeHeader(words)
  const { type, tensor, offset, length, count } = frame
  const unused = [undefined, tensor + offset + count, count, 0, tensor + offset + length][type]
  if (unused === undefined) throw malformed(`has a frame of the unknown type ${type}`)
  if (unused !== 0) throw malformed(`has a frame of type ${type} whose unused fields are not 0`)
  return frame
}

/** The run of a frame that has to be of this tensor, from this offset. */
function runOf(frame: FrameHeader, tensor: TensorSpec, number: number, offset: number): Run {
  const { type, length, count } = frame
  const [name, left] = [quote(tensor.name), tensorBytes(tensor) - offset]
  if ((type !== FRAME.whole && type !== FRAME.patch) || frame.tensor !== number || frame.offset !== offset)
    throw malformed(`has another frame where byte ${offset} of tensor number ${number}, ${name}, is next`)
  if (length === 0 || length > Math.min(left, MAX_RUN_BYTES) || (length < left && length % SPAN_BYTES > 0))
    throw malformed(`covers ${length} bytes of ${name}. Cover up to 1 GiB: a multiple of 2 MiB, or the last ${left}`)
  if (count * unitBytes(tensor.dtype) > length || patchBytes(tensor, count) > MAX_PATCH_BYTES)
    throw malformed(`has ${count} changes to ${name} in a frame, more than fit its run or 16 MiB. Send it whole`)
  return { tensor, offset, length, count: type === FRAME.patch ? count : undefined }
}

async function* runsOf(reader: ByteReader, layout: Layout, since: string | undefined): AsyncGenerator<Run, Sums> {
  let [left, hasPatches] = [layout.bytes, false]
  for (const [number, tensor] of layout.tensors.entries()) {
    for (let offset = 0; tensor.tiedTo === undefined && offset < tensorBytes(tensor); ) {
      const run = runOf(await nextFrame(reader), tensor, number, offset)
      hasPatches ||= run.count !== undefined
      if (hasPatches && !since) throw malformed('has a patch, so `since` must name the version that it changes')
      offset += run.length
      left -= run.length
      yield { ...run, isLast: left === 0 }
      if (run.count === undefined) await reader.fill(new Uint8Array(padded(run.length) - run.length))
    }
  }
  const { blocks, owners } = layout
  const { type, count } = await nextFrame(reader)
  if (type !== FRAME.end) throw malformed('has no "end" frame after every tensor was covered')
  if (count !== blocks.length && (count > 0 || hasPatches))
    throw malformed(`ends with ${count} sums, but its tensors have ${blocks.length} blocks`)
  const all = new BigUint64Array(count)
  await reader.fill(bytesOf(all))
  if (await reader.next()) throw malformed('goes on after its "end" frame')
  return new Map(count === 0 ? [] : owners.map(({ name }) => [name, layout.sumsOf(name, all)]))
}

/** Reads the first frame, and leaves the tensors to `source`. */
export async function decodePatches(reader: ByteReader, options: Spill & { since?: string }): Promise<Decoded> {
  const { type, length } = await nextFrame(reader)
  if (type !== FRAME.tensors) throw malformed('does not begin with a "tensors" frame')
  if (length > MAX_LISTING_BYTES) throw new WeightSyncError('too_large', 'A "tensors" frame can be at most 300 MB.')
  const json = (await readHeaderText(reader, padded(length), options.room)).subarray(0, length)
  const value = isUtf8(json) ? parseJson(json.toString()) : undefined
  if (!isRecord(value)) throw malformed('has a "tensors" frame that is not a JSON object in UTF-8')
  const { tensors, metadata = {}, files } = check(LISTING, value, 'field')
  const layout = new Layout(tensors)
  if (tensors.some(({ buffer = false }) => typeof buffer !== 'boolean'))
    throw malformed('has a tensor whose "buffer" is neither true nor false')
  const buffers = tensors.flatMap(({ name, buffer }) => (buffer ? name : []))
  const source = new StreamSource(reader, layout, runsOf(reader, layout, options.since), options)
  if (layout.bytes === 0) await source.sums()
  return { source, metadata, buffers, files: files && decodeFiles(files) }
}
