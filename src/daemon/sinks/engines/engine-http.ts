import { type IncomingMessage, request as plainRequest } from 'node:http'
import { request as secureRequest } from 'node:https'
import { isRecord, parseJson } from '../../../checkpoints/json-text.js'
import { WeightSyncError } from '../../../errors.js'
import { formatDuration } from '../../setup/units.js'

const PATIENCE_MS = { GET: 10_000, POST: 10 * 60_000 }
/** Each of the plugin's workers sends the tokenizer. */
const MAX_REPLY_CHARACTERS = 256 * 1024 * 1024
const SHOWN_CHARACTERS = 600

type Method = keyof typeof PATIENCE_MS

export interface EngineHttpOptions {
  url: string
  /** The variables that may hold its key. The first that is set counts. */
  keyVariables: Record<Method, string[]>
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
    const reply = parseJson(await this.text(route, body, ifMissing))
    return isRecord(reply) ? reply : {}
  }

  async text(route: string, body?: object, ifMissing = ''): Promise<string> {
    const { status, text } = await this.#exchange(route, body).catch((cause) => {
      const message = `It does not answer (${cause.code ?? cause.message}). Check that it runs at that address.`
      throw new WeightSyncError('unreachable', message, { cause })
    })
    if (status === 200) return text
    const cause = causeIn(parseJson(text), text)
      .replace(/\s+/g, ' ')
      .trim()
      .slice(0, SHOWN_CHARACTERS)
      .replace(/\.$/, '')
    const [variable] = this.#options.keyVariables[route.split(' ')[0] as Method]
    const remedy = status === 401 || status === 403 ? `Give the daemon its key in ${variable}.` : ''
    const lacksRoute = status === 404 && cause === 'Not Found'
    const message = `${route.split('?')[0]} gave ${status}: ${cause}. ${lacksRoute ? ifMissing : remedy}`
    throw new WeightSyncError('not_serving', message.trim())
  }

  /** The paths of the adapters that it has, by name. */
  async adapters(): Promise<Map<unknown, unknown>> {
    return new Map((await this.#models()).filter(({ parent }) => parent).map(({ id, root }) => [id, root]))
  }

  async base(): Promise<{ place: string; names: string[] }> {
    const cards = (await this.#models()).filter(({ parent }) => !parent)
    return { place: String(cards[0]?.root), names: cards.map(({ id }) => String(id)) }
  }

  /** In milliseconds, or NaN if its metrics do not say. */
  async startedAt(): Promise<number> {
    return 1000 * Number(/^process_start_time_seconds (.*)/m.exec(await this.text('GET /metrics'))?.[1])
  }

  /** The list that vLLM and SGLang both keep. */
  async #models(): Promise<Record<string, unknown>[]> {
    return [(await this.call('GET /v1/models')).data].flat().filter(isRecord)
  }

  async #exchange(route: string, body: object | undefined): Promise<{ status?: number; text: string }> {
    const { url, keyVariables, signal } = this.#options
    const [method, path] = route.split(' ') as [Method, string]
    const key = keyVariables[method].map((name) => process.env[name]).find(Boolean)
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
        if (text.length > MAX_REPLY_CHARACTERS) throw new Error('a reply of more than 256 MiB')
      }
      return { status: response.statusCode, text }
    } finally {
      clearTimeout(timer)
      request.destroy()
    }
  }
}
