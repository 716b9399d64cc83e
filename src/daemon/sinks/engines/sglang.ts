import { realpath } from 'node:fs/promises'
import { dirname } from 'node:path'
import { quote } from '../../../errors.js'
import { EngineHttp } from './engine-http.js'
import { refusal } from './origin.js'
import { type EngineRoutes, swapAdapter } from './routes.js'

const KEYS = { GET: ['SGLANG_API_KEY'], POST: ['SGLANG_ADMIN_API_KEY', 'SGLANG_API_KEY'] }

export function sglangRoutes(url: string, signal: AbortSignal): EngineRoutes {
  const http = new EngineHttp({ url, keyVariables: KEYS, signal })
  const post = async (path: string, body: object): Promise<void> => void (await http.call(`POST ${path}`, body))
  const routes: EngineRoutes = {
    label: async () => String((await http.call('GET /model_info')).weight_version),
    origin: async () => ({ ...(await http.base()), place: String((await http.call('GET /server_info')).model_path) }),
    // It takes the path of each reload as its name, and no route gives it another. Going back has left it a folder's.
    async prepare({ path = '', folder = '' }) {
      const [name] = (await http.base()).names
      if (name !== path && dirname(name) !== dirname(folder))
        throw refusal(`A reload would rename ${quote(name)}. Start SGLang with --served-model-name ${quote(path)}.`)
    },
    // The only mode that neither aborts requests nor keeps the cache from being flushed.
    pause: () => post('/pause_generation', { mode: 'retract' }),
    resume: () => post('/continue_generation', {}),
    async reload({ path = '', folder = '' }, { done }) {
      const model_path = (await realpath(path)) === (await realpath(folder)) ? path : folder
      await post('/update_weights_from_disk', { model_path, weight_version: done, flush_cache: true })
    },
    adapters: () => http.adapters(),
    setAdapter: (name, folder) =>
      swapAdapter(routes, name, folder, () => post('/load_lora_adapter', { lora_name: name, lora_path: folder })),
    unloadAdapter: (name) => post('/unload_lora_adapter', { lora_name: name }),
  }
  return routes
}
