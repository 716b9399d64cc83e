import { EngineHttp } from './engine-http.js'
import { type EngineRoutes, swapAdapter } from './routes.js'
import { checkTiedHead } from './tied-head.js'
import { pluginRoutes } from './vllm-plugin.js'

const NEEDS_DEV_MODE = 'Start vLLM 0.32 or later with VLLM_SERVER_DEV_MODE=1.'
const KEYS = { GET: ['VLLM_API_KEY'], POST: ['VLLM_API_KEY'] }
const CLEARING_RELOADS = 3
const NEEDS_LORA = 'Start vLLM with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1.'

/** With `pluginDir`, the weights go through the Python client's plugin, which finds the daemon by that folder. */
export function vllmRoutes(url: string, signal: AbortSignal, pluginDir?: string): EngineRoutes {
  const http = new EngineHttp({ url, keyVariables: KEYS, signal })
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

  const routes: EngineRoutes = {
    label: async () => String((await http.call('GET /weight_info', undefined, NEEDS_DEV_MODE)).weight_version),
    origin: () => http.base(),
    startedBefore: async (date) => (await http.startedAt()) < date,
    prepare: (delivery, contents) => checkTiedHead(http, delivery, contents),
    // The other modes refuse new requests. With this one, clearing the caches puts running requests back in the queue.
    pause: () => post('/pause?mode=keep&clear_cache=true'),
    resume: () => post('/resume'),
    reload: fromFolder,
    adapters: () => http.adapters(),
    async setAdapter(name, folder) {
      const load = (more?: object): Promise<unknown> =>
        http.call('POST /v1/load_lora_adapter', { lora_name: name, lora_path: folder, ...more }, NEEDS_LORA)
      // There `load_inplace` stays on each request, and one that came before would bring the old weights back.
      if (/^0\.32\./.test(String((await http.call('GET /version')).version)))
        return swapAdapter(routes, name, folder, load)
      const loaded = (await http.adapters()).get(name)
      try {
        // Running requests go on under the new weights, and must not keep what they computed with the old.
        if (loaded !== folder && loaded !== undefined) await routes.pause()
        if (loaded !== folder) await load({ load_inplace: true })
      } finally {
        // Even if it had the adapter, since a daemon that was killed may have left it paused.
        await routes.resume()
      }
    },
    unloadAdapter: async (name) => void (await http.call('POST /v1/unload_lora_adapter', { lora_name: name })),
    ...(pluginDir !== undefined && pluginRoutes(http, pluginDir, signal)),
  }
  return routes
}
