import { once } from 'node:events'
import { existsSync, mkdirSync, readFileSync, realpathSync, statSync } from 'node:fs'
import { request } from 'node:http'
import { connect } from 'node:net'
import { dirname, join } from 'node:path'
import { createInterface } from 'node:readline'
import { Readable } from 'node:stream'
import { buffer } from 'node:stream/consumers'
import { expect, onTestFinished, test } from 'vitest'
import { ByteReader } from '../../../src/daemon/control/byte-reader.js'
import { findEndpoint } from '../../../src/daemon/control/endpoint.js'
import { startControl } from '../../../src/daemon/control/server.js'
import { decodeWeights, encodeWeights } from '../../../src/daemon/control/weights-body.js'
import { createHostedNode } from '../../../src/node/create-node.js'
import { readTensors, sourceOfTensors } from '../../../src/weights/tensors/tensors.js'
import { saveModel, scratch, smallModel } from '../../support/daemon.js'

async function serve({ dir = scratch(), ...options } = {}) {
  const node = await createHostedNode({ listen: [] })
  const problems = []
  const control = await startControl(node, { dir, onProblem: (problem) => problems.push(problem), ...options })
  onTestFinished(() => control.close().then(() => node.stop()))
  const { socket } = await findEndpoint(dir)
  async function open(route, body?, headers = {}) {
    const [method, path] = route.split(' ')
    const sent = request({ socketPath: socket, method, path: `/v1/${path}`, headers, agent: false })
    sent.on('error', () => {}).end(body === undefined || Buffer.isBuffer(body) ? body : JSON.stringify(body))
    return (await once(sent, 'response'))[0]
  }
  async function json(route, body?, headers?) {
    const response = await open(route, body, headers)
    return { status: response.statusCode, ...JSON.parse(String(await buffer(response))) }
  }
  async function weights(path) {
    const reader = new ByteReader(await open(`GET ${path}`))
    const { source, ...facts } = await decodeWeights(reader, { length: undefined, spillDir: dir })
    return { ...facts, tensors: await readTensors(source) }
  }
  return { node, dir, socket, control, problems, open, json, weights }
}

async function bodyOf(tensors) {
  const source = sourceOfTensors(tensors)
  return Buffer.concat(await Readable.from(encodeWeights(source.layout.tensors, source.read, {}).chunks).toArray())
}

const bytes = (length, fill = 1) => ({ dtype: 'U8', shape: [length], data: new Uint8Array(length).fill(fill) })

test('only its user can open the socket, even where the folder is too deep to hold it', async () => {
  const deep = join(scratch(), 'd'.repeat(120))
  mkdirSync(deep)
  for (const dir of [scratch(), deep]) {
    const { json, socket, control } = await serve({ dir })
    expect(statSync(socket).mode & 0o777).toBe(0o600)
    expect(realpathSync(join(dir, 'control.sock'))).toBe(realpathSync(socket))
    expect(await json('GET status')).toMatchObject({ status: 200, role: 'writer' })
    await control.close()
    expect(existsSync(dir === deep ? dirname(socket) : socket)).toBe(false)
    await expect(findEndpoint(dir)).rejects.toMatchObject({ code: 'no_daemon' })
  }
})

test('a token, where there is one, is demanded', async () => {
  const { json, dir } = await serve({ token: 'sesame' })
  expect(await json('GET status')).toMatchObject({ status: 403, code: 'forbidden' })
  const { token } = await findEndpoint(dir)
  expect(await json('GET status', undefined, { authorization: `Bearer ${token}` })).toMatchObject({ status: 200 })
})

test.each(['..', '.', 'org/model', '50% ?&=#+', '__proto__', '模型'])('%j names a model and a pin', async (name) => {
  const { json, weights, node } = await serve()
  const file = readFileSync(await saveModel(join(scratch(), 'm.safetensors'), smallModel()))
  const path = `models/${encodeURIComponent(name)}`
  const step = '18446744073709551615'
  expect(await json(`POST ${path}/versions?step=${step}`, file)).toMatchObject({ model: name, seq: 1, step })
  await json(`PUT ${path}/pins/${encodeURIComponent(name)}`, { version: 1 })
  await node.model(name).publish(smallModel(1))
  expect((await weights(`${path}/weights?at=${encodeURIComponent(name)}`)).tensors).toEqual(smallModel())
})

test.each([
  ['GET nothing', undefined, 404, 'not_found'],
  ['GET models/absent/weights', undefined, 404, 'not_found'],
  ['GET models/%ff', undefined, 400, 'bad_argument'],
  ['GET models/m/wait?version=9&timeout=1', undefined, 503, 'timeout'],
  ['POST gc?dryRun=true', undefined, 400, 'bad_argument'],
  ['POST gc', { dryrun: true }, 400, 'bad_argument'],
  ['POST gc', Buffer.from('{'), 400, 'malformed'],
  ['POST gc', Buffer.alloc(2 ** 21, ' '), 413, 'too_large'],
  ['POST models/m/versions?step=-1', undefined, 400, 'bad_argument'],
  ['POST models/m/versions', Buffer.from('<!doctype html>'), 400, 'bad_checkpoint'],
  ['POST models/m/rollback', { version: 1, expect: 0 }, 409, 'head_moved'],
  ['PUT clients/unknown', { seq: 1, id: 'a' }, 404, 'not_found'],
])('%s is refused (%#)', async (route, body, status, code) => {
  const { json, node } = await serve()
  await node.model('m').publish(smallModel())
  expect(await json(route, body)).toMatchObject({ status, code, retryable: status === 503, details: {} })
  expect(node.model('m').version.seq).toBe(1)
})

test('a refusal comes before the upload ends, and the rest of the upload is still taken', async () => {
  const { node, socket, problems } = await serve()
  await node.model('m').publish(smallModel())
  const body = await bodyOf({ other: bytes(2 ** 24) })
  const client = connect(socket)
  client.write(`POST /v1/models/m/versions HTTP/1.1\r\nConnection: close\r\nContent-Length: ${body.length}\r\n\r\n`)
  client.write(body.subarray(0, 1000))
  expect(String((await once(client, 'data'))[0])).toMatch(/^HTTP\/1.1 400/)
  expect(await new Promise((resolve) => client.write(body.subarray(1000), resolve))).toBeFalsy()
  await once(client.resume(), 'close')
  expect([...problems, ...node.status().problems]).toMatchObject([{ code: 'layout_mismatch', model: 'm' }])
})

test('an upload that stalls is refused, changes nothing, and blocks no later one', async () => {
  const { node, json } = await serve({ stallMs: 200 })
  await node.model('m').publish(smallModel())
  const body = await bodyOf(smallModel(1))
  const cut = await json('POST models/m/versions', body.subarray(0, -4), { 'content-length': body.length })
  expect(cut).toMatchObject({ status: 503, code: 'stalled' })
  expect(await node.model('m').publish(smallModel(2))).toMatchObject({ seq: 2 })
})

test('uploads fit the head in any order, and with or without its ties', async () => {
  const { json, weights } = await serve()
  const size = 600_000
  const tied = (fill) => ({ a: bytes(size, fill), b: { ...bytes(size, fill), tiedTo: 'a' }, c: bytes(size, 9) })
  const untied = (fill) => ({ c: bytes(size, 9), a: bytes(size, fill), b: bytes(size, fill) })
  for (const [name, first, second] of [
    ['tied', tied, untied],
    ['untied', untied, tied],
  ]) {
    await json(`POST models/${name}/versions`, await bodyOf(first(1)))
    expect(await json(`POST models/${name}/versions`, await bodyOf(second(2)))).toMatchObject({ seq: 2 })
    const { tensors } = await weights(`models/${name}/weights`)
    expect((await bodyOf(tensors)).equals(await bodyOf(first(2)))).toBe(true)
  }
})

test('a client follows by events and changes, and the node is ready only when the client is', async () => {
  const { node, open, json, weights } = await serve()
  const model = node.model('m')
  const at = (step) => {
    const wide = new BigInt64Array(4096).fill(7n)
    wide[100] = BigInt(step) << 40n
    return new Map([...smallModel(step), ['wide', { dtype: 'I64', shape: [4096], data: wide }], ['still', bytes(64)]])
  }
  const stream = await open('GET models/m/events')
  const lines = createInterface({ input: stream })
    .on('error', () => {})
    [Symbol.asyncIterator]()
  const next = async () => JSON.parse((await lines.next()).value)
  const { client, ...attached } = await next()
  expect(attached).toEqual({ event: 'attached', version: null })

  const first = await model.publish(at(1))
  expect(await next()).toMatchObject({ event: 'version', version: { id: first.id } })
  const whole = await weights('models/m/changes')
  expect(whole.tensors.get('whole:wide')).toEqual(at(1).get('wide'))
  expect(node.status().ready).toBe(false)
  await json(`PUT clients/${client}`, { seq: 1, id: first.id })
  expect(node.status().ready).toBe(true)

  await model.publish(at(2))
  const third = await model.publish(at(3))
  const changes = await weights(`models/m/changes?since=${first.id}`)
  expect(changes.version.id).toBe(third.id)
  expect(Object.fromEntries([...changes.tensors].map(([name, { data }]) => [name, [...data]]))).toEqual({
    'indices:layer.weight': [3],
    'values:layer.weight': [3],
    'whole:layer.bias': [0.5, 3],
    'indices:wide': [100],
    'values:wide': [3n << 40n],
  })
  const changed = await weights(`models/m/weights?since=${first.id}`)
  expect(changed.tensors).toEqual(new Map([...at(3)].slice(0, 3)))
  expect((await weights(`models/m/changes?since=${third.id}`)).tensors.size).toBe(0)
  expect((await weights('models/m/changes?since=forgotten')).tensors.size).toBe(4)

  await model.publish({ still: bytes(64) }, { newLayout: true })
  expect([...(await weights(`models/m/changes?since=${third.id}`)).tensors.keys()]).toEqual(['whole:still'])
  stream.destroy()
  await expect.poll(() => node.status().ready).toBe(true)
})

test('a download that is not being read holds up no update, and keeps its version', async () => {
  const { node, open, dir } = await serve()
  const size = 2 ** 23
  await node.model('m').publish({ a: bytes(size, 1) })
  const response = await open('GET models/m/weights')
  const next = bytes(size, 1)
  next.data[size - 1] = 2
  await node.model('m').publish({ a: next })
  const { source, version } = await decodeWeights(new ByteReader(response), { length: undefined, spillDir: dir })
  expect([version.seq, (await readTensors(source)).get('a').data[size - 1]]).toEqual([1, 1])
  await expect.poll(() => node.status().models.m.leases).toBe(0)
})

test('a call that is waiting hears that the daemon stops', async () => {
  const { open, control } = await serve()
  const headers = { 'content-length': 100, accept: 'application/x-ndjson' }
  const lines = createInterface({ input: await open('POST models/m/versions', undefined, headers) }).on(
    'error',
    () => {},
  )
  const heard = once(lines, 'line')
  await control.close()
  expect(JSON.parse((await heard)[0])).toMatchObject({ event: 'error', error: { code: 'stopped' } })
})
