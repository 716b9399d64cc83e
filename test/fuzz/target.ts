import type { Random } from '../../scripts/testnet/random.js'

/** One parser, as the fuzzer sees it. */
export interface Target {
  /** The compiled files whose branches guide the long form, and whose coverage it reports. */
  covers: RegExp
  /** The same on every call, so that a seed repeats a run. */
  seeds(): Uint8Array[] | Promise<Uint8Array[]>
  /** Throws what the parser throws, or an assertion if its result is wrong. Text that it returns names the outcome. */
  run(input: Buffer): unknown
  /** Byte strings of the format, as Latin-1 text. */
  words?: string[]
  /** A mutation that knows the format. It may throw if `input` is too broken for it. */
  mutate?(input: Buffer, random: Random, other: Buffer): Uint8Array | Promise<Uint8Array>
  /** Mends lengths and checksums in place, so that a mutant gets past them. It may throw, as `mutate` may. */
  repair?(input: Buffer): void
  /** The bytes that the input rightly stands for, beyond its own. */
  expansion?(input: Buffer): number
  close?(): void
}
