import type { IncomingMessage, OutgoingHttpHeaders, ServerResponse } from 'node:http'
import type { z } from 'zod'
import { type ErrorCode, printable, quote, WeightSyncError } from '../../errors.js'
import { matchSchema } from '../../match-schema.js'
import type { Progress } from '../../node/api.js'
import { errorJson, toJson } from '../json.js'
import { redact } from '../log/redact.js'
import { ByteReader } from './byte-reader.js'
import { type Body, joinSmall, type Write, writeChunk } from './write-chunks.js'

const MAX_JSON_BYTES = 1024 * 1024
const PROGRESS_INTERVAL_MS = 100
const NDJSON = 'application/x-ndjson'

const STATUSES: [number, ErrorCode[]][] = [
  [403, ['forbidden', 'cannot_sign', 'revoked', 'not_a_member']],
  [404, ['not_found', 'gone']],
  [409, ['head_moved', 'stale_base', 'already_contributed']],
  [413, ['too_large']],
  [500, ['internal', 'io_error']],
]

function statusOf({ code, retryable }: WeightSyncError): number {
  return STATUSES.find(([, codes]) => codes.includes(code))?.[0] ?? (retryable ? 503 : 400)
}

export function check<T>(schema: z.ZodType<T>, value: unknown, what: string): T {
  const { data, issue } = matchSchema(schema, value)
  if (!issue) return data
  const message =
    issue.code === 'unrecognized_keys'
      ? `This route has no ${what} ${quote(issue.keys[0])}. See docs/control-api.md.`
      : `The ${issue.path.length > 0 ? `${what} ${quote(String(issue.path[0]))}` : 'body'} is wrong: ${printable(issue.message)}.`
  throw new WeightSyncError('bad_argument', message)
}

export function percentDecode(text: string): string {
  try {
    return decodeURIComponent(text)
  } catch {
    throw new WeightSyncError('bad_argument', `${quote(text)} is not percent-encoded UTF-8. Write "%" as "%25".`)
  }
}

/** One request and its reply. */
export class Call {
  readonly body: ByteReader
  /** Aborts when the client leaves or the daemon stops. */
  readonly signal: AbortSignal
  readonly #request: IncomingMessage
  readonly #response: ServerResponse
  readonly #stallMs: number
  readonly #abort = new AbortController()
  #reply: 'json' | 'progress' | 'lines' | 'bytes' = 'json'

  constructor(request: IncomingMessage, response: ServerResponse, stallMs: number) {
    this.#request = request
    this.#response = response
    this.#stallMs = stallMs
    this.body = new ByteReader(request, stallMs)
    this.signal = this.#abort.signal
    response.on('close', () => this.abort(new WeightSyncError('aborted', 'The client closed the connection.')))
  }

  get length(): number | undefined {
    const header = this.header('content-length')
    return header === undefined ? undefined : Number(header)
  }

  header(name: string): string | undefined {
    return this.#request.headers[name]?.toString()
  }

  abort(reason: WeightSyncError): void {
    this.#abort.abort(reason)
    this.body.fail(reason)
  }

  /** A parameter that is repeated reaches the schema as a list. */
  query<T>(schema: z.ZodType<T>): T {
    const url = this.#request.url as string
    const pairs = url.includes('?') ? url.slice(url.indexOf('?') + 1).split('&') : []
    const values = new Map<string, string | string[]>()
    for (const pair of pairs.filter(Boolean)) {
      const [key, ...rest] = pair.replaceAll('+', ' ').split('=').map(percentDecode)
      const value = rest.length > 0 ? rest.join('=') : 'true'
      values.set(key, values.has(key) ? [values.get(key) ?? [], value].flat() : value)
    }
    return check(schema, Object.fromEntries(values), 'parameter')
  }

  async json<T>(schema: z.ZodType<T>): Promise<T> {
    const bytes = await this.body.collect(MAX_JSON_BYTES + 1)
    if (bytes.length > MAX_JSON_BYTES) throw new WeightSyncError('too_large', 'A JSON body can be at most 1 MiB.')
    let value: unknown
    try {
      value = JSON.parse(new TextDecoder('utf-8', { fatal: true }).decode(bytes).trim() || '{}')
    } catch {
      throw new WeightSyncError('malformed', 'The body is not JSON. Send one JSON object, in UTF-8.')
    }
    return check(schema, value, 'field')
  }

  /** If the client asked for progress, turns the reply into lines, and returns what reports it. */
  progress(): ((progress: Progress) => void) | undefined {
    if (!this.#request.headers.accept?.includes(NDJSON)) return undefined
    this.#reply = 'progress'
    this.#response.writeHead(200, { 'content-type': NDJSON }).flushHeaders()
    let last = { phase: '', time: 0 }
    return (progress) => {
      const time = performance.now()
      const soon = progress.phase === last.phase && progress.phase !== 'wait' && time - last.time < PROGRESS_INTERVAL_MS
      if (soon || this.#response.writableNeedDrain || this.#response.writableEnded) return
      last = { phase: progress.phase, time }
      this.#response.write(`${toJson({ event: 'progress', ...progress })}\n`)
    }
  }

  /** Has no deadline: a client that is slow to read events holds nothing up. */
  sendLine(value: unknown): Promise<void> {
    if (this.#reply !== 'lines') this.#response.writeHead(200, { 'content-type': NDJSON })
    this.#reply = 'lines'
    return writeChunk(this.#response, `${toJson(value)}\n`)
  }

  /** The chunks' memory is free again once this settles. */
  sendBytes({ length, chunks }: Body): Promise<void> {
    return this.send({ 'content-type': 'application/octet-stream', 'content-length': length }, async (write) => {
      for await (const chunk of chunks) await write(chunk)
    })
  }

  /** If `produce` fails, the reply is cut short. */
  async send(headers: OutgoingHttpHeaders, produce: (write: Write) => Promise<void>): Promise<void> {
    this.#reply = 'bytes'
    this.#response.writeHead(200, headers)
    try {
      await joinSmall((chunk) => writeChunk(this.#response, chunk, this.#stallMs), produce)
    } catch (error) {
      this.#response.destroy()
      throw error
    }
  }

  succeed(result: unknown): Promise<void> {
    if (this.#reply === 'progress') return this.#finish(200, toJson({ event: 'result', result }))
    return this.#finish(200, this.#reply === 'json' ? toJson(result ?? {}) : undefined)
  }

  fail(error: WeightSyncError): Promise<void> {
    const value = this.#reply === 'json' ? errorJson(error) : { event: 'error', error: errorJson(error) }
    return this.#finish(statusOf(error), this.#reply === 'bytes' ? undefined : redact(toJson(value)))
  }

  /** Ending the reply could close the socket, so the rest of an upload is read first: the client may not be listening yet. */
  async #finish(status: number, line: string | undefined): Promise<void> {
    const response = this.#response
    if (line !== undefined) {
      const headers = { 'content-type': 'application/json', 'content-length': Buffer.byteLength(line) + 1 }
      if (!response.headersSent) response.writeHead(status, headers)
      response.write(`${line}\n`)
    }
    try {
      while (await this.body.next());
      response.end()
    } catch {
      response.end(() => this.#request.destroy())
    }
  }
}

/** Takes the names that stand for the pattern's stars. What it returns is the JSON reply, unless it has sent its own. */
export type Route = (call: Call, ...names: string[]) => unknown
