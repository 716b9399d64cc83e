// A publisher or a follower: an application that embeds a node, through the public API.
import { setTimeout as delay } from 'node:timers/promises'
import { crc32 } from 'node:zlib'
import { createNode, loadWeights, type Tensors, type WeightSyncNode } from '../../src/index.js'
import { allocate, bytesOf } from '../../src/weights/tensors/tensors.js'
import { now, serve } from './agent.js'

let node: WeightSyncNode
let dir: string
let ip: string
let threads: number | undefined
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
  node = await createNode({ dir, join, threads, listen: [`/ip4/${ip}/tcp/0`] })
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
  /** Threads read shared tensors in place, as they do a daemon's uploads. */
  load: async ({ file, isShared }: { file: string; isShared?: boolean }) => {
    const loaded = (await loadWeights(file)).tensors
    if (!isShared) tensors = loaded
    for (const [name, tensor] of isShared ? loaded : []) {
      const data = tensors.get(name)?.data ?? allocate(tensor, true)
      bytesOf(data).set(bytesOf(tensor.data))
      tensors.set(name, { ...tensor, data })
    }
  },
  listen: async (given: { ip: string; dir: string; threads?: number }) => {
    ;({ ip, dir, threads } = given)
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
