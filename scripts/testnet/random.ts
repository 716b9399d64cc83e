/** A seeded generator (a Weyl sequence through MurmurHash3's finaliser), so that a run can be repeated. */
export class Random {
  #state: number

  constructor(seed: number) {
    this.#state = seed | 0
  }

  word(): number {
    this.#state = (this.#state + 0x9e3779b9) | 0
    let bits = Math.imul(this.#state ^ (this.#state >>> 16), 0x85ebca6b)
    bits = Math.imul(bits ^ (bits >>> 13), 0xc2b2ae35)
    return (bits ^ (bits >>> 16)) >>> 0
  }

  /** From `low` up to, but not including, `high`. */
  between(low: number, high: number): number {
    return low + (this.word() / 2 ** 32) * (high - low)
  }

  below(count: number): number {
    return Math.floor(this.between(0, count))
  }

  chance(probability: number): boolean {
    return this.between(0, 1) < probability
  }

  normal(): number {
    return Math.sqrt(-2 * Math.log(1 - this.between(0, 1))) * Math.cos(this.between(0, 2 * Math.PI))
  }

  pick<T>(items: readonly T[]): T {
    return items[this.below(items.length)]
  }

  shuffled<T>(items: readonly T[]): T[] {
    const left = [...items]
    return items.map(() => left.splice(this.below(left.length), 1)[0])
  }

  /** A generator of its own for a concurrent task, so that timing cannot change what the others draw. */
  fork(): Random {
    return new Random(this.word())
  }
}
