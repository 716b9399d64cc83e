import fc from 'fast-check'
import { expect, test } from 'vitest'
import { formatDuration, parseDuration, parseRate, parseSize, parseTimeout } from '../../src/daemon/setup/units.js'

test.each([
  ['0', 0],
  ['1024', 1024],
  ['2GB', 2e9],
  ['2GiB', 2 ** 31],
  ['2Gi', 2 ** 31],
  ['2g', 2 ** 31],
  [' 1.5 MiB ', 1.5 * 2 ** 20],
])('the size %j', (text, bytes) => expect(parseSize(text)).toBe(bytes))

test.each([
  ['50MiB/s', 50 * 2 ** 20],
  ['50MB/s', 50e6],
  ['50M', 50 * 2 ** 20],
  ['400Mbit', 50e6],
  ['400mbit/s', 50e6],
  ['1Gbps', 125e6],
])('the rate %j', (text, bytes) => expect(parseRate(text)).toBe(bytes))

test.each([
  ['30', 30_000],
  ['250ms', 250],
  ['1.5s', 1500],
  ['1h30m', 5_400_000],
  ['7 days', 604_800_000],
])('the duration %j', (text, milliseconds) => expect(parseDuration(text)).toBe(milliseconds))

test.each(['', '-1', '1,5G', '1e3', 'lots', '5 parsecs', '1h30', '9'.repeat(30)])('%j is refused', (text) => {
  for (const parse of [parseSize, parseRate, parseDuration]) expect(() => parse(text)).toThrow(/is not a/)
})

test('a timeout that a timer would take for 1 ms is refused', () => {
  expect(() => parseTimeout('30d')).toThrow(/at most 24d/)
})

test('a formatted duration parses to within its rounding', () => {
  const close = (ms) => Math.abs(parseDuration(formatDuration(ms)) - ms) <= ms * 0.05
  fc.assert(fc.property(fc.nat(2 ** 31), close), { seed: 1 })
  expect([59_990, 600_000, 5_400_000, 90_000_000].map(formatDuration)).toEqual(['1m', '10m', '1h30m', '1d1h'])
})
