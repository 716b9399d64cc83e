import { expect, test } from 'vitest'
import { candidates, chooseHead } from '../../src/node/follow/choose-head.js'

const [low, own, rival, worse, high] = [
  [4, 'a'],
  [5, 'm'],
  [5, 'c'],
  [5, 'x'],
  [6, 'z'],
].map(([seq, id]) => ({ seq, id }))
const reported = [low, worse, own, high, rival, high]

test('a greater seq wins, and then a smaller id', () => {
  expect(candidates(reported, { head: own, isStranded: false })).toEqual([high, rival])
  expect(candidates(reported, { head: undefined, isStranded: false })).toEqual([high, rival, own, worse, low])
})

test('a head that cannot be loaded is worth fetching again, but nothing older', () => {
  expect(candidates(reported, { head: own, isStranded: true })).toEqual([high, rival, own])
})

test('a head that is cut off gives way to any other, and at worst to its last good ancestor', () => {
  const fallback = { seq: 2, id: 'f' }
  expect(candidates([own, low], { head: own, isStranded: true, cutOff: { fallback } })).toEqual([low, fallback])
})

test('a head that is waiting out a failure blocks no other', () => {
  const retryAt = ({ id }) => ({ z: 900, c: 300 })[id]
  expect(chooseHead([high, rival], retryAt, 100)).toEqual({ waitMs: 200 })
  expect(chooseHead([high, rival], retryAt, 300)).toEqual({ head: rival })
  expect(chooseHead([high, rival], retryAt, 900)).toEqual({ head: high })
  expect(chooseHead([], retryAt, 0)).toBeUndefined()
})
