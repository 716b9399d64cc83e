import { readdirSync } from 'node:fs'
import { expect, test } from 'vitest'
import { planFaults } from '../../../scripts/testnet/chaos/schedule.js'
import { Random } from '../../../scripts/testnet/random.js'
import { runScript } from '../run-script.js'

test('a short run keeps every promise', { timeout: 600_000 }, async () => {
  const run = runScript('chaos/main.js', ['--seed', '1', '--duration', '6.5s', '--json'])
  const { code, all } = await run.ended
  const [{ violations, counts }] = all('seed')
  expect(violations).toEqual([])
  expect(counts.faults).toBeGreaterThanOrEqual(5)
  expect(counts.versions).toBeGreaterThan(1)
  expect(counts.reads).toBeGreaterThan(5)
  // The first version went to four followers, and no link bypasses the proxies.
  expect(counts.proxiedBytes).toBeGreaterThan(4 * 2 ** 20)
  expect([code, readdirSync(run.tmp)]).toEqual([0, []])
})

test('a seed fixes the schedule, which has every kind of fault and ends on time', () => {
  for (let seed = 0; seed < 100; seed++) {
    const { faults, fragile } = planFaults(new Random(seed), 6500)
    expect(planFaults(new Random(seed), 6500)).toMatchObject({ faults, fragile })
    expect(new Set(faults.map(({ kind }) => kind)).size).toBe(5)
    for (const { at, lasts } of faults) expect(at + lasts).toBeLessThanOrEqual(6500)
  }
})
