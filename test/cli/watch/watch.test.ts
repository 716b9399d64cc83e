import { appendFileSync, copyFileSync, mkdirSync, readdirSync, readFileSync, utimesSync, writeFileSync } from 'node:fs'
import { dirname, join, relative } from 'node:path'
import { expect, test } from 'vitest'
import { scan } from '../../../src/cli/watch/scan.js'
import { saveModel, scratch, smallModel, spawnCli, startDaemon } from '../../support/daemon.js'

const watch = (daemon, root) =>
  spawnCli(['publish', 'm', root, '--watch', '--settle', '100ms', '--dir', daemon.dir, '--json'])

test.each([
  ['a model folder', 'config.json model.safetensors 2_Dense/model.safetensors', ['']],
  [
    'Trainer',
    'checkpoint-9/model.safetensors checkpoint-10/model.safetensors tmp-checkpoint-11/model.safetensors runs/x',
    ['checkpoint-9', 'checkpoint-10'],
  ],
  ['Trainer at its end', 'checkpoint-9/model.safetensors model.safetensors training_args.bin', ['checkpoint-9', '']],
  [
    'numbered files',
    'step_2.pt step_10.pt best.pt optimizer_10.pt step_11.tmp.pt log.txt',
    ['step_2.pt', 'step_10.pt'],
  ],
  ['one numbered file', 'config.json step_2.pt', ['step_2.pt']],
  ['files that are rewritten', 'best.pt last.pt', ['best.pt', 'last.pt']],
  ['shards whose index is not there yet', 'checkpoint-1/model-00001-of-00002.safetensors', []],
])('the checkpoints of %s', async (_, names, expected) => {
  const root = scratch()
  for (const [at, name] of names.split(' ').entries()) {
    mkdirSync(dirname(join(root, name)), { recursive: true })
    writeFileSync(join(root, name), '')
    utimesSync(join(root, name), at + 1, at + 1)
  }
  expect((await scan(root)).map(({ path }) => relative(root, path))).toEqual(expected)
})

test('a run folder: the newest first, then each new one, past a bad one and a restart', async () => {
  const daemon = await startDaemon()
  const root = scratch()
  for (const step of [1, 2]) await saveModel(join(root, `checkpoint-${step}00`), smallModel(step))
  const watcher = watch(daemon, root)
  expect(await watcher.line({ seq: 1 })).toMatchObject({ step: 200 })

  const bytes = readFileSync(await saveModel(join(scratch(), 'm.safetensors'), smallModel(3)))
  writeFileSync(join(root, 'step-300.safetensors'), bytes.subarray(0, 1000))
  await watcher.said(/cut short/)
  appendFileSync(join(root, 'step-300.safetensors'), bytes.subarray(1000))
  expect(await watcher.line({ seq: 2 })).toMatchObject({ step: 300 })

  await saveModel(join(root, 'step-400.safetensors'), smallModel(Number.NaN))
  await watcher.said(/non_finite/)
  await daemon.stop()
  await saveModel(join(root, 'step-500.safetensors'), smallModel(5))
  await watcher.said(/no_daemon/)
  await startDaemon({ dir: daemon.dir, flags: [] })
  expect(await watcher.line({ seq: 3 })).toMatchObject({ step: 500 })
  expect(await watcher.stop('SIGINT')).toMatchObject({ code: 0 })
})

test('shards that are rewritten in place are never published half new', async () => {
  const daemon = await startDaemon()
  const [root, next] = await Promise.all(
    [1, 2].map((step) => saveModel(scratch(), smallModel(step), { maxShardBytes: 10 })),
  )
  const watcher = watch(daemon, root)
  await watcher.line({ seq: 1 })
  const [first, ...rest] = readdirSync(next).sort()
  copyFileSync(join(next, first), join(root, first))
  await watcher.said(/Only some shards/)
  for (const name of rest) copyFileSync(join(next, name), join(root, name))
  expect(await watcher.line({ seq: 2 })).toMatchObject({ changedElements: 2 })
})
