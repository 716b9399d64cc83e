import { lookup } from 'node:dns/promises'
import type { Connection as Libp2pConnection, Stream } from '@libp2p/interface'
import { peerIdFromString } from '@libp2p/peer-id'
import { WeightSyncError } from '../../errors.js'
import type { Ack } from '../../framing/ack.js'
import { PROTOCOL } from '../../framing/frames.js'
import { type PushPayload, StreamLane } from '../../streams/client.js'
import { serveStream } from '../../streams/handler.js'
import type { Connection, PushOptions, Transport, TransportListener } from '../mesh/transport.js'
import { dialAny } from './dial.js'
import { pushTo } from './push-client.js'
import type { Components } from './start.js'

/** The real transport, over our own libp2p node or an application's. */
export class Libp2pTransport implements Transport {
  readonly keepsSentBytes: boolean
  readonly #components: Components
  readonly #wrappers = new WeakMap<Libp2pConnection, Connection>()
  readonly #streams = new Set<Stream>()
  readonly #listening = new AbortController()
  #isHandling = false

  /** An application's libp2p may keep what it is given for as long as it likes. */
  constructor(components: Components, { isOurs }: { isOurs: boolean }) {
    this.#components = components
    this.keepsSentBytes = !isOurs
  }

  addresses(): string[] {
    return this.#components.addressManager.getAddresses().map(String)
  }

  async listen(listener: TransportListener): Promise<void> {
    const { registrar, events } = this.#components
    const closed = ({ detail }: CustomEvent<Libp2pConnection>): void => listener.closed(this.#wrap(detail))
    const discovered = ({ detail }: CustomEvent<{ id: object }>): void => listener.discovered(String(detail.id))
    events.addEventListener('connection:close', closed)
    events.addEventListener('peer:discovery', discovered)
    events.addEventListener('self:peer:update', listener.addressesChanged)
    this.#listening.signal.addEventListener('abort', () => {
      events.removeEventListener('connection:close', closed)
      events.removeEventListener('peer:discovery', discovered)
      events.removeEventListener('self:peer:update', listener.addressesChanged)
    })
    this.#isHandling = true
    await registrar.handle(PROTOCOL, (stream, connection) => this.#serve(stream, this.#wrap(connection), listener), {
      maxInboundStreams: 64,
      maxOutboundStreams: 64,
    })
  }

  async resolve(host: string): Promise<string[]> {
    return (await lookup(host, { all: true })).map(({ address }) => address)
  }

  async dial(peer: string, addresses: readonly string[], signal: AbortSignal): Promise<Connection> {
    const { peerStore, connectionManager } = this.#components
    const discovered = peer ? await peerStore.get(peerIdFromString(peer)).catch(() => undefined) : undefined
    const all = [...addresses, ...(discovered?.addresses.map(({ multiaddr }) => multiaddr.toString()) ?? [])]
    return this.#wrap(await dialAny(connectionManager, peer, all, signal))
  }

  connections(): Connection[] {
    return this.#components.connectionManager.getConnections().map((connection) => this.#wrap(connection))
  }

  push(address: string, payload: PushPayload, options: PushOptions): Promise<Ack> {
    return pushTo(this.#components.connectionManager, address, payload, options)
  }

  /** libp2p notes each failed dial in its peer store, and would keep that for every member that there ever was. */
  async forget(peer: string): Promise<void> {
    const { connectionManager, peerStore } = this.#components
    const id = peerIdFromString(peer)
    const noted = await peerStore.get(id).catch(() => undefined)
    if (noted && noted.addresses.length + noted.tags.size + connectionManager.getConnections(id).length === 0)
      await peerStore.delete(id)
  }

  async close(): Promise<void> {
    this.#listening.abort()
    for (const stream of this.#streams) stream.abort(new WeightSyncError('stopped', 'The node has stopped.'))
    if (this.#isHandling) await this.#components.registrar.unhandle(PROTOCOL)
  }

  async #serve(stream: Stream, connection: Connection, listener: TransportListener): Promise<void> {
    this.#streams.add(stream)
    const responder = await listener.accept(connection).catch((error: Error) => stream.abort(error))
    if (responder) await serveStream(stream, responder).finally(responder.ended)
    this.#streams.delete(stream)
  }

  #wrap(connection: Libp2pConnection): Connection {
    const wrapper = this.#wrappers.get(connection) ?? {
      peer: connection.remotePeer.toString(),
      isOutbound: connection.direction === 'outbound',
      get isOpen() {
        return connection.status === 'open'
      },
      openLane: (meter) => new StreamLane(connection, meter),
      abort: (reason) => connection.abort(reason),
    }
    this.#wrappers.set(connection, wrapper)
    return wrapper
  }
}
