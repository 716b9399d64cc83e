import { readFileSync } from 'node:fs'
import { describe, expect, test } from 'vitest'
import { encodeCheckpoint, encodeDelta } from '../../src/spfc.js'
import { bitsOf, f32, joinNode, liveBits, nextEvent, seeded, startNode } from '../support/nodes.js'
import { frame, rawPeer } from '../support/raw-peer.js'

const fixture = (name) => readFileSync(new URL(`../fixtures/spfc-v1/${name}.spfc`, import.meta.url))
const filled = (value) =>
  new Map([
    ['a', f32(Array(6).fill(value), [2, 3])],
    ['b', f32(Array(300).fill(value))],
  ])
const checkpoint = (tensors, format = 2) => encodeCheckpoint({ model: 'm', tensors }, { format })

async function writerAndPusher(options = {}) {
  const node = await startNode(options)
  const pusher = await rawPeer()
  await node.allow(pusher.peer, { role: 'writer' })
  return { node, pusher, model: node.model('m'), ...(await pusher.open(node)) }
}

describe('a push', () => {
  test('of SPFC 1 creates the model, and its ack has the seven fields', async () => {
    const { node, pusher, stream, ack } = await writerAndPusher()
    const follower = await joinNode(node)
    const payload = fixture('three-tensors')
    stream.send(frame(7, payload))
    expect(await ack()).toEqual({
      type: 'weight_sync_ack',
      bytes_received: payload.length,
      valid_format: true,
      applied: true,
      error: null,
      from: pusher.peer,
      status: 'applied',
      code: 'applied',
      retryable: false,
      version: { model: 'demo', seq: 1, id: node.model('demo').version.id },
    })
    expect(await follower.model('demo').waitFor(1)).toMatchObject({ step: 7, author: node.peer, pushedBy: pusher.peer })
    await follower.model('demo').read(({ tensors }) => {
      expect([...tensors.keys()]).toEqual(['0', '1', '2'])
      expect([...tensors.get('0').data]).toEqual([2, 4, 8, 16])
    })
  })

  test('keeps all 64 bits of a step, and the bits of NaN', async () => {
    const { node, stream, ack } = await writerAndPusher()
    for (const name of ['unicode-id-large-step', 'special-values', 'scalar-and-empty']) {
      stream.send(frame(7, fixture(name)))
      expect((await ack()).applied).toBe(true)
    }
    const follower = await joinNode(node)
    expect((await follower.model('modèle-模型').waitFor(1)).step).toBe(18446744073709551557n)
    await follower.model('bits').waitFor(1)
    const bits = await follower.model('bits').read(({ tensors }) => [...new Uint32Array(tensors.get('0').data.buffer)])
    expect(bits).toEqual([0x80000000, 0x7f800000, 0xff800000, 0x7fc00001, 0x7fa00000, 1, 0x7f7fffff])
  })

  test('that made the head is applied again without a new version', async () => {
    const { model, stream, ack } = await writerAndPusher()
    await model.publish(filled(1))
    const delta = frame(7, encodeDelta({ model: 'm', base: filled(1), tensors: filled(2) }))
    stream.send(Buffer.concat([delta, delta]))
    const [first, second] = [await ack(), await ack()]
    expect(first).toMatchObject({ applied: true, version: { seq: 2 } })
    expect(second).toEqual(first)
  })

  test('that is bad gets its cause, and changes nothing', async () => {
    const { model, stream, ack } = await writerAndPusher()
    await model.publish(filled(1))
    const edited = (bytes, at, ...values) =>
      Object.assign(Buffer.from(bytes), Object.fromEntries(values.map((v, i) => [at + i, v])))
    const v1 = checkpoint(filled(2), 1)
    const v2 = checkpoint(filled(2))
    const cases = [
      ['bad_magic', 'rejected', /SPFC/, edited(v1, 0, 0)],
      ['unsupported_version', 'accepted', /9/, edited(v1, 7, 9)],
      [/truncated|too_large/, 'accepted', /tensor/, edited(v1, 8, 0, 1, 0, 0)],
      ['layout_mismatch', 'accepted', /1 tensor.*has 2/, checkpoint(new Map([['a', filled(2).get('a')]]), 1)],
      [
        'shape_mismatch',
        'accepted',
        /"b".*\[299\].*\[300\]/,
        checkpoint(filled(2).set('b', f32(Array(299).fill(2))), 1),
      ],
      ['shape_mismatch', 'accepted', /"b".*\[299\].*\[300\]/, checkpoint(filled(2).set('b', f32(Array(299).fill(2))))],
      ['wrong_base', 'accepted', /version 1/, encodeDelta({ model: 'm', base: filled(5), tensors: filled(6) })],
      [
        'wrong_base',
        'accepted',
        /no model "other"/,
        encodeDelta({ model: 'other', base: filled(5), tensors: filled(6) }),
      ],
      ['checksum_mismatch', 'accepted', /checksum/, edited(v2, v2.length - 100, 0x55)],
      ['non_finite', 'accepted', /"b"/, checkpoint(filled(2).set('b', f32(Array(300).fill(Number.NaN))))],
      ['bad_argument', 'accepted', /name a model/, fixture('no-tensors')],
    ]
    for (const [code, status, error, payload] of cases) {
      stream.send(frame(7, payload))
      expect(await ack()).toMatchObject({
        code: expect.stringMatching(code),
        status,
        applied: false,
        error: expect.stringMatching(error),
        bytes_received: payload.length,
      })
    }
    expect(model.version.seq).toBe(1)
    expect(await liveBits(model)).toEqual(bitsOf(filled(1)))
  })

  test('cut short at any byte is refused', async () => {
    const { model, stream, ack } = await writerAndPusher()
    const small = (value) => new Map([['a', f32([value, 2, 3])]])
    await model.publish(small(1))
    for (const payload of [
      checkpoint(small(2), 1),
      checkpoint(small(2)),
      encodeDelta({ model: 'm', base: small(1), tensors: small(2) }),
    ]) {
      for (let length = 0; length < payload.length; length++) stream.send(frame(7, payload.subarray(0, length)))
      for (let length = 0; length < payload.length; length++) {
        expect(await ack()).toMatchObject({ applied: false, bytes_received: length, valid_format: length >= 4 })
      }
    }
    expect(model.version.seq).toBe(1)
  })

  test('to a node that cannot sign names the writers', async () => {
    const owner = await startNode()
    const reader = await joinNode(owner)
    const ack = await owner.push(reader.addresses[0], checkpoint(filled(1)))
    expect(ack).toMatchObject({ code: 'cannot_sign', status: 'accepted', error: expect.stringContaining(owner.peer) })
    expect(await reader.push(owner.addresses[0], checkpoint(filled(1)))).toMatchObject({
      code: 'forbidden',
      from: reader.peer,
    })
  })

  test('that readers hold up is acked pending, and applied once they let go', async () => {
    const { model, stream, ack } = await writerAndPusher({ lockTimeout: 20 })
    await model.publish(filled(1))
    const stuck = Promise.withResolvers()
    const reading = model.read(() => stuck.promise)
    stream.send(frame(7, checkpoint(filled(2))))
    expect(await ack()).toMatchObject({ code: 'pending', retryable: true, applied: false, version: { seq: 2 } })
    expect(await liveBits(model)).toEqual(bitsOf(filled(1)))
    stuck.resolve()
    await Promise.all([reading, model.waitFor(2)])
    expect(await liveBits(model)).toEqual(bitsOf(filled(2)))
  })
})

describe('a stream', () => {
  test('gives 1,000 pipelined frames, good and bad, 1,000 acks in order', async () => {
    const { model, stream, ack } = await writerAndPusher()
    await model.publish(filled(0))
    const random = seeded(7)
    const expected = []
    let seq = 1
    let value = 0
    for (let index = 1; index <= 1000; index++) {
      const [code, type, payload] = [
        () => ['applied', 7, checkpoint(filled(index), 1)],
        () => ['applied', 7, checkpoint(filled(index))],
        () => ['applied', 7, encodeDelta({ model: 'm', base: filled(value), tensors: filled(index) })],
        () => ['wrong_base', 7, encodeDelta({ model: 'm', base: filled(-1), tensors: filled(index) })],
        () => ['bad_magic', 7, Buffer.alloc(4 + index)],
        () => ['unknown_frame', 3, Buffer.alloc(index)],
      ][Math.floor(random() * 6)]()
      if (code === 'applied') [seq, value] = [seq + 1, index]
      expected.push([code, payload.length, code === 'applied' ? seq : undefined])
      stream.send(frame(type, payload))
    }
    const acks = []
    while (acks.length < 1000) acks.push(await ack())
    expect(acks.map((reply) => [reply.code, reply.bytes_received, reply.version?.seq])).toEqual(expected)
    expect(await liveBits(model)).toEqual(bitsOf(filled(value)))
  })

  test('refuses a frame over the limit after four bytes, and goes on', async () => {
    const { stream, ack } = await writerAndPusher({ maxFrameBytes: 4096 })
    const length = 12 * 2 ** 20
    stream.send(frame(7, Buffer.from('SPFC'), length))
    expect(await ack()).toMatchObject({ code: 'too_large', status: 'accepted', bytes_received: length })
    stream.send(Buffer.alloc(length - 4))
    stream.send(frame(7, checkpoint(filled(1))))
    expect((await ack()).applied).toBe(true)
  })

  test('takes a frame far larger than its window', async () => {
    const owner = await startNode()
    const writer = await joinNode(owner, 'writer')
    const tensors = new Map([
      ['w', { dtype: 'U8', shape: [40 * 2 ** 20], data: Buffer.alloc(40 * 2 ** 20, 'weights') }],
    ])
    expect((await writer.push(owner.addresses[0], checkpoint(tensors))).applied).toBe(true)
    expect(
      await owner.model('m').read((view) => Buffer.compare(view.tensors.get('w').data, tensors.get('w').data)),
    ).toBe(0)
  })

  test.each([2, 7, 40])('that ends after %i bytes of a frame still gets its ack', async (length) => {
    const { stream, ack } = await writerAndPusher()
    stream.send(frame(7, checkpoint(filled(1))).subarray(0, length))
    await stream.close()
    expect(await ack()).toMatchObject({
      code: 'truncated',
      bytes_received: Math.max(0, length - 5),
      valid_format: length >= 9,
    })
  })

  test('that stalls within a frame gets its ack', async () => {
    const { stream, ack } = await (await rawPeer()).open(await startNode())
    stream.send(Buffer.from([7, 0]))
    expect(await ack()).toMatchObject({ code: 'stalled', status: 'rejected', retryable: true })
  })

  test('whose sender vanishes mid-frame leaves the node serving, and its memory free', async () => {
    const { node, pusher, model, stream } = await writerAndPusher()
    const acked = nextEvent(node, 'ack')
    stream.send(frame(7, Buffer.concat([Buffer.from('SPFC'), Buffer.alloc(100_000)]), 2 ** 26))
    await expect.poll(() => node.status().memory.used).toBeGreaterThan(2 ** 25)
    await pusher.libp2p.stop()
    expect((await acked).code).toBe('truncated')
    expect((await model.publish(filled(1))).seq).toBe(1)
    await expect.poll(() => node.status().memory.used).toBeLessThan(2 ** 20)
  })
})
