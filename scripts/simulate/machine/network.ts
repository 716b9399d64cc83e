import type { Random } from './random.js'
import type { Timeline } from './timeline.js'

/** What a lost packet costs a connection. */
const RESEND_MS = { least: 200, most: 3000 }

/** One machine's place on the network. */
export interface Port {
  readonly ip: string
  readonly bytesPerMs: number
  readonly latencyMs: number
  /** Without power, a machine does not even refuse. */
  isPowered: boolean
  busyUntil: number
}

/** Whatever is sent with the same one arrives in order. */
export interface Sequence {
  lastAt: number
}

/** Carries packets as TCP does: late if they are lost, and held for as long as a partition lasts. */
export class Network {
  /** What its resolver knows. */
  readonly names = new Map<string, () => string[]>()
  loss = 0
  /** The most that a packet is late by, which reorders streams against one another. */
  jitterMs = 1
  readonly #timeline: Timeline
  readonly #random: Random
  readonly #cuts = new Map<string, (() => void)[]>()

  constructor(timeline: Timeline, random: Random) {
    this.#timeline = timeline
    this.#random = random
  }

  isCut(from: Port, to: Port): boolean {
    return this.#cuts.has(`${from.ip}>${to.ip}`)
  }

  /** In this direction only. */
  cut(from: Port, to: Port): void {
    if (!this.isCut(from, to)) this.#cuts.set(`${from.ip}>${to.ip}`, [])
  }

  mend(): void {
    const held = [...this.#cuts.values()].flat()
    this.#cuts.clear()
    for (const arrive of held) arrive()
  }

  /** Returns the milliseconds until the packet has left. */
  send(from: Port, to: Port, bytes: number, sequence: Sequence, arrive: () => void): number {
    const { now } = this.#timeline
    from.busyUntil = Math.max(now, from.busyUntil) + bytes / Math.min(from.bytesPerMs, to.bytesPerMs)
    const resend = this.#random.chance(this.loss) ? this.#random.scale(RESEND_MS.least, RESEND_MS.most) : 0
    const delay = from.latencyMs + to.latencyMs + this.#random.between(0, this.jitterMs) + resend
    sequence.lastAt = Math.max(sequence.lastAt, from.busyUntil + delay)
    this.#timeline.at(sequence.lastAt, () => {
      const held = this.#cuts.size > 0 && this.#cuts.get(`${from.ip}>${to.ip}`)
      if (held) held.push(arrive)
      else arrive()
    })
    return from.busyUntil - now
  }
}
