import { once } from 'node:events'
import { createServer, type RequestListener, type Server } from 'node:http'
import { createServer as createTlsServer } from 'node:https'
import type { AddressInfo } from 'node:net'
import { type Listener, type ListenerEvents, type Logger, TypedEventEmitter, type Upgrader } from '@libp2p/interface'
import { getNetConfig, getThinWaistAddresses, ipPortToMultiaddr } from '@libp2p/utils'
import type { Multiaddr } from '@multiformats/multiaddr'
import type { NodeOptions } from '../api.js'
import { urlOf } from '../members/addresses.js'
import { MESSAGES, WebSocketConnection } from './websocket-connection.js'

const explain: RequestListener = (_, response) =>
  response
    .writeHead(426, { 'content-type': 'text/plain', upgrade: 'websocket' })
    .end('This is a weightsync node. It takes only WebSockets, so a proxy must pass the Upgrade header on.\n')

/** Without a path in its address, it takes any. */
export class WebSocketListener extends TypedEventEmitter<ListenerEvents> implements Listener {
  readonly #needs: { upgrader: Upgrader; log: Logger; tls: NodeOptions['tls'] }
  readonly #closing = new AbortController()
  readonly #connections = new Set<WebSocketConnection>()
  #listening: { server: Server; address: Multiaddr } | undefined

  constructor(needs: { upgrader: Upgrader; log: Logger; tls: NodeOptions['tls'] }) {
    super()
    this.#needs = needs
  }

  async listen(address: Multiaddr): Promise<void> {
    const { WebSocketServer } = await import('ws')
    const { upgrader, log, tls = {} } = this.#needs
    const { protocol, pathname } = urlOf(String(address)) as URL
    const server = protocol === 'wss:' ? createTlsServer(tls, explain) : createServer(explain)
    const path = pathname === '/' ? undefined : pathname
    const sockets = new WebSocketServer({ ...MESSAGES, noServer: true, clientTracking: false, autoPong: false, path })
    server.on('upgrade', (request, raw, head) =>
      sockets.handleUpgrade(request, raw, head, (socket) => {
        const { remoteAddress = '0.0.0.0', remotePort = 0 } = request.socket
        const remoteAddr = ipPortToMultiaddr(remoteAddress, remotePort).encapsulate('/ws')
        const connection = new WebSocketConnection(socket, { remoteAddr, direction: 'inbound', log })
        this.#connections.add(connection)
        socket.on('close', () => this.#connections.delete(connection))
        upgrader.upgradeInbound(connection, this.#closing).catch((error: Error) => connection.abort(error))
      }),
    )
    const { host, port, type } = getNetConfig(address)
    await once(server.listen({ host, port, ipv6Only: type === 'ip6' }), 'listening')
    // A connection that cannot be accepted, as for lack of file descriptors, is its dialler's to try again.
    server.on('error', (error) => log.error('%e', error))
    this.#listening = { server, address }
    this.safeDispatchEvent('listening')
  }

  getAddrs(): Multiaddr[] {
    if (!this.#listening) return []
    const { server, address } = this.#listening
    const above = String(address).replace(/^.*?\/tcp\/\d+/, '')
    return getThinWaistAddresses(address, (server.address() as AddressInfo).port).map((at) => at.encapsulate(above))
  }

  updateAnnounceAddrs(): void {}

  async close(): Promise<void> {
    const server = this.#listening?.server
    this.#listening = undefined
    this.#closing.abort()
    server?.close().closeAllConnections()
    for (const connection of this.#connections) connection.abort(new Error('The node has stopped.'))
    this.safeDispatchEvent('close')
  }
}
