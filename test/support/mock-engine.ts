// Stand-ins for vLLM 0.32 and SGLang 0.5.23. Routes, fields and replies follow their request schemas, but unknown
// fields are refused, where the engines would ignore a misspelt one.
import { EventEmitter, once } from 'node:events'
import { createServer } from 'node:http'
import { text } from 'node:stream/consumers'
import { onTestFinished } from 'vitest'
import { z } from 'zod'
import { loadModel } from './daemon.js'

const { strictObject: fields, string, boolean } = z
const none = fields({})
const flag = z.enum(['true', 'false']).optional()
const dict = z.record(string(), z.unknown())

/** Which `smallModel` a folder has. */
const stepIn = async (folder) => (await loadModel(folder)).get('layer.bias').data[1]

class MockEngine extends EventEmitter {
  url = ''
  /** The steps that it cannot load. */
  bad = new Set()
  isUp = true
  calls = []

  constructor() {
    super()
    this.restart()
  }

  restart() {
    Object.assign(this, { step: 'initial', label: 'default', paused: false, cached: true, adapters: new Map() })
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
            { id: 'base', root: 'base', parent: null },
            ...[...this.adapters].map(([id, { root }]) => ({ id, root, parent: 'base' })),
          ],
        }),
      ],
      [`POST ${prefix}/load_lora_adapter`]: [
        fields({ lora_name: string(), lora_path: string(), ...more }),
        async ({ lora_name, lora_path }) => {
          const step = await stepIn(lora_path)
          if (this.adapters.has(lora_name)) throw new Error('The lora adapter has already been loaded')
          if (this.bad.has(step)) throw new Error('The rank is too large')
          this.adapters.set(lora_name, { root: lora_path, step })
        },
      ],
      [`POST ${prefix}/unload_lora_adapter`]: [
        fields({ lora_name: string() }),
        ({ lora_name }) => {
          if (!this.adapters.delete(lora_name)) throw new Error('The lora adapter cannot be found')
        },
      ],
    }
  }
}

function vllm(engine, stepOfId) {
  const set = (changes) => void Object.assign(engine, changes)
  const requireUpdating = (is) => {
    if (Boolean(engine.isUpdating) !== is) throw new Error('The weight update calls are out of order')
  }
  return {
    ...engine.adapterRoutes('/v1', { load_inplace: boolean().optional() }),
    'GET /weight_info': [none, () => ({ weight_version: engine.label })],
    'POST /update_weight_version': [fields({ new_version: string() }), (body) => set({ label: body.new_version })],
    'POST /pause': [
      none,
      (_, query) => set({ paused: true, cached: query.clear_cache === 'false' }),
      fields({ mode: z.enum(['abort', 'wait', 'keep']), clear_cache: flag }),
    ],
    'POST /resume': [none, () => set({ paused: false })],
    'POST /collective_rpc': [
      fields({ method: z.literal('reload_weights'), kwargs: fields({ weights_path: string() }) }),
      async ({ kwargs }) => {
        // As the real one, it fails once more after a reload that broke off.
        if (engine.step === 'mix') {
          set({ step: 'another mix' })
          throw new Error("'Parameter' object has no attribute 'weight_loader'")
        }
        engine.take(await stepIn(kwargs.weights_path))
      },
    ],
    'POST /init_weight_transfer_engine': [fields({ init_info: dict }), (body) => set({ initInfo: body.init_info })],
    'POST /start_weight_update': [none, () => requireUpdating(false) ?? set({ isUpdating: true })],
    'POST /update_weights': [
      fields({ update_info: fields({ model: string(), version: string() }) }),
      async ({ update_info: { model, version } }) => {
        requireUpdating(true)
        set({ isUpdating: false })
        engine.take(await stepOfId(engine.initInfo.dir, model, version))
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
    'GET /model_info': [none, () => ({ weight_version: engine.label })],
    'POST /pause_generation': [fields({ mode: z.enum(['abort', 'retract', 'in_place']) }), () => set({ paused: true })],
    'POST /continue_generation': [fields({ torch_empty_cache: boolean().optional() }), () => set({ paused: false })],
    'POST /update_weights_from_disk': [
      fields({ model_path: string(), weight_version: string().optional(), flush_cache: boolean().default(true) }),
      async (body) => {
        engine.take(await stepIn(body.model_path))
        set({ label: body.weight_version ?? engine.label, cached: !body.flush_cache })
        return { success: true, message: 'Succeeded to update model weights.' }
      },
    ],
  }
}

/** `stepOfId` stands in for the plugin. */
export async function mockEngine(kind: string, stepOfId?) {
  const engine = new MockEngine()
  const routes = kind === 'sglang' ? sglang(engine) : vllm(engine, stepOfId)
  const server = createServer(async (request, response) => {
    if (!engine.isUp) return request.destroy()
    const { pathname, searchParams } = new URL(request.url, engine.url)
    const [schema, handle, querySchema = none] = routes[`${request.method} ${pathname}`] ?? []
    const send = (status, body) => response.writeHead(status).end(JSON.stringify(body ?? {}))
    if (!handle) return send(404, { detail: 'Not Found' })
    try {
      const body = schema.parse(JSON.parse((await text(request)) || '{}'))
      send(200, await handle(body, querySchema.parse(Object.fromEntries(searchParams))))
    } catch ({ message }) {
      if (kind === 'sglang') send(400, { success: false, message })
      else send(500, { error: { message, type: 'InternalServerError', code: 500 } })
    }
    engine.calls.push(pathname)
    engine.emit('call')
  })
  await once(server.listen(0, '127.0.0.1'), 'listening')
  onTestFinished(() => void server.close().closeAllConnections())
  engine.url = `http://127.0.0.1:${server.address().port}`
  return engine
}
