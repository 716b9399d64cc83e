import { WeightSyncError } from '../../../src/errors.js'
import type { Connection, Lane, TransportListener } from '../../../src/node/mesh/transport.js'
import type { Meter } from '../../../src/streams/bounded-stream.js'
import type { SimulatedEnv } from './env.js'
import { SimulatedLane } from './lane.js'
import type { Network, Port, Sequence } from './network.js'

/** The process that has one end of a connection. */
export interface Endpoint {
  readonly peer: string
  readonly env: SimulatedEnv
  readonly port: Port
  readonly sockets: Set<Socket>
  readonly listener: TransportListener | undefined
  /** The frames that it has been sent and has yet to answer, with the time of each. */
  readonly unanswered: Map<object, number>
  /** Told of each frame that it sends. */
  count(kind: string, bytes: number): void
}

/** One end of a connection. */
export class Socket implements Connection {
  isOpen = true
  readonly peer: string
  readonly isOutbound: boolean
  readonly owner: Endpoint
  readonly other: Socket
  /** Called when this end closes, unless its process was killed. */
  readonly onClose = new Set<() => void>()
  readonly #network: Network

  constructor(network: Network, owner: Endpoint, other: Endpoint | Socket) {
    this.#network = network
    this.owner = owner
    this.isOutbound = !(other instanceof Socket)
    this.peer = other instanceof Socket ? other.owner.peer : other.peer
    this.other = other instanceof Socket ? other : new Socket(network, other, this)
    owner.sockets.add(this)
  }

  openLane(meter: Meter): Lane {
    return new SimulatedLane(this, meter)
  }

  /** A packet for an end that has closed is answered by a reset. Returns the milliseconds until it has left. */
  send(bytes: number, sequence: Sequence, arrive: () => void): number {
    const { other } = this
    if (!this.isOpen) return 0
    return this.#network.send(this.owner.port, other.owner.port, bytes, sequence, () =>
      other.isOpen ? arrive() : other.#reset(),
    )
  }

  abort(): void {
    if (!this.isOpen) return
    this.#close()
    this.#reset()
  }

  get closedError(): WeightSyncError {
    return new WeightSyncError('unreachable', 'The connection closed before the reply was complete.')
  }

  #reset(): void {
    const { owner, other } = this
    if (owner.port.isPowered) this.#network.send(owner.port, other.owner.port, 0, { lastAt: 0 }, () => other.#close())
  }

  #close(): void {
    const { owner } = this
    if (!this.isOpen) return
    this.isOpen = false
    owner.sockets.delete(this)
    owner.env.soon(() => {
      for (const closed of [...this.onClose]) closed()
      owner.listener?.closed(this)
    })
  }
}
