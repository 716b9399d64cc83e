import fc from 'fast-check'
import { expect, test } from 'vitest'
import { encodeBlock } from '../../src/weights/codecs/block-codec.js'
import { MERGE_STRATEGIES, mergeBlock } from '../../src/weights/merge/block.js'
import { isNarrow } from '../../src/weights/merge/carry.js'
import { mergeUnits, touchedBy } from '../../src/weights/merge/sparse.js'
import { unitBytes } from '../../src/weights/tensors/dtypes.js'

const BYTES = 2048
const block = fc.uint8Array({ minLength: BYTES, maxLength: BYTES })
const vote = fc.record({
  // Few places, so that votes often touch the same unit.
  flips: fc.array(fc.tuple(fc.nat(40), fc.integer({ min: 1, max: 255 })), { minLength: 1, maxLength: 8 }),
  weight: fc.integer({ min: 0, max: 9 }),
  stale: fc.option(block, { nil: undefined, freq: 2 }),
})

test('merging only the touched units gives the bits, the counts and the remainders of merging the block', () => {
  const dtypes = fc.constantFrom('BF16', 'F16', 'F32', 'F64', 'C64', 'I32', 'U8', 'F8_E4M3')
  const rules = fc.record({ strategy: fc.constantFrom(...MERGE_STRATEGIES), trim: fc.constant(0.3) })
  const voters = fc.array(vote, { minLength: 1, maxLength: 4 })
  let picked = 0
  const property = fc.property(dtypes, block, voters, rules, fc.boolean(), (dtype, bytes, given, rule, hasOuter) => {
    // As a block lies in a piece.
    const head = Uint8Array.of(0, ...bytes).subarray(1)
    const votes = given.map(({ flips, weight, stale }) => {
      const values = (stale ?? head).slice()
      for (const [at, bits] of flips) values[at * 49] ^= bits
      return { values, weight, base: stale }
    })
    const changes = votes.map(({ values, base = head }) => {
      const { codec, bytes } = encodeBlock(dtype, base, values)
      return { codec, bytes: bytes.slice() }
    })
    const touched = touchedBy(dtype, BYTES, changes)
    if (!touched) return
    picked++
    const [whole, some] = [0, 1].map(() => {
      const remainder = Float32Array.from({ length: BYTES / unitBytes(dtype) }, (_, at) => (at % 3) * 1e-4)
      return {
        outer: hasOuter ? { lr: 0.7, momentum: 0, velocity: undefined } : undefined,
        rounding: isNarrow(dtype) ? { dtype, remainder, block: 5 } : undefined,
      }
    })
    expect(mergeUnits(touched, dtype, head, votes, rule, some)).toEqual(mergeBlock(dtype, head, votes, rule, whole))
    expect(some).toEqual(whole)
  })
  fc.assert(property, { seed: 29, numRuns: 300 })
  expect(picked).toBeGreaterThan(250)
})
