// A client of docs/control-api.md, for the model "policy".
import { once } from 'node:events'
import { readFileSync } from 'node:fs'
import { request } from 'node:http'
import { join, resolve } from 'node:path'
import { buffer } from 'node:stream/consumers'
import { digestOf, fromSafetensors, toSafetensors } from './weights.js'

const mapValues = (object, change) =>
  Object.fromEntries(Object.entries(object).map(([key, value]) => [key, change(value)]))

export function controlOf(dir) {
  async function send(method, route, { query = {}, body } = {}) {
    const socketPath = resolve(dir, JSON.parse(readFileSync(join(dir, 'control.json'), 'utf8')).socket)
    const call = request({ socketPath, method, path: `/v1/${route}?${new URLSearchParams(query)}`, agent: false })
    const [response] = await once(call.end(Buffer.isBuffer(body) ? body : JSON.stringify(body)), 'response')
    const bytes = await buffer(response)
    if (response.statusCode === 200) return bytes
    throw Object.assign(new Error(`${method} ${route}: ${bytes}`), { code: JSON.parse(bytes).code })
  }
  const call = async (...args) => JSON.parse(await send(...args))
  const download = async (query) => fromSafetensors(await send('GET', 'models/policy/weights', { query }))

  return {
    call,
    status: () => call('GET', 'status'),
    invite: async (role) => (await call('POST', 'tickets', { body: { role } })).ticket,
    /** `files` maps names to text. The other options are the route's parameters. */
    publish(model, { files, metadata, ...query } = {}) {
      const packed = files && { 'weightsync.files': JSON.stringify(mapValues(files, btoa)) }
      return call('POST', 'models/policy/versions', { query, body: toSafetensors(model, { ...metadata, ...packed }) })
    },
    contribute: (model, query) => call('POST', 'models/policy/contributions', { query, body: toSafetensors(model) }),
    setPolicy: (body) => call('PATCH', 'models/policy/policy', { body }),
    round: () => call('GET', 'models/policy/round'),
    history: async () => (await call('GET', 'models/policy/log')).versions,
    reach: ({ seq }) => call('GET', 'models/policy/wait', { query: { version: seq } }),
    /** Of the live version, or with `{ at }` of a retained one. */
    digest: async (query) => digestOf((await download(query)).model),
    async files(query) {
      const { metadata } = await download({ ...query, files: true })
      return mapValues(JSON.parse(metadata['weightsync.files']), atob)
    },
  }
}
