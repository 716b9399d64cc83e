import fc from 'fast-check'
import { expect, test } from 'vitest'
import { FileSet } from '../../../src/checkpoints/input-file.js'
import { spanOf, viewReader } from '../../../src/checkpoints/pytorch/strided-view.js'

test('any view reads as its elements in row-major order, whatever the band and the range', async () => {
  const set = new FileSet()
  const data = Uint8Array.from({ length: 2 ** 23 }, (_, at) => Math.imul(at, 0x9e3779b1) >>> 24)
  // One byte in, so that the storage is unaligned.
  const read = async (offset, length) => data.subarray(1 + offset, 1 + offset + length)
  const axis = fc.tuple(fc.integer({ min: 1, max: 4 }), fc.oneof(fc.nat(6), fc.nat(80_000)))
  const inputs = [
    fc.array(axis, { maxLength: 4 }),
    fc.constantFrom(1, 2, 4, 8),
    fc.nat(9),
    fc.nat(200),
    fc.nat(),
  ] as const
  const property = fc.asyncProperty(...inputs, async (axes, elementBytes, offset, band, skip) => {
    const [shape, strides] = [axes.map(([size]) => size), axes.map(([, stride]) => stride)]
    const view = { storageKey: '0', dtype: 'U8' as const, elementBytes, offset, shape, strides }
    const starts = axes.reduce(
      (outer, [size, stride]) => outer.flatMap((at) => Array.from({ length: size }, (_, i) => at + i * stride)),
      [offset],
    )
    const expected = Buffer.concat(await Promise.all(starts.map((at) => read(at * elementBytes, elementBytes))))
    const storage = { bytes: (offset + spanOf(view)) * elementBytes, read, stream: read }
    const from = (skip % starts.length) * elementBytes
    const actual = await viewReader(view, storage, set, 4 + band)(from, expected.length - from)
    expect(expected.subarray(from).equals(actual)).toBe(true)
  })
  await fc.assert(property, { seed: 4, numRuns: 400 })
})
