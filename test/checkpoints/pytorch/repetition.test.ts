// A pickle or a zip can name one thing many times, for a few bytes each. The thing must not cost its full price each time.
import { inflateRaw } from 'node:zlib'
import { describe, expect, test, vi } from 'vitest'
import { FileSet, MAX_INFLATED_BYTES } from '../../../src/checkpoints/input-file.js'
import { unpickle } from '../../../src/checkpoints/pytorch/pickle.js'
import { entriesOf, itemsOf } from '../../../src/checkpoints/pytorch/python-values.js'
import { loadWeights } from '../../../src/checkpoints/weights-file.js'
import { directoryOf, writeArchive } from '../../fuzz/zip-archive.js'
import { put, py, refusalOf, scratch, torchZip } from '../samples.js'

vi.mock('node:zlib', async (original) => {
  const zlib = await original()
  return { ...zlib, inflateRaw: vi.fn(zlib.inflateRaw) }
})

const w = py.tensor([4], [1])
const model = py.dict({ w })
/** Remembers a value as number 0, and leaves the stack as it was. */
const remember = (value) => `${value}q\x000`
const REMEMBERED = 'h\x00'
const listOf = (item, count) => `](${item.repeat(count)}e`
const longText = (letter) => `X\0\xf0\0\0${letter.repeat(0xf000)}`
const element = (storage, offset) => py.tensor([1], [1], offset).replace(py.text('0'), storage)

function archive(pickle, storages) {
  return writeArchive([{ name: 'a/data.pkl', data: Buffer.from(`\x80\x04${pickle}.`, 'latin1') }, ...storages])
}

const load = (bytes) => loadWeights(put(scratch(), 'a.pt', bytes))

test('dicts that are made from one list of pairs share its entries', () => {
  const dict = `ccollections\nOrderedDict\n${py.tuple(REMEMBERED)}R`
  const pickle = `${remember(listOf(py.tuple(py.text('k'), py.int(7)), 2))}${listOf(dict, 2)}.`
  const [first, second] = itemsOf(unpickle(Buffer.from(pickle, 'latin1')).value).map(entriesOf)
  expect([...first]).toEqual([['k', 7]])
  expect(second).toBe(first)
})

test.each([
  ['nothing', ']', []],
  ['weights', model, [expect.stringMatching(/^"other\.0\.0\.0", .* and 295 more are there too/)]],
])('27 million paths to %s beside the model are searched as one', async (_, leaf, notes) => {
  const other = remember(leaf) + remember(listOf(REMEMBERED, 300)).repeat(2) + listOf(REMEMBERED, 300)
  const loaded = await load(torchZip(py.dict({ model, other })))
  expect([[...loaded.tensors.keys()], loaded.notes]).toEqual([['w'], notes])
})

test('objects that share their attributes are searched as one', async () => {
  const attributes = py.dict(Object.fromEntries(Array.from({ length: 4000 }, (_, at) => [`k${at}`, 'N'])))
  const other = remember(attributes) + listOf(`N)R${REMEMBERED}b`, 4000)
  expect([...(await load(torchZip(py.dict({ model, other })))).tensors.keys()]).toEqual(['w'])
})

test('what was first met too deep to search is searched where it is met again', async () => {
  const deep = py.dict({ a: py.dict({ b: REMEMBERED }) })
  const pickle = remember(py.dict({ c: py.dict({ net: model }) })) + py.dict({ deep, near: REMEMBERED })
  expect((await load(torchZip(pickle))).notes).toEqual(['Took the weights under "near.c.net".'])
})

test('a long key counts by its length wherever it is repeated', async () => {
  const other = remember(longText('k')) + listOf(`}${REMEMBERED}Ns`, 50_000)
  expect((await refusalOf(put(scratch(), 'a.pt', torchZip(py.dict({ model, other }))))).code).toBe('too_large')
})

test('views are tied by their storage, however long its key', async () => {
  const tensors = { a: element(REMEMBERED, 0), b: element(py.text('0'), 0), c: element(REMEMBERED, 0) }
  const storages = ['0', 'k'.repeat(0xf000)].map((key) => ({ name: `a/data/${key}`, data: Buffer.alloc(4) }))
  const loaded = await load(archive(remember(longText('k')) + py.dict(tensors), storages))
  expect([...loaded.tensors.values()].map(({ tiedTo }) => tiedTo)).toEqual([undefined, undefined, 'a'])
})

test('tensors that take turns in two deflated storages inflate each once', async () => {
  const tensors = Object.fromEntries([0, 1, 2, 3, 4, 5].map((at) => [`w${at}`, element(py.text(`${at % 2}`), at)]))
  const storages = [0, 1].map((key) => ({ name: `a/data/${key}`, data: Buffer.alloc(64, key), deflated: true }))
  inflateRaw.mockClear()
  const loaded = await load(archive(py.dict(tensors), storages))
  expect([...loaded.tensors.values()].map(({ data }) => data[0] > 0)).toEqual([false, true, false, true, false, true])
  expect(inflateRaw).toHaveBeenCalledTimes(2)
})

test('the oldest inflated entry makes room for a new one', async () => {
  const { inflated } = new FileSet()
  const inflate = vi.fn(async () => new Uint8Array(MAX_INFLATED_BYTES / 2))
  const [a, b, c] = [{}, {}, {}]
  for (const entry of [a, b, a, c, b, a]) await inflated.get(entry, MAX_INFLATED_BYTES / 2, inflate)
  expect(inflate).toHaveBeenCalledTimes(4)
})

test('zip entries that claim the same bytes are refused', async () => {
  const storages = [4096, 0].map((size, key) => ({ name: `a/data/${key}`, data: Buffer.alloc(size) }))
  const zip = archive(py.dict({ a: element(py.text('0'), 0), b: element(py.text('1'), 0) }), storages)
  const [, first, second] = directoryOf(zip)
  zip.copy(zip, second + 16, first + 16, first + 28)
  zip.copy(zip, second + 42, first + 42, first + 46)
  expect((await refusalOf(put(scratch(), 'a.pt', zip))).message).toMatch(/"a\/data\/1" is out of place/)
})

describe('a small file has small limits', () => {
  const doubled = (leaf, times) => py.dict({ model: py.dict({ w, x: `${leaf}q\0${'h\0\x86q\0'.repeat(times)}` }) })

  test.each([
    ['values', doubled('}', 19), /limit of 5\d{5} nested values for a file of its size/],
    ['tensors', doubled(w, 13), /limit of 5\d{3} tensors for a file of its size/],
  ])('on the %s that its paths lead to', async (_, pickle, cause) => {
    expect((await refusalOf(put(scratch(), 'a.pt', torchZip(pickle)))).message).toMatch(cause)
    await load(torchZip(pickle, new Uint8Array(2 ** 21)))
  })

  test('which 100 kB of padding does not raise to seconds of work', async () => {
    const zip = torchZip(doubled('}', 18), new Uint8Array(100_000))
    expect((await refusalOf(put(scratch(), 'a.pt', zip))).message).toMatch(/limit of 13\d{5} nested values/)
  })
})
