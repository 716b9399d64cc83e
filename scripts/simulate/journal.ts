import { createHash } from 'node:crypto'
import type { Timeline } from './machine/timeline.js'

/** The promises of docs/architecture.md. */
export type Promised =
  'no silent drop' | 'whole versions' | 'exact' | 'authentic' | 'durable' | 'convergent' | 'bounded'

export interface Failure {
  promise: Promised
  message: string
}

/** All that happens in one run, and the first promise that it breaks. */
export class Journal {
  readonly lines: string[] = []
  failure: Failure | undefined
  readonly #timeline: Timeline
  readonly #hash = createHash('sha256')
  readonly #names = new Map<string, string>()
  #packets = 0

  constructor(timeline: Timeline) {
    this.#timeline = timeline
  }

  /** From now on the peer id is written as this name. */
  name(peer: string, name: string): void {
    if (!this.#names.has(peer)) this.#names.set(peer, name)
  }

  note(text: string): void {
    if (this.failure) return
    const named = text.replace(/12D3KooW\w+/g, (peer) => this.#names.get(peer) ?? peer)
    const line = `${(this.#timeline.now / 1000).toFixed(3).padStart(8)}  ${named}`
    this.lines.push(line)
    this.#hash.update(line)
  }

  /** Too many to list, so each only stirs the trace. */
  packet(bytes: number): void {
    this.#packets = (Math.imul(this.#packets, 31) + bytes + Math.floor(this.#timeline.now * 1000)) | 0
  }

  check(holds: unknown, promise: Promised, message: string): void {
    if (holds || this.failure) return
    this.note(`BROKEN: ${message}`)
    this.failure = { promise, message: (this.lines.at(-1) as string).replace(/^.*?BROKEN: /, '') }
  }

  trace(): string {
    return this.#hash.copy().update(`${this.#packets} ${this.#timeline.events}`).digest('hex').slice(0, 16)
  }
}
