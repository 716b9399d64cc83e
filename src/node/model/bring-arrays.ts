import { alteredError } from '../../history/content/checks.js'
import { sumBlock } from '../../weights/codecs/checksum.js'
import { copyInto } from '../../weights/memory/buffers.js'
import { type Pacing, timeSlicer } from '../../weights/pacing.js'
import { applyPatch } from '../../weights/patch/patch.js'
import { copyOut } from '../../weights/tensors/copy-out.js'
import { parseDType, type TypedArray, unitBytes } from '../../weights/tensors/dtypes.js'
import { scanOf } from '../../weights/tensors/source.js'
import { bytesOf, type TensorInput } from '../../weights/tensors/tensors.js'
import type { Changes, OpenVersion } from '../daemon-api.js'

/**
 * Takes a caller's arrays, which fit the version, to its very bits. `changes` lead there from what they should hold.
 * Then every block is summed, and one that differs is copied, whatever has happened to it.
 */
export async function bringArrays(
  targets: ReadonlyMap<string, TensorInput>,
  skipped: ReadonlySet<string>,
  { source }: OpenVersion,
  changes: Changes | undefined,
  pacing: Pacing,
): Promise<void> {
  const { layout, blockSums } = source
  const [scan, breathe] = [scanOf(source), timeSlicer(pacing)]
  const exact = new Map<string, Set<TypedArray>>()
  const widened = new Map<string, TensorInput>()
  for (const [name, target] of targets) {
    const { tensor } = layout.runOf(name)
    if (parseDType(target.dtype) !== tensor.dtype) widened.set(name, target)
    else if (!skipped.has(tensor.name)) exact.set(tensor.name, (exact.get(tensor.name) ?? new Set()).add(target.data))
  }
  await changes?.(async (run, patch) => {
    const { tensor, offset, length } = run
    const arrays = [...(exact.get(tensor.name) ?? [])].filter((data) => data.byteOffset % unitBytes(tensor.dtype) === 0)
    for (const data of arrays) {
      const given = patch ?? { values: await scan.read(tensor.name, offset, length) }
      applyPatch(bytesOf(data, offset, length), offset, run, given)
    }
    await breathe()
  })
  for (const [name, arrays] of exact) {
    for (const { index, offset, length } of layout.blocks.of(name)) {
      for (const data of arrays) {
        const block = bytesOf(data, offset, length)
        if (changes && sumBlock(block) === blockSums[index]) continue
        copyInto(block, await scan.read(name, offset, length))
        if (sumBlock(block) !== blockSums[index]) throw alteredError(name)
      }
      await breathe()
    }
  }
  await copyOut(scan, widened, skipped, pacing)
}
