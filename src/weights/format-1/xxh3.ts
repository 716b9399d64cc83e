// The checksum of SPFC 2, and of versions in format 1.
import { checkBlockLength, getKernel } from '../kernel/kernel.js'
import { BLOCK_BYTES } from '../tensors/layout.js'

/** XXH3-64 with seed 0, of at most `BLOCK_BYTES`. */
export function hashBlock(bytes: Uint8Array): bigint {
  checkBlockLength(bytes.length)
  const kernel = getKernel()
  kernel.load(kernel.at.BASE, bytes)
  return BigInt.asUintN(64, kernel.run.xxh3(kernel.at.BASE, bytes.length))
}

/** A model's checksum, as 16 hex digits. A list longer than a block is hashed by blocks, and then those hashes are. */
export function checksumOf(blockHashes: BigUint64Array): string {
  const bytes = new Uint8Array(blockHashes.buffer, blockHashes.byteOffset, blockHashes.byteLength)
  if (bytes.length <= BLOCK_BYTES) return hashBlock(bytes).toString(16).padStart(16, '0')
  return checksumOf(
    BigUint64Array.from({ length: Math.ceil(bytes.length / BLOCK_BYTES) }, (_, index) =>
      hashBlock(bytes.subarray(index * BLOCK_BYTES, (index + 1) * BLOCK_BYTES)),
    ),
  )
}
