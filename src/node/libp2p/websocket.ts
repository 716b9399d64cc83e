// libp2p over WebSockets, the same on the wire as @libp2p/websockets. That package needs Node 22, and has no proxy, no
// path and no backpressure.
import { once } from 'node:events'
import { type ComponentLogger, type Transport, transportSymbol } from '@libp2p/interface'
import type { Multiaddr } from '@multiformats/multiaddr'
import type { WebSocket } from 'ws'
import { printable, WeightSyncError } from '../../errors.js'
import { agentOf, proxyFor, proxyRefusal } from '../../proxy.js'
import type { NodeOptions } from '../api.js'
import { urlOf } from '../members/addresses.js'
import { onAbort } from '../runtime/waiting.js'
import { MESSAGES, WebSocketConnection } from './websocket-connection.js'
import { WebSocketListener } from './websocket-listener.js'

/** It leaves a dial the time for another address. */
const OPEN_MS = 9000

function remedyFor({ code = '', message }: NodeJS.ErrnoException, proxy: URL | undefined): string {
  if (/CERT|SELF_SIGNED|LEAF_SIGNATURE/.test(code))
    return 'Its certificate is not accepted. To trust a private authority, set NODE_EXTRA_CA_CERTS.'
  if (/Unexpected server response/.test(message))
    return 'Check the path, that the member runs, and that the server before it passes WebSockets on.'
  if (code === 'EPROTO' || code.startsWith('ERR_SSL')) return 'Check whether it takes ws:// or wss://.'
  return proxy ? `Check the proxy at ${proxy.host}.` : 'Check that it runs, and that its port is open.'
}

async function open(url: URL, given: string | undefined, signal: AbortSignal): Promise<WebSocket> {
  const { WebSocket } = await import('ws')
  const proxy = proxyFor(url, given)
  const givingUp = new AbortController()
  const agent = proxy && (await agentOf(proxy, { signal: givingUp.signal }))
  // A mask keeps a script from choosing the bytes on the wire. These are ciphertext, so one of zeros spares a copy.
  const socket = new WebSocket(url, { ...MESSAGES, autoPong: false, agent, generateMask: (mask) => mask.fill(0) })
  // What comes before the connection listens would be lost.
  socket.once('open', () => socket.pause())
  let refusal: WeightSyncError | undefined
  agent?.on('proxyConnect', ({ statusCode }) => {
    refusal = proxyRefusal(proxy as URL, statusCode)
  })
  const giveUp = (): void => givingUp.abort(new Error('no answer in time'))
  const [timer, stopWatching] = [setTimeout(giveUp, OPEN_MS), onAbort(signal, giveUp)]
  try {
    await once(socket, 'open', givingUp)
    return socket
  } catch (thrown) {
    const cause = (givingUp.signal.reason ?? thrown) as NodeJS.ErrnoException
    socket.on('error', () => {}).terminate()
    const reason = refusal?.message ?? `${printable(cause.message || String(cause.code))}. ${remedyFor(cause, proxy)}`
    throw new WeightSyncError('unreachable', `Cannot reach ${url}: ${reason}`, { cause })
  } finally {
    clearTimeout(timer)
    stopWatching()
  }
}

export function webSockets({
  proxy,
  tls,
}: Pick<NodeOptions, 'proxy' | 'tls'>): (components: { logger: ComponentLogger }) => Transport {
  const ours = (addresses: Multiaddr[]): Multiaddr[] => addresses.filter((address) => urlOf(String(address)))
  return ({ logger }) => {
    const log = logger.forComponent('weightsync:websocket')
    return {
      [transportSymbol]: true,
      [Symbol.toStringTag]: 'weightsync/websocket',
      dialFilter: ours,
      listenFilter: ours,
      createListener: ({ upgrader }) => new WebSocketListener({ upgrader, log, tls }),
      async dial(remoteAddr, options) {
        const socket = await open(urlOf(String(remoteAddr)) as URL, proxy, options.signal)
        const connection = new WebSocketConnection(socket, { remoteAddr, direction: 'outbound', log })
        return options.upgrader.upgradeOutbound(connection, options).catch((error: Error) => {
          connection.abort(error)
          throw error
        })
      },
    }
  }
}
