import { constants } from 'node:buffer'
import { formatBytes, WeightSyncError } from '../errors.js'
import { decodeBlock, encodeBlock, UNCHANGED } from '../weights/codecs/block-codec.js'
import { checksumOf, hashBlock } from '../weights/format-1/xxh3.js'
import { checkTensors, matchTensors } from '../weights/tensors/checked-tensors.js'
import type { Block, Layout } from '../weights/tensors/layout.js'
import {
  allocate,
  assemble,
  bytesOf,
  type Tensor,
  type TensorsInput,
  type TypedTensors,
} from '../weights/tensors/tensors.js'
import type { SpfcHeader, SpfcLabels } from './spfc-fields.js'
import { parseBytes, parseIndex } from './spfc-read.js'
import { checkResult, encodeEntryHeader, encodeTrailer, parseDelta } from './spfc-v2-body.js'
import { encodeSpfc2Header } from './spfc-v2-header.js'
import { planCheckpoint } from './spfc-write.js'

export interface CheckpointInput extends SpfcLabels {
  tensors: TensorsInput
}

export interface DeltaInput extends CheckpointInput {
  /** The weights that the receiver holds, in the order of the model's first version. */
  base: TensorsInput
}

export interface Checkpoint {
  format: 1 | 2
  model: string
  /** A number, or a bigint when it is past 2^53. */
  step: number | bigint | undefined
  metadata: Record<string, string>
  /** New arrays, which share nothing with the input. */
  tensors: TypedTensors
}

function allocateOutput(size: number): Uint8Array {
  if (size <= constants.MAX_LENGTH) return new Uint8Array(size)
  throw new WeightSyncError('too_large', `${formatBytes(size)} of SPFC does not fit in one array. Use saveWeights.`)
}

function indexOf(bytes: Uint8Array) {
  if (ArrayBuffer.isView(bytes) && bytes.length === bytes.byteLength) return parseBytes(parseIndex(bytes.length), bytes)
  throw new WeightSyncError('bad_argument', 'SPFC data must be given as a Uint8Array or a Buffer.')
}

function fillTensors(layout: Layout, bytesFor: (block: Block) => Uint8Array): TypedTensors {
  const tensors = assemble(layout, (owner) => allocate(owner))
  for (const block of layout.blocks) {
    bytesOf((tensors.get(block.tensor.name) as Tensor).data, block.offset, block.length).set(bytesFor(block))
  }
  return tensors
}

function checkpointOf(
  { format, model, step, metadata }: SpfcHeader & { format: 1 | 2 },
  tensors: TypedTensors,
): Checkpoint {
  const safe = step !== undefined && step <= Number.MAX_SAFE_INTEGER
  return { format, model, step: safe ? Number(step) : step, metadata, tensors }
}

/** Format 1 keeps no names, ties or metadata, and refuses with `lossy_write` what F32 cannot hold exactly. */
export function encodeCheckpoint(checkpoint: CheckpointInput, options: { format?: 1 | 2 } = {}): Uint8Array {
  const { layout, read } = checkTensors(checkpoint.tensors)
  const { size, parts } = planCheckpoint(checkpoint, layout, options.format ?? 2)
  const output = allocateOutput(size)
  let position = 0
  for (const part of parts) {
    const bytes = part instanceof Uint8Array ? part : part.encode(read(part.range))
    output.set(bytes, position)
    position += bytes.length
  }
  return output
}

/** Reads either format. The tensors of format 1 are named "0", "1" and so on. */
export function decodeCheckpoint(bytes: Uint8Array): Checkpoint {
  const index = indexOf(bytes)
  if (index.kind === 'delta') {
    throw new WeightSyncError('bad_argument', 'This SPFC data is a delta. Use decodeDelta, with its base.')
  }
  parseBytes(index.verify(), bytes)
  const tensors = fillTensors(index.layout, ({ tensor, offset, length }) =>
    parseBytes(index.values(tensor.name, offset, length), bytes),
  )
  return checkpointOf(index, tensors)
}

/** An exact bit patch from `base` to `tensors`, which are matched to it by name. */
export function encodeDelta(delta: DeltaInput): Uint8Array {
  const { layout, read: readBase } = checkTensors(delta.base)
  const readNext = matchTensors(layout, delta.tensors, 'the new weights')
  const baseHashes = new BigUint64Array(layout.blocks.length)
  const hashes = new BigUint64Array(layout.blocks.length)
  const body: Uint8Array[] = []
  for (const block of layout.blocks) {
    baseHashes[block.index] = hashBlock(readBase(block))
    hashes[block.index] = hashBlock(readNext(block))
    const { codec, bytes } = encodeBlock(block.tensor.dtype, readBase(block), readNext(block))
    if (codec === UNCHANGED) continue
    body.push(encodeEntryHeader({ block: block.index, codec, length: bytes.length }), new Uint8Array(bytes))
  }
  const parts = [encodeSpfc2Header(delta, layout, checksumOf(baseHashes)), ...body, encodeTrailer(hashes)]
  const output = allocateOutput(parts.reduce((size, part) => size + part.length, 0))
  let position = 0
  for (const part of parts) {
    output.set(part, position)
    position += part.length
  }
  return output
}

/** Gives the patched weights and leaves `base`, which is matched by name, as it was. */
export function decodeDelta(bytes: Uint8Array, base: TensorsInput): Checkpoint {
  const index = indexOf(bytes)
  if (index.kind === 'checkpoint') {
    throw new WeightSyncError('bad_argument', 'This SPFC data is a whole checkpoint. Use decodeCheckpoint.')
  }
  const { layout } = index
  const { entries, checksum } = parseBytes(parseDelta(bytes.length, index.body, layout), bytes)
  const readBase = matchTensors(layout, base, 'the base', 'the delta')
  const hashes = BigUint64Array.from(layout.blocks, (block) => hashBlock(readBase(block)))
  if (checksumOf(hashes) !== index.base) {
    throw new WeightSyncError(
      'wrong_base',
      `The delta patches weights with checksum ${index.base}, but the base has ${checksumOf(hashes)}. ` +
        'Use the base that it was made from, or get a whole checkpoint.',
    )
  }
  const byBlock = new Map(entries.map((entry) => [entry.block, entry]))
  const tensors = fillTensors(layout, (block) => {
    const entry = byBlock.get(block.index)
    if (!entry) return readBase(block)
    const result = decodeBlock(block.tensor.dtype, readBase(block), entry)
    hashes[block.index] = hashBlock(result)
    return result
  })
  checkResult(hashes, checksum)
  return checkpointOf(index, tensors)
}
