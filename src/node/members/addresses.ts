import { isIP } from 'node:net'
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

export function parseAddress(address: string): Multiaddr {
  const parsed = tryParse(address)
  if (parsed) return parsed
  throw new WeightSyncError(
    'bad_argument',
    `${shown(address)} is not a multiaddr. One looks like /ip4/192.0.2.7/tcp/7447 or /dns4/trainer.example/tcp/7447.`,
  )
}

export function splitHostPort(text: string): { host?: string; port: number } | undefined {
  const [, bracketed, plain, port] = /^(?:(?:\[([\w:.%]+)\]|([\w.-]*)):)?(\d{1,5})$/.exec(text.trim()) ?? []
  return Number(port) <= 65_535 ? { host: bracketed || plain || undefined, port: Number(port) } : undefined
}

export function parseVia(text: string): { host: string; port: number } {
  const { host, port } = splitHostPort(String(text)) ?? {}
  if (host && port && (isIP(host) || !/^[\d.]+$|:/.test(host))) return { host, port }
  throw new WeightSyncError(
    'bad_argument',
    `${shown(String(text))} is not HOST:PORT, such as weights.example:7447, 10.0.0.5:7447 or [fd00::5]:7447.`,
  )
}

/** A ticket that was put in the wrong place is still a secret. */
function shown(text: string): string {
  return /wst\d/.test(text) ? 'A ticket' : quote(text)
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
