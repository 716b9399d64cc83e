// Where payloads are cut. Members must agree on a whole copy's, and a stored one must be cut again as it was.
import { expect, test } from 'vitest'
import { writeWanted } from '../../src/history/content/difference.js'
import { writeDelta, writeWhole } from '../../src/history/content/write-payload.js'
import { realCoding } from '../../src/weights/patch/jobs.js'
import { BLOCK_BYTES, Layout, SPAN_BYTES } from '../../src/weights/tensors/layout.js'
import { blocksOf } from '../../src/weights/tensors/source.js'
import { noise } from '../weights/codec-samples.js'

const MIB = 2 ** 20
const ZEROS = new Uint8Array(SPAN_BYTES)
const sink = { add: async (bytes, hash) => ({ hash, size: bytes.length }), flush: async () => {} }

/** Every span has the same bytes. */
const modelOf = (mib, span = ZEROS) => ({
  layout: new Layout([{ name: 'w', dtype: 'U8', shape: [mib * MIB] }]),
  read: async (_, offset, length) => span.subarray(offset % SPAN_BYTES).subarray(0, length),
})

test.each([
  [255, 4],
  [256, 15],
])('a whole copy of %i MiB has pieces of %i blocks', async (mib, blocks) => {
  const { pieces } = await writeWhole(blocksOf(modelOf(mib)), sink, realCoding())
  expect([...new Set(pieces.slice(0, -1).map(({ size }) => size))]).toEqual([blocks * (BLOCK_BYTES + 8)])
})

test.each([
  ['dense', 1, 3.5, 3.8],
  ['sparse', 50, 1, 1.2],
])('the pieces of a %s delta of 256 MiB', async (_, stride, least, most) => {
  const next = noise(SPAN_BYTES, 1).map((byte, at) => (at % stride === 0 ? byte : 0))
  const { pieces } = await writeDelta(modelOf(256), blocksOf(modelOf(256, next)), sink, realCoding())
  const sizes = pieces.slice(0, -1).map(({ size }) => size / MIB)
  expect(Math.min(...sizes)).toBeGreaterThanOrEqual(least)
  expect(Math.max(...sizes)).toBeLessThan(most)
})

test.each([
  ['as format 1 has them', 256, MIB],
  ['that are large', 12, 3.75 * MIB],
])('a seed or a base gives pieces %s', async (_, mib, pieceBytes) => {
  const source = () => blocksOf(modelOf(mib))
  const { pieces } = await writeWhole(source(), sink, { ...realCoding(), pieceBytes })
  expect(await writeWanted(source(), pieces, sink, realCoding())).toEqual(pieces.map(({ hash }) => hash))
})
