import { join } from 'node:path'
import { expect, test } from 'vitest'
import { download, modelPath } from '../../src/cli/client.js'
import { joinDaemon, saveModel, scratch, smallModel, spawnCli, startDaemon } from '../support/daemon.js'

const atSecond = (command) => ['--reload', `test $WEIGHTSYNC_VERSION_SEQ = 1 || ${command}`]

test.each([
  ['publish', 'a reload that fails', atSecond('exit 3')],
  ['publish', 'a reload that hangs', ['--mirror', undefined, ...atSecond('sleep 600')]],
  ['promote', 'a reload that fails', ['--channel', 'stable', ...atSecond('exit 3')]],
  ['promote', 'a reload that hangs', ['--channel', 'stable', ...atSecond('sleep 600')]],
  ['publish', 'a client that lacks the version', []],
])('%s gets no ack from a follower that is stopped with %s', async (command, _, flags) => {
  const writer = await startDaemon()
  const follower = await joinDaemon(writer, { flags: ['--name', 'gpu', ...flags.map((flag) => flag ?? scratch())] })
  const publish = async (step) => ['publish', 'm', await saveModel(join(scratch(), 'm'), smallModel(step))]
  await writer.json(...(await publish(1)))
  if (command === 'promote') await writer.json('promote', 'm', 'stable')
  await follower.line({ event: flags.length > 0 ? 'reload' : 'version', seq: 1 })
  if (flags.length === 0) {
    const target = { dir: follower.dir, signal: new AbortController().signal }
    await new Promise((attached) =>
      download(target, modelPath('m', 'events'), {}, (stream) => stream.forEach(attached)).catch(() => {}),
    )
  }
  if (command === 'promote') await writer.json(...(await publish(2)))
  const args = command === 'promote' ? ['promote', 'm', 'stable'] : await publish(2)
  const waiting = spawnCli([...args, '--wait-for', 'gpu', '--timeout', '60s', '--dir', writer.dir])
  await follower.line({ event: 'version', seq: 2 })
  expect((await follower.stop()).code).toBe(0)

  const seen = async () => (await writer.json('status')).peers.find(({ name }) => name === 'gpu')
  await expect.poll(seen, { timeout: 30_000 }).toMatchObject({ online: false })
  expect((await seen()).models.m?.seq ?? 0).toBeLessThan(2)
  expect(await waiting.stop()).toMatchObject({ code: 1, stdout: '' })
})
