import type { Clock } from '../../clock.js'
import { WeightSyncError } from '../../errors.js'
import type { Meter } from '../../streams/bounded-stream.js'
import type { Connection, Lane } from './transport.js'

const TICK_MS = 1000

/** A lane that fails with `stalled` when it has stood still for too long. */
export class WatchedLane implements Lane {
  readonly #clock: Clock
  readonly #peer: string
  readonly #lane: Lane
  readonly #isStalled: (quietMs: number) => boolean
  #open = 0
  #movedAt = 0
  #cancel: (() => void) | undefined

  /** `isStalled` is asked every second while requests are open, with the time since this lane last moved a byte. */
  constructor(clock: Clock, connection: Connection, meter: Meter, isStalled: (quietMs: number) => boolean) {
    this.#clock = clock
    this.#peer = connection.peer
    this.#isStalled = isStalled
    this.#lane = connection.openLane({
      sent: meter.sent,
      received: (bytes) => {
        this.#movedAt = clock.now()
        meter.received(bytes)
      },
      drained: () => {
        this.#movedAt = clock.now()
        meter.drained()
      },
    })
  }

  get failure(): WeightSyncError | undefined {
    return this.#lane.failure
  }

  async request(...request: Parameters<Lane['request']>): Promise<Uint8Array> {
    if (this.#open++ === 0) this.#movedAt = this.#clock.now()
    if (!this.#cancel) this.#watch()
    try {
      return await this.#lane.request(...request)
    } finally {
      this.#open--
      if (this.failure) this.#cancel?.()
    }
  }

  close(error: WeightSyncError): void {
    this.#cancel?.()
    this.#lane.close(error)
  }

  #watch(): void {
    const since = this.#clock.now()
    const tick = (): void => {
      const now = this.#clock.now()
      this.#cancel = undefined
      // A late tick means that this process was the one that stood still.
      if (now - since > 3 * TICK_MS) this.#movedAt = now
      if (this.#open === 0) return
      const quietMs = now - this.#movedAt
      if (!this.#isStalled(quietMs)) this.#watch()
      else this.close(new WeightSyncError('stalled', `${this.#peer} sent nothing for ${Math.round(quietMs / 1000)} s.`))
    }
    // A lane that the other end has closed between requests must not keep a stopped node's process alive.
    this.#cancel = this.#clock.after(TICK_MS, tick, { idle: true })
  }
}
