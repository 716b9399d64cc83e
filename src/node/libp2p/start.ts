import './node20.js'
import { createSecureContext } from 'node:tls'
import { yamux } from '@chainsafe/libp2p-yamux'
import { identify } from '@libp2p/identify'
import type { Libp2p, Libp2pEvents, PeerStore, PrivateKey, TypedEventTarget } from '@libp2p/interface'
import type { AddressManager, ConnectionManager, Registrar } from '@libp2p/interface-internal'
import { tcp } from '@libp2p/tcp'
import { createLibp2p } from 'libp2p'
import { printable, WeightSyncError } from '../../errors.js'
import { leanNoise } from '../../streams/noise.js'
import type { NodeOptions } from '../api.js'
import { parseAddress, urlOf } from '../members/addresses.js'
import { requireCipher } from './cipher.js'
import { webSockets } from './websocket.js'

/** What weightsync uses of a libp2p node, be it our own or an application's. */
export interface Components {
  connectionManager: ConnectionManager
  peerStore: PeerStore
  privateKey: PrivateKey
  registrar: Registrar
  addressManager: AddressManager
  events: TypedEventTarget<Libp2pEvents>
}

function checkCertificate(tls: NodeOptions['tls']): void {
  try {
    if (!tls?.cert || !tls.key) throw new Error('one is missing')
    createSecureContext(tls)
  } catch (cause) {
    throw new WeightSyncError(
      'bad_argument',
      `To listen with TLS, give a certificate and its key in PEM, with --tls-cert and --tls-key (tls): ${printable((cause as Error).message)}. Behind a server that ends TLS, listen on ws:// and announce wss://.`,
    )
  }
}

/** Started, and listening. It contacts nobody by itself. */
export async function startLibp2p(
  privateKey: PrivateKey,
  options: Pick<NodeOptions, 'listen' | 'announce' | 'mdns' | 'proxy' | 'tls'>,
): Promise<{ libp2p: Libp2p; components: Components }> {
  requireCipher()
  const { mdns, tls } = options
  const [listen, announce] = [options.listen ?? ['/ip4/127.0.0.1/tcp/0'], options.announce ?? []].map((addresses) =>
    addresses.map((address) => String(parseAddress(address))),
  )
  if (listen.some((address) => urlOf(address)?.protocol === 'wss:')) checkCertificate(tls)
  let components: Components | undefined
  const libp2p = await createLibp2p({
    start: false,
    privateKey,
    addresses: { listen, announce },
    // Liveness is judged by the bytes that a link moves: a late ping is what a busy link looks like.
    connectionMonitor: { enabled: false },
    transports: [tcp(), webSockets(options)],
    connectionEncrypters: [leanNoise()],
    streamMuxers: [
      yamux({
        maxInboundStreams: 128,
        streamOptions: { maxStreamWindowSize: 4 * 2 ** 20, maxReadBufferLength: 8 * 2 ** 20 },
      }),
    ],
    // The default of 5 a second from one address would shut out members behind one NAT.
    connectionManager: {
      inboundConnectionThreshold: 100,
      maxIncomingPendingConnections: 100,
      maxConnections: 400,
      dialTimeout: 20_000,
      // A busy node can take longer over a handshake than the defaults allow.
      addressDialTimeout: 20_000,
      inboundUpgradeTimeout: 20_000,
    },
    peerDiscovery: mdns
      ? [(await import('@libp2p/mdns')).mdns({ serviceTag: '_weightsync._udp.local', interval: 5000 })]
      : [],
    services: {
      identify: identify(),
      weightsync: (given: Components) => {
        components = given
        return {}
      },
    },
  })
  try {
    await libp2p.start()
  } catch (cause) {
    const reason = /listen \w+[^\n]*/.exec((cause as Error).message)?.[0] ?? 'it is not a TCP address of this machine'
    throw new WeightSyncError(
      'cannot_listen',
      `Cannot listen on ${printable(listen.join(', '))}: ${printable(reason)}. Choose another with --listen.`,
      { cause },
    )
  }
  return { libp2p, components: components as Components }
}
