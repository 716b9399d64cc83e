import type { TensorSpec } from '../weights/tensors/layout.js'
import { type Contents, parseStep } from './checkpoint.js'
import type { FileBytes } from './input-file.js'
import { isRecord, parseJson } from './json-text.js'
import { damaged } from './refusals.js'
import {
  LENGTH_BYTES,
  MAX_HEADER_BYTES,
  parseSafetensorsHeader,
  safetensorsHeaderLength,
} from './safetensors-header.js'

/** From what torch.distributed.checkpoint puts into a header's metadata. */
function offsetsOf(sharding: unknown, { name, shape }: TensorSpec): number[] | undefined {
  const entry = isRecord(sharding) ? sharding[name] : undefined
  const offsets = isRecord(entry) ? entry.saved_offsets : undefined
  const fits = Array.isArray(offsets) && offsets.length === shape.length
  return fits && offsets.every((offset) => Number.isSafeInteger(offset) && offset >= 0) ? offsets : undefined
}

export async function readSafetensors(file: FileBytes): Promise<Contents> {
  const length = safetensorsHeaderLength(await file.copy(0, LENGTH_BYTES), MAX_HEADER_BYTES)
  const header = parseSafetensorsHeader(await file.copy(LENGTH_BYTES, length))
  const dataStart = LENGTH_BYTES + length
  const end = dataStart + header.dataBytes
  file.require(end)
  if (file.size > end) throw damaged(`${file.size - end} bytes follow the last tensor`)

  // These two describe this file, and would be wrong in any other.
  const { DCP_SHARDING_INFO, DCP_VERSION, ...metadata } = header.metadata
  const sharding = DCP_SHARDING_INFO && parseJson(DCP_SHARDING_INFO)
  // Every file that we write says so; it tells nothing about these weights.
  if (metadata.format === 'pt') delete metadata.format
  return {
    format: 'safetensors',
    tensors: header.layout.tensors.map((spec) => {
      const start = dataStart + (header.offsets.get(spec.tiedTo ?? spec.name) as number)
      return {
        ...spec,
        copyOf: header.copies.get(spec.name),
        offsets: offsetsOf(sharding, spec),
        read: (offset, size) => file.view(start + offset, size),
      }
    }),
    step: header.step ?? parseStep(metadata.global_step) ?? parseStep(metadata.step),
    model: header.model,
    metadata,
    notes: [],
  }
}
