import { readFileSync } from 'node:fs'
import fc from 'fast-check'
import { expect, test } from 'vitest'
import { isExcluded, MERGE_STRATEGIES, merge, mergeBlock } from '../../src/weights/merge/merge.js'
import { bytesOf } from '../../src/weights/tensors/tensors.js'

const model = (values) => ({ w: { dtype: 'F32', shape: [values.length], data: Float32Array.from(values) } })
const unaligned = (data) => Uint8Array.of(0, ...bytesOf(data)).subarray(1)
function run(dtype, Type, head, votes, strategy = 'contributor-mean') {
  const bytes = (values) => values && unaligned(Type.from(values))
  const encoded = votes.map(([values, weight = 1, base]) => ({ values: bytes(values), weight, base: bytes(base) }))
  return [...new Type(mergeBlock(dtype, bytes(head), encoded, { strategy, trim: 0.2 }).bytes.buffer)]
}

test.each(JSON.parse(readFileSync('test/fixtures/merge.json', 'utf8')))('reference: $name', (given) => {
  const contributions = given.learners.map((values, i) => ({ tensors: model(values), samples: given.weights?.[i] }))
  const result = merge(model(given.base), contributions)
  expect([...result.tensors.get('w').data]).toEqual(given.merged)
  expect(result).toMatchObject({ mergedElements: given.mergedElements, contributors: given.contributors })
  expect(Math.abs(result.deltaNorm - given.deltaNorm)).toBeLessThanOrEqual(given.deltaNorm * 1e-12)
})

test('each strategy has its own result, and an untouched element keeps its bits', () => {
  const votes = [0, 1, 2, 9, 108].map((value) => [[value, -0]])
  const results = MERGE_STRATEGIES.map((strategy) => run('F32', Float32Array, [0, -0], votes, strategy))
  expect(results).toEqual([30, 24, 2, 4].map((value) => [value, -0]))
})

test('stale votes carry their difference, integers are chosen, and weights may be extreme', () => {
  expect(run('F32', Float32Array, [10, 20, 3e38], [[[2, 5, 3e38], 1, [1, 5, 0]]])).toEqual([
    11,
    20,
    2 ** 128 - 2 ** 104,
  ])
  expect(
    run(
      'I32',
      Int32Array,
      [0, 0],
      [
        [[1, 1], 1],
        [[2, 0], 3],
        [[3, 0], 3],
      ],
    ),
  ).toEqual([2, 1])
  expect(
    run(
      'F32',
      Float32Array,
      [0, 0],
      [
        [[1, 7], 5e-324],
        [[2, 0], 1e308],
        [[4, 0], 1e308],
      ],
    ),
  ).toEqual([3, 7])
  expect(
    run(
      'BF16',
      Uint16Array,
      [0],
      [
        [[0x3f80], 1],
        [[0x3f81], 1 + 1e-9],
      ],
    ),
  ).toEqual([0x3f81])
})

test('finite F64 inputs give finite results', () => {
  const finite = fc.double({ noNaN: true, noDefaultInfinity: true })
  const one = fc.tuple(fc.oneof(finite, fc.constantFrom(Number.MAX_VALUE, -Number.MAX_VALUE)))
  const votes = fc.array(fc.tuple(one, finite.map(Math.abs), fc.option(one, { nil: undefined })))
  fc.assert(
    fc.property(one, votes, fc.constantFrom(...MERGE_STRATEGIES), (...given) =>
      run('F64', Float64Array, ...given).every(Number.isFinite),
    ),
    { seed: 1, numRuns: 1000 },
  )
})

test('ties stay tied, any of their names excludes them, and NaN is refused', () => {
  const tied = (value) => ({ ...model([value]), 'lm.head': { ...model([value]).w, tiedTo: 'w' } })
  const { tensors } = merge(tied(1), [{ tensors: tied(2) }], { exclude: ['l*.h*d'] })
  expect(tensors.get('lm.head').data).toBe(tensors.get('w').data)
  expect(tensors.get('w').data[0]).toBe(1)
  expect([isExcluded('aba', ['ab*ba']), isExcluded('axb', ['a.b'])]).toEqual([false, false])
  expect(() => merge(tied(1), [{ tensors: tied(Number.NaN) }])).toThrow(/NaN/)
})
