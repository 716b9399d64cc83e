import { EventEmitter } from 'node:events'
import type { Clock } from '../../clock.js'
import { WeightSyncError } from '../../errors.js'
import type { Meter } from '../../streams/bounded-stream.js'
import { Link } from './link.js'
import type { Connection } from './transport.js'

interface LinkEvents {
  /** A member has been greeted. A second greeting may mean that it has restarted. */
  greeted: [link: Link, isNew: boolean]
  unlinked: [Link]
}

/** The neighbours that this node has now. */
export class Links extends EventEmitter<LinkEvents> {
  /** Bytes on WeightSync streams, with neighbours and others. */
  readonly traffic = { sent: 0, received: 0 }
  readonly #clock: Clock
  readonly #links = new Map<string, Link>()

  constructor(clock: Clock) {
    super()
    this.#clock = clock
  }

  get size(): number {
    return this.#links.size
  }

  has(peer: string): boolean {
    return this.#links.has(peer)
  }

  get(peer: string): Link | undefined {
    return this.#links.get(peer)
  }

  all(): Link[] {
    return [...this.#links.values()]
  }

  add(connection: Connection, { degree }: { degree: number }): Link {
    const { peer } = connection
    if (!connection.isOpen) throw new WeightSyncError('unreachable', `${peer} closed the connection.`)
    const known = this.#links.get(peer)
    const link = known ?? new Link(this.#clock, peer, this.meter(peer))
    // After a restart, its noticeboard counts from the start.
    Object.assign(link, { degree, cursor: 0, parting: false })
    link.add(connection)
    this.#links.set(peer, link)
    this.emit('greeted', link, !known)
    return link
  }

  connectionClosed({ peer }: Connection): void {
    const link = this.#links.get(peer)
    if (!link || link.connection) return
    this.#links.delete(peer)
    link.close(new WeightSyncError('unreachable', `The connection to ${peer} has closed.`))
    this.emit('unlinked', link)
  }

  meter(peer: string): Meter {
    const heard = (): void => {
      const link = this.#links.get(peer)
      if (link) link.lastHeard = this.#clock.now()
    }
    return {
      sent: (bytes) => {
        this.traffic.sent += bytes
      },
      received: (bytes) => {
        this.traffic.received += bytes
        heard()
      },
      drained: heard,
    }
  }
}
