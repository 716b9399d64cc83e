import type { SpfcLabels } from '../framing/spfc-fields.js'
import { encodeSpfc1Header, encodeSpfc1Shape } from '../framing/spfc-v1.js'
import { streamSpfc } from '../framing/spfc-write.js'
import { toExactF32 } from '../weights/tensors/cast.js'
import { unitBytes } from '../weights/tensors/dtypes.js'
import { elementCount } from '../weights/tensors/layout.js'
import type { TensorSource } from '../weights/tensors/source.js'
import { type StagedFile, writeStaged } from './staging.js'

/** Unlike `streamSpfc`, which must read a tied tensor again, this writes each block to all its places at once. */
async function fillSpfc1(file: StagedFile, source: TensorSource, labels: SpfcLabels): Promise<void> {
  const { layout } = source
  const header = encodeSpfc1Header(labels, layout)
  await file.write(header, 0)
  const starts = new Map(layout.owners.map(({ name }) => [name, [] as number[]]))
  let position = header.length
  for (const spec of layout.tensors) {
    const shape = encodeSpfc1Shape(spec)
    await file.write(shape, position)
    starts.get(spec.tiedTo ?? spec.name)?.push(position + shape.length)
    position += shape.length + elementCount(spec.shape) * 4
  }
  for (const { tensor, offset, length } of layout.blocks) {
    const bytes = toExactF32(tensor, await source.read(tensor.name, offset, length))
    for (const start of starts.get(tensor.name) ?? []) {
      await file.write(bytes, start + (offset / unitBytes(tensor.dtype)) * 4)
    }
  }
}

async function fillSpfc2(file: StagedFile, source: TensorSource, labels: SpfcLabels): Promise<void> {
  let position = 0
  for await (const chunk of streamSpfc(labels, source, 2)) {
    await file.write(chunk, position)
    position += chunk.length
  }
}

/** Returns notes on what the format lost. */
export async function writeSpfc(
  path: string,
  source: TensorSource,
  labels: SpfcLabels,
  version: 1 | 2,
): Promise<string[]> {
  await writeStaged(async (create) => {
    await (version === 1 ? fillSpfc1 : fillSpfc2)(await create(path), source, labels)
  })
  if (version === 2) return []
  const notes = ['SPFC 1 has no place for names, ties or metadata, so they are lost: tensors are known by position.']
  if (source.layout.tensors.some(({ dtype }) => dtype !== 'F32')) {
    notes.push('SPFC 1 holds only F32, so other dtypes were converted to it. No value changed.')
  }
  return notes
}
