// The CLI's side of the control API.
import { type ClientRequest, request as httpRequest, type IncomingMessage } from 'node:http'
import { findEndpoint, noDaemon } from '../daemon/control/endpoint.js'
import { type Body, writeChunk } from '../daemon/control/write-chunks.js'
import { type ErrorJson, toJson } from '../daemon/json.js'
import { hasCode, isErrorCode, WeightSyncError } from '../errors.js'
import type { Progress } from '../node/api.js'
import type { Context } from './context.js'

/** For calls that the daemon answers from memory or with one small write. */
const PATIENCE_MS = 60_000

type Target = Pick<Context, 'dir' | 'signal'>

export interface Request {
  query?: Record<string, string | number | bigint | boolean | string[] | undefined>
  json?: unknown
  body?: Body
  /** Asks for progress lines, and lifts the deadline. */
  onProgress?: (progress: Progress) => void
  /** Lifts the deadline, for a call whose time grows with the model. */
  slow?: boolean
}

export function modelPath(model: string, ...rest: string[]): string {
  return ['models', model, ...rest].map(encodeURIComponent).join('/')
}

function fromJson({ code, message, details }: ErrorJson): WeightSyncError {
  return new WeightSyncError(isErrorCode(code) ? code : 'internal', message, { details })
}

async function lost({ dir, signal }: Target, cause: unknown): Promise<unknown> {
  if (signal.aborted) return signal.reason
  if (cause instanceof WeightSyncError) return cause
  if ((cause as NodeJS.ErrnoException)?.syscall === 'connect') return noDaemon(dir, cause)
  const message = 'The daemon went away before it had answered. See its log.'
  return new WeightSyncError('no_daemon', message, { cause, details: { reached: true } })
}

/** Returns what went wrong in reading the body. A write fails only when the reply has more to say. */
async function upload(request: ClientRequest, { chunks }: Body): Promise<unknown> {
  try {
    for await (const chunk of chunks) await writeChunk(request, chunk)
    request.end()
    return undefined
  } catch (error) {
    if (request.destroyed || hasCode(error, 'aborted')) return undefined
    request.destroy()
    return error
  }
}

/** Sends a request and gives its reply to `read`. The upload stops when `read` settles, so a refusal ends it early. */
async function exchange<T>(
  target: Target,
  route: string,
  { query = {}, json, body, onProgress, slow }: Request,
  read: (response: IncomingMessage) => Promise<T>,
): Promise<T> {
  const { socket, token } = await findEndpoint(target.dir)
  const [method, path] = route.split(' ')
  const parameters = Object.entries(query).flatMap(([key, value]) =>
    [value ?? []].flat().map((item) => `${key}=${encodeURIComponent(String(item))}`),
  )
  const request = httpRequest({
    socketPath: socket,
    method,
    path: `/v1/${path}${parameters.length > 0 ? `?${parameters.join('&')}` : ''}`,
    signal: target.signal,
    agent: false,
    headers: {
      ...(token && { authorization: `Bearer ${token}` }),
      ...(body && { 'content-length': body.length }),
      ...(onProgress && { accept: 'application/x-ndjson' }),
    },
  })
  if (!onProgress && !slow) {
    const message = `The daemon has not answered for ${PATIENCE_MS / 1000} s. Check that it is not suspended.`
    request.setTimeout(PATIENCE_MS, () => request.destroy(new WeightSyncError('timeout', message)))
  }
  const replied = new Promise<IncomingMessage>((resolve, reject) => request.on('response', resolve).on('error', reject))
  const uploaded = body && upload(request, body)
  if (!body) request.end(json === undefined ? undefined : toJson(json))
  try {
    const response = await replied.catch(async (error) => Promise.reject(await lost(target, error)))
    return await (response.statusCode === 200 ? read(response) : readReply<never>(target, response))
  } catch (error) {
    request.destroy()
    throw (await uploaded) ?? (target.signal.aborted ? target.signal.reason : error)
  } finally {
    request.destroy()
    await uploaded
  }
}

/** Not `readline`, which throws an error of the stream's that comes after the last line was taken. */
async function* linesOf(response: IncomingMessage): AsyncGenerator<string> {
  let rest = ''
  for await (const text of response.setEncoding('utf8')) {
    const lines: string[] = text.split('\n')
    lines[0] = rest + lines[0]
    rest = lines.pop() as string
    yield* lines
  }
}

async function readReply<T>(target: Target, response: IncomingMessage, onProgress?: Request['onProgress']): Promise<T> {
  try {
    for await (const text of linesOf(response)) {
      const line = JSON.parse(text)
      if (response.statusCode !== 200) throw fromJson(line)
      if (!onProgress) return line
      if (line.event === 'result') return line.result
      if (line.event === 'error') throw fromJson(line.error)
      if (line.event === 'progress') onProgress(line)
    }
  } catch (error) {
    throw await lost(target, error)
  }
  throw await lost(target, undefined)
}

/** `route` is a method and a path after `/v1/`, as in `GET status`. */
export function call<T>(target: Target, route: string, request: Request = {}): Promise<T> {
  return exchange(target, route, request, (response) => readReply<T>(target, response, request.onProgress))
}

/** The body is open until `read` settles. */
export function download<T>(
  target: Target,
  path: string,
  query: Request['query'],
  read: (response: IncomingMessage) => Promise<T>,
): Promise<T> {
  return exchange(target, `GET ${path}`, { query, slow: true }, read)
}
