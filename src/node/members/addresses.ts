import { isIP } from 'node:net'
import { unescape as unescapeText } from 'node:querystring'
import { peerIdFromString } from '@libp2p/peer-id'
import { type Multiaddr, multiaddr } from '@multiformats/multiaddr'
import { quote, WeightSyncError } from '../../errors.js'

export function tryParse(address: string): Multiaddr | undefined {
  try {
    return address.startsWith('/') ? multiaddr(address) : undefined
  } catch {
    return undefined
  }
}

const WEBSOCKET =
  /^\/(?:ip[46]|dns[46]?)\/([^/]+)\/tcp\/(\d+)\/(ws|tls\/ws|wss)(?:\/http-path\/([^/]+))?(?:\/p2p\/\w+)?$/

/** The multiaddr of a TCP port. */
export const tcpAddress = (host: string, port: number | string): string =>
  `/${isIP(host) ? `ip${isIP(host)}` : 'dns'}/${host}/tcp/${port}`

/** The URL of a WebSocket multiaddr, and nothing for any other. */
export function urlOf(address: string): URL | undefined {
  const [, host, port, kind, path = ''] = WEBSOCKET.exec(address) ?? []
  const url = host && URL.parse(`${kind === 'ws' ? 'ws' : 'wss'}://${isIP(host) === 6 ? `[${host}]` : host}:${port}`)
  return url ? Object.assign(url, { pathname: `/${unescapeText(path)}` }) : undefined
}

/** A ws:// or wss:// URL as a multiaddr. Any other text stays as it is. */
function fromUrl(text: string): string {
  const url = /^wss?:\/\/[^/?#@]+(\/[^?#]*)?$/i.test(text) && URL.parse(text)
  if (!url) return text
  const [kind, port] = url.protocol === 'ws:' ? ['ws', 80] : ['tls/ws', 443]
  const path = url.pathname === '/' ? '' : `/http-path/${encodeURIComponent(url.pathname.slice(1))}`
  return `${tcpAddress(url.hostname.replace(/[[\]]/g, ''), url.port || port)}/${kind}${path}`
}

/** A multiaddr, or the URL of a WebSocket. */
export function parseAddress(address: string): Multiaddr {
  const parsed = tryParse(fromUrl(address))
  if (parsed) return parsed
  throw new WeightSyncError(
    'bad_argument',
    `${shown(address)} is not an address, such as /ip4/192.0.2.7/tcp/7447, /dns4/trainer.example/tcp/7447 or wss://weights.example/mesh.`,
  )
}

export function splitHostPort(text: string): { host?: string; port: number } | undefined {
  const [, bracketed, plain, port] = /^(?:(?:\[([\w:.%]+)\]|([\w.-]*)):)?(\d{1,5})$/.exec(text.trim()) ?? []
  return Number(port) <= 65_535 ? { host: bracketed || plain || undefined, port: Number(port) } : undefined
}

/** A WebSocket's name is left for its dial to resolve, since behind a proxy only the proxy can. */
export function parseVia(text: string): { host: string; port: number } | { address: string } {
  const address = fromUrl(String(text).trim())
  if (urlOf(address) && tryParse(address)) return { address }
  const { host, port } = splitHostPort(String(text)) ?? {}
  if (host && port && (isIP(host) || !/^[\d.]+$|:/.test(host))) return { host, port }
  throw new WeightSyncError(
    'bad_argument',
    `${shown(String(text))} is not HOST:PORT or a WebSocket's URL, such as weights.example:7447, [fd00::5]:7447 or wss://weights.example/mesh.`,
  )
}

/** A ticket or a password that was put in the wrong place is still a secret. */
function shown(text: string): string {
  return /wst\d/.test(text) ? 'A ticket' : text.includes('@') ? 'An address with a user' : quote(text)
}

/** The peer id that an address ends in, or an empty string. */
export function peerOfAddress(address: string): string {
  return (
    tryParse(address)
      ?.getComponents()
      .findLast(({ name }) => name === 'p2p')?.value ?? ''
  )
}

export function parsePeer(text: string): string {
  try {
    return peerIdFromString(peerOfAddress(text) || text).toString()
  } catch (cause) {
    throw new WeightSyncError('bad_argument', `${shown(text)} is not a peer id. \`weightsync id\` prints a node's.`, {
      cause,
    })
  }
}
