import { expect, test } from 'vitest'
import { z } from 'zod'
import { matchSchema } from '../src/match-schema.js'

const schema = z.object({ lists: z.array(z.array(z.int())).max(2) })

test('a value is read, or its first fault is named', () => {
  expect(matchSchema(schema, { lists: [[1]], other: 1 })).toEqual({ data: { lists: [[1]] } })
  expect(matchSchema(schema, { lists: [[1, 'x', 'y']] }).issue.path).toEqual(['lists', 0, 1])
})

test.each([
  ['an object that poses as a list', { length: { toString: 0, valueOf: 0 } }],
  ['300,000 faults in an inner list', [Array(300_000).fill('x')]],
])('%s gives a fault, and throws nothing', (_, lists) => {
  expect(matchSchema(schema, { lists }).issue.message).toMatch(/wrong type|expected/)
})
