import { formatBytes } from '../../errors.js'
import { readChecksum } from '../../history/content/checks.js'
import { realPacing } from '../../weights/pacing.js'
import { elementCount, formatShape, tensorBytes } from '../../weights/tensors/layout.js'
import { blocksOf } from '../../weights/tensors/source.js'
import type { Context } from '../context.js'
import { count, table } from '../format.js'
import { type ReadingOptions, withCheckpoint } from '../weights-input.js'

const VALUE_SHOWN = 100

export function inspect(
  context: Context,
  path: string,
  options: ReadingOptions & { checksum?: boolean },
): Promise<void> {
  return withCheckpoint(context, path, options, async (checkpoint) => {
    const { format, model, step, epoch, metadata, layout, notes } = checkpoint
    const onBytes = (done: number, total: number): void => context.out.progress({ phase: 'read', done, total })
    const checksum = options.checksum ? await readChecksum(blocksOf(checkpoint), realPacing({ onBytes })) : undefined
    const files = [...checkpoint.files.keys()]
    const elements = layout.owners.reduce((sum, { shape }) => sum + elementCount(shape), 0)
    const tensors = layout.tensors.map((spec) => ({ ...spec, bytes: tensorBytes(spec) }))

    const rows = tensors.map(({ name, dtype, shape, bytes, tiedTo }) => [
      name,
      dtype,
      formatShape(shape),
      formatBytes(tiedTo === undefined ? bytes : 0),
      tiedTo === undefined ? '' : `tied to ${tiedTo}`,
    ])
    const pairs = Object.entries(metadata)
      .filter(([key]) => key !== 'epoch' || epoch === undefined)
      .map(([key, value]) => `${key}=${value.length > VALUE_SHOWN ? `${value.slice(0, VALUE_SHOWN)}…` : value}`)
    const facts = Object.entries({
      Format: format,
      Size: `${count(tensors.length, 'tensor')}, ${count(elements, 'element')}, ${formatBytes(layout.bytes)}`,
      Model: model,
      Step: step,
      Epoch: epoch,
      Checksum: checksum,
      Metadata: pairs.join(', ') || undefined,
      Files: files.join(', ') || undefined,
    }).flatMap(([label, value]) => (value === undefined ? [] : [[label, String(value)]]))

    context.out.result(
      { path, format, model, step, epoch, elements, bytes: layout.bytes, checksum, metadata, files, notes, tensors },
      [...table([['TENSOR', 'DTYPE', 'SHAPE', 'SIZE', ''], ...rows], [3]), '', ...table(facts)],
    )
    context.out.note(...notes)
  })
}
