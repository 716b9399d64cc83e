import { expect, test } from 'vitest'
import { Source } from '../../src/node/transfer/piece-sources.js'

/** Fetches 5,000 pieces over a link that sends one in `pieceMs`. Gives the share of its rate, and the last slots. */
function fetchOver(roundTripMs, pieceMs) {
  const source = new Source('peer')
  const flying = []
  let [now, linkFreeAt] = [0, 0]
  for (let count = 0; count < 5000; count++) {
    while (flying.length < source.slots) {
      linkFreeAt = Math.max(linkFreeAt, now + roundTripMs / 2) + pieceMs
      flying.push({ askedAt: now, among: flying.length + 1, arrivesAt: linkFreeAt + roundTripMs / 2 })
    }
    const { askedAt, among, arrivesAt } = flying.shift()
    now = arrivesAt
    source.delivered(now - askedAt, among)
  }
  return { share: (5000 * pieceMs) / now, slots: source.slots }
}

test.each([20, 50, 100, 200])('requests keep a fast link with %d ms of round trip full', (roundTripMs) => {
  expect(fetchOver(roundTripMs, 7).share).toBeGreaterThan(0.95)
})

test('a short or slow link gets no more requests than usual', () => {
  expect([fetchOver(0.1, 7).slots, fetchOver(100, 800).slots]).toEqual([6, 6])
})
