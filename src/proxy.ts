// The HTTP proxy through which WebSockets and S3 are reached. No message repeats more of it than its host and port.
import type { AgentOptions } from 'node:http'
import type { HttpsProxyAgent } from 'https-proxy-agent'
import { getProxyForUrl } from 'proxy-from-env'
import { WeightSyncError } from './errors.js'

/** As curl does, it takes a bare HOST:PORT for plain HTTP. */
export function parseProxy(text: string, what = 'The proxy'): URL {
  const given = String(text).trim()
  const url = URL.parse(given.includes('://') ? given : `http://${given}`)
  const isBare = url && `${url.pathname}${url.search}${url.hash}` === '/'
  if (isBare && /^https?:$/.test(url.protocol) && !/%(?![\da-f]{2})/i.test(url.href)) return url
  throw new WeightSyncError(
    'bad_argument',
    `${what} must be http://HOST:PORT or https://HOST:PORT, with USER:PASSWORD@ before the host if need be. Write a / ? # or % in a password as %2F %3F %23 or %25.`,
  )
}

/** The one that was given, or else that of HTTPS_PROXY, unless NO_PROXY names the target. */
export function proxyFor(target: URL, given: string | undefined): URL | undefined {
  if (given !== undefined) return parseProxy(given)
  const set = process.env.https_proxy || process.env.HTTPS_PROXY
  return set && getProxyForUrl(`https://${target.host}`) ? parseProxy(set, 'HTTPS_PROXY') : undefined
}

export async function agentOf(
  proxy: URL,
  options: AgentOptions & { signal?: AbortSignal },
): Promise<HttpsProxyAgent<string>> {
  return new (await import('https-proxy-agent')).HttpsProxyAgent(proxy, options)
}

/** Nothing, if the proxy's answer to CONNECT has opened the tunnel. */
export function proxyRefusal({ host }: URL, status: number): WeightSyncError | undefined {
  if (status === 200) return undefined
  const remedy = [401, 407].includes(status)
    ? 'Check the user and password in --proxy or HTTPS_PROXY.'
    : 'Check that it allows CONNECT to that host and port, and that they answer.'
  return new WeightSyncError('unreachable', `The proxy at ${host} has answered ${status}. ${remedy}`)
}
