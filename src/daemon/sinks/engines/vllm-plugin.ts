// The daemon's side of the Python client's plugin.
import { randomUUID } from 'node:crypto'
import { setTimeout as sleep } from 'node:timers/promises'
import { isRecord } from '../../../checkpoints/json-text.js'
import { backOff } from '../../../node/runtime/back-off.js'
import type { EngineHttp } from './engine-http.js'
import { refusal } from './origin.js'
import type { EngineRoutes } from './routes.js'
import { START_FILES } from './start-files.js'

const NEEDS_PLUGIN = `Install this release's Python client beside vLLM, and start that with --weight-transfer-config '{"backend": "weightsync"}'.`
/** The engine stands still for each question. */
const ASK_MS = { first: 10, most: 100 }
const STAGE_MS = 10 * 60_000

/** The workers find the daemon by `dir`. */
export function pluginRoutes(
  http: EngineHttp,
  dir: string,
  signal: AbortSignal,
): Pick<EngineRoutes, 'startFiles' | 'prepare' | 'reload'> {
  const post = (path: string, body?: object): Promise<unknown> => http.call(`POST ${path}`, body)
  async function askWorkers(method: string, kwargs: object): Promise<Record<string, unknown>[]> {
    const { results } = await http.call('POST /collective_rpc', { method, kwargs }).catch((error) => {
      throw /has no attribute|not implemented/.test(error.message) && error.message.includes(method)
        ? refusal(NEEDS_PLUGIN)
        : error
    })
    return [results].flat().filter(isRecord)
  }
  return {
    async startFiles() {
      const [files = {}] = await askWorkers('weightsync_files', { names: START_FILES.join(' ') })
      return new Map(Object.entries(files).map(([name, text]) => [name, Buffer.from(String(text), 'base64')]))
    },
    async prepare({ version: { model, id } }) {
      const job = { attempt: randomUUID(), dir, model, version: id }
      for (let asked = 0, until = performance.now() + STAGE_MS; performance.now() < until; asked++) {
        const workers = await askWorkers('weightsync_stage', job)
        const failed = workers.find(({ error }) => error)
        if (failed) throw refusal(`A worker could not fetch it. ${failed.error}`)
        if (workers.every(({ done }) => done)) return
        await sleep(backOff(asked, ASK_MS), undefined, { signal })
      }
      throw refusal('Its workers have not fetched it in 10 minutes. See its log.')
    },
    async reload({ version }, labels, isDamaged) {
      await post('/update_weight_version', { new_version: labels.during })
      // A daemon that was killed may have left an update open. If none is, this is refused.
      if (isDamaged) await post('/finish_weight_update', {}).catch(() => {})
      await post('/start_weight_update')
      await post('/update_weights', { update_info: { version: version.id } })
      await post('/finish_weight_update', { weight_version: labels.done })
    },
  }
}
