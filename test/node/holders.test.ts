// One suite for both places in which a node can hold a model.
import { once } from 'node:events'
import { readdirSync, rmSync } from 'node:fs'
import { request } from 'node:http'
import { join } from 'node:path'
import { describe, expect, onTestFinished, test } from 'vitest'
import { ByteReader } from '../../src/daemon/control/byte-reader.js'
import { findEndpoint } from '../../src/daemon/control/endpoint.js'
import { startControl } from '../../src/daemon/control/server.js'
import { decodeWeights } from '../../src/daemon/control/weights-body.js'
import { openDataFolder } from '../../src/history/folder/data-folder.js'
import { createHostedNode } from '../../src/node/create-node.js'
import { systemEnv } from '../../src/node/runtime/system-env.js'
import { encodeDelta } from '../../src/spfc.js'
import { readTensors } from '../../src/weights/tensors/tensors.js'
import { bitsOf, joinNode, nextEvent, nudge, randomModel, scratchDir, startNode } from '../support/nodes.js'

const MIB = 2 ** 20
/** Three spans. */
const ELEMENTS = 1.1 * MIB - 0.6
const BYTES = 4 * ELEMENTS
const first = randomModel(ELEMENTS)

async function startHosted(options, openFolder?) {
  const dir = options.dir ?? scratchDir()
  const node = await createHostedNode({ isDaemon: true, ...options, dir }, openFolder)
  onTestFinished(() => node.stop())
  return Object.assign(node, { dir })
}

const heldIn = (node) => node.status().models.m.held
const isSame = (a, b) => String(bitsOf(a)) === String(bitsOf(b))

async function holds(node, weights, at?) {
  const opened = await node.model('m').open(at)
  return isSame(await readTensors(opened.source).finally(opened.release), weights)
}

describe.each([
  ['memory', undefined],
  ['disk', MIB],
])('a model in %s', (place, maxMemory) => {
  async function pair(role = 'reader') {
    const owner = await startHosted({ maxMemory })
    const other = await startHosted({ maxMemory, join: await owner.invite({ role }) })
    const weights = structuredClone(first)
    const publish = (share, options = {}) =>
      owner
        .model('m')
        .publish(share ? nudge(weights, owner.model('m').version.seq, share) : weights, { waitFor: 1, ...options })
    await publish(0)
    expect([heldIn(owner), heldIn(other)]).toEqual([place, place])
    return { owner, other, weights, publish }
  }

  test('follows sparse, dense and partial steps, a new layout and a rollback', async () => {
    const { owner, other, weights, publish } = await pair()
    const lease = await other.model('m').open()
    for (const share of [0.005, 0.005, 0.005, 1, 1e-6]) await publish(share)
    weights.get('bias').data[0] = 7
    await owner.model('m').publish({ bias: weights.get('bias') }, { partial: true, waitFor: 1 })
    expect([await holds(owner, weights), await holds(other, weights)]).toEqual([true, true])
    expect(isSame(await readTensors(lease.source), first)).toBe(true)
    lease.release()
    await owner.model('m').publish(randomModel(ELEMENTS + 8), { newLayout: true, waitFor: 1 })
    expect(await holds(other, weights, 7)).toBe(true)
    await owner.model('m').rollback(1, { waitFor: 1 })
    expect([heldIn(other), await holds(other, first)]).toEqual([place, true])
  })

  test('is refused a new NaN, and stays as it was', async () => {
    const { owner, weights, publish } = await pair()
    weights.get('weight').data[ELEMENTS - 20] = Number.NaN
    await expect(publish(0.005)).rejects.toMatchObject({ code: 'non_finite' })
    expect(await holds(owner, first)).toBe(true)
    weights.get('weight').data[ELEMENTS - 20] = 1
    await publish(0.005)
    expect(await holds(owner, weights)).toBe(true)
  })

  test('takes a pushed delta', async () => {
    const { owner, other, weights } = await pair('writer')
    const delta = encodeDelta({ model: 'm', base: first, tensors: nudge(weights, 1, 0.005) })
    expect(await other.push(owner.addresses[0], delta)).toMatchObject({ status: 'applied' })
    expect(await holds(owner, weights)).toBe(true)
  })

  test('merges a contribution', async () => {
    const { owner, other, weights } = await pair('learner')
    await owner.model('m').setPolicy({ quorum: 1 })
    await other.model('m').contribute(nudge(weights, 1, 0.005), { base: 1, samples: 1, wait: true })
    expect(await holds(other, weights)).toBe(true)
  })

  test('comes back after a restart, with lost pieces repaired, and is joined late', async () => {
    const { owner, other, weights, publish } = await pair()
    await publish(0.005)
    await other.stop()
    const pieces = join(other.dir, 'pieces')
    for (const name of readdirSync(pieces).slice(0, 3)) rmSync(join(pieces, name))
    const again = await startHosted({ maxMemory, dir: other.dir })
    const late = await startHosted({ maxMemory, join: await owner.invite() })
    for (const node of [again, late]) {
      await node.model('m').waitFor(2)
      expect([heldIn(node), await holds(node, weights)]).toEqual([place, true])
    }
  })

  test('gives a client only what has changed, one step or several behind', async () => {
    const { other, weights, publish } = await pair()
    const control = await startControl(other, { dir: other.dir, onProblem: () => {} })
    onTestFinished(control.close)
    const { socket } = await findEndpoint(other.dir)
    const own = structuredClone(first)
    const client = other.model('m').attach()
    let held = other.model('m').version
    for (const steps of [1, 3, 1, 1, 1, 1]) {
      client.holds(held)
      for (let left = steps; left > 0; left--)
        await other.model('m').waitFor(await publish(0.005, { waitFor: undefined }))
      const asking = request({ socketPath: socket, path: `/v1/models/m/changes?since=${held.id}`, agent: false }).end()
      const reader = new ByteReader((await once(asking, 'response'))[0])
      const { source, version } = await decodeWeights(reader, { length: undefined, spillDir: other.dir })
      expect(source.layout.bytes).toBeLessThan(0.011 * steps * BYTES)
      const body = await readTensors(source)
      for (const [name, { data }] of own) {
        data.set(body.get(`whole:${name}`)?.data ?? [])
        for (const [at, index] of body.get(`indices:${name}`)?.data.entries() ?? [])
          data[index] = body.get(`values:${name}`).data[at]
      }
      expect(isSame(own, weights)).toBe(true)
      held = version
    }
  })
})

test('a step that memory has no room for moves a daemon’s model to disk, and sparse steps bring it back', async () => {
  const node = await startHosted({ listen: [], maxMemory: 1.5 * BYTES })
  const weights = structuredClone(first)
  const places = []
  for (const share of [0, 0.001, 1, ...Array(17).fill(0.001)]) {
    await node.model('m').publish(share ? nudge(weights, places.length, share) : weights)
    places.push(heldIn(node))
    if (places.length % 9 === 3) expect(await holds(node, weights)).toBe(true)
  }
  expect(places).toEqual(['memory', 'memory', ...Array(17).fill('disk'), 'memory'])
  expect(await holds(node, weights)).toBe(true)
  expect(node.status().memory.used).toBe(BYTES)
})

test('a lease that leaves no room for the next step moves it to disk, and keeps its own weights', async () => {
  const node = await startHosted({ listen: [], maxMemory: 1.5 * BYTES })
  await node.model('m').publish(first)
  const lease = await node.model('m').checkout()
  const weights = nudge(structuredClone(first), 1, 0.001)
  await node.model('m').publish(weights)
  expect([heldIn(node), await holds(node, weights), isSame(lease.tensors, first)]).toEqual(['disk', true, true])
})

test('in the library, what needs the arrays of a model on disk fails clearly, and the rest works', async () => {
  const owner = await startNode()
  const node = await joinNode(owner, 'reader', { dir: scratchDir(), maxMemory: MIB })
  await owner.model('m').publish(first, { waitFor: 1 })
  const model = node.model('m')
  const refusal = {
    code: 'not_in_memory',
    message: expect.stringMatching(/"m" \(4\.4 MiB\) is held on disk.*maxMemory/),
  }
  await expect(model.read(() => {})).rejects.toMatchObject(refusal)
  await expect(model.checkout()).rejects.toMatchObject(refusal)
  const bias = { ...first.get('bias'), data: new Float32Array(10) }
  await model.copyTo({ bias })
  expect(bias.data).toEqual(first.get('bias').data)
  const { memory, disk, models } = node.status()
  expect([memory.used, disk.reserved, models.m.leases]).toEqual([0, 0, 0])
  expect(disk.used).toBeGreaterThan(2 * BYTES)
})

test('a working copy that the disk has damaged is never handed out, and is made again', async () => {
  const files = []
  const node = await startHosted({ listen: [], maxMemory: MIB }, async (dir) => {
    const folder = await openDataFolder(dir, systemEnv)
    const { scratch } = folder.files.volume
    folder.files.volume.scratch = async () => files[files.push(await scratch()) - 1]
    return folder
  })
  await node.model('m').publish(first)
  await files[0].write(new Uint8Array(8), 1000)
  const reported = nextEvent(node, 'problem')
  await expect(holds(node, first)).rejects.toMatchObject({ code: 'damaged' })
  expect(await reported).toMatchObject({ code: 'damaged', message: expect.stringMatching(/"weight".*made again/) })
  const weights = nudge(structuredClone(first), 1)
  await node.model('m').publish(weights)
  expect([files.length, await holds(node, weights)]).toEqual([2, true])
})
