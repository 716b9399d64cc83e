import { execFileSync } from 'node:child_process'
import {
  appendFileSync,
  existsSync,
  mkdirSync,
  readdirSync,
  readFileSync,
  rmSync,
  statSync,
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
  ).toHaveLength(2)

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
  const [weight, bias] = [1, 2].map((number) => join(mirror, 'm', `model-0000${number}-of-00002.safetensors`))
  const model = smallModel()
  async function publish(step) {
    model.get('layer.bias').data[0] = step
    const folder = await saveModel(join(scratch(), 'm'), model, { maxShardBytes: 100 })
    await daemon.json('publish', 'm', folder, '--step', `${step}`, '--metadata', `loss=${step}`, '--wait')
    expect(await loadModel(join(mirror, 'm'))).toEqual(model)
    return [weight, bias].map((path) => statSync(path).nlink)
  }
  await publish(1)
  expect(await publish(2)).toEqual([2, 1])
  expect((await cli('inspect', join(mirror, 'm'), '--json')).json).toMatchObject({ step: 2, metadata: { loss: '2' } })
  appendFileSync(weight, 'x')
  expect(await publish(3)).toEqual([1, 1])
  expect((await daemon.run('status')).stdout).toMatch(/ready +on disk/)
  expect(await daemon.json('verify', 'm', '--max-memory', '1KiB')).toMatchObject({ ok: true, counts: { rebuilt: 3 } })
})
