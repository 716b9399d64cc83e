// A publisher or a follower: an application that embeds a node, through the public API of the build that it is given.
import { setTimeout as delay } from 'node:timers/promises'
import type { Tensors, WeightSyncNode } from '../../src/index.js'
import { now, serve } from './agent.js'
import { createNode, digest, loadWeights, watchStalls } from './embedded.js'

let node: WeightSyncNode
let dir: string
let ip: string
let tensors: Tensors = new Map()
let arrival = Promise.withResolvers<object>()
let stall: () => number

const model = () => node.model('bench')

async function startNode(join?: string): Promise<void> {
  node = await createNode({ dir, join, listen: [`/ip4/${ip}/tcp/0`] })
  stall = watchStalls(node)
  node.addEventListener('version', ({ detail: { lockMs, fetchedBytes } }) => {
    arrival.resolve({ at: now(), lockMs, fetchedBytes })
  })
}

/** Resolves once background work, such as a snapshot, has ended. */
async function settle(): Promise<void> {
  for (let quiet = 0; quiet < 2; ) {
    const before = process.cpuUsage()
    await delay(25)
    const { user, system } = process.cpuUsage(before)
    quiet = user + system < 4000 ? quiet + 1 : 0
  }
}

await serve({
  load: async ({ file }: { file: string }) => {
    tensors = (await loadWeights(file)).tensors
  },
  listen: async (given: { ip: string; dir: string }) => {
    ;({ ip, dir } = given)
    await startNode()
    await model().publish(tensors)
    return node.invite()
  },
  accept: () => {},
  connect: async (given: { ip: string; dir: string; address: string }) => {
    ;({ ip, dir } = given)
    const started = now()
    await startNode(given.address)
    return { started, ...(await arrival.promise) }
  },
  prepare: async () => {
    await settle()
    arrival = Promise.withResolvers()
    stall()
  },
  send: async () => {
    const at = now()
    const { bytes } = await model().publish(tensors)
    return { at, bytes, publishMs: now() - at }
  },
  receive: () => arrival.promise,
  check: async () => {
    await settle()
    const peakBytes = process.resourceUsage().maxRSS * 1024
    const facts = { stallMs: stall(), peakBytes, modelBytes: model().version?.modelBytes }
    const crc = tensors.size > 0 ? digest(tensors) : await model().read((view) => digest(view.tensors))
    return { crc, ...facts }
  },
})
