import { type Contents, parseStep } from './checkpoint.js'
import type { InputFile } from './input-file.js'
import { damaged } from './refusals.js'
import { LENGTH_BYTES, parseSafetensorsHeader, safetensorsHeaderLength } from './safetensors-header.js'

export async function readSafetensors(file: InputFile): Promise<Contents> {
  const length = safetensorsHeaderLength(await file.copy(0, LENGTH_BYTES))
  const header = parseSafetensorsHeader(await file.copy(LENGTH_BYTES, length))
  const dataStart = LENGTH_BYTES + length
  const end = dataStart + header.dataBytes
  file.require(end)
  if (file.size > end) throw damaged(`${file.size - end} bytes follow the last tensor`)

  const { metadata } = header
  // Every file that we write says so; it tells nothing about these weights.
  if (metadata.format === 'pt') delete metadata.format
  return {
    format: 'safetensors',
    tensors: header.layout.tensors.map((spec) => {
      const start = dataStart + (header.offsets.get(spec.tiedTo ?? spec.name) as number)
      return {
        ...spec,
        copyOf: header.copies.get(spec.name),
        read: (offset, size) => file.view(start + offset, size),
      }
    }),
    step: header.step ?? parseStep(metadata.global_step) ?? parseStep(metadata.step),
    model: header.model,
    metadata,
    notes: [],
  }
}
