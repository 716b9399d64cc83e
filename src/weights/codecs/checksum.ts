// The checksum of a model's weights. docs/codecs.md defines it, and the Python client computes its sums too.
import { checkBlockLength, getKernel } from '../kernel/kernel.js'

export function sumBlock(bytes: Uint8Array): bigint {
  checkBlockLength(bytes.length)
  const kernel = getKernel()
  kernel.load(kernel.at.BASE, bytes)
  return BigInt.asUintN(64, kernel.run.sumOf(kernel.at.BASE, bytes.length))
}
