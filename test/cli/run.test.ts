import { once } from 'node:events'
import { existsSync, readdirSync, readFileSync, writeFileSync } from 'node:fs'
import { createServer } from 'node:net'
import { join } from 'node:path'
import { expect, onTestFinished, test } from 'vitest'
import { cli, LOOPBACK, saveModel, scratch, smallModel, spawnCli, startDaemon } from '../support/daemon.js'

test('it remembers its port and settings, refuses a second daemon, and stops cleanly', async () => {
  const env = { WEIGHTSYNC_MAX_MEMORY: '1GB', WEIGHTSYNC_MAX_DISK: '9GB', WEIGHTSYNC_SERVICE_HOST: 'x' }
  const first = await startDaemon({ flags: [...LOOPBACK, '--max-disk', '2GB', '--announce', '127.0.0.1:1'], env })
  const { dir, ready } = first
  expect(first.state.lines[0]).toBe(ready)
  expect(ready.addresses).toEqual([`/ip4/127.0.0.1/tcp/1/p2p/${ready.peer}`])
  expect(await first.run('run')).toMatchObject({ code: 1, stdout: '', stderr: expect.stringMatching(/folder_in_use/) })
  await first.json('publish', 'm', await saveModel(join(scratch(), 'm.safetensors'), smallModel()))
  expect(await first.stop('SIGINT')).toMatchObject({ code: 0 })
  expect(readdirSync(dir).filter((name) => /^(control|tmp)/.test(name) && name !== 'tmp')).toEqual(['control.json'])

  const { port } = JSON.parse(readFileSync(join(dir, 'settings.json'), 'utf8'))
  const second = await startDaemon({ dir, flags: ['--forget', 'announce'] })
  expect(second.ready).toMatchObject({ peer: ready.peer, addresses: [`/ip4/127.0.0.1/tcp/${port}/p2p/${ready.peer}`] })
  await second.stop('SIGKILL')

  const third = await startDaemon({ dir, flags: [] })
  const status = await third.json('status')
  expect(status).toMatchObject({ memory: { budget: 1e9 }, disk: { budget: 2e9 }, models: { m: { seq: 1 } } })
  expect(await third.stop('SIGTERM')).toMatchObject({ code: 0 })
})

test('--http with a bare port serves on loopback', async () => {
  const { ready } = await startDaemon({ flags: [...LOOPBACK, '--http', '0'] })
  expect(new URL(ready.http).hostname).toBe('127.0.0.1')
  expect((await fetch(new URL('healthz', ready.http))).status).toBe(200)
})

test.each(['--listen', '--http'])('a start fails if the port of %s is taken, and remembers nothing', async (flag) => {
  const squatter = createServer().listen(0, '127.0.0.1')
  onTestFinished(() => void squatter.close())
  await once(squatter, 'listening')
  const dir = scratch()
  const result = await cli('run', '--dir', dir, '--no-listen', flag, `127.0.0.1:${squatter.address().port}`)
  expect(result).toMatchObject({ code: 1, stderr: expect.stringContaining('cannot_listen') })
  expect(existsSync(join(dir, 'settings.json'))).toBe(false)
})

test('a ticket joins from a file as Windows saves it, and is never shown or stored', async () => {
  const owner = await startDaemon()
  const invited = await owner.run('invite')
  const ticket = invited.stdout.trim()
  expect(invited.lines).toHaveLength(1)
  expect(invited.stderr).toContain('/ip4/127.0.0.1/tcp/')
  const file = join(scratch(), 'ticket.txt')
  writeFileSync(file, `\ufeff# for the fleet\r\n"${ticket.replace(/.{60}/g, '$&\r\n')}"\r\n`, 'utf16le')

  const flags = ['--no-listen', '--join-file', file, '--log-level', 'debug']
  const follower = await startDaemon({ flags })
  expect(follower.ready).toMatchObject({ mesh: owner.ready.peer, role: 'reader', addresses: [] })
  const outputs = [await follower.stop()]
  const again = await startDaemon({ dir: follower.dir, flags: [], env: { WEIGHTSYNC_JOIN: ticket } })
  outputs.push(await again.stop())

  const run = ['run', '--dir', scratch(), ...LOOPBACK]
  for (const misplaced of [
    spawnCli([...run, ticket]),
    spawnCli([...run, `--jion=${ticket}`]),
    spawnCli([...run, '--join-file', ticket]),
    spawnCli([...run, '--join', ticket.slice(0, -9)]),
    spawnCli(run, { WEIGHTSYNC_MODEL: ticket }),
    spawnCli(run, { WEIGHTSYNC_DIR: ticket }),
    spawnCli(run, { WEIGHTSYNC_TICKET: ticket }),
    spawnCli(['allow', ticket, '--dir', owner.dir, '--json']),
  ]) {
    outputs.push(await misplaced.ended)
    expect(outputs.at(-1).code).toBeGreaterThan(0)
  }
  const texts = outputs.map(({ stdout, stderr }) => stdout + stderr)
  for (const text of [...texts, readFileSync(join(follower.dir, 'settings.json'), 'utf8')]) {
    expect(text).not.toContain(ticket.slice(20, 60))
  }
})

test('a signal stops a join that is under way, and the folder can join later', async () => {
  const owner = await startDaemon()
  const { ticket } = await owner.json('invite')
  await owner.stop()
  const silent = createServer().listen(Number(owner.ready.addresses[0].split('/')[4]), '127.0.0.1')
  const dir = scratch()
  const flags = [...LOOPBACK, '--join', ticket]
  const joining = spawnCli(['run', '--dir', dir, ...flags, '--join-timeout', '1h'])
  const [socket] = await once(silent, 'connection')
  expect(await joining.stop('SIGINT')).toMatchObject({ code: 0, stdout: '' })
  socket.destroy()
  silent.close()

  await startDaemon({ dir: owner.dir, flags: [] })
  expect((await startDaemon({ dir, flags })).ready.mesh).toBe(owner.ready.peer)
})
