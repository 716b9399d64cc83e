import fc from 'fast-check'
import { expect, test } from 'vitest'
import { copyIndices, copyValues, countOf, unite } from '../../src/weights/patch/change.js'

/** A part for each 20 units, of which each has its index as its value. */
const changes = fc.array(fc.option(fc.uniqueArray(fc.nat(19)), { nil: undefined }), { maxLength: 6 }).map((lists) =>
  lists.map((list, at) => {
    const within = list?.toSorted((a, b) => a - b) ?? [...Array(20).keys()]
    const values = Uint8Array.from(within, (index) => 20 * at + index)
    return { first: 20 * at, indices: list && Uint32Array.from(within), count: within.length, values }
  }),
)
const flat = (parts) => parts.flatMap(({ values }) => [...values])

test('any window of a change has its indices and its values', () => {
  const property = fc.property(changes, fc.nat(), fc.nat(), (parts, a, b) => {
    const [start, end] = [a, b].map((at) => at % (countOf(parts) + 1)).sort((x, y) => x - y)
    const expected = flat(parts).slice(start, end)
    expect([...copyIndices(parts, start, new Uint32Array(end - start))]).toEqual(expected)
    expect([...copyValues(parts, 1, start, new Uint8Array(end - start))]).toEqual(expected)
  })
  fc.assert(property, { seed: 15 })
})

test('two changes unite to every place of either, and keep no values', () => {
  const property = fc.property(changes, changes, (first, second) => {
    const [{ indices, values }] = unite(first, second)
    expect([...indices]).toEqual([...new Set([...flat(first), ...flat(second)])].sort((a, b) => a - b))
    expect(values).toBeUndefined()
  })
  fc.assert(property, { seed: 15 })
})
