// The patch stream both ways, through the socket of a daemon that runs as a process.
import { once } from 'node:events'
import { request } from 'node:http'
import { join } from 'node:path'
import { buffer } from 'node:stream/consumers'
import { expect, test } from 'vitest'
import { startDaemon } from '../../support/daemon.js'
import { applyDownload, end, listing, patch, raw, SPAN, sumsOf, whole } from './frames.js'

const TYPE = { 'content-type': 'application/x-weightsync-patches' }
const filled = (length, value = 1) => ({ dtype: 'U16', shape: [length], data: new Uint16Array(length).fill(value) })
const bytesByName = (model) =>
  Object.fromEntries(
    Object.entries(model).flatMap(([name, { data, tiedTo }]) => (tiedTo ? [] : [[name, Buffer.from(raw(data))]])),
  )

/** Changes the model, and gives the frame that says so. */
function change(model, name, indices, value) {
  for (const at of indices) model[name].data[at] = value
  const values = new Uint16Array(indices.length).fill(value)
  return patch(Object.keys(model).indexOf(name), model[name].data.byteLength, indices, values)
}

async function serve() {
  const daemon = await startDaemon()
  const open = (method, path, headers = TYPE) =>
    request({
      socketPath: join(daemon.dir, 'control.sock'),
      method,
      path: `/v1/models/m/${path}`,
      headers,
      agent: false,
    })
  async function post(path, frames, headers?) {
    const sent = open('POST', path, headers)
    for (const frame of frames) sent.write(frame)
    return JSON.parse(String(await buffer((await once(sent.end(), 'response'))[0])))
  }
  const get = async (path, headers?) => (await once(open('GET', path, headers).end(), 'response'))[0]
  const publish = (model, rest?) => {
    const frames = Object.values(model).flatMap(({ data, tiedTo }, at) =>
      tiedTo || data.length === 0 ? [] : whole(at, data),
    )
    return post('versions?newLayout', [listing(model, rest), ...frames, end()])
  }
  /** Checks that the download turns `held` into `model`. */
  async function download(query, held, model) {
    const got = applyDownload(await buffer(await get(`patches?${query}`)), held && bytesByName(held))
    const expected = bytesByName(model)
    expect(Object.keys(got.held)).toEqual(Object.keys(expected))
    for (const name in expected) expect(got.held[name].equals(expected[name]), name).toBe(true)
    expect([got.sums, got.rest]).toEqual([sumsOf(model), 0])
    return got
  }
  return { daemon, open, post, get, publish, download }
}

test('steps go in and come out as patches, forwards and backwards, and a tensor can be asked for whole', async () => {
  const { post, publish, download, get } = await serve()
  const a = filled(SPAN + 5)
  const model = { a, head: { ...a, tiedTo: 'a' }, empty: filled(0), b: filled(3001), c: filled(3001) }
  const first = await publish(model, { metadata: { run: '7' }, files: { 'config.json': btoa('{}') } })
  const before = structuredClone(model)
  const version = { id: first.id, metadata: { run: '7' } }
  expect(await download('', undefined, model)).toMatchObject({
    complete: true,
    version,
    tensors: [{}, { tiedTo: 'a' }, {}, {}, {}],
  })
  expect(String(await buffer(await get('file?name=config.json')))).toBe('{}')

  let head = first
  for (const value of [2, 3]) {
    const frames = [
      change(model, 'a', [value, SPAN + 4], value),
      change(model, 'b', [], 0),
      change(model, 'c', [9], value),
    ]
    head = await post(`versions?since=${head.id}`, [listing(model), ...frames, end(model)])
    expect(head).toMatchObject({ seq: value, changedElements: 3 })
  }
  const { runs, ...forwards } = await download(`since=${first.id}`, before, model)
  expect(forwards).toMatchObject({ complete: false, version: { id: head.id } })
  expect(runs.map(({ name }) => name)).toEqual([...runs.slice(1).map(() => 'a'), 'c'])
  expect(runs.at(-1)).toEqual({ name: 'c', offset: 0, length: 6002, count: 1 })
  expect((await download(`since=${head.id}`, model, model)).runs).toEqual([])
  expect(await download(`since=${head.id}&at=1`, model, before)).toMatchObject({ complete: false, version })

  const damaged = { ...before, b: filled(3001, 0), c: filled(3001, 0) }
  const mended = await download(`since=${first.id}&whole=4&whole=3`, damaged, model)
  expect(mended.runs.slice(-2)).toEqual(['b', 'c'].map((name) => ({ name, offset: 0, length: 6002 })))
  await download(`since=${head.id}&whole=1`, { ...model, a: filled(SPAN + 5, 0) }, model)
  expect((await get(`patches?since=${head.id}&whole=5`)).statusCode).toBe(400)

  await publish({ other: filled(3) })
  expect(await download(`since=${head.id}&whole=4`, model, { other: filled(3) })).toMatchObject({ complete: true })
})

test("a download leaves out other files' tensors, and their sums, unless it asks for the tree", async () => {
  const { publish, download } = await serve()
  const tree = (value) => ({ 'vae.safetensors::w': filled(9, value), w: filled(5, value) })
  const { id } = await publish(tree(1))
  await publish(tree(2))
  await download(`since=${id}`, { w: tree(1).w }, { w: tree(2).w })
  await download(`since=${id}&tree=true`, tree(1), tree(2))
})

test('patches fit the head in any order, and with or without its ties', async () => {
  const { post, publish, download } = await serve()
  const sorted = ({ a, b, c }) => ({ a, b, c })
  const indices = [1, SPAN / 2, SPAN]
  for (const [headTies, uploadTies] of [
    [true, false],
    [false, true],
    [true, true],
  ]) {
    const make = (isTied) => ({
      c: filled(7),
      a: filled(SPAN + 1),
      b: { ...filled(SPAN + 1), ...(isTied && { tiedTo: 'a' }) },
    })
    const [held, given] = [sorted(make(headTies)), make(uploadTies)]
    const { id } = await publish(held)
    for (const name of ['a', 'b']) change(held, name, indices, 5)
    change(held, 'c', [6], 5)
    const frames = Object.entries(given).flatMap(([name, { tiedTo }]) =>
      tiedTo ? [] : change(given, name, name === 'c' ? [6] : indices, 5),
    )
    expect(await post(`versions?since=${id}`, [listing(given), ...frames, end(given)])).toHaveProperty('seq')
    await download('', undefined, held)
  }
})

test('an upload that is refused, or whose client leaves, changes nothing and blocks no later one', async () => {
  const { post, publish, download, open } = await serve()
  const model = { a: filled(3), b: filled(3) }
  const old = await publish({ a: filled(3, 0), b: filled(3) })
  const { id } = await publish(model)
  const before = structuredClone(model)
  const frames = [listing(model), change(model, 'a', [1], 9), change(model, 'b', [], 0), end(model)]
  const reshaped = { a: filled(4), b: filled(3) }
  for (const [query, body, code, headers] of [
    [`since=${old.id}`, frames, 'head_moved'],
    [`since=${old.id}&expect=2`, frames, 'head_moved'],
    [`since=${id}&expect=1`, frames, 'head_moved'],
    ['since=2', frames, 'bad_argument'],
    ['', frames, 'malformed'],
    [`since=${id}`, frames.slice(0, -1), 'truncated'],
    [`since=${id}`, frames.with(-1, end(before)), 'checksum_mismatch'],
    [`since=${id}`, frames.with(1, patch(0, 6, [3], Uint16Array.of(9))), 'malformed'],
    [`since=${id}`, frames.with(1, patch(0, 6, [1, 1], Uint16Array.of(9, 9))), 'malformed'],
    [`since=${id}&newLayout`, [listing(reshaped), patch(0, 8), patch(1, 6), end(reshaped)], 'layout_mismatch'],
    [`since=${id}`, frames, 'unsupported_version', { ...TYPE, 'weightsync-api': '3' }],
  ])
    expect(await post(`versions?${query}`, body, headers), query).toMatchObject({ code })
  for (const query of [`since=${id}`, 'parts=true'])
    expect((await post(`versions?${query}`, frames, {})).message).toMatch(/patch stream.*upgrade/)

  const leaving = open('POST', `versions?since=${id}`, { ...TYPE, accept: 'application/x-ndjson' }).on(
    'error',
    () => {},
  )
  leaving.write(Buffer.concat(frames.slice(0, -1)))
  ;(await once(leaving, 'response'))[0].on('error', () => {}).destroy()
  await download('', undefined, before)
  expect(await post(`versions?since=${id}`, frames)).toMatchObject({ seq: 3 })
})

test('a contribution changes any retained version, and its F32 values a narrower one', async () => {
  const { post, publish, download, open } = await serve()
  const bf16 = (...bits) => ({ a: { dtype: 'BF16', shape: [3], data: Uint16Array.from(bits) } })
  const { id } = await publish(bf16(0x3f80, 0x4000, 0x4040))
  await publish(bf16(0, 0, 0))
  await once(open('PATCH', 'policy').end('{"quorum": 1}'), 'response')
  const given = { a: { dtype: 'F32', shape: [3], data: Float32Array.of(1, 2, 8) } }
  const frames = [listing(given), patch(0, 12, [2], Float32Array.of(8)), end(given)]
  for (const [body, code] of [
    [frames.slice(0, -1), 'truncated'],
    [frames.with(1, patch(0, 12, [3], Float32Array.of(8))), 'malformed'],
  ])
    expect(await post(`contributions?base=2&since=${id}`, body)).toMatchObject({ code })
  expect(await post(`contributions?base=2&since=${id}&wait`, frames)).toMatchObject({ status: 'merged' })
  await download('', undefined, bf16(0x3f80, 0x4000, 0x4100))
})

test('every reply names the revision, and a client that leaves a download holds no version', async () => {
  const { publish, get, daemon } = await serve()
  await publish({ a: filled(4 * SPAN) })
  const [refused, download] = [await get('nothing'), await get('patches', { 'weightsync-api': '2' })]
  expect([refused, download].map(({ headers }) => headers['weightsync-api'])).toEqual(['2', '2'])
  download.on('error', () => {}).destroy()
  await expect.poll(async () => (await daemon.json('status')).models.m.leases, { timeout: 10_000 }).toBe(0)
})

test.each(['versions', 'contributions'])('a buffer that an upload to %s marks takes no momentum', async (route) => {
  const { daemon, post, publish, download } = await serve()
  const model = (value, buffer?) => ({ var: { dtype: 'F32', shape: [1], data: Float32Array.of(value), buffer } })
  await publish(model(1, route === 'versions'))
  await daemon.json('round', 'm', '--outer-lr', '0.7', '--outer-momentum', '0.9')
  for (const [at, value] of [0.25, 0.0625].entries()) {
    const sent = model(value, route === 'contributions')
    await post(`contributions?base=${at + 1}&wait`, [listing(sent), whole(0, sent.var.data), end()])
    await download('', undefined, sent)
  }
  expect(JSON.stringify(await publish(model(1, 'yes')))).toContain('neither true nor false')
})
