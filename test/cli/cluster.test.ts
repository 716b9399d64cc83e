import { readdirSync, readFileSync, statSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { expect, test } from 'vitest'
import { cli, LOOPBACK, saveModel, scratch, smallModel, startDaemon } from '../support/daemon.js'

const placeOf = ({ ready }) => `127.0.0.1:${ready.addresses[0].split('/')[4]}`

test('init writes private files, and replaces none', async () => {
  const dir = join(scratch(), 'mesh')
  const { json, stdout } = await cli('init', dir, '--expires', '7d', '--json')
  expect(readdirSync(dir)).toEqual(['learner.ticket', 'owner', 'reader.ticket', 'writer.ticket'])
  const paths = [dir, json.owner, join(json.owner, 'key'), ...Object.values(json.tickets).map(({ path }) => path)]
  expect(paths.map((path) => statSync(path).mode & 0o777)).toEqual([0o700, 0o700, 0o600, 0o600, 0o600, 0o600])
  expect((Date.parse(json.expires) - Date.now()) / 86_400_000).toBeCloseTo(7, 1)
  expect(stdout).not.toContain('wst2')

  const other = scratch()
  writeFileSync(join(other, 'writer.ticket'), 'mine')
  for (const taken of [dir, other])
    expect(await cli('init', taken)).toMatchObject({ code: 1, stderr: expect.stringContaining('exists already') })
  expect([readdirSync(other), readFileSync(join(other, 'writer.ticket'), 'utf8')]).toEqual([['writer.ticket'], 'mine'])
  expect(readdirSync(dir)).toHaveLength(4)
})

test('holders form the mesh without its owner, who comes later and revokes', async () => {
  const { mesh, owner: ownerDir, tickets, expires } = (await cli('init', scratch(), '--json')).json
  expect(expires).toBeNull()
  const reader = await startDaemon({ flags: [...LOOPBACK, '--join-file', tickets.reader.path, '--via', '127.0.0.1:1'] })
  expect(reader.ready).toMatchObject({ mesh, role: 'reader' })
  expect((await reader.run('status')).stdout).toContain('This node has found no other member.')

  const env = {
    WEIGHTSYNC_VIA: `127.0.0.1:1,${placeOf(reader)}`,
    WEIGHTSYNC_JOIN_FILE: tickets.writer.path,
    WEIGHTSYNC_EPHEMERAL: '1',
  }
  const writer = await startDaemon({ env })
  const file = await saveModel(join(scratch(), 'm.safetensors'), smallModel())
  expect(await writer.json('publish', 'm', file, '--wait')).toMatchObject({ acks: [{ peer: reader.ready.peer }] })

  const owner = await startDaemon({ dir: ownerDir, flags: [...LOOPBACK, '--via', placeOf(reader)] })
  await owner.line({ event: 'version', seq: 1 })
  expect((await owner.json('status')).peers).toContainEqual(
    expect.objectContaining({ peer: writer.ready.peer, ephemeral: true }),
  )
  await owner.json('revoke', tickets.writer.id)
  await reader.line({ event: 'member', peer: writer.ready.peer, connected: false })
  const flags = [...LOOPBACK, '--dir', scratch(), '--via', placeOf(reader)]
  expect(await cli('run', ...flags, '--join-file', tickets.writer.path)).toMatchObject({
    code: 1,
    stdout: '',
    stderr: expect.stringMatching(/has been revoked.*\[revoked]/),
  })
  // The same folder, with no ticket, founds nothing.
  expect(await cli('run', ...flags)).toMatchObject({ code: 2, stderr: expect.stringContaining('has no ticket') })

  const { stdout, stderr } = await reader.stop()
  expect(`${stderr}${stdout}`).toContain('This node is alone: it has found no member at 127.0.0.1:1, and keeps trying.')
  expect(await owner.json('forget', '--offline', '0')).toMatchObject({ forgotten: [{ peer: reader.ready.peer }] })
})
