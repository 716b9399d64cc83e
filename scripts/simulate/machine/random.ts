/** Seeded, by Chris Doty-Humphrey's public-domain sfc32 method. */
export class Random {
  readonly #state: Uint32Array

  constructor(seed: number) {
    this.#state = Uint32Array.of(0x9e3779b9, Math.floor(seed / 2 ** 32), seed, 1)
    for (let round = 0; round < 16; round++) this.next()
  }

  /** From 0 to below 1. */
  readonly next = (): number => {
    const state = this.#state
    const result = (state[0] + state[1] + state[3]++) >>> 0
    state[0] = state[1] ^ (state[1] >>> 9)
    state[1] = state[2] + (state[2] << 3)
    state[2] = ((state[2] << 21) | (state[2] >>> 11)) + result
    return result / 2 ** 32
  }

  /** A stream of its own, so that one part's draws do not shift another's. */
  fork(): Random {
    return new Random(this.int(0, 2 ** 32 - 1))
  }

  /** Both ends included. */
  int(least: number, most: number): number {
    return least + Math.floor(this.next() * (most - least + 1))
  }

  between(least: number, most: number): number {
    return least + this.next() * (most - least)
  }

  /** Each order of magnitude is as likely as the next. */
  scale(least: number, most: number): number {
    return least * (most / least) ** this.next()
  }

  chance(share: number): boolean {
    return this.next() < share
  }

  pick<T>(items: readonly T[]): T | undefined {
    return items[this.int(0, items.length - 1)]
  }

  oneOf<const T>(...items: [T, ...T[]]): T {
    return this.pick(items) as T
  }

  bytes(length: number): Buffer {
    return Buffer.from(Array.from({ length }, () => this.int(0, 255)))
  }
}
