import { existsSync, readFileSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { expect, test } from 'vitest'
import { cli, LOOPBACK, scratch, spawnCli } from '../support/daemon.js'
import { scratchDir, startNode } from '../support/nodes.js'

test('every command has examples, and the manual names every flag', async () => {
  const manual = readFileSync(new URL('../../docs/cli.md', import.meta.url), 'utf8')
  const { stdout } = await cli('--help')
  const commands = [...stdout.matchAll(/^ {2}(?!weightsync|help|testnet)([a-z]+) /gm)].map(([, name]) => name)
  expect(commands.length).toBeGreaterThan(18)
  for (const name of commands) {
    const help = await cli(name, '--help')
    expect([help.code, help.stdout]).toEqual([0, expect.stringMatching(new RegExp(`Examples:[^]*weightsync ${name}`))])
    for (const [, flag] of help.stdout.matchAll(/^ {2}(?:-\w, )?(--[a-z-]+)/gm)) expect(manual).toContain(flag)
  }
})

test.each([
  [['publsh'], /Did you mean publish/],
  [['run', '--mirorr', 'x'], /Did you mean --mirror/],
  [['publish', 'only-a-model'], /missing required argument 'PATH'/],
  [['publish', '', 'x'], /must not be empty/],
  [['publish', 'm', 'x', '--timeout', 'soon'], /must be a duration/],
  [['contribute', 'm', 'x'], /--base/],
  [['forget'], /either a PEER or --offline/],
  [['run', ...LOOPBACK, '--via', 'mesh'], /--via: "mesh" is not HOST:PORT/],
  [['invite', '--role', 'king'], /reader, learner, writer/],
  [['run', ...LOOPBACK, '--max-disk', 'lots'], /--max-disk: "lots" is not a size/],
  [['run', ...LOOPBACK, '--forget', 'miror'], /Did you mean mirror/],
  [['run', ...LOOPBACK, '--join', ' '], /ticket in --join is empty/],
])('%j is wrong usage', async (args, message) => {
  const dir = join(scratch(), 'data')
  expect(await cli(...args, '--dir', dir)).toMatchObject({
    code: 2,
    stdout: '',
    stderr: expect.stringMatching(message),
  })
  expect(existsSync(dir)).toBe(false)
})

test.each([
  [{ WEIGHTSYNC_JION: 'x' }, /Did you mean WEIGHTSYNC_JOIN\?/],
  [{ WEIGHTSNYC_MAX_DISK: '1G' }, /Did you mean WEIGHTSYNC_MAX_DISK\?/],
  [{ WEIGHTSYNC_MDNS: 'maybe' }, /WEIGHTSYNC_MDNS: "maybe" is not true or false/],
  [{ WEIGHTSYNC_JOIN: '' }, /ticket in WEIGHTSYNC_JOIN is empty/],
])('the variables %j found no mesh', async (env, message) => {
  const dir = join(scratch(), 'data')
  const result = await spawnCli(['run', '--dir', dir, ...LOOPBACK], env).ended
  expect(result).toMatchObject({ code: 2, stderr: expect.stringMatching(message) })
  expect(existsSync(dir)).toBe(false)
})

test('no daemon is a failure, in words and in JSON, also after a crash left its files', async () => {
  const dir = scratch()
  writeFileSync(join(dir, 'control.json'), '{"socket":"control.sock"}')
  writeFileSync(join(dir, 'control.sock'), '')
  expect(await cli('--dir', dir, '--json', 'status')).toMatchObject({
    code: 1,
    json: { error: { code: 'no_daemon', retryable: true } },
    stderr: expect.stringContaining('weightsync run'),
  })
})

test('a folder whose node does not listen yet is not said to have none', async () => {
  const dir = scratchDir()
  await startNode({ dir })
  expect(await cli('--dir', dir, '--json', 'status')).toMatchObject({
    json: { error: { code: 'no_daemon', message: expect.stringContaining('If a daemon is starting') } },
  })
})
