import { randomBytes, timingSafeEqual } from 'node:crypto'
import { createServer, type IncomingMessage } from 'node:http'
import { setTimeout as sleep } from 'node:timers/promises'
import { type ErrorCode, quote, toWeightSyncError, WeightSyncError } from '../../errors.js'
import { nameField } from '../../history/records/record.js'
import type { Problem } from '../../node/api.js'
import type { HostedNode } from '../../node/daemon-api.js'
import { Observer } from '../observer.js'
import { STALL_MS } from './byte-reader.js'
import type { Route } from './call.js'
import { Call, percentDecode } from './call.js'
import { openEndpoint } from './endpoint.js'
import { readOnly } from './read-only.js'
import { createRoutes } from './routes.js'

/** A client that names a revision must name this one. */
const REVISION = 2
/** How long calls get to send their last reply when the daemon stops. */
const GRACE_MS = 1000
/** Not refusals, so not logged. */
const UNREMARKABLE: ErrorCode[] = ['aborted', 'stopped', 'not_found']

export interface ControlOptions {
  dir: string
  onProblem(problem: Omit<Problem, 'time'>): void
  observer?: Observer
  stallMs?: number
  /** By default only on Windows, where a pipe has no file mode. */
  token?: string
  /** Serves only what changes nothing, to any user, with its socket in this folder. */
  readers?: string
}

/** Works on the path as it was sent, since `..` may be a name. */
function findRoute(routes: Record<string, Route>, { method, url = '' }: IncomingMessage): [Route, string[]] {
  const [path] = url.split('?')
  const segments = `${method} ${path}`.split('/')
  for (const [pattern, route] of Object.entries(routes)) {
    const parts = pattern.split('/')
    if (parts.length !== segments.length || parts.some((part, at) => part !== '*' && part !== segments[at])) continue
    return [route, segments.filter((_, at) => parts[at] === '*').map(percentDecode)]
  }
  throw new WeightSyncError('not_found', `There is no route ${quote(`${method} ${path}`)}. See docs/control-api.md.`)
}

/** What a call that has failed was to add to a model, if that belongs among the node's problems. */
function workOf({ url = '' }: IncomingMessage, { code, details }: WeightSyncError): string | undefined {
  const [, route, query = ''] = /^\/v1\/models\/[^/]+\/(versions|contributions|rollback)(?:\?(.*))?$/.exec(url) ?? []
  // A client sends its weights whole after that.
  const isRoutine = code === 'head_moved' && new URLSearchParams(query).has('since')
  // A contribution that got an id has been stored, and the node itself reports what becomes of it.
  if (UNREMARKABLE.includes(code) || isRoutine || (route === 'contributions' && details.id)) return undefined
  return { versions: 'publish', contributions: 'contribution', rollback: 'rollback' }[route]
}

function checkToken({ headers }: IncomingMessage, token: string): void {
  const [given, expected] = [headers.authorization ?? '', `Bearer ${token}`].map((text) => Buffer.from(text))
  if (given.length === expected.length && timingSafeEqual(given, expected)) return
  throw new WeightSyncError('forbidden', 'Send the token in control.json as "Authorization: Bearer TOKEN".')
}

function checkRevision(given: string | undefined): void {
  if (given === undefined || given === String(REVISION)) return
  const older = Number(given) > REVISION ? 'daemon' : 'client'
  const message = `The client speaks revision ${quote(given)} of the control API, and the daemon ${REVISION}. Upgrade the ${older}.`
  throw new WeightSyncError('unsupported_version', message)
}

export async function startControl(node: HostedNode, options: ControlOptions): Promise<{ close(): Promise<void> }> {
  const { dir, readers, onProblem, stallMs = STALL_MS, observer = new Observer(node) } = options
  const token = options.token ?? (process.platform === 'win32' ? randomBytes(32).toString('hex') : undefined)
  const routes = readers ? readOnly(createRoutes(node, dir, observer)) : createRoutes(node, dir, observer)
  const calls = new Map<Call, Promise<void>>()

  async function serve(call: Call, request: IncomingMessage): Promise<void> {
    let model: string | undefined
    try {
      if (token) checkToken(request, token)
      checkRevision(call.header('weightsync-api'))
      const [route, names] = findRoute(routes, request)
      model = readers ? undefined : nameField.safeParse(names[0]).data
      await call.succeed(await route(call, ...names))
    } catch (thrown) {
      const error = toWeightSyncError(call.signal.aborted ? call.signal.reason : thrown)
      const { code, message } = error
      const work = model !== undefined && workOf(request, error)
      // A reader's wait that runs out is no fault of the node's.
      const isOwnWait = code === 'timeout' && request.method === 'GET'
      if (work) node.report(new WeightSyncError(code, `A ${work} failed: ${message}`), { model })
      else if (!UNREMARKABLE.includes(code) && !isOwnWait) onProblem({ code, message })
      await call.fail(error)
    }
  }

  // An upload may wait long for its turn, so its deadline is the reader's and not the server's.
  const server = createServer({ requestTimeout: 0, requireHostHeader: false, maxHeaderSize: 1024 * 1024 })
  server.keepAliveTimeout = 0
  server.on('request', (request, response) => {
    response.setHeader('Weightsync-Api', REVISION)
    const call = new Call(request, response, stallMs)
    calls.set(
      call,
      serve(call, request).finally(() => calls.delete(call)),
    )
  })
  const removeEndpoint = await openEndpoint(server, readers ?? dir, { token, isShared: Boolean(readers) }).catch(
    (error) => {
      server.close()
      throw error
    },
  )

  return {
    async close() {
      const closed = new Promise((resolve) => server.close(resolve))
      const reason = new WeightSyncError('stopped', 'The daemon is stopping. Try again once it is back.')
      for (const call of calls.keys()) call.abort(reason)
      const grace = new AbortController()
      await Promise.race([Promise.all(calls.values()), sleep(GRACE_MS, undefined, grace)])
      grace.abort()
      server.closeAllConnections()
      await closed
      await removeEndpoint()
    },
  }
}
