import { execFile } from 'node:child_process'
import { promisify } from 'node:util'
import { expect, test } from 'vitest'

const run = (script, ...args) => promisify(execFile)(process.execPath, [`dist/scripts/simulate/${script}.js`, ...args])
const summary = async (...args) => JSON.parse((await run('main', '--json', ...args)).stdout.trim().split('\n').at(-1))

test('seeds give the same trace on any number of threads, and another seed gives another', async () => {
  const first = await summary('--seeds', '1-4', '--jobs', '1')
  expect(first).toMatchObject({ ok: true, seeds: 4, trace: expect.stringMatching(/^[0-9a-f]{16}$/) })
  expect(await summary('--seeds', '1-4', '--jobs', '2')).toEqual(first)
  expect((await summary('--seed', '2')).trace).not.toBe((await summary('--seed', '3')).trace)
})

test('a known fault that is planted is caught', async () => {
  expect((await run('put-back', '--jobs', '1', 'ack-before-sync')).stdout).toMatch(/caught by seed \d+, "durable"/)
})
