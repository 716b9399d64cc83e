import type { Connection, PeerId } from '@libp2p/interface'
import { WeightSyncError } from '../../errors.js'
import type { Meter } from '../../streams/bounded-stream.js'
import { Lane } from '../../streams/client.js'

/** A neighbour that shows no sign of life for this long, though asked, is disconnected. */
const SILENCE_MS = 15_000
/** How long each kind of lane may stand still while the link itself lives. */
const PATIENCE_MS = { control: 60_000, bulk: 10_000, relay: 30_000 }

/** Replies on a stream come in order, so what may be slow gets a lane of its own. */
export type LaneName = 'control' | 'bulk' | `relay${number}`

/** An admitted neighbour. */
export class Link {
  readonly peer: string
  readonly peerId: PeerId
  readonly since = performance.now()
  /** How many neighbours it says that it has. */
  degree = 0
  /** How far this node has read its board. */
  cursor = 0
  /** It said goodbye, so the end of the link is no sign that it is gone. */
  parting = false
  lastHeard = performance.now()
  readonly #connections: Connection[] = []
  readonly #lanes = new Map<LaneName, Lane>()
  readonly #meter: Meter

  constructor(peerId: PeerId, meter: Meter) {
    this.peer = peerId.toString()
    this.peerId = peerId
    this.#meter = meter
  }

  /** The newest that is open. */
  get connection(): Connection | undefined {
    return this.#connections.findLast(({ status }) => status === 'open')
  }

  add(connection: Connection): void {
    const others = this.#connections.filter((other) => other !== connection && other.status === 'open')
    this.#connections.splice(0, Infinity, ...others, connection)
  }

  async request(name: LaneName, type: number, parts: readonly Uint8Array[]): Promise<Uint8Array> {
    let lane = this.#lanes.get(name)
    if (!lane || lane.failure) {
      const { connection } = this
      if (!connection) throw new WeightSyncError('unreachable', `The connection to ${this.peer} has closed.`)
      const patience = name === 'control' || name === 'bulk' ? PATIENCE_MS[name] : PATIENCE_MS.relay
      lane = new Lane(connection, this.#meter, (quietMs) => {
        const silent = Math.min(quietMs, performance.now() - this.lastHeard) > SILENCE_MS
        if (silent || (name === 'control' && quietMs > patience)) connection.abort(new Error('The peer is silent.'))
        return silent || quietMs > patience
      })
      this.#lanes.set(name, lane)
    }
    return lane.request(type, parts)
  }

  close(reason: WeightSyncError): void {
    for (const lane of this.#lanes.values()) lane.close(reason)
  }
}
