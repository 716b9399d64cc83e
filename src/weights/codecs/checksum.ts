// The checksum of a model's weights. docs/codecs.md defines it, and the Python client computes its sums too.
import { hash } from 'node:crypto'
import { checkBlockLength, getKernel } from '../kernel/kernel.js'
import { BLOCK_BYTES, blocksIn } from '../tensors/layout.js'
import { bytesOf } from '../tensors/tensors.js'

export function sumBlock(bytes: Uint8Array): bigint {
  checkBlockLength(bytes.length)
  const kernel = getKernel()
  kernel.load(kernel.at.BASE, bytes)
  return BigInt.asUintN(64, kernel.run.sumOf(kernel.at.BASE, bytes.length))
}

export function sumBlocks(bytes: Uint8Array): BigUint64Array {
  const sums = new BigUint64Array(blocksIn(bytes))
  for (let at = 0; at < sums.length; at++) sums[at] = sumBlock(bytes.subarray(at * BLOCK_BYTES, (at + 1) * BLOCK_BYTES))
  return sums
}

/** Whether `sums` stand in `all`, from the place `first` on. */
export const sumsAgree = (sums: BigUint64Array, all: BigUint64Array, first: number): boolean =>
  Buffer.compare(bytesOf(sums), bytesOf(all.subarray(first, first + sums.length))) === 0

/** A model's checksum, as 16 hex digits. */
export const checksumOf = (blockSums: BigUint64Array): string => hash('sha256', bytesOf(blockSums)).slice(0, 16)
