// From the coded changes of a run's blocks, of one delta or of several in a row, to its patch or its new bytes.
import { type Directed, decodeBlock, listSteps } from '../codecs/block-codec.js'
import { sumBlock } from '../codecs/checksum.js'
import { getKernel } from '../kernel/kernel.js'
import { copyInto } from '../memory/buffers.js'
import { type DType, unitBytes } from '../tensors/dtypes.js'
import { BLOCK_BYTES, blocksIn } from '../tensors/layout.js'
import { Listing } from './listing.js'
import { pickOlds } from './patch.js'

export interface CodedRun {
  dtype: DType
  base: Uint8Array
  bytes: Uint8Array
  /** For each change: its block's place in the run, its codec, 1 if it is to be undone, and where it ends in `bytes`. */
  coded: number[]
}

function* byBlock({ bytes, coded }: CodedRun): Iterable<[block: number, changes: Directed[]]> {
  for (let at = 0, changes: Directed[] = []; at < coded.length; at += 4) {
    const start = at === 0 ? 0 : coded[at - 1]
    changes.push({ codec: coded[at + 1], isBack: coded[at + 2] === 1, bytes: bytes.subarray(start, coded[at + 3]) })
    if (coded[at + 4] !== coded[at]) yield [coded[at], changes.splice(0)]
  }
}

/**
 * For changes that are all steps, at most `most` of them. It lists them in `output`, and reads of the base in
 * proportion. If the base `isResult` already, the values are its own. `added` is what each block's sum gains.
 */
export function decodePatch(
  run: CodedRun & { most: number; isResult: boolean },
  output: Uint8Array,
): { count: number; added: BigUint64Array } {
  const { dtype, base, most, isResult } = run
  const width = unitBytes(dtype)
  const kernel = getKernel()
  const [listing, added] = [new Listing(output, most, width), new BigUint64Array(blocksIn(base))]
  for (const [block, changes] of byBlock(run)) {
    const length = Math.min(BLOCK_BYTES, base.length - block * BLOCK_BYTES)
    const first = (block * BLOCK_BYTES) / width
    let count = 0
    for (const change of changes) {
      count = listSteps(width, length, change)
      if (changes.length > 1) kernel.run.addToTally(width, length / width, count, change === changes[0])
    }
    if (changes.length > 1) count = kernel.run.readTally(width, length / width)
    pickOlds(base.subarray(first * width, first * width + length), width, count)
    kernel.run.stepValues(width, count)
    added[block] = kernel.run.sumChanges(width, count)
    listing.take(count, first, isResult ? kernel.at.OLD_VALUES : kernel.at.NEW_VALUES)
  }
  return { count: listing.count, added }
}

/** For changes in any codec. `output` gets the run's new bytes, and it gives the sums of those. */
export function decodeWhole(run: CodedRun, output: Uint8Array): BigUint64Array {
  const changed = new Map(byBlock(run))
  const sums = new BigUint64Array(blocksIn(output))
  for (let block = 0, offset = 0; block < sums.length; block++, offset += BLOCK_BYTES) {
    const result = decodeBlock(
      run.dtype,
      run.base.subarray(offset, offset + BLOCK_BYTES),
      ...(changed.get(block) ?? []),
    )
    copyInto(output.subarray(offset, offset + BLOCK_BYTES), result)
    sums[block] = sumBlock(result)
  }
  return sums
}
