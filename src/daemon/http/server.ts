// The read-only HTTP server of `run --http`.
import { once } from 'node:events'
import { createServer, type IncomingMessage } from 'node:http'
import { type AddressInfo, BlockList, isIP, isIPv6 } from 'node:net'
import { printable, quote, toWeightSyncError, WeightSyncError } from '../../errors.js'
import type { WeightSync } from '../../node/api.js'
import { whyApart, whyNotReady } from '../explain-readiness.js'
import { namesOf, withNames } from '../log/peer-names.js'
import { redact } from '../log/redact.js'
import { Observer } from '../observer.js'
import { Metrics } from './metrics.js'
import { overviewOf } from './overview.js'
import { renderPage } from './page/page.js'
import { SCRIPT } from './page/script.js'
import { ICON, STYLE } from './page/style.js'

interface Reply {
  status?: number
  type?: string
  body: string
}

const MAX_CONNECTIONS = 256
const REQUEST_MS = 10_000
const HEADERS = {
  allow: 'GET, HEAD',
  'cache-control': 'no-store',
  'content-security-policy':
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
  'cross-origin-resource-policy': 'same-origin',
  'referrer-policy': 'no-referrer',
  'x-content-type-options': 'nosniff',
}

const LOOPBACK = new BlockList()
LOOPBACK.addSubnet('127.0.0.0', 8)
LOOPBACK.addAddress('::1', 'ipv6')

const isLoopback = (address: string): boolean =>
  isIP(address) !== 0 && LOOPBACK.check(address, isIPv6(address) ? 'ipv6' : 'ipv4')

/** Any port will do, because a tunnel may have changed it. */
function namesThisMachine(header: string, ownName: string): boolean {
  const [, bracketed, plain] = /^(?:\[([\da-f:.]+)\]|([\w.-]+))(?::\d*)?$/.exec(header.toLowerCase()) ?? []
  const name = bracketed ?? plain ?? ''
  return name === 'localhost' || name === ownName.toLowerCase() || isLoopback(name)
}

type Route = (query: URLSearchParams) => Reply | Promise<Reply>

function routesOf(node: WeightSync, metrics: Metrics, observer: Observer): Map<string, Route> {
  const readiness = (): Reply => {
    const status = node.status()
    const names = namesOf(status)
    const lines = [...whyNotReady(status), ...whyApart(status)].map((line) => withNames(line, names))
    return {
      status: status.ready ? 200 : 503,
      body: `${[status.ready ? 'ready' : 'not ready', ...lines].join('\n')}\n`,
    }
  }
  const page: Route = async (query) => ({
    type: 'text/html; charset=utf-8',
    body: renderPage(await overviewOf(node, observer, query.get('model') ?? undefined)),
  })
  return new Map<string, Route>([
    ['/', page],
    ['/page.js', () => ({ type: 'text/javascript; charset=utf-8', body: SCRIPT })],
    ['/page.css', () => ({ type: 'text/css; charset=utf-8', body: STYLE })],
    ['/icon.svg', () => ({ type: 'image/svg+xml', body: ICON })],
    ['/healthz', () => ({ body: 'ok\n' })],
    ['/readyz', readiness],
    ['/metrics', async () => ({ type: metrics.contentType, body: await metrics.render() })],
  ])
}

/** Fails with `cannot_listen`. `url` has the port that it got. */
export async function startHttp(
  node: WeightSync,
  { host, port }: { host: string; port: number },
  observer = new Observer(node),
): Promise<{ url: string; close(): Promise<void> }> {
  const server = createServer({
    headersTimeout: REQUEST_MS,
    requestTimeout: REQUEST_MS,
    connectionsCheckingInterval: REQUEST_MS,
  })
  server.maxConnections = MAX_CONNECTIONS
  await once(server.listen({ host, port }), 'listening').catch((cause: Error) => {
    const message = `Cannot serve HTTP on port ${port} of ${quote(host)}: ${printable(cause.message)}. Choose another with --http.`
    throw new WeightSyncError('cannot_listen', message, { cause })
  })
  const bound = server.address() as AddressInfo
  const metrics = new Metrics(node, observer)
  const routes = routesOf(node, metrics, observer)

  async function answer({ method, url = '', headers }: IncomingMessage): Promise<Reply> {
    // A web page elsewhere can point its own name at loopback, but its requests then carry that name.
    if (isLoopback(bound.address) && headers.host !== undefined && !namesThisMachine(headers.host, host))
      return { status: 403, body: 'On loopback, the Host header must be localhost or a loopback address.\n' }
    if (method !== 'GET' && method !== 'HEAD') return { status: 405, body: 'This server is read-only.\n' }
    const [path] = url.split('?')
    const route = routes.get(path)
    return route
      ? route(new URLSearchParams(url.slice(path.length)))
      : { status: 404, body: 'Not found. Try /, /healthz, /readyz or /metrics.\n' }
  }
  const failure = (cause: unknown): Reply => {
    const { code, message, retryable } = toWeightSyncError(cause)
    return { status: retryable ? 503 : 500, body: `${code}: ${printable(message)}\n` }
  }
  server.on('request', async (request, response) => {
    const { status = 200, type = 'text/plain; charset=utf-8', body } = await answer(request).catch(failure)
    const bytes = Buffer.from(redact(body))
    response.writeHead(status, { ...HEADERS, 'content-type': type, 'content-length': bytes.length }).end(bytes)
  })
  // A failed accept, as when file descriptors run out, must not end the daemon.
  server.on('error', () => {})

  const shown = { '0.0.0.0': '127.0.0.1', '::': '::1' }[bound.address] ?? bound.address
  return {
    url: `http://${isIPv6(shown) ? `[${shown}]` : shown}:${bound.port}/`,
    close: () => {
      metrics.close()
      return new Promise((resolve) => server.close(() => resolve()).closeAllConnections())
    },
  }
}
