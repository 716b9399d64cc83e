import { execFile } from 'node:child_process'
import { setImmediate } from 'node:timers/promises'
import { promisify } from 'node:util'
import { describe, expect, test } from 'vitest'
import { Files } from '../../src/history/folder/files.js'
import { modelFolder } from '../../src/history/folder/paths.js'
import { diskVolume } from '../../src/history/folder/volume.js'
import { DTYPES } from '../../src/weights/tensors/dtypes.js'
import {
  bitsOf,
  f32,
  joinNode,
  liveBits,
  nextEvent,
  nudge,
  randomModel,
  scratchDir,
  seeded,
  startNode,
} from '../support/nodes.js'

async function pair(options = {}) {
  const owner = await startNode()
  const reader = await joinNode(owner, 'reader', options)
  return { owner, reader, source: owner.model('m'), copy: reader.model('m') }
}

describe('a follower', () => {
  test('has the same bits in every dtype, through sparse and dense steps', async () => {
    const { source, copy } = await pair()
    const random = seeded(3)
    const tensors = new Map(
      Object.entries(DTYPES).map(([dtype, { bits, array }]) => [
        dtype,
        { dtype: dtype.toLowerCase(), shape: [8, 5000], data: new array(new ArrayBuffer(5000 * bits)) },
      ]),
    )
    tensors.set('scalar', { dtype: 'I64', shape: [], data: new BigInt64Array(1) }).set('empty', f32([], [0, 5]))
    for (const share of [1, 0.001, 0.05, 1, 0]) {
      for (const { data } of tensors.values()) {
        const bytes = new Uint8Array(data.buffer)
        for (let count = bytes.length * share; count > 0; count--)
          bytes[Math.floor(random() * bytes.length)] = random() * 256
      }
      await source.publish(tensors, { wait: true, allowNonFinite: true })
      expect(await liveBits(copy)).toEqual(bitsOf(tensors))
    }
  })

  test('fetches only what changed, and is told which tensors those are', async () => {
    const { reader, source, copy } = await pair()
    const tensors = randomModel(1_000_000)
    await source.publish(tensors, { wait: true })
    const before = reader.status().traffic.received
    const event = nextEvent(copy, 'version')
    nudge(new Map([['weight', tensors.get('weight')]]), 1)
    const { bytes, acks, id } = await source.publish(tensors, { wait: true, step: 5 })
    expect(bytes).toBeLessThan(60_000)
    expect(reader.status().traffic.received - before).toBeLessThan(bytes + 20_000)
    expect(acks).toMatchObject([{ peer: reader.peer, status: 'applied', bytes_received: bytes, version: { id } }])
    expect(await event).toMatchObject({ changed: ['weight'], forked: false, version: { seq: 2, step: 5 } })
  })

  test('never sees a mixed model in 1,000 updates', async () => {
    const { source, copy } = await pair()
    const tensors = new Map([
      ['sparse', f32(Array(4000).fill(0))],
      ['dense', f32(Array(50).fill(0))],
      ['last', f32(Array(4000).fill(0))],
    ])
    const publish = (seq) => {
      tensors.get('sparse').data[0] = seq
      tensors.get('dense').data.fill(seq)
      tensors.get('last').data[3999] = seq
      return source.publish(tensors, { wait: seq % 4 === 1 })
    }
    await publish(1)
    const seen = new Set()
    const mixed = []
    let running = true
    const readers = [source, copy, copy].map(async (model) => {
      while (running) {
        await model.read(async ({ tensors: live, version }) => {
          const first = live.get('sparse').data[0]
          await setImmediate()
          const values = [first, live.get('dense').data[49], live.get('last').data[3999]]
          if (values.some((value) => value !== version.seq)) mixed.push([version.seq, ...values])
          seen.add(version.seq)
        })
      }
    })
    for (let seq = 2; seq <= 1001; seq++) await publish(seq)
    running = false
    await Promise.all(readers)
    expect([copy.version.seq, mixed]).toEqual([1001, []])
    expect(seen.size).toBeGreaterThan(100)
  })

  test('that joins late takes a snapshot, and not every delta', async () => {
    const owner = await startNode({ dir: scratchDir() })
    const tensors = randomModel(200_000)
    for (let seq = 1; seq <= 30; seq++) await owner.model('m').publish(nudge(tensors, seq, 1))
    const late = await joinNode(owner)
    await late.model('m').waitFor(30)
    expect(await liveBits(late.model('m'))).toEqual(bitsOf(tensors))
    expect(late.status().traffic.received).toBeLessThan(5 * 800_000)
    expect(await late.model('m').log()).toHaveLength(30)
  })

  test('serves a joiner from a snapshot that it made itself, with the writer gone', async () => {
    const dir = scratchDir()
    const { owner, reader, source } = await pair({ dir })
    const ticket = await owner.invite()
    const tensors = randomModel(200_000)
    for (let seq = 1; seq <= 8; seq++) await source.publish(nudge(tensors, seq, 1), { wait: true })
    // Dense steps make a snapshot due at every second delta.
    const path = `${modelFolder('m')}/snapshots/${source.version.parent}`
    const signer = async () => (await new Files(diskVolume(dir), true).readSealed(path))?.author
    await expect.poll(signer, { timeout: 60_000 }).toBe(owner.peer)
    await owner.stop()
    await reader.gc({ target: 0 })
    expect((await reader.model('m').log()).filter(({ retained }) => retained).map(({ seq }) => seq)).toEqual([8, 7])
    const late = await startNode({ join: ticket })
    await late.model('m').waitFor(8)
    expect(await liveBits(late.model('m'))).toEqual(bitsOf(tensors))
  })

  test('comes back from its folder with no ticket, and catches up', async () => {
    const dir = scratchDir()
    const { reader, source } = await pair({ dir })
    const tensors = randomModel()
    await source.publish(tensors, { wait: true })
    await reader.stop()
    await source.publish(nudge(tensors, 1))
    const again = await startNode({ dir })
    expect(again.peer).toBe(reader.peer)
    await again.model('m').waitFor(2)
    expect(await liveBits(again.model('m'))).toEqual(bitsOf(tensors))
  })

  test.each(['follower', 'publisher'])('repairs live tensors that were written to on the %s', async (side) => {
    const { owner, reader, source, copy } = await pair()
    const tensors = randomModel()
    await source.publish(tensors, { wait: true })
    const problem = nextEvent(side === 'follower' ? reader : owner, 'problem')
    await (side === 'follower' ? copy : source).read((view) => view.tensors.get('bias').data.fill(9))
    tensors.get('weight').data[0] = 1
    await source.publish(tensors, { wait: true })
    expect(await problem).toMatchObject({ code: 'checksum_mismatch', message: expect.stringContaining('"bias"') })
    expect([await liveBits(source), await liveBits(copy)]).toEqual([bitsOf(tensors), bitsOf(tensors)])
  })

  test('that has stopped is not waited for', async () => {
    const owner = await startNode()
    const { peer } = await joinNode(owner)
    for (let round = 1; round <= 5; round++) {
      const follower = await joinNode(owner)
      await owner.model('m').publish(randomModel(1000, round), { wait: true })
      await follower.stop()
      expect((await owner.model('m').publish(randomModel(), { wait: true })).acks).toMatchObject([{ peer }])
    }
  })

  test('that lags is named, with its reason, when the wait times out', async () => {
    const { owner, reader, source, copy } = await pair({ lockTimeout: 20 })
    const prompt = await joinNode(owner)
    await source.publish(randomModel(), { wait: true })
    const stuck = Promise.withResolvers()
    void copy.read(() => stuck.promise)
    const { acks } = await source.publish(randomModel(1000, 2), { waitFor: 1 })
    expect(acks.map(({ peer }) => peer)).toEqual([prompt.peer])
    const lastError = () => owner.status().peers.find(({ peer }) => peer === reader.peer).lastError?.code
    await expect.poll(lastError, { timeout: 30_000 }).toBe('pending')
    await expect(source.publish(randomModel(1000, 3), { waitFor: [reader.peer], timeout: 50 })).rejects.toMatchObject({
      code: 'timeout',
      details: { seq: 3, laggards: [{ peer: reader.peer, seq: 1, code: 'pending' }] },
    })
    stuck.resolve()
    await copy.waitFor(3)
  })
})

describe('publish', () => {
  const base = () =>
    new Map([
      ['body.w', f32([1, 2])],
      ['head.w', f32([3])],
    ])

  test('lists how a layout differs, unless a new one is allowed', async () => {
    const { source, copy } = await pair()
    await source.publish(base())
    const other = new Map([
      ['body.w', f32([1, 2, 3])],
      ['extra', f32([0])],
    ])
    await expect(source.publish(other)).rejects.toThrow(
      /"body.w" has shape \[3\], not \[2\]; missing "head.w"; unexpected "extra"/,
    )
    await expect(source.publish(other, { partial: true })).rejects.toMatchObject({ code: 'shape_mismatch' })
    await source.publish(other, { newLayout: true, wait: true })
    expect(await liveBits(copy)).toEqual(bitsOf(other))
  })

  test('matches by name, and in part reports what is missing or unexpected', async () => {
    const model = (await startNode()).model('m')
    await model.publish(base())
    await model.publish(new Map([...base()].reverse()))
    const part = { 'head.w': f32([9]), extra: f32([0]) }
    expect(await model.publish(part, { partial: true })).toMatchObject({ missing: ['body.w'], unexpected: ['extra'] })
    expect(await model.publish(part, { partial: true, ignore: ['body.'] })).toMatchObject({ missing: [] })
    expect(await liveBits(model)).toEqual(bitsOf(base().set('head.w', f32([9]))))
    await expect(model.publish({ extra: f32([0]) }, { partial: true })).rejects.toMatchObject({
      code: 'layout_mismatch',
    })
  })

  test('refuses new NaN or infinity by name, but not a mask that was there', async () => {
    const model = (await startNode()).model('m')
    await model.publish({ mask: f32([-Infinity, 0]), w: f32([1]) })
    await model.publish({ mask: f32([0, -Infinity]), w: f32([2]) })
    const broken = { mask: f32([0, 0]), w: f32([Number.NaN]) }
    await expect(model.publish(broken)).rejects.toMatchObject({
      code: 'non_finite',
      message: expect.stringContaining('"w"'),
    })
    expect((await model.publish(broken, { allowNonFinite: true })).seq).toBe(3)
  })

  test('keeps tensors tied, sends them once, and refuses copies that have drifted apart', async () => {
    const { source, copy } = await pair()
    const embed = randomModel(10_010).get('weight')
    expect((await source.publish({ embed, head: { ...embed, tiedTo: 'embed' } }, { wait: true })).bytes).toBeLessThan(
      41_000,
    )
    await source.publish({ embed, head: { ...embed } }, { wait: true })
    await copy.read(({ tensors }) => expect(tensors.get('head').data).toBe(tensors.get('embed').data))
    await expect(source.publish({ embed, head: randomModel(10_010, 2).get('weight') })).rejects.toThrow(
      /tied in the model, but differ/,
    )
  })

  test('casts on the way in, and copyTo widens on the way out', async () => {
    const model = (await startNode()).model('m')
    await model.publish({ w: f32([1.5, 1 + 2 ** -9]) }, { dtype: 'bf16' })
    const mine = { w: f32([0, 0]) }
    await model.copyTo(mine)
    expect([...mine.w.data]).toEqual([1.5, 1])
    await expect(model.copyTo({ w: f32([0]) })).rejects.toMatchObject({ code: 'shape_mismatch' })
  })

  test('carries companion files on, and refuses names that lead outside', async () => {
    const { source, copy } = await pair()
    await source.publish(base(), { files: new Map([['config.json', Buffer.from('{}')]]) })
    await source.publish(base(), { wait: true })
    const lease = await copy.checkout()
    expect(Buffer.from((await lease.files()).get('config.json')).toString()).toBe('{}')
    await expect(source.publish(base(), { files: new Map([['../x', Buffer.alloc(1)]]) })).rejects.toThrow('../x')
  })

  test('names the fault in bad arguments', async () => {
    const { owner, source, copy } = await pair()
    expect(() => owner.model('')).toThrow(/cannot name a model/)
    await expect(source.publish({})).rejects.toMatchObject({ code: 'bad_tensor' })
    await expect(source.publish({ w: f32([1], [2]) })).rejects.toThrow(/"w".*8 bytes/)
    await expect(source.publish(base(), { step: -1 })).rejects.toMatchObject({ code: 'bad_argument' })
    await expect(source.publish(base(), { metadata: { loss: 1 } })).rejects.toMatchObject({ code: 'bad_argument' })
    await expect(copy.publish(base())).rejects.toMatchObject({ code: 'forbidden' })
    await expect(copy.read(() => 1)).rejects.toMatchObject({ code: 'not_found' })
  })
})

describe('stopping', () => {
  test('ends waits, as their own signal does', async () => {
    const node = await startNode()
    await expect(node.model('m').waitFor(1, { signal: AbortSignal.timeout(1) })).rejects.toMatchObject({
      name: 'TimeoutError',
    })
    const waiting = expect(node.model('m').waitFor(1)).rejects.toMatchObject({ code: 'stopped' })
    await node.stop()
    await waiting
  })

  test('leaves no handle open, and nothing is printed', async () => {
    const script = `
      import { createNode } from 'weightsync'
      const a = await createNode({ dir: ${JSON.stringify(scratchDir())} })
      const b = await createNode({ join: await a.invite() })
      await a.model('m').publish({ w: { dtype: 'U8', shape: [1], data: new Uint8Array(1) } }, { wait: true })
      await Promise.all([a.stop(), b.stop()])
      // Sockets that have been destroyed are listed until the event loop has gone round.
      for (let turn = 0; turn < 10; turn++) await new Promise(setImmediate)
      console.log(JSON.stringify(process.getActiveResourcesInfo().filter((name) => name !== 'PipeWrap')))`
    expect(await promisify(execFile)(process.execPath, ['--input-type=module', '-e', script])).toEqual({
      stdout: '[]\n',
      stderr: '',
    })
  })
})
