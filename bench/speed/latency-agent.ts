// One of two processes that each hold an in-memory node, and beside it a bare libp2p node with the same settings.
import { generateKeyPair } from '@libp2p/crypto/keys'
import { multiaddr } from '@multiformats/multiaddr'
import { createNode, type WeightSyncNode } from '../../src/index.js'
import { startLibp2p } from '../../src/node/libp2p-node.js'
import { now, serve } from './agent.js'

const ECHO = '/bench/echo'
const WARM_UP = 1000
const { libp2p } = await startLibp2p(await generateKeyPair('Ed25519'), {})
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
    return { peer: node.peer, address: String(libp2p.getMultiaddrs()[0]) }
  },
  echo: async ({ address, count }: { address: string; count: number }) => {
    const stream = await libp2p.dialProtocol(multiaddr(address), ECHO)
    return time(count, () => {
      const reply = new Promise((resolve) => stream.addEventListener('message', resolve, { once: true }))
      stream.send(new Uint8Array(64))
      return reply
    })
  },
  publish: ({ peer, count }: { peer: string; count: number }) =>
    time(count, (index) => {
      data[index % data.length]++
      return node.model('tiny').publish(tensors, { waitFor: [peer] })
    }),
})
