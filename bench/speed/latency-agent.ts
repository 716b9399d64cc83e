// One of two processes that each hold an in-memory node, and beside it a bare libp2p node at its defaults.
import { once } from 'node:events'
import { createServer } from 'node:net'
import { noise } from '@chainsafe/libp2p-noise'
import { yamux } from '@chainsafe/libp2p-yamux'
import { tcp } from '@libp2p/tcp'
import { multiaddr } from '@multiformats/multiaddr'
import { createLibp2p } from 'libp2p'
import type { WeightSyncNode } from '../../src/index.js'
import { now, serve } from './agent.js'
import { createNode, digest } from './embedded.js'
import { median } from './results.js'

const ECHO = '/bench/echo'
const SINK = '/bench/sink'
const CHUNK = new Uint8Array(2 ** 18).fill(1)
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

/** From the first byte until the other side says that it has the last. */
async function transfer(address: string, bytes: number): Promise<number> {
  const stream = await libp2p.dialProtocol(multiaddr(address), SINK)
  const counted = once(stream, 'message')
  const started = now()
  for (let left = bytes; left > 0; left -= CHUNK.length) {
    stream.send(CHUNK.subarray(0, left))
    while (stream.writableNeedsDrain) await once(stream, 'drain')
  }
  await stream.close()
  const [{ data }] = await counted
  if (Number(Buffer.from(data.subarray())) !== bytes) throw new Error('A bare transfer lost bytes.')
  return now() - started
}

await serve({
  bare: async () => {
    await libp2p.handle(ECHO, (stream) => stream.addEventListener('message', (event) => stream.send(event.data)))
    await libp2p.handle(SINK, (stream) => {
      let count = 0
      stream.addEventListener('message', ({ data }) => {
        count += data.byteLength
      })
      stream.addEventListener('remoteCloseWrite', () => {
        stream.send(Buffer.from(`${count}`))
        void stream.close()
      })
    })
    return String(libp2p.getMultiaddrs()[0])
  },
  transfer: async ({ address, bytes }: { address: string; bytes: number }) => {
    await transfer(address, 2 ** 26)
    const times: number[] = []
    for (const first = now(); times.length < 25 && now() - first < 1000; ) times.push(await transfer(address, bytes))
    return median(times)
  },
  answer: ({ path }: { path: string }) =>
    once(createServer((socket) => socket.on('data', (data) => socket.end(data))).listen(path), 'listening'),
  listen: async () => {
    node = await createNode()
    await node.model('tiny').publish(tensors)
    return node.invite()
  },
  connect: async ({ ticket }: { ticket: string }) => {
    node = await createNode({ join: ticket })
    await node.model('tiny').waitFor(1)
  },
  echo: async ({ address, count }: { address: string; count: number }) => {
    const stream = await libp2p.dialProtocol(multiaddr(address), ECHO)
    return time(count, () => {
      const reply = new Promise((resolve) => stream.addEventListener('message', resolve, { once: true }))
      stream.send(new Uint8Array(64))
      return reply
    })
  },
  check: () => node.model('tiny').read((view) => ({ crc: digest(view.tensors) })),
  publish: ({ count }: { count: number }) =>
    time(count, (index) => {
      data[index % data.length]++
      return node.model('tiny').publish(tensors, { waitFor: 1 })
    }),
})
