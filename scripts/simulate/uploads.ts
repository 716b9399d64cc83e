// A client's upload: what has changed since a version, and what the result sums to.
import { sumBlock } from '../../src/weights/codecs/checksum.js'
import type { TensorSource } from '../../src/weights/tensors/source.js'
import { sourceOfTensors } from '../../src/weights/tensors/tensors.js'
import type { Random } from './machine/random.js'
import type { Weights } from './truth.js'

/** `next` has the layout of `base`. With `isWrong`, one sum is not that of the weights. */
export function uploadOf(base: Weights, next: Weights, isWrong: boolean, random: Random): TensorSource {
  const whole = sourceOfTensors(next)
  const bitsOf = (weights: Weights, name: string, offset: number): Uint32Array =>
    new Uint32Array(weights.get(name)?.data.buffer as ArrayBufferLike, offset)
  return {
    layout: whole.layout,
    read: (...range) => whole.read(...range),
    async patch(name, offset) {
      if (random.chance(0.1)) return undefined
      const [old, now] = [bitsOf(base, name, offset), bitsOf(next, name, offset)]
      const changed: number[] = []
      for (let at = 0; at < now.length; at++) if (old[at] !== now[at]) changed.push(at)
      const indices = new Uint32Array(changed)
      return { indices, values: new Uint8Array(indices.map((at) => now[at]).buffer), length: now.byteLength }
    },
    async sums() {
      const sums = new Map<string, BigUint64Array>()
      for (const [name, { data }] of next) {
        const blocks = [...whole.layout.blocks.of(name)]
        sums.set(
          name,
          BigUint64Array.from(blocks, ({ offset, length }) => sumBlock(new Uint8Array(data.buffer, offset, length))),
        )
      }
      if (isWrong) (random.pick([...sums.values()]) as BigUint64Array)[0] ^= 1n
      return sums
    },
  }
}
