// Reads an upload that is a patch stream. It checks each frame's place and size; the node checks indices and sums.
import { isUtf8 } from 'node:buffer'
import { z } from 'zod'
import { isRecord, parseJson } from '../../checkpoints/json-text.js'
import { MAX_HEADER_BYTES } from '../../checkpoints/safetensors-header.js'
import { quote, WeightSyncError } from '../../errors.js'
import { unitBytes } from '../../weights/tensors/dtypes.js'
import { BLOCK_BYTES, Layout, SPAN_BYTES, type TensorSpec, tensorBytes } from '../../weights/tensors/layout.js'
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
import { type Incoming, type Run, StreamSource, type Sums } from './stream-source.js'
import { type Decoded, decodeFiles, readHeaderText } from './weights-body.js'

/** The first frame has the companion files too. */
const MAX_FIRST_BYTES = 3 * MAX_HEADER_BYTES

const texts = z.custom<Record<string, string>>(
  (value) => isRecord(value) && Object.values(value).every((member) => typeof member === 'string'),
  'it must map names to text',
)
const LATER = z.strictObject({ tensors: z.array(z.custom<TensorSpec>(isRecord, 'it must list objects')) })
const FIRST = LATER.extend({ metadata: texts.optional(), files: texts.optional(), more: z.boolean().optional() })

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

async function readListing<T>(reader: ByteReader, length: number, schema: z.ZodType<T>, spill?: Spill): Promise<T> {
  const json = (await readHeaderText(reader, padded(length), spill?.room)).subarray(0, length)
  const value = isUtf8(json) ? parseJson(json.toString()) : undefined
  if (!isRecord(value)) throw malformed('has a "tensors" frame that is not a JSON object in UTF-8')
  return check(schema, value, 'field')
}

function checkListed(bytes: number, limit: number): void {
  if (bytes > limit)
    throw new WeightSyncError(
      'too_large',
      `The patch stream's "tensors" frames are over the limit of ${limit / 1e6} MB.`,
    )
}

class Frames implements Incoming {
  /** With `more`, it is set once the runs have ended. */
  layout!: Layout
  readonly runs = this.#runs()
  readonly #reader: ByteReader
  readonly #allows: { more: boolean; patches: boolean }
  readonly #listed: TensorSpec[] = []
  /** The number of the tensor that the next frame must be of, and where in it. */
  #next = { tensor: 0, offset: 0 }

  constructor(reader: ByteReader, tensors: TensorSpec[], allows: { more: boolean; patches: boolean }) {
    this.#reader = reader
    this.#allows = allows
    if (!allows.more) this.layout = new Layout(tensors)
    this.#list(tensors)
  }

  /** A tie may reach into another frame, so ties are checked with the whole layout. */
  #list(tensors: TensorSpec[]): void {
    const checked = this.layout ?? new Layout(tensors.map((spec) => ({ ...spec, tiedTo: undefined })))
    for (const [at, spec] of checked.tensors.entries())
      this.#listed.push(this.layout ? spec : { ...spec, tiedTo: tensors[at].tiedTo ?? undefined })
  }

  /** The first listed tensor that is not yet covered. */
  #due(): TensorSpec | undefined {
    for (let spec = this.#listed[this.#next.tensor]; spec; spec = this.#listed[this.#next.tensor]) {
      if (spec.tiedTo === undefined && this.#next.offset < tensorBytes(spec)) return spec
      this.#next = { tensor: this.#next.tensor + 1, offset: 0 }
    }
    return undefined
  }

  async *#runs(): AsyncGenerator<Run, Sums> {
    for (let listedBytes = 0, hasPatches = false; ; ) {
      const frame = await nextFrame(this.#reader)
      if (frame.type === FRAME.end) return await this.#end(frame.count, hasPatches)
      if (frame.type === FRAME.tensors) {
        if (!this.#allows.more) throw malformed('lists more tensors, but its first frame does not say "more"')
        listedBytes += frame.length
        checkListed(listedBytes, MAX_HEADER_BYTES)
        this.#list((await readListing(this.#reader, frame.length, LATER)).tensors)
        continue
      }
      hasPatches ||= frame.type === FRAME.patch
      yield this.#run(frame)
      if (frame.type === FRAME.whole) await this.#reader.fill(new Uint8Array(padded(frame.length) - frame.length))
    }
  }

  #run({ type, tensor: number, offset, length, count }: FrameHeader): Run {
    const tensor = this.#due()
    const got = `has a frame for tensor number ${number} at byte ${offset}`
    if (!tensor) throw malformed(`${got}, after every listed tensor was covered`)
    const name = quote(tensor.name)
    if (number !== this.#next.tensor || offset !== this.#next.offset)
      throw malformed(`${got}, where byte ${this.#next.offset} of number ${this.#next.tensor}, ${name}, is next`)
    const left = tensorBytes(tensor) - offset
    if (length === 0 || length > Math.min(left, MAX_RUN_BYTES) || (length < left && length % SPAN_BYTES > 0))
      throw malformed(
        `covers ${length} bytes of ${name} in a frame. Cover up to 1 GiB: a multiple of 2 MiB, or the ${left} that are left`,
      )
    const isPatch = type === FRAME.patch
    if (isPatch && !this.#allows.patches)
      throw malformed('has a patch, so `since` must name the version that it changes')
    if (count * unitBytes(tensor.dtype) > length || patchBytes(tensor, count) > MAX_PATCH_BYTES)
      throw malformed(
        `has a patch of ${name} with ${count} changes, more than fit its run or 16 MiB. Send that run whole`,
      )
    this.#next.offset += length
    return { tensor, offset, length, count: isPatch ? count : undefined, isLast: !this.#allows.more && !this.#due() }
  }

  async #end(count: number, hasPatches: boolean): Promise<Sums> {
    const due = this.#due()
    if (due) throw malformed(`ends before it has covered tensor ${quote(due.name)}`)
    this.layout ??= new Layout(this.#listed)
    const { blocks, owners } = this.layout
    if (count !== blocks.length && (count > 0 || hasPatches))
      throw malformed(`ends with ${count} sums, but its tensors have ${blocks.length} blocks`)
    const all = new BigUint64Array(count)
    await this.#reader.fill(bytesOf(all))
    if (await this.#reader.next()) throw malformed('goes on after its "end" frame')
    const sumsOf = (spec: TensorSpec): BigUint64Array =>
      all.subarray(blocks.placeOf(spec.name, 0)).subarray(0, Math.ceil(tensorBytes(spec) / BLOCK_BYTES))
    return new Map(count === 0 ? [] : owners.map((spec) => [spec.name, sumsOf(spec)]))
  }
}

/** Reads the first frame, or with `more` all of them, and leaves the tensors to `source`, which the caller closes. */
export async function decodePatches(reader: ByteReader, options: Spill & { since?: string }): Promise<Decoded> {
  const { type, length } = await nextFrame(reader)
  if (type !== FRAME.tensors) throw malformed('does not begin with a "tensors" frame')
  checkListed(length, MAX_FIRST_BYTES)
  const { tensors, metadata = {}, more = false, ...first } = await readListing(reader, length, FIRST, options)
  const files = first.files && decodeFiles(first.files)
  const frames = new Frames(reader, tensors, { more, patches: options.since !== undefined })
  const source = new StreamSource(reader, frames, options)
  try {
    if (more) await source.spillAll()
    else if (source.layout.bytes === 0) await source.sums()
    return { source, metadata, files }
  } catch (error) {
    await source.close()
    throw error
  }
}
