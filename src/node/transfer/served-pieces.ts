import type { Clock } from '../../clock.js'

/** How long a piece counts as being in a neighbour's hands, and as worth keeping for whoever is fetching. */
const LATELY_MS = 30_000

/** Who was last sent each piece. */
export class ServedPieces {
  readonly #clock: Clock
  /** Oldest first. */
  readonly #served = new Map<string, { to: string; at: number }>()

  constructor(clock: Clock) {
    this.#clock = clock
  }

  /** Nothing, if that was not lately. */
  recipientOf(hash: string): string | undefined {
    const served = this.#served.get(hash)
    return served && this.#clock.now() - served.at < LATELY_MS ? served.to : undefined
  }

  note(hash: string, to: string): void {
    this.#served.delete(hash)
    this.#served.set(hash, { to, at: this.#clock.now() })
    for (const oldest of this.#served.keys()) {
      if (this.recipientOf(oldest)) break
      this.#served.delete(oldest)
    }
  }
}
