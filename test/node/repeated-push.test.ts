import { expect, onTestFinished, test } from 'vitest'
import { encodeCheckpoint } from '../../src/spfc.js'
import { bitsOf, joinNode, liveBits, randomModel, startNode } from '../support/nodes.js'

const payload = (seed) => encodeCheckpoint({ model: 'm', tensors: randomModel(100, seed) })

test('a push that is repeated after the head has moved changes nothing', async () => {
  const node = await startNode()
  const sender = await joinNode(node, 'writer', { models: ['other'] })
  expect(await sender.push(node.addresses[0], payload(1))).toMatchObject({ code: 'applied', version: { seq: 1 } })
  await node.model('m').publish(randomModel(100, 2))
  expect(await sender.push(node.addresses[0], payload(1))).toMatchObject({ code: 'head_moved', applied: false })
  expect(await liveBits(node.model('m'))).toEqual(bitsOf(randomModel(100, 2)))
})

test('40 pushes at once under one signal cause no warning', async () => {
  const warnings = []
  const note = ({ name }) => warnings.push(name)
  process.on('warning', note)
  onTestFinished(() => void process.off('warning', note))
  const node = await startNode()
  const sender = await joinNode(node, 'writer', { models: ['other'] })
  const { signal } = new AbortController()
  const acks = await Promise.all(
    Array.from({ length: 40 }, (_, seed) => sender.push(node.addresses[0], payload(seed), { signal })),
  )
  expect(new Set(acks.map(({ version }) => version.seq)).size).toBe(40)
  expect(warnings).toEqual([])
})
