import { once } from 'node:events'
import { existsSync } from 'node:fs'
import { join } from 'node:path'
import { describe, expect, onTestFinished, test } from 'vitest'
import { startDaemon } from '../../src/daemon/daemon.js'
import { parseSettings } from '../../src/daemon/setup/settings.js'
import { parseEngine } from '../../src/daemon/sinks/engines/address.js'
import { checkEngines } from '../../src/daemon/sinks/engines/engines.js'
import { scratch, smallModel } from '../support/daemon.js'
import { mockEngine } from '../support/mock-engine.js'

const WAIT = { wait: true, timeout: 30_000 }
const filesOf = (files) =>
  new Map(Object.entries(files).map(([name, value]) => [name, Buffer.from(JSON.stringify(value))]))

/** A daemon in this process, with its engine. */
async function serving(kind) {
  const [dir, mirror] = [scratch(), scratch()]
  const engine = await mockEngine(kind, async (given, model, id) => {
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

test('another config needs a restart, and a second whole model is refused', async () => {
  const { engine, publish, problem, ready } = await serving('vllm')
  await publish(1, { ...WAIT, files: filesOf({ 'config.json': { rope_theta: 1, use_cache: true } }) })
  await publish(2, { ...WAIT, files: filesOf({ 'config.json': { use_cache: false, rope_theta: 1 } }) })
  await publish(3, { files: filesOf({ 'config.json': { rope_theta: 2 } }) })
  await problem(/Restart the engine/)
  await publish(9, {}, 'other')
  await problem(/serves "m" already/, 'other')
  expect(engine).toMatchObject({ step: 2, paused: false })
  engine.restart()
  await ready()
  expect(engine.step).toBe(3)
})

test.each(['vllm', 'sglang'])('%s takes an adapter by its own route, until that is deleted', async (kind) => {
  const { engine, publish, problem, model, mirror } = await serving(kind)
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
