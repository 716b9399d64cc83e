import { readdirSync } from 'node:fs'
import { join } from 'node:path'
import { expect, test } from 'vitest'
import { cli, FIXTURES, loadModel, saveModel, scratch, smallModel } from '../support/daemon.js'

const fixture = (name) => join(FIXTURES, 'checkpoints', name)

test('inspect lists tensors, ties, step and epoch', async () => {
  expect((await cli('inspect', fixture('tied.pt'))).stdout).toMatch(/head\.weight +F32 +\[4, 6].*tied to embed\.weight/)
  expect((await cli('inspect', fixture('deepspeed'), '--json')).json).toMatchObject({ step: 40, epoch: 5, bytes: 280 })
})

test('names from a file cannot steer the terminal', async () => {
  const path = await saveModel(join(scratch(), 'm.safetensors'), { '\x1b[2Jx\n': smallModel().get('layer.bias') })
  expect((await cli('inspect', path)).stdout).toContain('\\u001b[2Jx\\u000a')
})

test('a bad file gets one sentence and exit code 1', async () => {
  const { code, stderr } = await cli('inspect', fixture('lfs-pointer.safetensors'))
  expect([code, stderr]).toEqual([1, expect.stringMatching(/^error: .*lfs-pointer.*Git LFS.*\n$/)])
})

test('convert chooses a key, casts and shards', async () => {
  const out = join(scratch(), 'out')
  const flags = ['--key', 'ema', '--dtype', 'bf16', '--max-shard-size', '100']
  expect(await cli('convert', fixture('model-and-ema.pt'), out, ...flags)).toMatchObject({ code: 0 })
  expect(readdirSync(out)).toContain('model.safetensors.index.json')
  expect((await loadModel(out)).get('0.weight').dtype).toBe('BF16')
  const same = await cli('diff', fixture('model-and-ema.pt'), out, ...flags.slice(0, 4), '--exit-code')
  expect(same).toMatchObject({ code: 0, stdout: expect.stringMatching(/^Identical/) })
})

test('diff counts bits, lists other differences, and matches SPFC 1 by position', async () => {
  const dir = scratch()
  const a = await saveModel(join(dir, 'a.safetensors'), smallModel(0))
  const b = await saveModel(join(dir, 'b.spfc'), smallModel(-0), { model: 'm' })
  const differing = await cli('diff', a, b, '--json', '--exit-code')
  expect(differing).toMatchObject({
    code: 1,
    json: { identical: false, changedElements: 2, elements: 1026, movement: 0 },
  })

  const { 'layer.bias': bias } = Object.fromEntries(smallModel())
  const c = await saveModel(join(dir, 'c.safetensors'), { 'layer.weight': bias, extra: bias })
  expect(await cli('diff', a, c, '--json')).toMatchObject({
    code: 0,
    json: { onlyInA: ['layer.bias'], onlyInB: ['extra'], mismatched: [{ name: 'layer.weight', b: 'F32 [2]' }] },
  })
})
