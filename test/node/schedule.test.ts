import fc from 'fast-check'
import { expect, test } from 'vitest'
import { STILL_MS, schedule } from '../../src/node/transfer/schedule.js'

const wanted = (hash, rest = {}) => ({ piece: { hash, size: 10 }, asking: [], askedAt: 0, elsewhere: false, ...rest })
const idle = { inFlight: 0, slots: 2, restsUntil: 0, fetching: false, polling: false, polledAt: 0, pollsAt: Infinity }
const source = (peer, held, rest = {}) => ({ peer, ...idle, has: (hash) => held.includes(hash), ...rest })
const quiet = { now: 100, asked: [], writes: 0, freeBytes: Infinity, hasReserve: false, stillMs: 0, random: () => 0 }
const plan = (moment) => schedule({ ...quiet, ...moment })
const asksOf = (moment) => plan(moment).asks.map(({ source, wanted }) => `${source.peer}:${wanted.piece.hash}`)
const waiting = [...'abcde'].map((hash) => wanted(hash))

test('no piece is asked for twice, of a source that lacks it, or past the slots and the memory', () => {
  const sources = fc.array(fc.tuple(fc.subarray([...'abcde']), fc.nat(3), fc.nat(3)), { maxLength: 4 })
  const property = fc.property(sources, fc.nat(60), fc.nat(4), (drawn, freeBytes, spared) => {
    const all = drawn.map(([held, slots, inFlight], index) => source(`${index}`, held, { slots, inFlight }))
    const { asks } = plan({ waiting, sources: all, freeBytes, spared: `${spared}` })
    expect(new Set(asks.map((ask) => ask.wanted)).size).toBe(asks.length)
    expect(10 * asks.length).toBeLessThanOrEqual(freeBytes)
    for (const { source, wanted } of asks) {
      expect(source.has(wanted.piece.hash)).toBe(true)
      expect(source.inFlight + asks.filter((ask) => ask.source === source).length).toBeLessThanOrEqual(source.slots)
    }
  })
  fc.assert(property, { seed: 1 })
})

test('the author is asked only for what nobody else has, until the transfer stands still', () => {
  const sources = [source('other', 'abcd', { inFlight: 2 }), source('author', 'abcde')]
  expect(asksOf({ waiting, sources, spared: 'author' })).toEqual(['author:e'])
  expect(asksOf({ waiting, sources, spared: 'author', stillMs: STILL_MS.insist + 1 })).toEqual(['author:a', 'author:b'])
})

test('a piece that is overdue is asked of a second source', () => {
  const moment = { waiting: [], asked: [wanted('a', { asking: [1] })], sources: [source('idle', 'a')], usualMs: 10 }
  expect(asksOf(moment)).toEqual([])
  expect(asksOf({ ...moment, now: 4000 })).toEqual(['idle:a'])
})

test('a piece that nobody has is lost at once, unless somebody is still fetching', () => {
  const fetching = [source('other', '', { fetching: true })]
  expect(plan({ waiting, sources: [source('other', 'abcd')] }).lost).toEqual([waiting[4]])
  expect(plan({ waiting, sources: fetching }).lost).toEqual([])
  expect(plan({ waiting, sources: fetching, stillMs: STILL_MS.giveUp }).lost).toEqual(waiting)
})
