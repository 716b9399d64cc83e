import { join } from 'node:path'
import { expect, test } from 'vitest'
import { joinDaemon, LOOPBACK, saveModel, scratch, smallModel, spawnCli, startDaemon } from '../support/daemon.js'

const SOON = { timeout: 30_000 }

test('machines have names, and one that is gone has a time, a cause and last versions, across a restart', async () => {
  const owner = await startDaemon({ flags: [...LOOPBACK, '--name', 'trainer'] })
  const file = await saveModel(join(scratch(), 'model.safetensors'), smallModel())
  expect(await owner.run('publish', 'policy', file, '--wait')).toMatchObject({
    code: 0,
    stdout: expect.stringContaining('There was no follower to wait for.'),
  })
  const [killed, stopped] = await Promise.all(
    ['gpu-1', 'gpu-2'].map((name) => joinDaemon(owner, { flags: ['--name', name] })),
  )
  await saveModel(file, smallModel(1))
  expect(await owner.run('publish', 'policy', file, '--wait')).toMatchObject({ code: 0, stderr: '' })
  expect(await killed.line({ event: 'version', seq: 2 })).toMatchObject({ authorName: 'trainer' })

  const before = Date.now() - 2000
  await Promise.all([killed.stop('SIGKILL'), stopped.stop()])
  const { message } = await owner.line({ event: 'member', name: 'gpu-1', connected: false })
  expect(message).toBe(`Disconnected from reader gpu-1 (${killed.ready.peer}).`)
  const absences = async (daemon) =>
    Object.fromEntries((await daemon.json('status')).peers.map(({ name, absence }) => [name, absence]))
  const known = await absences(owner)
  expect(known).toMatchObject({
    'gpu-1': { cause: 'disconnected', models: { policy: { seq: 2 } } },
    'gpu-2': { cause: 'stopped', models: { policy: { seq: 2 } } },
  })
  expect(Date.parse(known['gpu-1'].since)).toBeGreaterThan(before)

  await owner.stop()
  const again = await startDaemon({ dir: owner.dir, flags: [] })
  const remembered = await absences(again)
  for (const [name, { since, ...rest }] of Object.entries(known)) {
    expect(remembered[name]).toMatchObject(rest)
    expect(Math.abs(Date.parse(remembered[name].since) - Date.parse(since))).toBeLessThanOrEqual(1000)
  }
  const text = async () => (await again.run('status')).stdout
  await expect.poll(text, SOON).toMatch(/This node is cut off.*gpu-1 \(…\w{8}\) is gone\. It began .* ago\.\n.*killed/s)
  expect(await text()).toMatch(/gpu-2 +\w+ +reader +offline \(stopped, .* ago\) +last had policy@2/)
  expect((await again.run('revoke', killed.ready.peer)).stdout).toBe(`Revoked gpu-1 (${killed.ready.peer}).\n`)
})

test('the log says that a model is held on disk, and that it has been deleted', async () => {
  const daemon = await startDaemon({ flags: [...LOOPBACK, '--max-memory', '1MiB'] })
  const large = new Map([['weight', { dtype: 'F32', shape: [2 ** 19], data: new Float32Array(2 ** 19) }]])
  await daemon.json('publish', 'policy', await saveModel(join(scratch(), 'model.safetensors'), large))
  expect(await daemon.line({ event: 'held' })).toMatchObject({ model: 'policy', held: 'disk' })
  await daemon.json('hold', 'policy')
  expect((await daemon.run('status')).stdout).toContain('"policy" is on hold at version 1, until `weightsync resume`.')
  await daemon.json('delete', 'policy', '--yes')
  expect(await daemon.line({ event: 'deleted' })).toMatchObject({ model: 'policy' })
})

test('a runtime without ChaCha20-Poly1305 fails at the start', async () => {
  const lack = "import c from 'node:crypto'; c.createCipheriv = () => { throw new Error('Unknown cipher') }"
  const env = { NODE_OPTIONS: `--import=data:text/javascript,${encodeURIComponent(lack)}` }
  const { code, stdout, stderr } = await spawnCli(['run', '--dir', join(scratch(), 'data'), ...LOOPBACK], env).ended
  expect({ code, stdout }).toEqual({ code: 1, stdout: '' })
  expect(stderr).toMatch(/lacks the cipher ChaCha20-Poly1305.*Node\.js 20\.19 or later.*\[unsupported_version\]/)
})
