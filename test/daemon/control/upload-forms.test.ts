import { once } from 'node:events'
import { readdirSync } from 'node:fs'
import { request } from 'node:http'
import { Readable } from 'node:stream'
import { json } from 'node:stream/consumers'
import fc from 'fast-check'
import { expect, onTestFinished, test } from 'vitest'
import { encodeSafetensorsHeader } from '../../../src/checkpoints/safetensors-header.js'
import { ByteReader } from '../../../src/daemon/control/byte-reader.js'
import { findEndpoint } from '../../../src/daemon/control/endpoint.js'
import { startControl } from '../../../src/daemon/control/server.js'
import { decodeUpload } from '../../../src/daemon/control/upload-forms.js'
import { createHostedNode } from '../../../src/node/create-node.js'
import { readTensors, sourceOfTensors } from '../../../src/weights/tensors/tensors.js'
import { scratch } from '../../support/daemon.js'

const WHOLE = 0xffffffff
const END = Buffer.alloc(8)
const words = (...numbers) => Buffer.from(Uint32Array.from(numbers).buffer)
const shorts = (...numbers) => Buffer.from(Uint16Array.from(numbers).buffer)
const vector = (...numbers) => ({ dtype: 'U16', shape: [numbers.length], data: Uint16Array.from(numbers) })
const header = (tensors, facts = {}) =>
  encodeSafetensorsHeader(sourceOfTensors(tensors).layout.tensors, { ...facts, omitTied: true }).bytes
const part = (name, ...numbers) => Buffer.concat([header({ [name]: vector(...numbers) }), shorts(...numbers)])

async function decode(pieces, form, { cut = 1 << 16, dir = scratch() } = {}) {
  const bytes = Buffer.concat(pieces)
  const chunks = Array.from({ length: Math.ceil(bytes.length / cut) }, (_, at) =>
    bytes.subarray(at * cut, (at + 1) * cut),
  )
  const { source } = await decodeUpload({ body: new ByteReader(Readable.from(chunks)), length: undefined }, form, {
    dir,
  })
  return Object.fromEntries(await readTensors(source).finally(() => source.close()))
}

test('any runs give what a whole upload would, and leave the base as it was', async () => {
  const element = fc.tuple(fc.nat(0xffff), fc.option(fc.nat(0xffff), { freq: 2 }))
  const run = fc.tuple(fc.boolean(), fc.array(element, { minLength: 1, maxLength: 6 }))
  const dir = scratch()
  const check = async (tensors, cut) => {
    const model = (pick) =>
      Object.fromEntries(tensors.map((runs, at) => [`t${at}`, vector(...runs.flatMap(([, each]) => each.map(pick)))]))
    const [base, next] = [model(([old]) => old), model(([old, changed]) => changed ?? old)]
    const runs = tensors.flat().flatMap(([isWhole, elements]) => {
      if (isWhole) return [words(2 * elements.length, WHOLE), shorts(...elements.map(([old, now]) => now ?? old))]
      const indices = elements.flatMap(([, now], at) => (now === null ? [] : [at]))
      return [words(2 * elements.length, indices.length, ...indices), shorts(...indices.map((at) => elements[at][1]))]
    })
    expect(await decode([header(next), ...runs], { since: sourceOfTensors(base) }, { cut, dir })).toEqual(next)
    expect(base).toEqual(model(([old]) => old))
  }
  const tensors = fc.array(fc.array(run, { maxLength: 3 }), { minLength: 1, maxLength: 4 })
  await fc.assert(fc.asyncProperty(tensors, fc.integer({ min: 1, max: 64 }), check), { seed: 3 })
})

test.each([
  ['covers nothing', [words(0, 0)], 'malformed'],
  ['splits an element', [words(3, 0)], 'malformed'],
  ['passes the end of its tensor', [words(8, WHOLE), shorts(1, 2, 3, 4)], 'malformed'],
  ['counts more than it covers', [words(6, WHOLE - 1)], 'malformed'],
  ['has an index outside it', [words(6, 1, 3), shorts(9)], 'malformed'],
  ['repeats an index', [words(6, 2, 1, 1), shorts(9, 9)], 'malformed'],
  ['is one too many', [words(6, 0), words(6, 0)], 'malformed'],
  ['is missing', [words(4, 0)], 'truncated'],
])('a run that %s is refused', async (_, runs, code) => {
  const base = { a: vector(1, 2, 3) }
  await expect(decode([header(base), ...runs], { since: sourceOfTensors(base) })).rejects.toMatchObject({ code })
})

test('a tensor that the base lacks, or has in another shape, must come whole', async () => {
  const since = sourceOfTensors({ a: vector(1, 2, 3) })
  for (const next of [{ b: vector(7, 8) }, { a: vector(7, 8) }]) {
    await expect(decode([header(next), words(4, 0)], { since })).rejects.toMatchObject({ code: 'layout_mismatch' })
    expect(await decode([header(next), words(4, WHOLE), shorts(7, 8)], { since })).toEqual(next)
  }
})

test.each([
  ['BF16', [0x3f80, 0x4000, 0xc040]],
  ['F16', [0x3c00, 0x4000, 0xc200]],
])('F32 changes apply to the widened values of a %s tensor', async (dtype, bits) => {
  const since = sourceOfTensors({ a: { ...vector(...bits), dtype } })
  const next = { a: { dtype: 'F32', shape: [3], data: Float32Array.of(1, 2, -3.001) } }
  const runs = [words(4, 0), words(8, 1, 1), Buffer.from(Float32Array.of(-3.001).buffer)]
  expect(await decode([header(next), ...runs], { since })).toEqual(next)
})

test('parts make one model, and leave no file', async () => {
  const dir = scratch()
  const tied = { c: vector(4), d: { ...vector(4), tiedTo: 'c' } }
  const body = [part('a', 1, 2), part('empty'), header(tied), shorts(4), END]
  expect(await decode(body, { parts: true }, { dir, cut: 5 })).toEqual({ a: vector(1, 2), empty: vector(), ...tied })
  expect(readdirSync(dir)).toEqual([])
})

test.each([
  ['repeat a name', [part('a', 2), END], 'bad_tensor'],
  ['have a late step', [header({ b: vector() }, { step: 1n }), END], 'malformed'],
  ['have a huge header', [words(0, 1)], 'too_large'],
  ['go on after their end', [END, Buffer.of(0)], 'malformed'],
])('parts that %s are refused', async (_, rest, code) => {
  await expect(decode([part('a', 1), ...rest], { parts: true })).rejects.toMatchObject({ code })
})

test('a body of either form that is cut after its first header is refused', async () => {
  const [base, dir] = [{ a: vector(1, 2, 3) }, scratch()]
  for (const [rest, form] of [
    [Buffer.concat([words(4, 1, 1), shorts(9), words(2, WHOLE), shorts(9)]), { since: sourceOfTensors(base) }],
    [Buffer.concat([shorts(1, 2, 3), part('b', 1), END]), { parts: true }],
  ] as const) {
    for (let end = 0; end < rest.length; end++) {
      const cut = decode([header(base), rest.subarray(0, end)], form, { dir })
      await expect(cut).rejects.toMatchObject({ code: 'truncated' })
    }
  }
})

test('the daemon takes changes only against its head, and a contribution against any version it retains', async () => {
  const [dir, node] = [scratch(), await createHostedNode({ listen: [] })]
  const control = await startControl(node, { dir, onProblem() {} })
  onTestFinished(() => control.close().then(() => node.stop()))
  const { socket } = await findEndpoint(dir)
  const post = async (route, index): Promise<Record<string, unknown>> => {
    const sent = request({ socketPath: socket, method: 'POST', path: `/v1/models/m/${route}`, agent: false })
    sent.end(Buffer.concat([header({ a: vector(0, 0, 0) }), words(6, 1, index), shorts(9)]))
    return (await json((await once(sent, 'response'))[0])) as Record<string, unknown>
  }
  const model = node.model('m')
  const { id } = await model.publish({ a: vector(1, 2, 3) })
  const second = await post(`versions?since=${id}`, 1)
  expect(second).toMatchObject({ seq: 2, changedElements: 1 })
  expect(await post(`versions?since=${id}`, 0)).toMatchObject({ code: 'head_moved' })
  expect(await post(`versions?since=${id}&expect=2`, 0)).toMatchObject({ code: 'head_moved' })
  expect(await post(`versions?since=${second.id}&expect=1`, 0)).toMatchObject({ code: 'head_moved' })
  expect(await post(`versions?since=${second.id}`, 3)).toMatchObject({ code: 'malformed' })
  expect(await post(`versions?since=${second.id}&parts`, 0)).toMatchObject({ code: 'bad_argument' })
  expect(await post('versions?since=2', 0)).toMatchObject({ code: 'bad_argument' })
  expect((await model.draft()).tensors.get('a')?.data).toEqual(Uint16Array.of(1, 9, 3))
  expect(await post(`contributions?base=2&since=${id}`, 0)).toHaveProperty('status')
})
