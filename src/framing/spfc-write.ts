import { WeightSyncError } from '../errors.js'
import { RAW } from '../weights/codecs/block-codec.js'
import { hashBlock } from '../weights/format-1/xxh3.js'
import { toExactF32 } from '../weights/tensors/cast.js'
import { rangesOf } from '../weights/tensors/checked-tensors.js'
import { type Block, elementCount, type Layout } from '../weights/tensors/layout.js'
import type { TensorSource } from '../weights/tensors/source.js'
import { ENTRY_HEADER_BYTES } from './entries.js'
import type { SpfcLabels } from './spfc-fields.js'
import { encodeSpfc1Header, encodeSpfc1Shape } from './spfc-v1.js'
import { encodeEntryHeader, encodeTrailer, TRAILER_BYTES } from './spfc-v2-body.js'
import { encodeSpfc2Header } from './spfc-v2-header.js'

/** A checkpoint, in order: bytes that are known, and ranges of tensors whose bytes `encode` turns into output. */
type Part = Uint8Array | { range: Omit<Block, 'index'>; encode(bytes: Uint8Array): Uint8Array }

interface CheckpointPlan {
  size: number
  /** Lazy: take a part only once those before it are encoded. */
  parts: Iterable<Part>
}

function planSpfc1(labels: SpfcLabels, layout: Layout): CheckpointPlan {
  const header = encodeSpfc1Header(labels, layout)
  function* parts(): Iterable<Part> {
    yield header
    for (const tensor of layout.tensors) {
      yield encodeSpfc1Shape(tensor)
      for (const range of rangesOf(tensor)) yield { range, encode: (bytes) => toExactF32(tensor, bytes) }
    }
  }
  const words = layout.tensors.reduce((sum, { shape }) => sum + 1 + shape.length + elementCount(shape), 0)
  return { size: header.length + words * 4, parts: parts() }
}

function planSpfc2(labels: SpfcLabels, layout: Layout): CheckpointPlan {
  const header = encodeSpfc2Header(labels, layout)
  const hashes = new BigUint64Array(layout.blocks.length)
  function* parts(): Iterable<Part> {
    yield header
    for (const block of layout.blocks) {
      yield encodeEntryHeader({ block: block.index, codec: RAW, length: block.length })
      yield {
        range: block,
        encode(bytes) {
          hashes[block.index] = hashBlock(bytes)
          return bytes
        },
      }
    }
    yield encodeTrailer(hashes)
  }
  return { size: header.length + hashes.length * ENTRY_HEADER_BYTES + layout.bytes + TRAILER_BYTES, parts: parts() }
}

export function planCheckpoint(labels: SpfcLabels, layout: Layout, format: 1 | 2): CheckpointPlan {
  if (format === 1) return planSpfc1(labels, layout)
  if (format === 2) return planSpfc2(labels, layout)
  throw new WeightSyncError('bad_argument', 'The SPFC format must be the number 1 or 2.')
}

/**
 * A checkpoint of any size, as chunks that are each valid until the next is pulled. Format 1 loses names, ties and
 * metadata, and may stop partway with `lossy_write`, so write to a temporary file.
 */
export async function* streamSpfc(labels: SpfcLabels, source: TensorSource, format: 1 | 2): AsyncIterable<Uint8Array> {
  for (const part of planCheckpoint(labels, source.layout, format).parts) {
    if (part instanceof Uint8Array) yield part
    else yield part.encode(await source.read(part.range.tensor.name, part.range.offset, part.range.length))
  }
}
