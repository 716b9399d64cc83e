import { expect, test } from 'vitest'
import { checkForm } from '../../src/history/records/record.js'
import { MESSAGES } from '../../src/node/mesh/messages.js'

const position = {
  model: 'm',
  head: null,
  applied: null,
  bytes: 0,
  held: false,
  promotion: 0,
  after: 0,
  snapshot: 0,
  problem: null,
}
const [sound, unsound] = [
  { hash: '0'.repeat(64), size: 1 },
  { hash: '', size: 'x' },
]

test.each([
  [0, /at pieces\.0\.hash/],
  [50_000, /a late item of a long list/],
])('a list with 300,000 faults after %i sound items is refused by name', (count, message) => {
  const pieces = [...Array(count).fill(sound), ...Array(300_000).fill(unsound)]
  expect(() => checkForm(MESSAGES.head.request, { counter: 1, position, pieces }, 'A message')).toThrow(message)
})

test('an object that poses as a list is refused by name', () => {
  const snapshots = { length: { toString: 0, valueOf: 0 } }
  expect(() => checkForm(MESSAGES.snapshots.reply, { snapshots }, 'A message')).toThrow(
    expect.objectContaining({ code: 'bad_record' }),
  )
})
