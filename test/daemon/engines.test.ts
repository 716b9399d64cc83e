import { once } from 'node:events'
import { existsSync, mkdirSync, realpathSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { describe, expect, onTestFinished, test, vi } from 'vitest'
import { startDaemon } from '../../src/daemon/daemon.js'
import { parseSettings } from '../../src/daemon/setup/settings.js'
import { parseEngine } from '../../src/daemon/sinks/engines/address.js'
import { checkEngines } from '../../src/daemon/sinks/engines/engines.js'
import { scratch, smallModel } from '../support/daemon.js'
import { mockEngine } from '../support/mock-engine.js'

const WAIT = { wait: true, timeout: 30_000 }
const filesOf = (files) =>
  new Map(
    Object.entries(files).map(([name, it]) => [name, Buffer.from(typeof it === 'string' ? it : JSON.stringify(it))]),
  )

function checkpoint(files, folder = scratch()) {
  mkdirSync(folder, { recursive: true })
  for (const [name, bytes] of filesOf(files)) writeFileSync(join(folder, name), bytes)
  return folder
}

const BASE = {
  'config.json': { rope_theta: 1, eos_token_id: 2, use_cache: true },
  'generation_config.json': { temperature: 0.6 },
  'tokenizer.json': { model: { vocab: { a: 0, b: 1 }, merges: [] } },
  'chat_template.jinja': '{{ messages }}',
}
const withFiles = (changed = {}) => ({ files: filesOf({ ...BASE, ...changed }) })
const adapterOn = (base) => ({ files: filesOf({ 'adapter_config.json': { base_model_name_or_path: base } }) })

/** A daemon in this process, with its engine. */
async function serving(kind, origin = checkpoint(BASE)) {
  const [dir, mirror] = [scratch(), scratch()]
  const name = kind === 'sglang' ? join(mirror, 'm') : 'policy'
  const engine = await mockEngine(kind, origin, name, async (given, model, id) => {
    expect(given).toBe(dir)
    const lease = await daemon.node.model(model).checkout(id)
    const step = lease.tensors.get('layer.bias').data[1]
    lease.release()
    return step
  })
  const typed = { listen: [], model: ['m', 'other'], engine: `${kind}=${engine.url}`, threads: '1' }
  const settings = parseSettings(kind === 'vllm-plugin' ? typed : { ...typed, mirror }, String)
  const start = () => startDaemon({ dir, settings, typed: {}, log() {}, signal: new AbortController().signal })
  let daemon = await start()
  onTestFinished(() => daemon.stop())
  const status = (name = 'm') => daemon.node.status().models[name]
  return {
    engine,
    mirror,
    status,
    model: (name = 'm') => daemon.node.model(name),
    publish: (step, options = {}, name = 'm') => daemon.node.model(name).publish(smallModel(step), options),
    ready: (name = 'm') => expect.poll(() => status(name).ready, { timeout: 30_000 }).toBe(true),
    async problem(pattern, name = 'm') {
      while (!pattern.test(status(name)?.problem?.message)) await once(daemon.node, 'problem')
      expect(status(name)).toMatchObject({ ready: false, problem: { code: 'not_serving' } })
    },
    async restart() {
      await daemon.stop()
      daemon = await start()
    },
  }
}

describe.each(['vllm', 'vllm-plugin', 'sglang'])('%s', (kind) => {
  test('is acked only with the version, goes back after a failure, and is loaded again after a restart', async () => {
    const { engine, publish, problem, ready, restart } = await serving(kind)
    await publish(1, WAIT)
    expect(engine).toMatchObject({ step: 1, paused: false, cached: false })

    engine.bad.add(2)
    await publish(2)
    await problem(/did not load version 2 .*CUDA out of memory.*serves version 1 .* again/)
    expect(engine).toMatchObject({ step: 1, paused: false })
    await publish(3, WAIT)
    expect(engine).toMatchObject({ step: 3, paused: false })

    engine.isUp = false
    await problem(/does not answer/)
    engine.restart()
    engine.isUp = true
    await ready()
    expect(engine).toMatchObject({ step: 3, paused: false })

    // As a daemon that was killed before it resumed would leave it.
    Object.assign(engine, { paused: true, calls: [] })
    await restart()
    await ready()
    expect([engine.paused, engine.calls.filter((path) => /update|rpc/.test(path))]).toEqual([false, []])
    expect(engine.refusals).toEqual([])
  })

  test('is not acked with what it reads only when it starts, until it has started with that', async () => {
    const { engine, publish, problem, ready, restart } = await serving(kind)
    await publish(1, { ...WAIT, ...withFiles() })
    await publish(2, { ...WAIT, ...withFiles({ 'config.json': { use_cache: false, eos_token_id: 2, rope_theta: 1 } }) })
    const last = { 'config.json': { rope_theta: 2, eos_token_id: 2 } }
    for (const [named, changed] of [
      ['tokenizer', { 'tokenizer.json': { model: { vocab: { a: 1, b: 0 }, merges: [] } } }],
      ['chat template', { 'chat_template.jinja': '{{ messages[-1] }}' }],
      ['generation_config.json .temperature.', { 'generation_config.json': { temperature: 1 } }],
      ['eos_token_id', { 'config.json': { rope_theta: 1, eos_token_id: 3 } }],
      ['config.json .rope_theta.', last],
    ]) {
      await publish(3, withFiles(changed))
      await problem(new RegExp(`started with another ${named},.*Restart the engine`))
    }
    await restart()
    await problem(/Restart the engine/)
    expect(engine).toMatchObject({ step: 2, paused: false })

    engine.restart()
    await restart()
    await problem(/another config.json .rope_theta./)
    expect(engine.step).toBe('initial')
    engine.restart(checkpoint({ ...BASE, ...last }))
    await ready()
    expect(engine.step).toBe(3)
  })
})

test('an engine with nothing to go back to stays paused, says so, and takes a newer version', async () => {
  const { engine, publish, problem } = await serving('vllm')
  engine.bad.add(1)
  await publish(1)
  await problem(/stays paused/)
  expect(engine).toMatchObject({ step: 'mix', paused: true })
  await publish(2, WAIT)
  expect(engine).toMatchObject({ step: 2, paused: false })
})

test('a second whole model is refused, and so is another layout', async () => {
  const { engine, publish, problem, model } = await serving('vllm')
  await publish(1, WAIT)
  await publish(9, {}, 'other')
  await problem(/serves "m" already/, 'other')
  await model().publish(new Map([...smallModel(2)].slice(1)), { newLayout: true })
  await problem(/names or shapes differ/)
  expect(engine).toMatchObject({ step: 1, paused: false })
})

describe('a tied head', () => {
  const STALE = /ties its head.*vllm-plugin=URL.*0\.35 or later/
  const [EMBED, HEAD] = ['model.embed_tokens.weight', 'lm_head.weight']
  const LM = { architectures: ['LlamaForCausalLM'] }
  const TIED = { ...LM, tie_word_embeddings: true }
  const [OLD, matrix] = [{ release: '0.32.0', device: 'cpu' }, smallModel().get('layer.weight')]

  async function servingTied(kind, traits, config, head?) {
    const files = config ? { 'config.json': config } : {}
    const served = await serving(kind, checkpoint(files))
    Object.assign(served.engine, traits)
    const more = [[EMBED, matrix], ...(head ? [[HEAD, { ...matrix, ...head }]] : [])]
    const publish = (step, options?) =>
      served.model().publish(new Map([...smallModel(step), ...more]), { files: filesOf(files), ...options })
    return { ...served, publish }
  }

  test.each([
    ['its config', '0.32.0', TIED, {}],
    ['the config of its text model', '0.34.1', { ...LM, text_config: { tie_word_embeddings: true } }, {}],
    ['the lack of a head', '0.33.0', LM, undefined],
    ['its tensors alone', '0.32.0', undefined, { tiedTo: EMBED }],
  ])('that is known by %s is refused by vLLM %s on a CPU, before the pause', async (_, release, config, head) => {
    const { engine, publish, problem } = await servingTied('vllm', { ...OLD, release }, config, head)
    await publish(1)
    await problem(STALE)
    expect([engine.step, engine.calls.includes('/pause')]).toEqual(['initial', false])
  })

  test.each([
    ['on a GPU', 'vllm', { ...OLD, device: 'gpu' }, TIED, undefined],
    ['in 0.35', 'vllm', { ...OLD, release: '0.35.0' }, TIED, undefined],
    ['through the plugin', 'vllm-plugin', OLD, TIED, undefined],
    ['if the config unties it', 'vllm', OLD, { ...LM, tie_word_embeddings: false }, { tiedTo: EMBED }],
    ['if the head is its own', 'vllm', OLD, LM, {}],
    ['if the model has none', 'vllm', OLD, { ...TIED, architectures: ['Qwen2ForSequenceClassification'] }, undefined],
  ])('is no obstacle %s', async (_, kind, traits, config, head) => {
    const { engine, publish } = await servingTied(kind, traits, config, head)
    await publish(1, WAIT)
    expect(engine.step).toBe(1)
  })

  test('is acked only for the version that the engine started on', async () => {
    const { engine, publish, problem, ready, mirror } = await servingTied('vllm', OLD, TIED)
    await publish(1)
    await problem(STALE)
    engine.restart(join(mirror, 'm'))
    await ready()
    engine.startedAt -= 5000
    await publish(2)
    await problem(STALE)
    expect(engine).toMatchObject({ step: 1, paused: false })
    engine.restart(realpathSync(join(mirror, 'm')))
    await ready()
    expect(engine.step).toBe(2)
  })
})

test('a config with Infinity is compared as any other', async () => {
  const config = (theta) => ({ 'config.json': `{"limit": [0, Infinity], "rope_theta": ${theta}}` })
  const { publish, problem } = await serving('vllm', checkpoint(config(1)))
  await publish(1, { files: filesOf(config(2)) })
  await problem(/another config.json .rope_theta./)
  await publish(2, { ...WAIT, files: filesOf(config(1)) })
})

test('an engine that started on the mirror does not pass for having what the mirror has now', async () => {
  const { engine, publish, problem, ready, mirror } = await serving('vllm')
  await publish(1, { ...WAIT, ...withFiles() })
  engine.restart(join(mirror, 'm'))
  await engine.until(() => engine.step === 1)
  await publish(2, withFiles({ 'chat_template.jinja': 'second' }))
  await problem(/another chat template/)

  // The link moves while it is starting.
  engine.isUp = false
  engine.restart()
  await publish(3, withFiles({ 'chat_template.jinja': 'third' }))
  await problem(/version 3 .*does not answer/)
  engine.isUp = true
  await problem(/has changed since it started/)
  engine.restart()
  await ready()
  expect(engine.step).toBe(3)
})

test('a model of the Hub is found in its cache, and an origin that cannot be read is not trusted', async () => {
  const home = scratch()
  vi.stubEnv('HF_HUB_CACHE', home)
  onTestFinished(() => void vi.unstubAllEnvs())
  const { publish, problem } = await serving('vllm', 'org/base')
  await publish(1, withFiles())
  await problem(/started on "org.base", where the daemon finds no config/)
  checkpoint({ main: 'abc' }, join(home, 'models--org--base', 'refs'))
  checkpoint(BASE, join(home, 'models--org--base', 'snapshots', 'abc'))
  await publish(2, WAIT)
})

test('the plugin stages while the engine serves, which a failure there does not disturb', async () => {
  const { engine, publish, problem } = await serving('vllm-plugin')
  await publish(1, WAIT)
  expect(engine.staged.wasServing).toBe(true)
  Object.assign(engine, { calls: [], stageError: 'There is no daemon.' })
  await publish(2)
  await problem(/could not fetch it. There is no daemon/)
  engine.lacksPlugin = true
  await publish(3)
  await problem(/--weight-transfer-config/)
  expect([engine.step, engine.calls.includes('/pause')]).toEqual([1, false])
})

test('SGLang gets its admin key for updates, and its API key for questions', async () => {
  vi.stubEnv('SGLANG_API_KEY', 'user')
  onTestFinished(() => void vi.unstubAllEnvs())
  const { engine, publish, problem } = await serving('sglang')
  engine.keys = { GET: 'user', POST: 'admin' }
  await publish(1)
  await problem(/its key in SGLANG_ADMIN_API_KEY/)
  vi.stubEnv('SGLANG_ADMIN_API_KEY', 'admin')
  await publish(2, WAIT)
  expect(engine.step).toBe(2)
})

test('SGLang keeps its name, and is not reloaded if it would lose it', async () => {
  const { engine, publish, problem, mirror } = await serving('sglang')
  await publish(1, WAIT)
  await publish(2, WAIT)
  expect(engine.name).toBe(join(mirror, 'm'))
  engine.restart(undefined, 'policy')
  await problem(/would rename "policy". Start SGLang with --served-model-name/)
  expect(engine).toMatchObject({ name: 'policy', step: 'initial', paused: false })
})

test('an adapter is refused unless it names the base, in any of the ways that people do', async () => {
  const { engine, publish, problem } = await serving('vllm', 'org/Base-1B')
  for (const base of ['org/Base-7B', 'other/Base-1B', '/runs/Base-1B/checkpoint-5']) {
    await publish(1, adapterOn(base))
    await problem(new RegExp(`trained on "${base}", and the engine started on "org/Base-1B"`))
  }
  expect(engine.adapters.size).toBe(0)
  for (const base of ['org/base-1b', '/data/Base-1B/', '/hub/models--org--Base-1B/snapshots/abc', 'policy', null])
    await publish(2, { ...WAIT, ...adapterOn(base) })
  await publish(3, { files: filesOf({ 'adapter_config.json': {}, 'chat_template.jinja': 'its own' }) })
  await problem(/finds no config or tokenizer/)
})

test('vLLM has an adapter under its name throughout an update, and one that fails', async () => {
  const { engine, publish, problem } = await serving('vllm')
  await publish(1, { ...WAIT, ...adapterOn(null) })
  await publish(2, WAIT)
  engine.bad.add(3)
  await publish(3)
  await problem(/rank is too large/)
  expect([engine.adapters.get('m').step, engine.paused, engine.refusals]).toEqual([2, false, []])
})

test('SGLang gets a new adapter even if a request has it load the old one again', async () => {
  const { engine, publish, status } = await serving('sglang')
  await publish(1, { ...WAIT, ...adapterOn(null) })
  const old = engine.adapters.get('m')
  engine.duringUnload = () => {
    engine.adapters.set('m', old)
    engine.duringUnload = () => {}
  }
  const loaded = engine.until(() => engine.adapters.get('m')?.step === 2).then(() => status().problem)
  await publish(2, WAIT)
  expect(await loaded).toBeFalsy()
})

test.each([
  ['vllm', '0.36.0'],
  ['vllm', '0.32.0'],
  ['sglang', '1.0.1'],
])('%s %s takes an adapter by its own route, until that is deleted', async (kind, release) => {
  const { engine, publish, problem, model, mirror } = await serving(kind)
  engine.release = release
  await publish(1, { ...WAIT, files: filesOf({ 'adapter_config.json': {} }) })
  await publish(2, WAIT)
  engine.bad.add(3).add(4)
  for (const step of [3, 4]) {
    await publish(step)
    await problem(new RegExp(`load version ${step} .*rank is too large.*serves version 2`))
  }
  expect([engine.adapters.get('m').step, engine.step]).toEqual([2, 'initial'])
  engine.restart()
  await publish(5, WAIT)
  engine.restart()
  await engine.until(() => engine.adapters.get('m')?.step === 5)
  await model().delete()
  await expect.poll(() => existsSync(join(mirror, '.versions', 'm')), { timeout: 30_000 }).toBe(false)
  expect(engine.adapters.size).toBe(0)
})

test('an address is taken as people write it, and a setting that cannot work is refused', () => {
  const url = 'http://127.0.0.1:8000'
  for (const text of [`vllm=${url}`, 'vLLM=127.0.0.1:8000/', `vllm=${url}/v1/`])
    expect(parseEngine(text)).toEqual({ kind: 'vllm', url })
  expect(parseEngine(`sglang=${url}#org/a=b#c`).model).toBe('org/a=b#c')
  for (const text of [url, `tgi=${url}`, 'vllm=', 'vllm=file:///x']) expect(() => parseEngine(text)).toThrow(/KIND=URL/)
  expect(() => parseEngine('vllm=http://a:secret@127.0.0.1')).toThrow(/^The URL can have no password/)
  const check = (typed) => () => checkEngines(parseSettings(typed, String))
  expect(check({ engine: `vllm=${url}`, model: 'm' })).toThrow(/--mirror/)
  expect(check({ engine: `vllm-plugin=${url}` })).toThrow(/--model/)
  expect(check({ engine: `vllm-plugin=${url}#n`, model: 'm' })).toThrow(/does not follow/)
})
