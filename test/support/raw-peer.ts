// A plain libp2p peer that writes bytes and reads frames, knowing nothing of the node's own client.
import '../../src/node/libp2p/node20.js'
import { noise } from '@chainsafe/libp2p-noise'
import { yamux } from '@chainsafe/libp2p-yamux'
import { tcp } from '@libp2p/tcp'
import { multiaddr } from '@multiformats/multiaddr'
import { createLibp2p } from 'libp2p'
import { onTestFinished } from 'vitest'

export function frame(type, payload, length = payload.length) {
  const header = Buffer.alloc(5, type)
  header.writeUInt32BE(length, 1)
  return Buffer.concat([header, payload])
}

export function message(type, body) {
  const json = Buffer.from(JSON.stringify(body))
  return frame(type, Buffer.concat([frame(0, json).subarray(1)]))
}

export async function* framesOf(stream) {
  let buffered = Buffer.alloc(0)
  for await (const chunk of stream) {
    buffered = Buffer.concat([buffered, chunk.subarray()])
    while (buffered.length >= 5 && buffered.length >= 5 + buffered.readUInt32BE(1)) {
      const end = 5 + buffered.readUInt32BE(1)
      yield { type: buffered[0], payload: buffered.subarray(5, end) }
      buffered = buffered.subarray(end)
    }
  }
}

export async function rawPeer(options = {}) {
  const libp2p = await createLibp2p({
    transports: [tcp()],
    connectionEncrypters: [noise()],
    streamMuxers: [yamux()],
    ...options,
  })
  onTestFinished(() => libp2p.stop())
  const open = async (node, protocol = '/weightsync/1.0.0') => {
    const stream = await libp2p.dialProtocol(multiaddr(node.addresses[0]), protocol)
    const frames = framesOf(stream)
    const reply = async () => (await frames.next()).value
    return { stream, reply, ack: async () => JSON.parse((await reply()).payload) }
  }
  return { libp2p, peer: libp2p.peerId.toString(), open }
}
