// Pushes a checkpoint with nothing but libp2p. Usage: node plain-push.js KEY_FILE [ADDRESS]
import { existsSync, readFileSync, writeFileSync } from 'node:fs'
import { noise } from '@chainsafe/libp2p-noise'
import { yamux } from '@chainsafe/libp2p-yamux'
import { generateKeyPair, privateKeyFromRaw } from '@libp2p/crypto/keys'
import { tcp } from '@libp2p/tcp'
import { multiaddr } from '@multiformats/multiaddr'
import { createLibp2p } from 'libp2p'

// libp2p needs this function, which Node 20 lacks.
Promise.withResolvers ??= <T>() => {
  const parts = {} as PromiseWithResolvers<T>
  parts.promise = new Promise<T>((resolve, reject) => Object.assign(parts, { resolve, reject }))
  return parts
}

const [keyFile = 'pusher.key', address] = process.argv.slice(2)
if (!existsSync(keyFile)) writeFileSync(keyFile, (await generateKeyPair('Ed25519')).raw, { mode: 0o600 })
const privateKey = privateKeyFromRaw(readFileSync(keyFile))
const node = await createLibp2p({
  privateKey,
  transports: [tcp()],
  connectionEncrypters: [noise()],
  streamMuxers: [yamux()],
})
console.log(node.peerId.toString()) // The mesh's owner runs: weightsync allow PEER --role writer

if (address) {
  const be = (bytes: number, value: number): Buffer => Buffer.from(value.toString(16).padStart(2 * bytes, '0'), 'hex')
  const id = Buffer.from('demo')
  const header = [Buffer.from('SPFC'), be(4, 1), be(4, 1), be(2, id.length), id, be(8, 42)] // version, tensors, id, step
  const tensor = [be(4, 2), be(4, 2), be(4, 3), Buffer.from(Float32Array.of(1, 2, 3, 4, 5, 6).buffer)] // ndim, 2 x 3
  const payload = Buffer.concat([...header, ...tensor])

  const stream = await node.dialProtocol(multiaddr(address), '/weightsync/1.0.0')
  stream.send(Buffer.concat([be(1, 0x07), be(4, payload.length), payload]))
  let reply = Buffer.alloc(0)
  for await (const chunk of stream) {
    reply = Buffer.concat([reply, chunk.subarray()])
    if (reply.length >= 5 && reply.length >= 5 + reply.readUInt32BE(1)) break
  }
  const ack = JSON.parse(reply.subarray(5).toString())
  console.log(JSON.stringify(ack))
  process.exitCode = ack.applied ? 0 : 1
}
await node.stop()
