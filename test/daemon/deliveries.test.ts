import { execFileSync } from 'node:child_process'
import {
  chmodSync,
  existsSync,
  mkdirSync,
  readdirSync,
  readFileSync,
  realpathSync,
  rmSync,
  statSync,
  utimesSync,
  writeFileSync,
} from 'node:fs'
import { writeFile } from 'node:fs/promises'
import { join } from 'node:path'
import { expect, test } from 'vitest'
import {
  cli,
  joinDaemon,
  LOOPBACK,
  loadModel,
  MAIN,
  saveModel,
  scratch,
  smallModel,
  startDaemon,
} from '../support/daemon.js'

const folderOf = (step) =>
  saveModel(join(scratch(), 'm'), smallModel(step), { files: new Map([['config.json', Buffer.from(`${step}`)]]) })

function shardsIn(folder) {
  const { weight_map } = JSON.parse(readFileSync(join(folder, 'model.safetensors.index.json'), 'utf8'))
  return Object.values<string>(weight_map).map((name) => join(folder, name))
}

/** Changes the last byte in place, as root can. */
function spoil(path) {
  const bytes = readFileSync(path)
  bytes[bytes.length - 1] ^= 1
  chmodSync(path, 0o644)
  writeFileSync(path, bytes)
}

async function shardedMirror(mirror = join(scratch(), 'mirror')) {
  const daemon = await startDaemon({ flags: [...LOOPBACK, '--mirror', mirror] })
  const options = { maxShardBytes: 100, files: new Map([['config.json', Buffer.from('{}')]]) }
  const publish = async (step) =>
    daemon.json('publish', 'm', await saveModel(scratch(), smallModel(step), options), '--wait')
  await publish(1)
  return { daemon, publish, mirror, link: join(mirror, 'm') }
}

test('a loader that a switch overtakes misses its shards, and one that resolved the link keeps them', async () => {
  const { publish, link } = await shardedMirror()
  const [shards, resolved] = [shardsIn(link), realpathSync(link)]
  for (const step of [2, 3, 4]) await publish(step)
  expect(shards.map(existsSync)).toEqual([false, false])
  expect([await loadModel(resolved), await loadModel(link)]).toEqual([smallModel(1), smallModel(4)])
  const copy = scratch()
  await cli('convert', link, copy)
  expect(shardsIn(copy)[0]).toBe(join(copy, 'model-00001-of-00002.safetensors'))
})

test('the mirror is private and read-only, also within a folder that is open to all', async () => {
  const open = scratch()
  chmodSync(open, 0o755)
  const [{ mirror, link }] = await Promise.all([shardedMirror(), shardedMirror(open)])
  const modeOf = (path) => statSync(path).mode & 0o777
  expect([mirror, join(open, '.versions')].map((path) => modeOf(path) & 0o727)).toEqual([0o700, 0o700])
  expect(readdirSync(link).map((name) => modeOf(join(link, name)))).toEqual([0o444, 0o444, 0o444, 0o444])
})

test('the live folder is mended at start and while it is served, and a sound one is left alone', async () => {
  const { daemon, link } = await shardedMirror()
  const contents = () => readdirSync(link).map((name) => [name, readFileSync(join(link, name))])
  const [before, [weight, bias]] = [contents(), shardsIn(link)]
  await daemon.stop()
  const { ino } = statSync(bias)
  const { atime, mtime } = statSync(weight)
  spoil(weight)
  utimesSync(weight, atime, mtime)
  rmSync(join(link, 'config.json'))
  writeFileSync(join(link, 'model.safetensors'), 'would be loaded in place of the shards')
  const again = await startDaemon({ dir: daemon.dir, flags: [] })
  await again.line({ event: 'mirror' })
  expect([contents(), statSync(bias).ino]).toEqual([before, ino])

  for (const harm of [() => spoil(bias), () => rmSync(weight), () => rmSync(link)]) {
    again.state.lines.length = 0
    harm()
    await again.line({ event: 'mirror' })
    expect(contents()).toEqual(before)
  }
})

test('the mirror is complete when publish --wait returns, and the hook gets the facts as text', async () => {
  const mirror = scratch()
  const name = '../$(echo x)'
  const hook = `printf '%s|' "$WEIGHTSYNC_VERSION_MODEL" "$WEIGHTSYNC_VERSION_STEP" "$WEIGHTSYNC_MODEL"; cat "$WEIGHTSYNC_VERSION_PATH/config.json"; "${process.execPath}" "${MAIN}" id`
  const owner = await startDaemon()
  const env = { WEIGHTSYNC_MODEL: name }
  const follower = await joinDaemon(owner, { flags: ['--mirror', mirror, '--on-version', hook], env })
  const path = join(mirror, '%2E.%2F%24%28echo%20x%29')
  for (const step of [1, 2, 3]) {
    await owner.json('publish', name, await folderOf(step), '--step', `${step}0`, '--wait-for', '1')
    expect(await loadModel(path)).toEqual(smallModel(step))
    expect(readFileSync(join(path, 'config.json'), 'utf8')).toBe(`${step}`)
  }
  const output = `${name}|30||3${follower.ready.peer}\n`
  expect(await follower.line({ event: 'hook', seq: 3 })).toMatchObject({ ok: true, output })
  expect(
    readdirSync(join(mirror, '.versions'), { recursive: true }).filter((file) => /config/.test(file)),
  ).toHaveLength(3)

  await follower.stop()
  rmSync(join(mirror, '.versions'), { recursive: true })
  await (await startDaemon({ dir: follower.dir, flags: [] })).line({ event: 'hook', seq: 3 })
  expect(await loadModel(path)).toEqual(smallModel(3))
})

test('a slow hook skips versions, a failing one stops nothing, and a stuck one does not hold up the stop', async () => {
  const gate = join(scratch(), 'gate')
  execFileSync('mkfifo', [gate])
  const daemon = await startDaemon({ flags: [...LOOPBACK, '--on-version', `exit $(cat "${gate}")`] })
  for (const step of [1, 2, 3]) await daemon.json('publish', 'm', await folderOf(step))
  await writeFile(gate, '7')
  await daemon.line({ event: 'hook', seq: 1, ok: false, level: 'warn' })
  await writeFile(gate, '0')
  await daemon.line({ event: 'hook', seq: 3, ok: true })
  await daemon.json('publish', 'm', await folderOf(4))
  const { code, lines } = await daemon.stop()
  expect([code, lines.filter(({ event }) => event === 'hook').length]).toEqual([0, 2])
})

test("a user's own folder in the mirror is left alone, and the mirror goes on once it has moved", async () => {
  const mirror = scratch()
  mkdirSync(join(mirror, 'm'))
  writeFileSync(join(mirror, 'm', 'mine.txt'), '')
  const daemon = await startDaemon({ flags: [...LOOPBACK, '--mirror', mirror] })
  await daemon.json('publish', 'm', await folderOf(1))
  await daemon.line({ event: 'problem', code: 'bad_folder' })
  expect([existsSync(join(mirror, 'm', 'mine.txt')), (await daemon.json('status')).ready]).toEqual([true, false])
  rmSync(join(mirror, 'm'), { recursive: true })
  await daemon.line({ event: 'mirror', seq: 1 })
  expect(await loadModel(join(mirror, 'm'))).toEqual(smallModel(1))
})

test('the mirror links the files that a version leaves alone, unless somebody has written to them', async () => {
  const mirror = scratch()
  const daemon = await startDaemon({ flags: [...LOOPBACK, '--mirror', mirror, '--max-memory', '1KiB'] })
  const model = smallModel()
  async function publish(step) {
    model.get('layer.bias').data[0] = step
    const folder = await saveModel(join(scratch(), 'm'), model, { maxShardBytes: 100 })
    await daemon.json('publish', 'm', folder, '--step', `${step}`, '--metadata', `loss=${step}`, '--wait')
    expect(await loadModel(join(mirror, 'm'))).toEqual(model)
    return shardsIn(join(mirror, 'm')).map((path) => statSync(path).nlink)
  }
  await publish(1)
  expect(await publish(2)).toEqual([2, 1])
  expect((await cli('inspect', join(mirror, 'm'), '--json')).json).toMatchObject({ step: 2, metadata: { loss: '2' } })
  spoil(shardsIn(join(mirror, 'm'))[0])
  expect(await publish(3)).toEqual([1, 1])
  expect((await daemon.run('status')).stdout).toMatch(/ready +on disk/)
  expect(await daemon.json('verify', 'm', '--max-memory', '1KiB')).toMatchObject({ ok: true, counts: { rebuilt: 3 } })
})

test('a restart onto a channel takes out of the mirror what was never promoted, and only that', async () => {
  const { daemon, mirror, link } = await shardedMirror()
  await daemon.json('publish', 'promoted', await folderOf(1), '--wait')
  await daemon.json('promote', 'promoted', 'stable')
  await daemon.stop()
  const stamp = () => statSync(join(mirror, 'promoted', 'model.safetensors')).mtimeMs
  const before = stamp()
  const again = await startDaemon({ dir: daemon.dir, flags: ['--channel', 'stable'] })
  // What comes before `ready` goes to stderr.
  const said = () => again.state.stdout + again.state.stderr
  for (const event of ['"unmirrored","model":"m"', '"mirror","model":"promoted"'])
    await expect.poll(said, { timeout: 30_000 }).toContain(event)
  expect([existsSync(link), stamp()]).toEqual([false, before])
  await again.json('promote', 'm', 'stable', '--wait')
  expect(await loadModel(link)).toEqual(smallModel(1))
})
