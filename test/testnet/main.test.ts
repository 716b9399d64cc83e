import { execSync } from 'node:child_process'
import { readdirSync } from 'node:fs'
import { join } from 'node:path'
import { expect, test, vi } from 'vitest'
import { FIXTURES, loadModel, saveModel, scratch, smallModel } from '../support/daemon.js'
import { runScript } from './run-script.js'

const SLOW = 600_000

test('trains, loses and regains a node, refuses a damaged frame, and cleans up on Ctrl-C', {
  timeout: SLOW,
}, async () => {
  // A daemon that inherited this would refuse to start.
  const run = runScript('main.js', ['--nodes', '3', '--keep', '--json'], { WEIGHTSYNC_MAX_DISK: 'nonsense' })
  const { commands } = await run.event('keeping')
  expect(execSync(commands[0], { encoding: 'utf8' })).toContain('demo')
  run.child.kill('SIGINT')
  const { code, all } = await run.ended

  const [first, ...deltas] = all('version')
  expect(deltas).toHaveLength(19)
  for (const { bytes, changedElements } of deltas) {
    expect(changedElements).toBeGreaterThan(0)
    expect(bytes).toBeLessThan(first.modelBytes / 10)
  }
  expect(deltas.at(-1).loss).toBeLessThan(first.loss)
  expect(new Set(deltas.map(({ acks }) => acks))).toEqual(new Set([1, 2]))
  expect(all('ack')[0].ack).toMatchObject({ applied: false, status: 'accepted', code: 'checksum_mismatch' })
  const [{ ok, exports, fingerprint }] = all('result')
  expect(exports).toMatchObject(Array(3).fill({ seq: 20, fingerprint }))
  expect([ok, code]).toEqual([true, 0])
  expect(() => process.kill(all('restarted')[0].pid, 0)).toThrow('ESRCH')
  expect(readdirSync(run.tmp)).toEqual([])
})

test('publishes checkpoints in turn, and its daemons do not outlive a SIGKILL', { timeout: SLOW }, async () => {
  const dir = scratch()
  const last = await saveModel(join(dir, 'last.safetensors'), smallModel(Number.NaN))
  const paths = [join(FIXTURES, 'checkpoints/tied.pt'), await saveModel(join(dir, 'a.safetensors'), smallModel()), last]
  const run = runScript('main.js', ['--nodes', '2', '--dir', dir, '--keep', '--json', '--checkpoints', ...paths])
  const { ok, exports } = await run.event('result')
  expect(ok).toBe(true)
  expect(exports.map(({ seq }) => seq)).toEqual([3, 3])
  for (const { path } of exports) expect(await loadModel(path)).toEqual(await loadModel(last))

  const { folder } = await run.event('starting')
  // The folder's lock is the last thing that a daemon gives up.
  const isLocked = (name) => readdirSync(join(folder, name)).some((file) => file.startsWith('lock-'))
  const running = () => ['node-1', 'node-2'].filter(isLocked)
  expect(running()).toHaveLength(2)
  run.child.kill('SIGKILL')
  await vi.waitFor(() => expect(running()).toEqual([]), { timeout: 60_000 })
})

test('a federation finishes with one learner killed and one sending NaN', { timeout: SLOW }, async () => {
  const { code, all } = await runScript('main.js', ['--federated', '--faults', 'kill,nan', '--json']).ended
  expect(all('baselines')[0].strategy).toBe('contributor-mean')
  expect(all('refused')[0].code).toBe('non_finite')
  const contributors = all('round').map((round) => round.contributors)
  expect([contributors.length, Math.max(...contributors), Math.max(...contributors.slice(14))]).toEqual([30, 5, 3])
  const [{ ok, accuracy, alone, exports }] = all('result')
  expect(accuracy).toBeGreaterThan(Math.max(...alone) + 20)
  expect([ok, code, exports.length]).toEqual([true, 0, 4])
})

test.each([
  [['--nodes', '1'], 2, 'from 2 to 32'],
  [['--faults', 'nan'], 2, 'Add --federated'],
  [['--checkpoints', 'no-such.safetensors'], 1, 'no-such.safetensors'],
])('refuses %j before it starts anything', async (args, expected, words) => {
  const run = runScript('main.js', args)
  const { code, stdout, stderr } = await run.ended
  expect(stderr).toContain(words)
  expect([code, stdout, readdirSync(run.tmp)]).toEqual([expected, '', []])
})
