// Stand-ins for vLLM 0.36 and SGLang 1.0.1. Routes, fields and replies follow their request schemas, but unknown
// fields are refused, where the engines would ignore a misspelt one.
import { EventEmitter, once } from 'node:events'
import { readdirSync, readFileSync } from 'node:fs'
import { createServer } from 'node:http'
import { join } from 'node:path'
import { text } from 'node:stream/consumers'
import { onTestFinished } from 'vitest'
import { z } from 'zod'
import { loadModel } from './daemon.js'

const { strictObject: fields, string, boolean } = z
const none = fields({})
const flag = z.enum(['true', 'false']).optional()

/** Which `smallModel` a folder has. */
const stepIn = async (folder) => (await loadModel(folder)).get('layer.bias').data[1]

class MockEngine extends EventEmitter {
  url = ''
  /** The steps that it cannot load. */
  bad = new Set()
  isUp = true
  calls = []
  release = '0.36.0'
  device = 'gpu'
  /** The key that each method needs. */
  keys = {}
  /** The errors that a request could have got, between one call and the next. */
  refusals = []
  /** Runs while an adapter is unloaded and its lock is held. */
  duringUnload = () => {}
  #lock = Promise.resolve()

  constructor(origin, name) {
    super()
    this.restart(origin, name)
  }

  restart(origin = this.origin, name = this.name) {
    Object.assign(this, { step: 'initial', label: 'default', paused: false, cached: true, adapters: new Map() })
    Object.assign(this, { origin, name, startedAt: Date.now(), isRejecting: false, everLoaded: new Map() })
  }

  /** Calls on adapters take turns. */
  inTurn(work) {
    const done = this.#lock.then(work)
    this.#lock = done.catch(() => {})
    return done
  }

  async loadAdapter(name, root, inPlace = false) {
    const step = await stepIn(root)
    if (this.adapters.has(name) && !inPlace) throw new Error('The lora adapter has already been loaded')
    if (this.adapters.has(name) && !this.paused) throw new Error('The adapter was replaced under running requests.')
    if (this.bad.has(step)) throw new Error('The rank is too large')
    this.adapters.set(name, { root, step })
    this.everLoaded.set(name, root)
  }

  async until(isSo) {
    while (!isSo()) await once(this, 'call')
  }

  /** A load that fails leaves a mix. */
  take(step) {
    if (!this.paused) throw new Error('The weights were replaced under running requests.')
    this.step = this.bad.has(step) ? 'mix' : step
    if (this.bad.has(step)) throw new Error('CUDA out of memory')
  }

  adapterRoutes(prefix, more) {
    return {
      'GET /v1/models': [
        none,
        () => ({
          data: [
            { id: this.name, root: prefix ? this.origin : this.name, parent: null },
            ...[...this.adapters].map(([id, { root }]) => ({ id, root, parent: 'base' })),
          ],
        }),
      ],
      [`POST ${prefix}/load_lora_adapter`]: [
        fields({ lora_name: string(), lora_path: string(), ...more }),
        (body) => this.inTurn(() => this.loadAdapter(body.lora_name, body.lora_path, body.load_inplace)),
      ],
      [`POST ${prefix}/unload_lora_adapter`]: [
        fields({ lora_name: string() }),
        ({ lora_name }) =>
          this.inTurn(() => {
            if (!this.adapters.delete(lora_name)) throw new Error('The lora adapter cannot be found')
            return this.duringUnload()
          }),
      ],
    }
  }
}

function vllm(engine, stepOfId) {
  const set = (changes) => void Object.assign(engine, changes)
  const requireUpdating = (is) => {
    if (Boolean(engine.isUpdating) !== is) throw new Error('The weight update calls are out of order')
  }
  const workerMethods = {
    __getattr__: ({ attr }) => ({ __module__: `vllm.v1.worker.${engine.device}_worker` })[attr],
    async reload_weights({ weights_path }) {
      // As the real one, it fails once more after a reload that broke off.
      if (engine.step === 'mix') {
        set({ step: 'another mix' })
        throw new Error("'Parameter' object has no attribute 'weight_loader'")
      }
      engine.take(await stepIn(weights_path))
    },
    weightsync_files({ names }) {
      const found = readdirSync(engine.origin).filter((name) => names.split(' ').includes(name))
      return Object.fromEntries(found.map((name) => [name, readFileSync(join(engine.origin, name), 'base64')]))
    },
    async weightsync_stage({ attempt, dir, model, version }) {
      if (engine.staged?.attempt === attempt) return { done: true, error: engine.stageError ?? null }
      set({ staged: { attempt, version, step: await stepOfId(dir, model, version), wasServing: !engine.paused } })
      return { done: false, error: null }
    },
  }
  return {
    'GET /version': [none, () => ({ version: engine.release })],
    'GET /metrics': [none, () => `# HELP\nprocess_start_time_seconds ${engine.startedAt / 1000}\n`],
    ...engine.adapterRoutes('/v1', { load_inplace: boolean().optional() }),
    'GET /weight_info': [none, () => ({ weight_version: engine.label })],
    'POST /update_weight_version': [fields({ new_version: string() }), (body) => set({ label: body.new_version })],
    'POST /pause': [
      none,
      (_, query) => set({ paused: true, cached: query.clear_cache === 'false', isRejecting: query.mode !== 'keep' }),
      fields({ mode: z.enum(['abort', 'wait', 'keep']), clear_cache: flag }),
    ],
    'POST /resume': [none, () => set({ paused: false, isRejecting: false })],
    'POST /collective_rpc': [
      fields({ method: string(), kwargs: z.record(string(), string()) }),
      async ({ method, kwargs }) => {
        if (engine.lacksPlugin) throw new Error(`'CPUWorker' object has no attribute '${method}'`)
        return { results: [await workerMethods[method](kwargs)] }
      },
    ],
    'POST /start_weight_update': [none, () => requireUpdating(false) ?? set({ isUpdating: true })],
    'POST /update_weights': [
      fields({ update_info: fields({ version: string() }) }),
      ({ update_info: { version } }) => {
        requireUpdating(true)
        set({ isUpdating: false })
        if (engine.staged.version !== version) throw new Error('That version has not been staged.')
        engine.take(engine.staged.step)
        set({ isUpdating: true })
      },
    ],
    'POST /finish_weight_update': [
      fields({ weight_version: string().optional() }),
      (body) => requireUpdating(true) ?? set({ isUpdating: false, label: body.weight_version ?? engine.label }),
    ],
  }
}

function sglang(engine) {
  const set = (changes) => void Object.assign(engine, changes)
  return {
    ...engine.adapterRoutes('', { pinned: boolean().optional() }),
    'GET /server_info': [none, () => ({ model_path: engine.origin })],
    'GET /model_info': [none, () => ({ weight_version: engine.label })],
    'POST /pause_generation': [fields({ mode: z.enum(['abort', 'retract', 'in_place']) }), () => set({ paused: true })],
    'POST /continue_generation': [fields({ torch_empty_cache: boolean().optional() }), () => set({ paused: false })],
    'POST /update_weights_from_disk': [
      fields({ model_path: string(), weight_version: string().optional(), flush_cache: boolean().default(true) }),
      async (body) => {
        engine.take(await stepIn(body.model_path))
        set({ label: body.weight_version ?? engine.label, cached: !body.flush_cache, name: body.model_path })
        return { success: true, message: 'Succeeded to update model weights.' }
      },
    ],
  }
}

/** `stepOfId` stands in for the plugin. */
export async function mockEngine(kind: string, origin: string, name: string, stepOfId?) {
  const engine = new MockEngine(origin, name)
  const routes = kind === 'sglang' ? sglang(engine) : vllm(engine, stepOfId)
  const server = createServer(async (request, response) => {
    if (!engine.isUp) return request.destroy()
    const { pathname, searchParams } = new URL(request.url, engine.url)
    const [schema, handle, querySchema = none] = routes[`${request.method} ${pathname}`] ?? []
    const send = (status, body) =>
      response.writeHead(status).end(typeof body === 'string' ? body : JSON.stringify(body ?? {}))
    if (!handle) return send(404, { detail: 'Not Found' })
    const key = engine.keys[request.method]
    if (key && request.headers.authorization !== `Bearer ${key}`) return send(401, { error: 'Unauthorized' })
    try {
      const body = schema.parse(JSON.parse((await text(request)) || '{}'))
      send(200, await handle(body, querySchema.parse(Object.fromEntries(searchParams))))
    } catch ({ message }) {
      if (kind === 'sglang') send(400, { success: false, message })
      else send(500, { error: { message, type: 'InternalServerError', code: 500 } })
    }
    if (engine.isRejecting) engine.refusals.push(503)
    if ([...engine.everLoaded.keys()].some((name) => !engine.adapters.has(name))) engine.refusals.push(404)
    engine.calls.push(pathname)
    engine.emit('call')
  })
  await once(server.listen(0, '127.0.0.1'), 'listening')
  onTestFinished(() => void server.close().closeAllConnections())
  engine.url = `http://127.0.0.1:${server.address().port}`
  return engine
}
