import { existsSync, readdirSync, readFileSync } from 'node:fs'
import { describe, expect, test } from 'vitest'
import { loadWeights } from '../../src/checkpoints/weights-file.js'
import { fixture, put, refusalOf, scratch, sha256 } from './samples.js'

const expectations = (folder) =>
  Object.entries<object>(JSON.parse(readFileSync(fixture(`${folder}/expected.json`), 'utf8')))
const extra = (name) => fixture(`checkpoints-extra/${name}`)

test.each(expectations('checkpoints'))('%s gives the expected result', async (name, expected) => {
  const path = fixture(`checkpoints/${name}`)
  if (expected.refused) {
    const { message } = await refusalOf(path)
    expect(message).toContain(expected.refused)
    expect(message).toContain(name)
    return
  }
  const { tensors, step, epoch } = await loadWeights(path)
  const actual = [...tensors].map(([key, { dtype, shape, data }]) => [key, { dtype, shape, sha256: sha256(data) }])
  expect(Object.fromEntries(actual)).toEqual(expected.tensors)
  expect({ step, epoch }).toEqual({ step: expected.step, epoch: expected.epoch })
  const tied = [...tensors].filter(([, { tiedTo }]) => tiedTo).map(([key, { tiedTo }]) => [tiedTo, key])
  expect(tied).toEqual(expected.tied ?? [])
  expect(existsSync('pickle-was-executed')).toBe(false)
})

test.each(expectations('checkpoints-extra'))('%s matches PyTorch, in its order', async (file, expected) => {
  const { tensors } = await loadWeights(extra(file))
  expect([...tensors].map(([name, { shape, data }]) => ({ name, shape, sha256: sha256(data) }))).toEqual(expected)
})

test('the format goes by content, not by name', async () => {
  const path = put(scratch(), 'model.safetensors', readFileSync(fixture('checkpoints/legacy.pth')))
  expect((await loadWeights(path)).format).toBe('pytorch-legacy')
})

describe('training checkpoints', () => {
  test.each(['protocol-2.pt', 'protocol-5.pt', 'legacy-2.pt'])('%s has NumPy and tensor counters', async (name) => {
    expect(await loadWeights(extra(name))).toMatchObject({ step: 2 ** 40, epoch: 7, metadata: { epoch: '7' } })
  })

  test('other weights are named, and a key chooses them', async () => {
    const path = fixture('checkpoints/model-and-ema.pt')
    const [model, ema] = [await loadWeights(path), await loadWeights(path, { key: 'ema' })]
    expect(model.notes).toEqual(['"ema" is there too; choose it with --key ema.'])
    expect(ema.tensors).not.toEqual(model.tensors)
    expect((await refusalOf(path, { key: 'emma' })).message).toMatch(/"emma"; choose among .*"ema"/)
  })

  test('prefixes stay when asked for, or when names would collide', async () => {
    const kept = await loadWeights(fixture('checkpoints/ddp.pt'), { keepPrefixes: true })
    expect(kept.tensors.has('module.0.weight')).toBe(true)
    expect([...(await loadWeights(extra('colliding.pt'))).tensors.keys()]).toEqual(['module.w', 'w'])
  })

  test.each([
    ['two-models.pt', /"generator", "critic".*--key/],
    ['no-tensors.pt', /holds no tensors/],
    ['sparse.pt', /"b.weight" is sparse/],
    ['meta.pt', /meta device/],
    ['complex128.pt', /complex128/],
    ['conjugate.pt', /resolve_conj/],
    ['expanded.pt', /expand to over/],
  ])('%s is refused', async (name, cause) => {
    expect((await refusalOf(extra(name))).message).toMatch(cause)
  })
})

describe('folders that DeepSpeed wrote', () => {
  test.each([0, 1, 2])('ZeRO %i gives the live weights, by run, tag or file', async (stage) => {
    const { tensors } = await loadWeights(extra(`deepspeed-zero${stage}.safetensors`))
    for (const inner of ['', '/global_step3', '/global_step3/mp_rank_00_model_states.pt']) {
      const loaded = await loadWeights(extra(`deepspeed-zero${stage}${inner}`))
      expect(loaded).toMatchObject({ format: 'deepspeed', step: 3, epoch: 1 })
      expect(loaded.tensors).toEqual(tensors)
    }
  })

  test.each([
    ['zero3', 'global_step3', /ZeRO-3.*zero_to_fp32/],
    ['pipeline', 'global_step0', /pipeline-parallel.*consolidate/],
    ['tensor-parallel', 'global_step0', /tensor-parallel.*consolidate/],
  ])('%s is refused, even as a renamed file', async (run, tag, cause) => {
    const folder = extra(`deepspeed-${run}/${tag}`)
    const file = `${folder}/${readdirSync(folder).find((name) => name.endsWith('rank_00_model_states.pt'))}`
    for (const path of [extra(`deepspeed-${run}`), folder, file, put(scratch(), 'a.pt', readFileSync(file))]) {
      expect(await refusalOf(path)).toMatchObject({
        code: 'unsupported_checkpoint',
        message: expect.stringMatching(cause),
      })
    }
  })
})
