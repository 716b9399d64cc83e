import { spawn } from 'node:child_process'
import { once } from 'node:events'
import { join } from 'node:path'
import { expect, test } from 'vitest'
import {
  joinDaemon,
  LOOPBACK,
  loadModel,
  MAIN,
  saveModel,
  scratch,
  smallModel,
  startDaemon,
} from '../support/daemon.js'

test('promote, log, hold, resume and delete, as an operator types them', async () => {
  const mirror = scratch()
  const owner = await startDaemon({ flags: [...LOOPBACK, '--name', 'trainer'] })
  const stable = await joinDaemon(owner, { flags: ['--name', 'gpu-1', '--channel', 'stable', '--mirror', mirror] })
  for (const step of [1, 2]) await owner.json('publish', 'm', await saveModel(join(scratch(), 'm'), smallModel(step)))
  for (const at of [2, 1]) {
    const { stdout } = await owner.run('promote', 'm', 'stable', '--at', `${at}`, '--wait-for', 'gpu-1')
    expect(stdout).toMatch(new RegExp(`"stable" of "m" names version ${at} .*1 follower applied it`, 's'))
    expect(await loadModel(join(mirror, 'm'))).toEqual(smallModel(at))
  }
  expect((await stable.run('log', 'm')).stdout).toMatch(
    /promoted to stable by trainer .*channel stable\n +promoted to/s,
  )
  expect(await owner.json('promote', 'm', 'next', '--at', 'stable')).toMatchObject({ seq: 1 })

  expect(await stable.json('hold', 'm')).toMatchObject({ seq: 1 })
  const waited = await owner.run('promote', 'm', 'stable', '--wait-for', 'gpu-1', '--timeout', '3s')
  expect(waited).toMatchObject({ code: 1, stderr: expect.stringMatching(/gpu-1 \(12D3\w+\): It is held at version 1/) })
  await stable.json('resume', 'm')
  await owner.json('promote', 'm', 'stable', '--wait-for', 'gpu-1')

  await owner.json('pin', 'm', '1', 'keep')
  expect(await owner.run('delete', 'm')).toMatchObject({
    code: 1,
    stderr: expect.stringMatching(/Nothing was deleted/),
  })
  const asking = spawn(process.execPath, [MAIN, 'delete', 'm', '--dir', owner.dir], {
    stdio: ['pipe', 'ignore', 'ignore'],
  })
  asking.stdin.write('m\n')
  expect(await once(asking, 'exit')).toEqual([0, null])
  const kept = join(scratch(), 'kept.safetensors')
  await owner.json('export', 'm', kept, '--at', 'keep')
  expect(await loadModel(kept)).toEqual(smallModel(1))
  await owner.json('unpin', 'm', 'keep')
  expect((await owner.json('status')).models).toEqual({})
})
