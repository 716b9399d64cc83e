import { readdirSync } from 'node:fs'
import { Readable } from 'node:stream'
import fc from 'fast-check'
import { expect, test } from 'vitest'
import { ByteReader } from '../../../src/daemon/control/byte-reader.js'
import { decodePatches } from '../../../src/daemon/control/patch-upload.js'
import { scratch } from '../../support/daemon.js'
import { end, frame, listing, patch, raw, SPAN, sumsOf, text, whole } from './frames.js'

const vector = (...numbers) => ({ dtype: 'U16', shape: [numbers.length], data: Uint16Array.from(numbers) })

function decode(frames, { cut = 1 << 16, ...options } = {}) {
  const bytes = Buffer.concat(frames)
  const chunks = Array.from({ length: Math.ceil(bytes.length / cut) }, (_, at) =>
    bytes.subarray(at * cut, (at + 1) * cut),
  )
  return decodePatches(new ByteReader(Readable.from(chunks)), { spillDir: '/no/such/folder', since: 'id', ...options })
}

/** Asks as the node does, and applies what it gets to `bytes`. */
async function apply(source, name, bytes) {
  for (let offset = 0; offset < bytes.length; ) {
    const run = await source.patch(name, offset)
    const unit = run && run.values.length / run.indices.length
    run?.indices.forEach((at, i) => void bytes.set(run.values.subarray(i * unit, (i + 1) * unit), offset + at * unit))
    if (!run) bytes.set(await source.read(name, offset, Math.min(SPAN, bytes.length - offset)), offset)
    offset += run?.length ?? SPAN
  }
  return bytes
}

async function drain(frames, options?) {
  const { source } = await decode(frames, options)
  return source.sums().finally(() => source.close())
}

test('any frames, asked for in any order, give the tensors that were sent and their sums', async () => {
  const spillDir = scratch()
  const run = fc.record({
    isWhole: fc.boolean(),
    spans: fc.constantFrom(1, 1, 2),
    changes: fc.array(fc.nat(), { maxLength: 5 }),
  })
  const tensor = fc.record({
    kind: fc.constantFrom(['U8', 1], ['BF16', 2], ['F32', 4], ['I64', 8]),
    runs: fc.array(run, { maxLength: 2 }),
    tail: fc.nat(20),
    turn: fc.option(fc.nat()),
  })
  const check = async (drawn, cut) => {
    const model = {}
    const frames = drawn.map(({ kind: [dtype, unit], runs, tail }, number) => {
      const lengths = runs.map(({ spans }, at) => (spans - (at === runs.length - 1 ? 1 : 0)) * SPAN)
      if (runs.length > 0) lengths[runs.length - 1] += (tail + 1) * unit
      const data = Buffer.alloc(lengths.reduce((sum, length) => sum + length, 0))
      const spec = { dtype, shape: [data.length / unit], data }
      model[`t${number}`] = spec
      return runs.map(({ isWhole, changes }, at) => {
        const [offset, length] = [at * lengths[0], lengths[at]]
        const indices = [...new Set(changes.map((index) => index % (length / unit)))].sort((a, b) => a - b)
        const values = Buffer.from(Array.from({ length: indices.length * unit }, (_, i) => i + 1 + number))
        for (const [i, index] of indices.entries()) values.copy(data, offset + index * unit, i * unit, (i + 1) * unit)
        return isWhole
          ? whole(number, data.subarray(offset, offset + length), offset)
          : patch(number, length, indices, values, offset)
      })
    })
    const { source } = await decode([listing(model), ...frames.flat(), end(model)], { cut, spillDir })
    const asked = drawn.flatMap(({ turn }, number) => (turn === null ? [] : [{ turn, name: `t${number}` }]))
    for (const { name } of asked.sort((a, b) => a.turn - b.turn))
      expect(model[name].data.equals(await apply(source, name, Buffer.alloc(model[name].data.length)))).toBe(true)
    expect([...(await source.sums()).values()].flatMap((sums) => [...sums])).toEqual([...sumsOf(model)])
    await source.close()
  }
  const tensors = fc.array(tensor, { minLength: 1, maxLength: 4 })
  const cut = fc.integer({ min: 30_000, max: 300_000 })
  await fc.assert(fc.asyncProperty(tensors, cut, check), { seed: 3, numRuns: 40 })
  expect(readdirSync(spillDir)).toEqual([])
})

test('frames in the order of asking touch no disk, and early ones take room for their payload only', async () => {
  const model = { a: { dtype: 'U16', shape: [SPAN], data: new Uint16Array(SPAN) }, b: vector(7) }
  const frames = [listing(model), patch(0, 2 * SPAN, [5], Uint16Array.of(9)), whole(1, model.b.data), end(model)]
  const inOrder = (await decode(frames, { cut: 3 })).source
  expect(await inOrder.patch('a', 0)).toEqual({
    indices: Uint32Array.of(5),
    values: Uint8Array.of(9, 0),
    length: 2 * SPAN,
  })
  expect(await inOrder.read('b', 0, 2)).toEqual(Uint8Array.of(7, 0))

  const taken = []
  const room = { takeMemory: async () => {}, takeDisk: async (bytes) => void taken.push(bytes) }
  const { source } = await decode(frames, { spillDir: scratch(), room })
  await source.read('b', 0, 2)
  expect([taken, (await source.patch('a', 0)).indices]).toEqual([[16], Uint32Array.of(5)])
  await source.close()
})

test('a tensor that is kept gives the rest of a run from any of its spans', async () => {
  const model = { a: { dtype: 'U16', shape: [SPAN], data: new Uint16Array(SPAN) } }
  const sent = patch(0, 2 * SPAN, [1, SPAN / 2, SPAN / 2 + 3], Uint16Array.of(7, 8, 9))
  const { source } = await decode([listing(model), sent, end(model)], { spillDir: scratch() })
  source.keep('a')
  expect((await source.patch('a', 0)).indices).toHaveLength(3)
  expect(await source.patch('a', SPAN)).toEqual({
    indices: Uint32Array.of(0, 3),
    values: Uint8Array.of(8, 0, 9, 0),
    length: SPAN,
  })
  await source.close()
})

const A = { a: vector(1, 2, 3) }
const AB = { ...A, b: vector(4) }
const LARGE = { a: { dtype: 'U8', shape: [2 ** 31] } }
const all = whole(0, A.a.data)

test.each([
  ['begins with another frame', [all], 'malformed', /begin/],
  ['has an unknown frame', [listing(A), frame(5)], 'malformed', /unknown type 5/],
  ['sets an unused field', [listing(A), frame(2, { length: 6, count: 1 })], 'malformed', /unused/],
  ['lists in no JSON', [text('{')], 'malformed', /JSON/],
  ['lists no objects', [text('{"tensors":[null]}')], 'bad_argument', /objects/],
  ['has an unknown field', [listing(A, { step: 1 })], 'bad_argument', /"step"/],
  ['has metadata that is no text', [listing(A, { metadata: { a: 1 } })], 'bad_argument', /metadata/],
  ['has a file that is not base64', [listing(A, { files: { a: '?' } })], 'malformed', /base64/],
  ['lists an unknown dtype', [listing({ a: { dtype: 'X', shape: [] } })], 'bad_tensor', /dtype/],
  ['has a huge listing', [frame(1, { length: 2 ** 31 })], 'too_large', /300 MB/],
  ['lists twice', [listing(A), listing({})], 'malformed', /"a", is next/],
  ['skips a tensor', [listing(AB), whole(1, AB.b.data)], 'malformed', /"a", is next/],
  ['skips a span', [listing(LARGE), patch(0, SPAN, [], undefined, SPAN)], 'malformed', /byte 0 of/],
  [
    'gives bytes for a tied tensor',
    [listing({ ...A, b: { ...A.a, tiedTo: 'a' } }), all, whole(1, A.a.data)],
    'malformed',
    /after every/,
  ],
  ['covers nothing', [listing(A), patch(0, 0)], 'malformed', /covers 0/],
  ['stops within a span', [listing(A), patch(0, 4)], 'malformed', /covers 4/],
  ['passes the end of a tensor', [listing(A), patch(0, 8)], 'malformed', /covers 8/],
  ['covers over 1 GiB', [listing(LARGE), patch(0, 2 ** 30 + SPAN)], 'malformed', /1 GiB/],
  ['counts more than it covers', [listing(A), frame(3, { length: 6, count: 4 })], 'malformed', /4 changes/],
  ['has a patch over 16 MiB', [listing(LARGE), frame(3, { length: 2 ** 30, count: 2 ** 22 })], 'malformed', /16 MiB/],
  ['leaves a tensor out', [listing(AB), all, end()], 'malformed', /"b", is next/],
  ['has a patch and no sums', [listing(A), patch(0, 6), end()], 'malformed', /0 sums/],
  ['has too many sums', [listing(A), all, end(AB)], 'malformed', /2 sums/],
  ['goes on after its end', [listing(A), all, end(), Buffer.of(0)], 'malformed', /goes on/],
])('a stream that %s is refused', async (_, frames, code, message) => {
  await expect(drain(frames, { spillDir: scratch() })).rejects.toMatchObject({
    code,
    message: expect.stringMatching(message),
  })
})

test('a patch needs a version to change', async () => {
  await expect(drain([listing(A), patch(0, 6), end(A)], { since: undefined })).rejects.toThrow(/since/)
})

test('the last tensor is not handed out from a stream that is cut at any byte', async () => {
  const spillDir = scratch()
  const body = Buffer.concat([listing(AB), patch(0, 6, [1], Uint16Array.of(2)), whole(1, AB.b.data), end(AB)])
  const read = async (length) => {
    const { source } = await decode([body.subarray(0, length)], { spillDir })
    return source.read('b', 0, 2).finally(() => source.close())
  }
  for (let length = 0; length < body.length; length++)
    await expect(read(length)).rejects.toMatchObject({ code: 'truncated' })
  expect(raw(await read(body.length))).toEqual(raw(AB.b.data))
})
