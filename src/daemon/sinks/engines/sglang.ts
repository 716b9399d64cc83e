import { EngineHttp } from './engine-http.js'
import type { EngineRoutes } from './routes.js'

export function sglangRoutes(url: string, signal: AbortSignal): EngineRoutes {
  const http = new EngineHttp({ url, keyVariable: 'SGLANG_API_KEY', signal })
  const post = async (path: string, body: object): Promise<void> => void (await http.call(`POST ${path}`, body))
  return {
    label: async () => String((await http.call('GET /model_info')).weight_version),
    // The only mode that neither aborts requests nor keeps the cache from being flushed.
    pause: () => post('/pause_generation', { mode: 'retract' }),
    resume: () => post('/continue_generation', {}),
    reload: ({ folder }, { done }) =>
      post('/update_weights_from_disk', { model_path: folder, weight_version: done, flush_cache: true }),
    adapters: () => http.adapters(),
    loadAdapter: (name, folder) => post('/load_lora_adapter', { lora_name: name, lora_path: folder }),
    unloadAdapter: (name) => post('/unload_lora_adapter', { lora_name: name }),
  }
}
