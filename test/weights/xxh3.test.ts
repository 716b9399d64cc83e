import { xxhash3 } from 'hash-wasm'
import { expect, test } from 'vitest'
import { checksumOf, hashBlock } from '../../src/weights/format-1/xxh3.js'
import { BLOCK_BYTES } from '../../src/weights/tensors/layout.js'
import { misaligned, noise } from './codec-samples.js'

test('hashBlock is XXH3-64 at every short length and at the largest', async () => {
  const bytes = misaligned(noise(BLOCK_BYTES, 1))
  for (const length of [...Array(2200).keys(), BLOCK_BYTES - 1, BLOCK_BYTES]) {
    const part = bytes.subarray(0, length)
    expect(hashBlock(part), `${length} bytes`).toBe(BigInt(`0x${await xxhash3(part)}`))
  }
})

test('hashBlock refuses more than a block', () => {
  expect(() => hashBlock(new Uint8Array(BLOCK_BYTES + 1))).toThrow(/not a block/)
})

test.each([0, 1, 625, 32_768])('the checksum of %i blocks is the hash of their hashes', async (count) => {
  const bytes = noise(8 + count * 8, count)
  expect(checksumOf(new BigUint64Array(bytes.buffer, 8))).toBe(await xxhash3(bytes.subarray(8)))
})

test('hashes that fill more than a block are hashed in levels', () => {
  const bytes = noise(BLOCK_BYTES + 8, 2)
  const level = BigUint64Array.of(hashBlock(bytes.subarray(0, BLOCK_BYTES)), hashBlock(bytes.subarray(BLOCK_BYTES)))
  expect(checksumOf(new BigUint64Array(bytes.buffer))).toBe(checksumOf(level))
})
