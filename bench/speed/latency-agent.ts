// One of two processes that each hold an in-memory node, and beside it a bare libp2p node at its defaults.
import { noise } from '@chainsafe/libp2p-noise'
import { yamux } from '@chainsafe/libp2p-yamux'
import { tcp } from '@libp2p/tcp'
import { multiaddr } from '@multiformats/multiaddr'
import { createLibp2p } from 'libp2p'
import { createNode, type WeightSyncNode } from '../../src/index.js'
import { now, serve } from './agent.js'

const ECHO = '/bench/echo'
const WARM_UP = 1000
const libp2p = await createLibp2p({
  addresses: { listen: ['/ip4/127.0.0.1/tcp/0'] },
  transports: [tcp()],
  connectionEncrypters: [noise()],
  streamMuxers: [yamux()],
})
const data = new Float32Array(1024)
const tensors = new Map([['weight', { dtype: 'F32' as const, shape: [data.length], data }]])
let node: WeightSyncNode

async function time(count: number, work: (index: number) => Promise<unknown>): Promise<number[]> {
  const times: number[] = []
  for (let index = 0; index < WARM_UP + count; index++) {
    const started = now()
    await work(index)
    times.push(now() - started)
  }
  return times.slice(WARM_UP)
}

await serve({
  listen: async () => {
    node = await createNode()
    await node.model('tiny').publish(tensors)
    return node.invite()
  },
  connect: async ({ ticket }: { ticket: string }) => {
    node = await createNode({ join: ticket })
    await node.model('tiny').waitFor(1)
    await libp2p.handle(ECHO, (stream) => stream.addEventListener('message', (event) => stream.send(event.data)))
    return { address: String(libp2p.getMultiaddrs()[0]) }
  },
  echo: async ({ address, count }: { address: string; count: number }) => {
    const stream = await libp2p.dialProtocol(multiaddr(address), ECHO)
    return time(count, () => {
      const reply = new Promise((resolve) => stream.addEventListener('message', resolve, { once: true }))
      stream.send(new Uint8Array(64))
      return reply
    })
  },
  publish: ({ count }: { count: number }) =>
    time(count, (index) => {
      data[index % data.length]++
      return node.model('tiny').publish(tensors, { waitFor: 1 })
    }),
})
