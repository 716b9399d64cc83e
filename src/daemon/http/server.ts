import { once } from 'node:events'
import { createServer } from 'node:http'
import type { AddressInfo } from 'node:net'
import type { WeightSync } from '../../node/api.js'
import { whyNotReady } from './readiness.js'

export async function startHttp(
  node: WeightSync,
  { host, port }: { host: string; port: number },
): Promise<{ url: string; close(): Promise<void> }> {
  const server = createServer((request, response) => {
    const reasons = request.url === '/readyz' ? whyNotReady(node.status()) : []
    const known = request.url === '/readyz' || request.url === '/healthz'
    response.writeHead(known ? (reasons.length > 0 ? 503 : 200) : 404, { 'content-type': 'text/plain; charset=utf-8' })
    response.end(known ? `${reasons.join('\n') || 'ok'}\n` : '')
  })
  await once(server.listen({ host, port }), 'listening')
  return {
    url: `http://${host.includes(':') ? `[${host}]` : host}:${(server.address() as AddressInfo).port}`,
    close: () => new Promise((resolve) => server.close(() => resolve()).closeAllConnections()),
  }
}
