import { readdirSync } from 'node:fs'
import { PassThrough, Readable } from 'node:stream'
import fc from 'fast-check'
import { expect, test } from 'vitest'
import { ByteReader } from '../../../src/daemon/control/byte-reader.js'
import { decodeWeights, encodeWeights } from '../../../src/daemon/control/weights-body.js'
import { readTensors, sourceOfTensors } from '../../../src/weights/tensors/tensors.js'
import { scratch, smallModel } from '../../support/daemon.js'

async function encode(tensors, facts = {}) {
  const source = sourceOfTensors(tensors)
  const { length, chunks } = encodeWeights(source.layout.tensors, source.read, facts)
  const bytes = Buffer.concat(await Readable.from(chunks).toArray())
  expect(bytes.length).toBe(length)
  return bytes
}

function decode(bytes, { cut = 1 << 16, spillDir = '/no/such/folder', length = undefined } = {}) {
  const chunks = Array.from({ length: Math.ceil(bytes.length / cut) }, (_, at) =>
    bytes.subarray(at * cut, (at + 1) * cut),
  )
  return decodeWeights(new ByteReader(Readable.from(chunks)), { length, spillDir })
}

test('ties, order, files and a 64-bit step survive, and reading in order touches no disk', async () => {
  const model = smallModel()
  const tensors = new Map([['head', { ...model.get('layer.weight'), tiedTo: 'layer.weight' }], ...model])
  const facts = { step: 2n ** 64n - 1n, metadata: { a: 'b' }, files: new Map([['c.json', Buffer.of(0, 255)]]) }
  const { source, ...decoded } = await decode(await encode(tensors, facts))
  expect(decoded).toMatchObject(facts)
  expect([...(await readTensors(source))]).toEqual([...tensors])
})

test('any order of reads gives the right bytes, however the stream is cut', async () => {
  const spillDir = scratch()
  const arrays = fc.array(fc.uint8Array({ maxLength: 40 }), { minLength: 1, maxLength: 6 })
  const check = async (datas, cut, picks, kept) => {
    const tensors = new Map(datas.map((data, at) => [`t${at}`, { dtype: 'U8', shape: [data.length], data }]))
    const { source } = await decode(await encode(tensors), { cut, spillDir })
    const again = `t${kept % datas.length}`
    source.keep(again)
    const done = datas.map(() => 0)
    for (const [pick, size] of picks) {
      const at = pick % datas.length
      const expected = datas[at].subarray(done[at], done[at] + size)
      expect(await source.read(`t${at}`, done[at], expected.length)).toEqual(expected)
      done[at] += expected.length
    }
    expect(await source.read(again, 0, tensors.get(again).data.length)).toEqual(tensors.get(again).data)
    await source.close()
  }
  const picks = fc.array(fc.tuple(fc.nat(), fc.nat(12)), { maxLength: 30 })
  await fc.assert(fc.asyncProperty(arrays, fc.integer({ min: 1, max: 64 }), picks, fc.nat(), check), { seed: 2 })
  expect(readdirSync(spillDir)).toEqual([])
})

test('a body that is cut at any byte, or goes on, is refused', async () => {
  const bytes = await encode({ a: { dtype: 'U8', shape: [9], data: new Uint8Array(9) } })
  const read = async (body, length?) => readTensors((await decode(body, { length })).source)
  for (let end = 0; end < bytes.length; end++) {
    const code = end < 8 ? 'bad_checkpoint' : 'truncated'
    await expect(read(bytes.subarray(0, end))).rejects.toMatchObject({ code })
  }
  await expect(read(Buffer.concat([bytes, Buffer.of(1)]))).rejects.toMatchObject({ code: 'malformed' })
  await expect(read(bytes, bytes.length - 1)).rejects.toMatchObject({ code: 'truncated' })
})

test('a sender that goes quiet ends the read', async () => {
  await expect(new ByteReader(new PassThrough(), 5).next()).rejects.toMatchObject({ code: 'stalled' })
})
