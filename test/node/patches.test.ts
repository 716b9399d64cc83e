import { readdirSync, statSync } from 'node:fs'
import { join } from 'node:path'
import { expect, onTestFinished, test } from 'vitest'
import { createHostedNode } from '../../dist/src/node/create-node.js'
import { sumBlocks } from '../../src/weights/codecs/checksum.js'
import { applyPatch } from '../../src/weights/patch/patch.js'
import { bytesOf, readTensors, sourceOfTensors } from '../../src/weights/tensors/tensors.js'
import { bitsOf, changedUnits, joinNode, liveBits, nudge, scratchDir, seeded } from '../support/nodes.js'

const ELEMENTS = 700_000
const MODEL_BYTES = 4 * ELEMENTS
/** What `nudge` changes at most. */
const CHANGES = 700

async function daemon(options = {}) {
  const node = await createHostedNode({ isDaemon: true, dir: scratchDir(), ...options })
  onTestFinished(() => node.stop())
  return node
}

async function trained(options = {}) {
  const owner = await daemon(options)
  const data = Float32Array.from({ length: ELEMENTS }, seeded(1))
  const weights = new Map([['w', { dtype: 'F32', shape: [ELEMENTS], data }]])
  const versions = [undefined]
  const step = async () => {
    nudge(weights, versions.length, CHANGES / ELEMENTS)
    versions.push({ ...(await owner.model('m').publish(weights)), bits: bitsOf(weights), data: data.slice() })
  }
  await step()
  return { owner, model: owner.model('m'), weights, versions, step }
}

const modelsIn = (node) => node.status().memory.used / MODEL_BYTES
const bitsIn = async ({ source }) => bitsOf(await readTensors(source))

/** One changed element, as a client uploads it. */
function upload(weights, index, value, sums = undefined) {
  weights.get('w').data[index] = value
  const bytes = bytesOf(weights.get('w').data)
  return {
    layout: sourceOfTensors(weights).layout,
    patch: async () => ({
      length: MODEL_BYTES,
      indices: Uint32Array.of(index),
      values: bytes.slice(4 * index, 4 * index + 4),
    }),
    sums: async () => new Map([['w', sums ?? sumBlocks(bytes)]]),
  }
}

test('an upload of patches is signed only on its base, and with the sums that its sender has', async () => {
  const { model, weights, versions } = await trained()
  const since = versions[1].id
  const stale = sumBlocks(bytesOf(weights.get('w').data))
  await expect(model.publishFrom(upload(weights, 9, 2, stale), { since })).rejects.toMatchObject({
    code: 'checksum_mismatch',
  })
  await expect(model.publishFrom(upload(weights, 9, Number.NaN), { since })).rejects.toMatchObject({
    code: 'non_finite',
  })
  expect(await model.publishFrom(upload(weights, 9, 2), { since })).toMatchObject({ seq: 2, changedElements: 1 })
  expect(await liveBits(model)).toEqual(bitsOf(weights))
  await expect(model.publishFrom(upload(weights, 8, 2), { since })).rejects.toMatchObject({ code: 'head_moved' })
})

test.each([1, 2])(
  'an open version outlasts later steps at the cost of their patches, on %i thread(s)',
  async (threads) => {
    const { owner, model, versions, step } = await trained({ threads })
    const opened = [await model.open()]
    for (const _ of [2, 3, 4]) {
      await step()
      opened.push(await model.open())
    }
    opened.push(await model.open(2))
    await step()
    expect(modelsIn(owner)).toBeLessThan(1.2)
    for (const each of opened) expect(await bitsIn(each)).toEqual(versions[each.version.seq].bits)
    for (const each of opened) each.release()
    expect(modelsIn(owner)).toBe(1)
  },
)

test('a client that is far behind, or ahead, gets patches from the stored deltas, also after a restart', async () => {
  const dir = scratchDir()
  const { owner, versions, step } = await trained({ dir })
  while (versions.length <= 20) await step()
  await owner.stop()
  const model = (await daemon({ dir })).model('m')
  for (const [from, to] of [
    [1, 20],
    [19, 20],
    [20, 3],
  ]) {
    const opened = await model.open(to)
    const data = versions[from].data.slice()
    await (await opened.changesSince(versions[from].id))((run, patch) => applyPatch(bytesOf(data), 0, run, patch))
    expect(Buffer.compare(bytesOf(data), bytesOf(versions[to].data))).toBe(0)
    expect(await changedUnits(opened, versions[from].id)).toBeLessThanOrEqual(CHANGES * Math.abs(to - from))
    expect(await opened.changesSince('0'.repeat(64))).toBeUndefined()
    opened.release()
  }
})

test('a node on a channel or under a hold has the model once, and can still publish', async () => {
  const { owner, model, weights, versions, step } = await trained()
  const ticket = await owner.invite({ role: 'writer' })
  const [stable, held] = [await daemon({ join: ticket, channel: 'stable' }), await daemon({ join: ticket })]
  await model.promote('stable', { waitFor: 1 })
  await held.model('m').waitFor(1)
  await held.model('m').hold()
  while (versions.length <= 6) await step()
  for (const node of [stable, held]) {
    await expect.poll(() => node.status().models.m.head.seq).toBe(6)
    expect(modelsIn(node)).toBeLessThan(1.2)
    expect(await bitsIn(await node.model('m').open())).toEqual(versions[1].bits)
  }
  const seventh = await stable.model('m').publishFrom(upload(weights, 5, 7), { since: versions[6].id, wait: true })
  expect([seventh.changedElements, await liveBits(model)]).toEqual([1, bitsOf(weights)])
  await held.model('m').resume()
  await held.model('m').waitFor(7)
  expect(await bitsIn(await held.model('m').open())).toEqual(bitsOf(weights))
})

test('a rollback needs no memory for a second model', async () => {
  const { owner, model, versions, step } = await trained({ maxMemory: 1.3 * MODEL_BYTES })
  while (versions.length <= 4) await step()
  expect((await model.rollback(1)).changedElements).toBeLessThanOrEqual(3 * CHANGES)
  expect([owner.status().models.m.held, await liveBits(model)]).toEqual(['memory', versions[1].bits])
})

test("one element that is changed in a follower's own arrays is mended before the next ack", async () => {
  const { owner, model, weights } = await trained()
  const node = await joinNode(owner)
  await node.model('m').waitFor(1)
  const own = new Map([['w', { dtype: 'F32', shape: [ELEMENTS], data: new Float32Array(ELEMENTS) }]])
  const follower = await node.model('m').follow(own)
  onTestFinished(() => follower.close())
  own.get('w').data[ELEMENTS - 5] += 1
  await node.model('m').read(({ tensors }) => tensors.get('w').data[ELEMENTS - 9]++)
  await model.publishFrom(upload(weights, 0, 3), { since: model.version.id, waitFor: 1 })
  expect([bitsOf(own), await liveBits(node.model('m'))]).toEqual([bitsOf(weights), bitsOf(weights)])
})

test('steps of 1% keep the working file within 1.5 models, though a client is attached', async () => {
  const dir = scratchDir()
  const owner = await daemon({ dir, maxMemory: MODEL_BYTES / 8 })
  const tensor = (_, at) => [`w${at}`, { dtype: 'BF16', shape: [16_384], data: new Uint16Array(16_384).fill(0x3c00) }]
  const weights = new Map(Array.from({ length: 64 }, tensor))
  const [model, random] = [owner.model('m'), seeded(1)]
  const client = model.attach()
  for (let step = 0; step < 14; step++) {
    for (const { data } of weights.values()) for (let n = 0; n < 164; n++) data[Math.floor(random() * data.length)]++
    client.holds(await model.publish(weights))
  }
  const { models, disk } = owner.status()
  const stored = readdirSync(dir, { recursive: true }).reduce((sum, name) => sum + statSync(join(dir, name)).size, 0)
  expect(models.m.held).toBe('disk')
  // The working file has no name, and the budget rounds the others up to 4 KiB.
  expect((disk.used - stored) / models.m.modelBytes).toBeLessThanOrEqual(1.5 + 0.05)
})
