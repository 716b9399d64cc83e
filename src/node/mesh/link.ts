import type { Clock } from '../../clock.js'
import { WeightSyncError } from '../../errors.js'
import type { Meter } from '../../streams/bounded-stream.js'
import type { Connection, Lane } from './transport.js'
import { WatchedLane } from './watched-lane.js'

/** A neighbour that shows no sign of life for this long, though asked, is disconnected. */
const SILENCE_MS = 15_000
/** How long each kind of lane may stand still while the link itself lives. */
const PATIENCE_MS = { control: 60_000, bulk: 10_000, relay: 30_000 }

/** Replies on a stream come in order, so what may be slow gets a lane of its own. */
export type LaneName = 'control' | 'bulk' | `relay${number}`

/** An admitted neighbour. */
export class Link {
  readonly peer: string
  readonly since: number
  /** How many neighbours it says that it has. */
  degree = 0
  /** How far this node has read its noticeboard. */
  cursor = 0
  /** It said goodbye, so the end of the link is no sign that it is gone. */
  parting = false
  /** If it had no other neighbour at its last announcement, the id of the version that it served then. */
  leafAt: string | undefined
  lastHeard: number
  /** When another source last delivered a piece that this one was asked for first. */
  outrunAt = -Infinity
  readonly #clock: Clock
  readonly #connections: Connection[] = []
  readonly #lanes = new Map<LaneName, Lane>()
  readonly #meter: Meter

  constructor(clock: Clock, peer: string, meter: Meter) {
    this.peer = peer
    this.since = this.lastHeard = clock.now()
    this.#clock = clock
    this.#meter = meter
  }

  /** The newest that is open. */
  get connection(): Connection | undefined {
    return this.#connections.findLast(({ isOpen }) => isOpen)
  }

  add(connection: Connection): void {
    const others = this.#connections.filter((other) => other !== connection && other.isOpen)
    this.#connections.splice(0, Infinity, ...others, connection)
  }

  async request(name: LaneName, ...request: Parameters<Lane['request']>): Promise<Uint8Array> {
    let lane = this.#lanes.get(name)
    if (!lane || lane.failure) {
      const { connection } = this
      if (!connection) throw new WeightSyncError('unreachable', `The connection to ${this.peer} has closed.`)
      const patience = name === 'control' || name === 'bulk' ? PATIENCE_MS[name] : PATIENCE_MS.relay
      lane = new WatchedLane(this.#clock, connection, this.#meter, (quietMs) => {
        const silent = Math.min(quietMs, this.#clock.now() - this.lastHeard) > SILENCE_MS
        if (silent || (name === 'control' && quietMs > patience)) connection.abort(new Error('The peer is silent.'))
        return silent || quietMs > patience
      })
      this.#lanes.set(name, lane)
    }
    return lane.request(...request)
  }

  close(reason: WeightSyncError): void {
    for (const lane of this.#lanes.values()) lane.close(reason)
  }
}
