import fc from 'fast-check'
import { hasCode } from '../../src/errors.js'
import { Damage } from './reference/bits.js'

/** Seeded numbers in [0, 1). */
export function randomOf(seed: number): () => number {
  let state = seed >>> 0
  return () => {
    state = (Math.imul(state, 1664525) + 1013904223) >>> 0
    return state / 2 ** 32
  }
}

export function noise(length: number, seed: number): Uint8Array {
  const random = randomOf(seed)
  return new Uint8Array(length).map(() => random() * 256)
}

/** Bell-shaped weights, before and after a step of about `rate`. */
export function trainingStep(dtype: 'BF16' | 'F32', count: number, rate: number): [Uint8Array, Uint8Array] {
  const random = randomOf(count)
  const bell = () => random() + random() + random() - 1.5
  const before = new Float32Array(count).map(() => bell() * 0.2)
  const after = before.map((weight) => weight + bell() * rate)
  const bytesOf = ({ buffer }: Float32Array) =>
    new Uint8Array(dtype === 'F32' ? buffer : Uint16Array.from(new Uint32Array(buffer), (bits) => bits >>> 16).buffer)
  return [bytesOf(before), bytesOf(after)]
}

/** A copy at an odd address of shared memory. */
export function misaligned(bytes: Uint8Array): Uint8Array {
  const view = new Uint8Array(new SharedArrayBuffer(bytes.length + 9), 3, bytes.length)
  view.set(bytes)
  return view
}

export const hex = (bytes: Uint8Array): string => Buffer.from(bytes).toString('hex')

/** Flips a bit, overwrites a byte, cuts or extends. Headers are hit more often than their size would have it. */
export const damages = fc
  .tuple(fc.nat(4), fc.oneof(fc.nat(40), fc.nat()), fc.nat(255))
  .map(([kind, place, byte]) => (bytes: Uint8Array): Uint8Array => {
    const at = place % Math.max(1, bytes.length)
    if (kind === 0) return bytes.subarray(0, at)
    if (kind === 1) return Buffer.concat([bytes, Uint8Array.of(byte)])
    const copy = new Uint8Array(bytes)
    if (kind === 2) return copy.fill(byte & 1 ? 255 : 0, at, at + byte)
    return copy.fill(kind === 3 ? byte : copy[at] ^ (1 << (byte & 7)), at, at + 1)
  })

/** What a decoder made of its input, alike for the product and the reference. */
export function outcome(decode: () => Uint8Array): string {
  try {
    return hex(decode())
  } catch (error) {
    if (error instanceof Damage || hasCode(error, 'malformed')) return 'malformed'
    throw error
  }
}
