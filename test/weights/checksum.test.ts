import { readFileSync } from 'node:fs'
import { expect, test } from 'vitest'
import { checksumOf, sumBlock, sumBlocks } from '../../src/weights/codecs/checksum.js'
import { BLOCK_BYTES } from '../../src/weights/tensors/layout.js'
import { misaligned, noise, randomOf } from './codec-samples.js'

const { vectors } = JSON.parse(readFileSync('test/fixtures/block-sums.json', 'utf8'))

test.each(vectors)('the sums of $length bytes are those that the Python client is held to', ({ length, sums }) => {
  const bytes = Uint8Array.from({ length }, (_, i) => (7 * i * i + 131 * i + (i >> 8) + 200) % 256)
  expect([...sumBlocks(misaligned(bytes))].map((sum) => sum.toString(16).padStart(16, '0'))).toEqual(sums)
})

test('the sums of shards add up, wherever they are cut', () => {
  const [block, random] = [noise(BLOCK_BYTES - 3, 1), randomOf(2)]
  const owners = block.map(() => 3 * random())
  const shards = [0, 1, 2].map((rank) => sumBlock(block.map((byte, at) => (owners[at] === rank ? byte : 0))))
  expect(BigInt.asUintN(64, shards[0] + shards[1] + shards[2])).toBe(sumBlock(block))
})

function swap(bytes, a, b, length) {
  const first = bytes.slice(a, a + length)
  bytes.copyWithin(a, b, b + length).set(first, b)
}

/** Each takes two places that are multiples of 8, in the first of two blocks. */
const ACCIDENTS = {
  'two flipped signs at the top of their words': (bytes, a, b) => {
    for (const at of [a, b]) bytes[at + 7] ^= 0x80
  },
  'four flipped signs, at the same places in two blocks': (bytes, a, b) => {
    for (const at of [a, b, a + BLOCK_BYTES, b + BLOCK_BYTES]) bytes[at + 7] ^= 0x80
  },
  'every sign of a run flipped': (bytes, a) => {
    for (let at = a; at < a + 4096; at += 4) bytes[at + 3] ^= 0x80
  },
  'swapped elements': (bytes, a, b) => swap(bytes, a + 4, b + 4, 4),
  'swapped halves of a word': (bytes, a) => swap(bytes, a, a + 4, 4),
  'swapped blocks': (bytes) => swap(bytes, 0, BLOCK_BYTES, BLOCK_BYTES),
  'a zeroed run': (bytes, a, b) => bytes.fill(0, Math.min(a, b), Math.max(a, b)),
}

test.each(Object.keys(ACCIDENTS))('the checksum catches %s', (name) => {
  const [weights, random] = [noise(2 * BLOCK_BYTES, 3), randomOf(4)]
  const before = sumBlocks(weights)
  for (let trial = 0; trial < 300; trial++) {
    const [bytes, a] = [weights.slice(), 8 * Math.floor((random() * BLOCK_BYTES) / 16)]
    ACCIDENTS[name](bytes, a, a + 8 * (1 + Math.floor(random() * 9999)))
    const after = sumBlocks(bytes)
    expect(checksumOf(after)).not.toBe(checksumOf(before))
    // Not by a hair, as with a sum in which a top bit reaches only the top bit.
    expect(BigInt.asUintN(56, after[0] - before[0])).not.toBe(0n)
  }
})
