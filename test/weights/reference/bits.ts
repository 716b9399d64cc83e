// This folder implements docs/codecs.md as plainly as possible, and shares no code with the product.

export class Damage extends Error {}

export function need(condition: boolean): void {
  if (!condition) throw new Damage()
}

export const bitLength = (value: bigint): number => (value === 0n ? 0 : value.toString(2).length)

export class BitReader {
  #position = 0
  constructor(readonly source: Uint8Array) {}

  big(count: number): bigint {
    let value = 0n
    for (let i = 0; i < count; i++) if (this.bit()) value |= 1n << BigInt(i)
    return value
  }

  bit(): number {
    need(this.#position < this.source.length * 8)
    return (this.source[this.#position >> 3] >> (this.#position++ & 7)) & 1
  }

  bits(count: number): number {
    return Number(this.big(count))
  }

  unary(): number {
    let zeros = 0
    while (!this.bit()) zeros++
    return zeros
  }

  number(order: number, maxBits: number): bigint {
    const zeros = this.unary()
    need(order + zeros <= maxBits)
    return zeros === 0 ? this.big(order) : this.big(order + zeros - 1) | (1n << BigInt(order + zeros - 1))
  }

  /** Only at a byte boundary. */
  bytes(count: number): Uint8Array {
    const from = this.#position / 8
    need(from + count <= this.source.length)
    this.#position += count * 8
    return this.source.subarray(from, from + count)
  }

  end(): void {
    need(Math.ceil(this.#position / 8) === this.source.length)
  }
}

export class BitWriter {
  readonly #bytes: number[] = []
  #position = 0

  bits(value: number | bigint, count: number): void {
    for (let i = 0; i < count; i++, this.#position++) {
      this.#bytes[this.#position >> 3] |= Number((BigInt(value) >> BigInt(i)) & 1n) << (this.#position & 7)
    }
  }

  unary(zeros: number): void {
    this.bits(0, zeros)
    this.bits(1, 1)
  }

  number(value: bigint, order: number): void {
    const zeros = Math.max(0, bitLength(value) - order)
    this.unary(zeros)
    this.bits(value, order + Math.max(0, zeros - 1))
  }

  finish(): Uint8Array {
    return Uint8Array.from(this.#bytes)
  }
}
