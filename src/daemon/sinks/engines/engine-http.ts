import { type IncomingMessage, request as plainRequest } from 'node:http'
import { request as secureRequest } from 'node:https'
import { isRecord, parseJson } from '../../../checkpoints/json-text.js'
import { WeightSyncError } from '../../../errors.js'
import { formatDuration } from '../../setup/units.js'

const PATIENCE_MS = { GET: 10_000, POST: 10 * 60_000 }
const MAX_REPLY_CHARACTERS = 4 * 1024 * 1024
const SHOWN_CHARACTERS = 600

export interface EngineHttpOptions {
  url: string
  /** The variable that holds its API key, if it has one. */
  keyVariable: string
  signal: AbortSignal
}

function causeIn(reply: unknown, text: string): string {
  if (!isRecord(reply)) return typeof reply === 'string' ? reply : text
  const said = reply.error ?? reply.error_message ?? reply.message ?? reply.detail
  return causeIn(said, text)
}

/** JSON to and from an engine. Not `fetch`, which gives up on a reply after five minutes. */
export class EngineHttp {
  readonly #options: EngineHttpOptions

  constructor(options: EngineHttpOptions) {
    this.#options = options
  }

  /** Fails with `unreachable` if there is no reply. `ifMissing` is the remedy for a server that lacks the route. */
  async call(route: string, body?: object, ifMissing = ''): Promise<Record<string, unknown>> {
    const { status, text } = await this.#exchange(route, body).catch((cause) => {
      const message = `It does not answer (${cause.code ?? cause.message}). Check that it runs at that address.`
      throw new WeightSyncError('unreachable', message, { cause })
    })
    const reply = parseJson(text)
    if (status === 200) return isRecord(reply) ? reply : {}
    const cause = causeIn(reply, text).replace(/\s+/g, ' ').trim().slice(0, SHOWN_CHARACTERS).replace(/\.$/, '')
    const remedy = status === 401 ? `Give the daemon its key in ${this.#options.keyVariable}.` : ''
    const lacksRoute = status === 404 && cause === 'Not Found'
    const message = `${route.split('?')[0]} gave ${status}: ${cause}. ${lacksRoute ? ifMissing : remedy}`
    throw new WeightSyncError('not_serving', message.trim())
  }

  /** The paths of the adapters that it has, by name, from the list of models that vLLM and SGLang both keep. */
  async adapters(): Promise<Map<unknown, unknown>> {
    const { data } = await this.call('GET /v1/models')
    const cards = Array.isArray(data) ? data.filter(isRecord) : []
    return new Map(cards.filter(({ parent }) => parent).map(({ id, root }) => [id, root]))
  }

  async #exchange(route: string, body: object | undefined): Promise<{ status?: number; text: string }> {
    const { url, keyVariable, signal } = this.#options
    const [method, path] = route.split(' ') as ['GET' | 'POST', string]
    const key = process.env[keyVariable]
    const request = (url.startsWith('https:') ? secureRequest : plainRequest)(url + path, {
      method,
      signal,
      agent: false,
      headers: { 'content-type': 'application/json', ...(key && { authorization: `Bearer ${key}` }) },
    })
    const patience = PATIENCE_MS[method]
    const timer = setTimeout(() => request.destroy(new Error(`no reply in ${formatDuration(patience)}`)), patience)
    try {
      const response = await new Promise<IncomingMessage>((resolve, reject) =>
        request
          .on('response', resolve)
          .on('error', reject)
          .end(body && JSON.stringify(body)),
      )
      let text = ''
      for await (const chunk of response.setEncoding('utf8')) {
        text += chunk
        if (text.length > MAX_REPLY_CHARACTERS) throw new Error('a reply of more than 4 MiB')
      }
      return { status: response.statusCode, text }
    } finally {
      clearTimeout(timer)
      request.destroy()
    }
  }
}
