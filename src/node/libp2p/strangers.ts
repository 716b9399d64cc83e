import type { Connection, Libp2p } from '@libp2p/interface'
import { STRANGER_MS } from '../mesh/gate.js'

const MAX_STRANGERS = 32

/**
 * For a libp2p node that is ours alone: a peer that has dialled in has a short time to be admitted, and only a few
 * may be trying at once. The oldest makes room, so that idle strangers cannot keep a joiner out.
 */
export function limitStrangers(libp2p: Libp2p, isMember: (peer: string) => boolean): void {
  const timers = new Map<Connection, NodeJS.Timeout>()
  const isStranger = ({ remotePeer }: Connection): boolean => !isMember(remotePeer.toString())
  const forget = (connection: Connection): void => {
    clearTimeout(timers.get(connection))
    timers.delete(connection)
  }
  const expel = (connection: Connection): void => {
    forget(connection)
    if (isStranger(connection)) connection.abort(new Error('Not a member.'))
  }
  libp2p.addEventListener('connection:open', ({ detail: connection }) => {
    if (connection.direction !== 'inbound' || !isStranger(connection)) return
    timers.set(connection, setTimeout(expel, STRANGER_MS, connection).unref())
    for (const other of timers.keys()) if (!isStranger(other)) forget(other)
    if (timers.size > MAX_STRANGERS) expel(timers.keys().next().value as Connection)
  })
  libp2p.addEventListener('connection:close', ({ detail: connection }) => {
    forget(connection)
    // The peer store would else keep what every passing stranger and container said of itself.
    if (libp2p.getConnections(connection.remotePeer).length === 0)
      libp2p.peerStore.delete(connection.remotePeer).catch(() => {})
  })
}
