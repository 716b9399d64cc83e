import {
  appendFileSync,
  copyFileSync,
  cpSync,
  mkdirSync,
  readdirSync,
  readFileSync,
  utimesSync,
  writeFileSync,
} from 'node:fs'
import { dirname, join, relative } from 'node:path'
import { expect, test } from 'vitest'
import { scan } from '../../../src/cli/watch/scan.js'
import { fixture } from '../../checkpoints/samples.js'
import { joinDaemon, saveModel, scratch, smallModel, spawnCli, startDaemon } from '../../support/daemon.js'

const watch = (daemon, root, ...flags) =>
  spawnCli(['publish', 'm', root, '--watch', '--settle', '100ms', '--dir', daemon.dir, '--json', ...flags])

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
  [
    'torchtitan, while it saves',
    'step-9/__0_0.distcp step-9/.metadata step-10/__0_0.distcp step-10/.metadata step-11/__0_0.distcp',
    ['step-9', 'step-10'],
  ],
  [
    'Trainer under FSDP',
    'checkpoint-9/pytorch_model_fsdp_0/__0_0.distcp checkpoint-9/pytorch_model_fsdp_0/.metadata checkpoint-9/optimizer_0/__0_0.distcp',
    ['checkpoint-9'],
  ],
  [
    "one of Accelerate's saves",
    'pytorch_model_fsdp_0/__0_0.distcp pytorch_model_fsdp_0/.metadata optimizer_0/__0_0.distcp optimizer_0/.metadata',
    [''],
  ],
  ['one distributed checkpoint', '__0_0.distcp .metadata meta.pt', ['']],
  ['ranks that each write metadata', 'step-1/__0_0.distcp step-1/__0.metadata step-1/__1_0.distcp', []],
  ['shards whose index is not there yet', 'checkpoint-1/model-00001-of-00002.safetensors', []],
])('the checkpoints of %s', async (_, names, expected) => {
  const root = runFolder(names)
  expect((await scan(root)).map(({ path }) => relative(root, path))).toEqual(expected)
})

function runFolder(names) {
  const root = scratch()
  for (const [at, name] of names.split(' ').entries()) {
    mkdirSync(dirname(join(root, name)), { recursive: true })
    writeFileSync(join(root, name), '')
    utimesSync(join(root, name), 10 * at + 1, 10 * at + 1)
  }
  return root
}

test.each([
  ['val_loss=0.90-step=100.ckpt val_loss=0.40-step=200.ckpt', {}, 'val_loss=0.40-step=200.ckpt', 200n, /^$/],
  ['epoch=1-step=20-acc=0.5.ckpt epoch=2-step=30-acc=nan-v1.ckpt', {}, 'epoch=2-step=30-acc=nan-v1.ckpt', 30n, /^$/],
  ['model_200.pt ema_200.pt', { include: ['model_*'] }, 'model_200.pt', undefined, /ema_200.pt.*rules it out/],
  ['ema_200.pt', { include: ['model_*'] }, undefined, undefined, /rules it out/],
  ['20_net_G.pth 20_net_D.pth', { exclude: ['*_D.pth'] }, '20_net_G.pth', undefined, /net_D/],
  [
    'checkpoint-700/model.safetensors checkpoint-100/model.safetensors',
    { hasBegun: true },
    'checkpoint-700',
    700n,
    /^$/,
  ],
  ['epoch=0-step=10.ckpt last.ckpt', {}, 'last.ckpt', undefined, /No step says whether/],
  [
    'last.ckpt epoch=0-step=10.ckpt',
    { hasBegun: true, stepOf: async ({ numbered }) => (numbered ? 10n : 15n) },
    'last.ckpt',
    undefined,
    /^$/,
  ],
  ['epoch=0-step=10.ckpt last.ckpt', { stepOf: async () => 10n }, 'epoch=0-step=10.ckpt', 10n, /not past/],
  [
    'global_step_2/actor/huggingface/model.safetensors global_step_2/actor/model_world_size_2_rank_0.pt',
    {},
    'global_step_2/actor/huggingface',
    2n,
    /^$/,
  ],
  ['global_step_2/actor/huggingface/config.json', {}, undefined, undefined, /no weights.*hf_model/],
  ['checkpoint-2/unet/diffusion_pytorch_model.safetensors checkpoint-2/optimizer.bin', {}, 'checkpoint-2', 2n, /^$/],
  ['step_2/__0_0.distcp step_2_hf/model.safetensors', {}, 'step_2_hf', 2n, /step_2".*distributed checkpoint/],
  ['model.safetensors model.fp16.safetensors head_2/model.safetensors', {}, '', undefined, /^$/],
  ['step-1.gguf step-2.gguf', {}, 'step-2.gguf', 2n, /^$/],
  ['model_index.json text_encoder_2/model.safetensors', {}, undefined, undefined, /Waiting for/],
  ['value_head.safetensors model-00001-of-00002.safetensors', {}, undefined, undefined, /Waiting for.*no index/],
  ['notes.txt', {}, undefined, undefined, /Waiting for.*no weights/],
])('the newest of %s', async (names, options, path, step, said) => {
  const [root, lines] = [runFolder(names), []]
  const newest = (await scan(root, { ...options, say: (line) => lines.push(line) })).at(-1)
  expect([newest && relative(root, newest.path), newest?.step]).toEqual([path, step])
  expect(lines.join()).toMatch(said)
})

test.each([
  ['consolidated.00.pth consolidated.01.pth', /one rank's share/],
  ['model_world_size_2_rank_0.pt', /one rank's share/],
  ['model_200.pt ema_200.pt', /several series.*--include/],
  ['checkpoint-700/model.safetensors checkpoint-100/model.safetensors', /two runs; move the older/],
  ['20_net_G.pth 20_net_D.pth', /several series/],
  ['generator.pt discriminator.pt', /several series/],
])('%s is refused', async (names, cause) => {
  await expect(scan(runFolder(names))).rejects.toThrow(cause)
})

test("an older run's last.ckpt is refused, and a copy that wrote the steps out of order is not", async () => {
  const stepOf = async ({ numbered }) => (numbered ? 10n : 700n)
  await expect(scan(runFolder('last.ckpt epoch=0-step=10.ckpt'), { stepOf })).rejects.toThrow(/two runs/)
  const root = runFolder('step_1000.pt step_500.pt')
  utimesSync(join(root, 'step_500.pt'), 2, 2)
  expect((await scan(root)).at(-1).step).toBe(1000n)
})

test('a pattern chooses the series, and without one nothing is published', async () => {
  const daemon = await startDaemon()
  const root = scratch()
  await saveModel(join(root, 'model_200.safetensors'), smallModel(1))
  await saveModel(join(root, 'ema_200.safetensors'), smallModel(2))
  expect(await watch(daemon, root).ended).toMatchObject({ code: 1, stderr: expect.stringContaining('several series') })
  const watcher = watch(daemon, root, '--include', 'model_*')
  expect(await watcher.line({ seq: 1 })).toMatchObject({ path: join(root, 'model_200.safetensors'), modelBytes: 4104 })
  await watcher.said(/Passing over.*ema_200/)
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

test('a distributed checkpoint is published once its metadata is written, also over an older save', async () => {
  const daemon = await startDaemon()
  const root = scratch()
  const save = (name, filter) => cpSync(fixture(`distributed/${name}`), root, { recursive: true, filter })
  const isData = (path) => !path.endsWith('.metadata')
  writeFileSync(join(root, '__4_0.distcp'), 'left by a save with more ranks, and never new')
  save('fsdp', isData)
  const watcher = watch(daemon, root)
  await watcher.said(/Waiting for.*\.metadata, which is written last/)
  copyFileSync(fixture('distributed/fsdp/.metadata'), join(root, '.metadata'))
  expect(await watcher.line({ seq: 1 })).toMatchObject({ step: 40 })

  save('fsdp-tp-flat', isData)
  await watcher.said(/Only some shards/)
  copyFileSync(fixture('distributed/fsdp-tp-flat/.metadata'), join(root, '.metadata'))
  expect(await watcher.line({ seq: 2 })).toMatchObject({ step: 50, changedElements: 0 })
})

test('a checkpoint whose wait fails is published once', async () => {
  const daemon = await startDaemon()
  await (await joinDaemon(daemon)).stop()
  const root = scratch()
  await saveModel(join(root, 'step-1.safetensors'), smallModel(1))
  const watcher = watch(daemon, root, '--wait')
  await watcher.said(/Published version 1.*It is offline/)
  await saveModel(join(root, 'step-2.safetensors'), smallModel(2))
  await watcher.said(/Published version 2/)
  expect((await daemon.json('log', 'm')).versions.map(({ step }) => step)).toEqual([2, 1])
  expect((await watcher.stop('SIGINT')).stderr).not.toContain('tried again')
})
