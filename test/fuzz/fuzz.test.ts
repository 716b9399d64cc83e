// The short form. It reads no clock and no coverage, so every run tries the same inputs. Costs are the long form's to judge.
import { expect, onTestFinished, test } from 'vitest'
import { WeightSyncError } from '../../src/errors.js'
import { Fuzzer } from './fuzzer.js'
import { loadTarget, TARGET_NAMES } from './targets.js'
import { attempt, measuredAttempt } from './trial.js'

const MUTANTS = 2000

async function fuzz(target, mutants: number): Promise<Fuzzer> {
  onTestFinished(() => target.close?.())
  const fuzzer = new Fuzzer(target, { seed: 1, attempt })
  await fuzzer.start()
  for (let left = mutants; left > 0; left--) await fuzzer.step()
  return fuzzer
}

test.each(TARGET_NAMES)('mutated %s give a result or a named error', async (name) => {
  const { faults, results, outcomes } = await fuzz(await loadTarget(name), MUTANTS)
  const found = [...faults.values()].map(({ description, input }) => ({ description, input: input.toString('base64') }))
  expect(found).toEqual([])
  // A target whose mutants all stop at the door would pass, and prove nothing.
  expect(results).toBeGreaterThan(MUTANTS / 100)
  expect(outcomes.size).toBeGreaterThan(5)
})

test('a seed repeats a run', async () => {
  const target = await loadTarget('safetensors')
  expect((await fuzz(target, 200)).corpus).toEqual((await fuzz(target, 200)).corpus)
})

test.each([
  [new RangeError('Out of bounds'), 1],
  [new WeightSyncError('internal', 'A bug.'), 1],
  [new WeightSyncError('malformed', 'Bad input.'), 0],
])('a parser that throws %s on long inputs has %i faults', async (error, count) => {
  const run = (input) => (input.length > 20 ? Promise.reject(error) : undefined)
  expect((await fuzz({ seeds: () => [Buffer.from('seed')], run }, 200)).faults.size).toBe(count)
})

test('memory out of proportion to the input is a fault', async () => {
  const kept = []
  const run = () => kept.push(new ArrayBuffer(2 ** 29))
  expect((await measuredAttempt({ run }, Buffer.of(1))).fault).toMatch(/^1 bytes took/)
})
