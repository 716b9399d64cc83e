import { expect, test } from 'vitest'
import { Tracker } from '../../../src/cli/watch/tracker.js'

const found = (path, stamps = ['1'], more = {}) => ({
  path,
  weights: path,
  numbered: /\d/.test(path),
  stamps: new Map(stamps.map((stamp, at) => [`${path}/${at}`, stamp])),
  surroundings: '',
  modified: 0,
  ...more,
})

function tracking() {
  const tracker = new Tracker(10)
  tracker.observe([], 0)
  return (now, scan, outcome: 'published' | 'refused' = 'published') => {
    tracker.observe(scan, now)
    const { next } = tracker.decide(now)
    if (next) tracker.settle(next, outcome)
    return next?.path
  }
}

test('a checkpoint is published once, after it has rested', () => {
  const see = tracking()
  const growing = [see(0, [found('a', ['1'])]), see(9, [found('a', ['2'])]), see(18, [found('a', ['2'])])]
  expect(growing).toEqual([undefined, undefined, undefined])
  expect([see(19, [found('a', ['2'])]), see(99, [found('a', ['2'])])]).toEqual(['a', undefined])
})

test('a log beside the weights delays them only for a while', () => {
  const see = tracking()
  const seen = [0, 20, 49, 50].map((now) => see(now, [found('a', ['1'], { surroundings: `${now}` })]))
  expect(seen).toEqual([undefined, undefined, undefined, 'a'])
})

test('an earlier checkpoint that is mended late does not take the model back', () => {
  const see = tracking()
  const scan = [found('1'), found('2')]
  expect([see(0, scan), see(10, scan, 'refused'), see(11, scan)]).toEqual([undefined, '1', '2'])
  const mended = [found('1', ['2']), found('2')]
  expect([see(20, mended), see(40, mended)]).toEqual([undefined, undefined])
})

test('a mix of shards is known as one even after the index was away', () => {
  const see = tracking()
  const shards = (...stamps) => [found('a', stamps)]
  expect([see(0, shards('1', '1')), see(10, shards('1', '1')), see(11, [])]).toEqual([undefined, 'a', undefined])
  expect([see(20, shards('2', '1')), see(90, shards('2', '1'))]).toEqual([undefined, undefined])
  expect([see(91, shards('2', '2')), see(101, shards('2', '2'))]).toEqual([undefined, 'a'])
})
