import { EngineHttp } from './engine-http.js'
import type { EngineRoutes } from './routes.js'

const NEEDS_DEV_MODE = 'Start vLLM 0.32 or later with VLLM_SERVER_DEV_MODE=1.'
const CLEARING_RELOADS = 3
const NEEDS_LORA = 'Start vLLM with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1.'

/** With `pluginDir`, the weights go through the Python client's plugin, which finds the daemon by that folder. */
export function vllmRoutes(url: string, signal: AbortSignal, pluginDir?: string): EngineRoutes {
  const http = new EngineHttp({ url, keyVariable: 'VLLM_API_KEY', signal })
  const post = async (path: string, body?: object): Promise<void> =>
    void (await http.call(`POST ${path}`, body, NEEDS_DEV_MODE))

  const fromFolder: EngineRoutes['reload'] = async ({ folder }, labels, isDamaged) => {
    const reload = (): Promise<void> =>
      post('/collective_rpc', { method: 'reload_weights', kwargs: { weights_path: folder } })
    await post('/update_weight_version', { new_version: labels.during })
    // A layer keeps what a broken reload gave it, and counts as full too soon. That fails the next reload or spoils it,
    // but empties the layer. Only a reload that follows one that ended well is exact.
    for (let left = isDamaged ? CLEARING_RELOADS : 0; left > 0; left--)
      if (
        await reload().then(
          () => true,
          (error) => (left > 1 ? false : Promise.reject(error)),
        )
      )
        break
    await reload()
    await post('/update_weight_version', { new_version: labels.done })
  }

  const throughPlugin: EngineRoutes['reload'] = async ({ version }, labels, isDamaged) => {
    await post('/update_weight_version', { new_version: labels.during })
    // A daemon that was killed may have left an update open. If none is, this is refused.
    if (isDamaged) await post('/finish_weight_update', {}).catch(() => {})
    await post('/start_weight_update')
    await post('/update_weights', { update_info: { model: version.model, version: version.id } })
    await post('/finish_weight_update', { weight_version: labels.done })
  }

  return {
    label: async () => String((await http.call('GET /weight_info', undefined, NEEDS_DEV_MODE)).weight_version),
    prepare:
      pluginDir === undefined
        ? undefined
        : () => post('/init_weight_transfer_engine', { init_info: { dir: pluginDir } }),
    // Running requests finish first, and then the prefix, encoder and multimodal caches are cleared.
    pause: () => post('/pause?mode=wait&clear_cache=true'),
    resume: () => post('/resume'),
    reload: pluginDir === undefined ? fromFolder : throughPlugin,
    adapters: () => http.adapters(),
    // Not `load_inplace`, which stays on the adapter, so that vLLM reads it from disk again for every batch.
    loadAdapter: async (name, folder) =>
      void (await http.call('POST /v1/load_lora_adapter', { lora_name: name, lora_path: folder }, NEEDS_LORA)),
    unloadAdapter: async (name) => void (await http.call('POST /v1/unload_lora_adapter', { lora_name: name })),
  }
}
