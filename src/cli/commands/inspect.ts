import { formatBytes } from '../../errors.js'
import { checksumOf, hashBlock } from '../../weights/codecs/xxh3.js'
import { elementCount, formatShape, tensorBytes } from '../../weights/tensors/layout.js'
import type { TensorSource } from '../../weights/tensors/source.js'
import type { Context } from '../context.js'
import { count, table } from '../format.js'
import { type ReadingOptions, withCheckpoint } from '../weights-input.js'

const VALUE_SHOWN = 100

async function readChecksum({ out }: Context, source: TensorSource): Promise<string> {
  const { blocks, bytes: total } = source.layout
  const hashes = new BigUint64Array(blocks.length)
  let done = 0
  for (const { index, tensor, offset, length } of blocks) {
    hashes[index] = hashBlock(await source.read(tensor.name, offset, length))
    done += length
    out.progress({ phase: 'read', done, total })
  }
  return checksumOf(hashes)
}

export function inspect(
  context: Context,
  path: string,
  options: ReadingOptions & { checksum?: boolean },
): Promise<void> {
  return withCheckpoint(context, path, options, async (checkpoint) => {
    const { format, model, step, epoch, metadata, layout, notes } = checkpoint
    const checksum = options.checksum ? await readChecksum(context, checkpoint) : undefined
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
