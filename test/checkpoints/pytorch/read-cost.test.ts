import fc from 'fast-check'
import { expect, test } from 'vitest'
import { FileSet } from '../../../src/checkpoints/input-file.js'
import { openCheckpoint } from '../../../src/checkpoints/open.js'
import { ReadCost } from '../../../src/checkpoints/pytorch/read-cost.js'
import { partsOf, viewReader } from '../../../src/checkpoints/pytorch/strided-view.js'
import { elementCount } from '../../../src/weights/tensors/layout.js'
import { directoryOf, writeArchive } from '../../fuzz/zip-archive.js'
import { put, py, refusalOf, scratch, torchZip } from '../samples.js'

const MiB = 2 ** 20
const viewOf = (shape, strides) => ({ storageKey: '0', dtype: 'F32', elementBytes: 4, offset: 0, shape, strides })
const dictOf = (count, tensor) =>
  py.dict(Object.fromEntries(Array.from({ length: count }, (_, at) => [at, tensor(at)])))

test.each([
  [
    'one view that crosses its storage many times',
    dictOf(1, () => py.tensor(Array(16).fill(2), Array(16).fill(200_000))),
  ],
  ['many views that each cross it once', dictOf(2000, (at) => py.tensor([16], [70_000], at))],
])('%s is refused as scattered', async (_, pickle) => {
  const error = await refusalOf(put(scratch(), 'a.pt', torchZip(pickle, new Uint8Array(13 * MiB))))
  expect([error.code, error.message]).toEqual(['too_large', expect.stringMatching(/too scattered/)])
})

test.each([
  ['a transposed matrix of 64 GiB', 2 ** 36, [2 ** 17, 2 ** 17], [1, 2 ** 17]],
  ['a column of a matrix', 2 ** 30, [4096], [65_536]],
  ['channels last', 2 ** 30, [4096, 4096, 4, 4], [65_536, 1, 16_384, 4096]],
  ['sliding windows', 2 ** 28, [2 ** 18 - 3, 1024], [256, 1]],
])('%s is not too scattered', (_, bytes, shape, strides) => {
  expect(() => new ReadCost(bytes).add(viewOf(shape, strides), { bytes })).not.toThrow()
})

test("the estimate of a view's parts is near the reads that it takes", async () => {
  const zeros = new Uint8Array(4 * MiB)
  const axis = fc.tuple(fc.integer({ min: 1, max: 9 }), fc.oneof(fc.nat(6), fc.nat(200_000)))
  const property = fc.asyncProperty(fc.array(axis, { maxLength: 4 }), async (axes) => {
    const view = viewOf(
      axes.map(([size]) => size),
      axes.map(([, stride]) => stride),
    )
    let reads = 0
    const read = async (_, length) => {
      reads++
      return zeros.subarray(0, length)
    }
    await viewReader(view, { read, stream: read }, new FileSet())(0, elementCount(view.shape) * 4)
    expect(Math.abs(Math.log2(partsOf(view) / reads))).toBeLessThan(2)
  })
  await fc.assert(property, { seed: 1, numRuns: 200 })
})

/** Twenty tensors in two deflated storages. Opening inflates neither, so their sizes are only claimed. */
function twoStorages(bytes, storageOf) {
  const pickle = dictOf(20, (at) =>
    py.tensor([1], [1], at).replace(`${py.text('0')}\x8c`, `${py.text(`${storageOf(at)}`)}\x8c`),
  )
  const storages = [0, 1].map((key) => ({ name: `a/data/${key}`, data: Buffer.alloc(4), deflated: true }))
  const zip = writeArchive([{ name: 'a/data.pkl', data: Buffer.from(`\x80\x04${pickle}.`, 'latin1') }, ...storages])
  for (const record of directoryOf(zip).slice(1)) zip.writeUInt32LE(bytes, record + 24)
  return put(scratch(), 'a.pt', zip)
}

test('tensors that take turns in deflated storages too large to hold together are refused', async () => {
  const error = await refusalOf(twoStorages(129 * MiB, (at) => at % 2))
  expect([error.code, error.message]).toEqual(['too_large', expect.stringMatching(/take turns/)])
})

test.each([
  ['that fit together, in turns', 128 * MiB, (at) => at % 2],
  ['of the greatest size, one after the other', 256 * MiB, (at) => Math.floor(at / 10)],
])('tensors may look into deflated storages %s', async (_, bytes, storageOf) => {
  const checkpoint = await openCheckpoint(twoStorages(bytes, storageOf))
  await checkpoint.close()
  expect(checkpoint.layout.tensors).toHaveLength(20)
})
