import { hash } from 'node:crypto'
import {
  type GossipSub,
  type GossipSubComponents,
  gossipsub,
  StrictNoSign,
  TopicValidatorResult,
} from '@libp2p/gossipsub'
import { type Connection, type PeerId, start, stop, type Topology } from '@libp2p/interface'
import type { Registrar } from '@libp2p/interface-internal'

const GOSSIP_PROTOCOL = '/weightsync/gossip/1.0.0'
/** An oversized message would end gossip with a peer for good. Larger notices spread by comparison instead. */
const MAX_GOSSIP_BYTES = 256 * 1024

export interface GossipHooks {
  isMember(peer: string): Promise<boolean>
  /** Says whether the message is sound, and should be passed on. */
  receive(bytes: Uint8Array, via: string): Promise<boolean>
}

/**
 * Gossipsub under a protocol id of our own, so that it shares nothing with an application's. It hears of a peer only
 * once that is admitted, and never sees a stranger's stream.
 */
export class Gossip {
  readonly #pubsub: GossipSub
  readonly #topic: string
  #topology: Topology | undefined

  constructor(components: GossipSubComponents, mesh: string, hooks: GossipHooks) {
    const { peerId, privateKey, peerStore, connectionManager, logger } = components
    const registrar: Pick<Registrar, 'handle' | 'unhandle' | 'register' | 'unregister'> = {
      handle: (protocol, handler, options) =>
        components.registrar.handle(
          protocol,
          async (stream, connection) =>
            (await hooks.isMember(connection.remotePeer.toString()))
              ? handler(stream, connection)
              : stream.abort(new Error('Not a member.')),
          options,
        ),
      unhandle: (protocol) => components.registrar.unhandle(protocol),
      register: async (protocol, topology) => {
        this.#topology = topology
        return protocol
      },
      unregister: () => {},
    }
    this.#topic = `weightsync/${mesh}`
    this.#pubsub = gossipsub({
      // Each notice is a signed record, and its bytes are its identity.
      globalSignaturePolicy: StrictNoSign,
      msgIdFn: ({ data }) => hash('sha256', data, 'buffer').subarray(0, 20),
      allowedTopics: [this.#topic],
      allowPublishToZeroTopicPeers: true,
      ignoreDuplicatePublishError: true,
      fallbackToFloodsub: false,
      tagMeshPeers: false,
      D: 4,
      Dlo: 3,
      Dout: 1,
      Dscore: 2,
      Dlazy: 2,
      // A hub must not prune the members that can reach only it, nor score those behind one address down.
      Dhi: 256,
      scoreParams: { IPColocationFactorWeight: 0, behaviourPenaltyWeight: 0 },
      maxOutboundBufferSize: 8 * 2 ** 20,
    })({ peerId, privateKey, peerStore, connectionManager, logger, registrar: registrar as Registrar })
    Object.assign(this.#pubsub, { protocols: [GOSSIP_PROTOCOL] })
    this.#pubsub.topicValidators.set(this.#topic, async (via, { data }) =>
      (await hooks.receive(data, via.toString())) ? TopicValidatorResult.Accept : TopicValidatorResult.Ignore,
    )
  }

  async start(): Promise<void> {
    await start(this.#pubsub)
    this.#pubsub.subscribe(this.#topic)
  }

  async stop(): Promise<void> {
    // Gossipsub leaves its next heartbeat's timer running.
    clearTimeout((this.#pubsub as { status?: { heartbeatTimeout?: NodeJS.Timeout } }).status?.heartbeatTimeout)
    await stop(this.#pubsub)
  }

  add(connection: Connection): void {
    void this.#topology?.onConnect?.(connection.remotePeer, connection)
  }

  remove(peer: PeerId): void {
    void this.#topology?.onDisconnect?.(peer)
  }

  /** Best effort. */
  publish(bytes: Uint8Array): void {
    if (bytes.length <= MAX_GOSSIP_BYTES) this.#pubsub.publish(this.#topic, bytes).catch(() => {})
  }
}
