import {
  chmodSync,
  cpSync,
  existsSync,
  mkdirSync,
  readdirSync,
  readFileSync,
  realpathSync,
  statSync,
  writeFileSync,
} from 'node:fs'
import { join } from 'node:path'
import { expect, onTestFinished, test, vi } from 'vitest'
import { call, modelPath } from '../../src/cli/client.js'
import { startDaemon as startHere } from '../../src/daemon/daemon.js'
import { parseSettings } from '../../src/daemon/setup/settings.js'
import { joinDaemon, loadModel, saveModel, scratch, smallModel, startDaemon } from '../support/daemon.js'

const WAIT = { wait: true, timeout: 30_000 }
const soon = (read) => expect.poll(read, { timeout: 30_000 })
const ask = (dir, route, json?) => call({ dir, signal: new AbortController().signal }, route, { json })

async function daemonWith(typed, dir = scratch()) {
  const settings = parseSettings({ listen: '127.0.0.1:0', threads: '1', ...typed }, String)
  const daemon = await startHere({ dir, settings, typed: {}, log() {}, signal: new AbortController().signal })
  onTestFinished(() => daemon.stop())
  return { ...daemon, dir, model: daemon.node.model('m') }
}

test('a reload that fails on the canary fails the publish by name, and the stable nodes never leave service', async () => {
  const trainer = await startDaemon()
  const reload = `test "$WEIGHTSYNC_VERSION_STEP" != 2 || { echo 'CUDA out of memory' >&2; exit 3; }`
  const server = (name, ...flags) =>
    joinDaemon(trainer, { flags: ['--name', name, '--mirror', scratch(), '--reload', reload, ...flags] })
  const [canary, ...stable] = await Promise.all([
    server('gpu-canary'),
    server('gpu-1', '--channel', 'stable'),
    server('gpu-2', '--channel', 'stable'),
  ])
  const publish = async (step) =>
    trainer.run('publish', 'm', await saveModel(join(scratch(), 'm'), smallModel(step)), '--step', `${step}`, '--wait')
  expect((await publish(1)).code).toBe(0)
  await trainer.json('promote', 'm', 'stable', '--wait-for', 'gpu-1,gpu-2')

  const seen = new Set()
  const look = async () => {
    for (const { dir } of stable) {
      const { ready, models } = await ask(dir, 'GET status')
      seen.add(`${ready} ${models.m.seq}`)
    }
  }
  const watching = setInterval(look, 100)
  const { code, stderr } = await publish(2).finally(() => clearInterval(watching))
  await look()
  expect([code, [...seen]]).toEqual([1, ['true 1']])
  expect(stderr).toMatch(/gpu-canary.*--reload did not load version 2.*exited with 3.*CUDA out of memory.*not_serving/)
  expect(await ask(canary.dir, 'GET status')).toMatchObject({ ready: false })
  const reloads = ({ state }, seq) => state.lines.filter((line) => line.event === 'reload' && line.seq === seq).length
  expect([reloads(canary, 2) > 2, ...stable.map((each) => reloads(each, 2))]).toEqual([true, 0, 0])

  expect((await publish(3)).code).toBe(0)
  expect((await trainer.json('promote', 'm', 'stable', '--wait')).acks).toHaveLength(2)
  expect(stable.map((each) => reloads(each, 3))).toEqual([1, 1])
}, 120_000)

test('a channel that goes back during a reload is not acked until the command has run for it again', async () => {
  const [gate, done] = [join(scratch(), 'gate'), join(scratch(), 'done')]
  const wait = `while [ $WEIGHTSYNC_VERSION_SEQ = 2 ] && [ ! -e "${gate}" ]; do touch "${gate}.began"; sleep 0.05; done`
  const { model, node } = await daemonWith({
    channel: 'c',
    reload: `${wait}; echo $WEIGHTSYNC_VERSION_SEQ >> "${done}"`,
  })
  for (const step of [1, 2]) await model.publish(smallModel(step))
  await model.promote('c', { at: 1, ...WAIT })
  await model.promote('c', { at: 2 })
  await soon(() => existsSync(`${gate}.began`)).toBe(true)
  const back = model.promote('c', { at: 1, ...WAIT })
  await soon(() => model.version.seq).toBe(1)
  expect(node.status().ready).toBe(false)
  writeFileSync(gate, '')
  await back
  expect(readFileSync(done, 'utf8')).toBe('1\n2\n1\n')
})

test('a failing --on-version shows and stops no ack, and a failing mirror shows and does', async () => {
  const mirror = scratch()
  const { model, node } = await daemonWith({ mirror, 'on-version': 'echo no engine; exit 1' })
  await model.publish(smallModel(1), WAIT)
  await soon(() => node.status().problems[0]?.message).toMatch(/--on-version for "m" .* exited with 1.*no engine/)
  expect(node.status().ready).toBe(true)
  mkdirSync(join(mirror, 'n', 'mine'), { recursive: true })
  await node.model('n').publish(smallModel(1))
  await soon(() => node.status().models.n.problem?.message).toMatch(/The mirror of "n" is behind.*in the way/)
})

test('the mirror keeps replaced folders for their grace, and then as many as it is told to', async () => {
  const mirror = scratch()
  const { model } = await daemonWith({ mirror, 'mirror-keep': '2' })
  const seqs = () =>
    readdirSync(join(mirror, '.versions', 'm'))
      .map((name) => Number.parseInt(name, 10))
      .sort()
  await model.publish(smallModel(1), WAIT)
  const folder = realpathSync(join(mirror, 'm'))
  for (const step of [2, 3, 4, 5]) await model.publish(smallModel(step), WAIT)
  expect([seqs(), await loadModel(folder)]).toEqual([[1, 2, 3, 4, 5], smallModel(1)])
  const now = performance.now.bind(performance)
  const clock = vi.spyOn(performance, 'now').mockImplementation(() => now() + 600_000)
  onTestFinished(() => clock.mockRestore())
  await model.publish(smallModel(6), WAIT)
  expect(seqs()).toEqual([4, 5, 6])
})

test("a deleted model leaves the mirror, after a crash too, but a new node spares an old node's mirror", async () => {
  const [mirror, before] = [scratch(), scratch()]
  const { model, stop, dir } = await daemonWith({ mirror })
  const left = (root) => [...readdirSync(root), ...readdirSync(join(root, '.versions'))]
  await model.publish(smallModel(1), WAIT)
  cpSync(mirror, before, { recursive: true, verbatimSymlinks: true })
  const list = readFileSync(join(dir, 'mirrored.json'))
  await model.delete()
  await soon(() => left(mirror)).toEqual(['.versions'])
  await model.publish(smallModel(2), WAIT)
  expect(await loadModel(join(mirror, 'm'))).toEqual(smallModel(2))
  await model.delete()
  await stop()

  await (await daemonWith({ mirror: before })).stop()
  expect(await loadModel(join(before, 'm'))).toEqual(smallModel(1))
  writeFileSync(join(dir, 'mirrored.json'), list)
  await daemonWith({ mirror: before }, dir)
  await soon(() => left(before)).toEqual(['.versions'])
})

test("the readers' socket reads, and refuses every route that changes something", async () => {
  const readers = join(scratch(), 'r')
  const { model, dir } = await daemonWith({ readers })
  const { id } = await model.publish(smallModel(1))
  const modes = ['', 'control.json', 'control.sock'].map((name) => statSync(join(readers, name)).mode & 0o777)
  expect([modes[0] & 0o027, ...modes.slice(1), statSync(join(dir, 'control.sock')).mode & 0o777]).toEqual([
    0, 0o644, 0o666, 0o600,
  ])
  expect(await ask(readers, 'GET status')).toMatchObject({ models: { m: { id } } })
  expect(await ask(readers, `GET ${modelPath('m')}`)).toMatchObject({ id })
  const changing = [
    ...['tickets', 'allow', 'revoke', 'gc', 'push'].map((path) => `POST ${path}`),
    ...['versions', 'rollback', 'contributions'].map((path) => `POST models/m/${path}`),
    ...['pins/p', 'channels/c', 'hold'].flatMap((path) => [`PUT models/m/${path}`, `DELETE models/m/${path}`]),
    'PATCH models/m/policy',
    'DELETE models/m',
  ]
  for (const route of changing) await expect(ask(readers, route)).rejects.toMatchObject({ code: 'forbidden' })

  await expect(daemonWith({ readers: dir })).rejects.toThrow(/has other files/)
  const open = scratch()
  chmodSync(open, 0o777)
  await expect(daemonWith({ readers: open })).rejects.toThrow(/written by other users/)
})
