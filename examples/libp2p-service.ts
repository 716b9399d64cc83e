// Adds weightsync to an application's own libp2p nodes, beside its own protocol. Usage: node libp2p-service.js
import { noise } from '@chainsafe/libp2p-noise'
import { yamux } from '@chainsafe/libp2p-yamux'
import { identify } from '@libp2p/identify'
import type { Libp2p } from '@libp2p/interface'
import { tcp } from '@libp2p/tcp'
import { createLibp2p } from 'libp2p'
import { type ServiceOptions, type WeightSync, weightsync } from 'weightsync'

function startApplication(options: ServiceOptions): Promise<Libp2p<{ weights: WeightSync }>> {
  return createLibp2p({
    addresses: { listen: ['/ip4/127.0.0.1/tcp/0'] },
    transports: [tcp()],
    connectionEncrypters: [noise()],
    streamMuxers: [yamux()],
    // By default one late ping ends a connection, and a large transfer makes pings late.
    connectionMonitor: { abortConnectionOnPingFailure: false },
    services: { identify: identify(), weights: weightsync(options) },
  })
}

const trainer = await startApplication({})
const agent = await startApplication({ join: await trainer.services.weights.invite() })

// The application's own protocol: the agent tells whoever asks what its weights add up to.
await agent.handle('/example/sum/1.0.0', async (stream) => {
  const answer = await agent.services.weights.model('policy').read(({ tensors, version }) => {
    const weight = tensors.get('weight')?.data as Float32Array
    return `version ${version.seq} sums to ${weight.reduce((sum, value) => sum + value)}`
  })
  stream.send(Buffer.from(answer))
  await stream.close()
})

for (const data of [Float32Array.of(1, 2, 3), Float32Array.of(1, 2, 30)]) {
  const tensors = new Map([['weight', { dtype: 'F32' as const, shape: [3], data }]])
  await trainer.services.weights.model('policy').publish(tensors, { waitFor: 1 })

  let answer = ''
  for await (const chunk of await trainer.dialProtocol(agent.peerId, '/example/sum/1.0.0'))
    answer += Buffer.from(chunk.subarray())
  console.log(answer)
}

// The service stops with its libp2p node.
await agent.stop()
await trainer.stop()
