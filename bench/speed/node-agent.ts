// A publisher or a follower: an application that embeds a node, through the public API of the build that it is given.
import { join } from 'node:path'
import { setTimeout as delay } from 'node:timers/promises'
import { pathToFileURL } from 'node:url'
import { crc32 } from 'node:zlib'
import type * as api from '../../src/index.js'
import type { Tensors, WeightSyncNode } from '../../src/index.js'
import { bytesOf } from '../../src/weights/tensors/tensors.js'
import { now, serve } from './agent.js'

const { createNode, loadWeights }: typeof api = await import(
  pathToFileURL(join(process.argv[2], 'dist/src/index.js')).href
)

let node: WeightSyncNode
let dir: string
let ip: string
let tensors: Tensors = new Map()
let arrival = Promise.withResolvers<object>()

/** The longest gap between the ticks of a 2 ms timer, less the time under the lock within it. */
let stallMs = 0
let lastTick = now()
setInterval(() => {
  stallMs = Math.max(stallMs, now() - lastTick)
  lastTick = now()
}, 2)

const model = () => node.model('bench')

async function startNode(join?: string): Promise<void> {
  node = await createNode({ dir, join, listen: [`/ip4/${ip}/tcp/0`] })
  lastTick = now()
  node.addEventListener('version', ({ detail: { lockMs, fetchedBytes } }) => {
    lastTick += lockMs
    arrival.resolve({ at: now(), lockMs, fetchedBytes })
  })
  stallMs = 0
}

function digest(of: Tensors): number {
  return [...of.values()].reduce((crc, { data }) => crc32(bytesOf(data, 0, data.byteLength), crc), 0)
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
    stallMs = 0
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
    const facts = { stallMs, peakBytes, modelBytes: model().version?.modelBytes }
    const crc = tensors.size > 0 ? digest(tensors) : await model().read((view) => digest(view.tensors))
    return { crc, ...facts }
  },
})
