import type { Connection } from '@libp2p/interface'
import type { ConnectionManager } from '@libp2p/interface-internal'
import { peerIdFromString } from '@libp2p/peer-id'
import { type Multiaddr, multiaddr } from '@multiformats/multiaddr'
import { printable, quote, WeightSyncError } from '../errors.js'
import { withSignals } from './waiting.js'

const DIAL_MS = 20_000

function tryParse(address: string): Multiaddr | undefined {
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

/** A ticket that was put in the wrong place is still a secret. */
export function shown(text: string): string {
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

/** With a `peer`, the connection is to that peer or fails, whatever the addresses say. */
export async function dialAny(
  connections: Pick<ConnectionManager, 'openConnection'>,
  peer: string,
  addresses: readonly string[],
  signal: AbortSignal,
): Promise<Connection> {
  const bare = new Set(addresses.map((address) => address.replace(/\/p2p\/[^/]+$/, '')))
  const targets = [...bare].flatMap((address) => tryParse(peer ? `${address}/p2p/${peer}` : address) ?? [])
  try {
    const deadline = { ms: DIAL_MS, error: () => new Error('no answer in time') }
    return await withSignals(
      [signal],
      (dialSignal) => connections.openConnection(targets, { signal: dialSignal }),
      deadline,
    )
  } catch (cause) {
    signal.throwIfAborted()
    const [first] = cause instanceof AggregateError ? cause.errors : [cause]
    const reason = printable(String((first as Error | undefined)?.message ?? cause))
    throw new WeightSyncError(
      'unreachable',
      `Cannot reach ${peer || 'a peer'} at ${printable([...bare].join(', '))} (${reason}). Check that it runs, and that its port is open.`,
      { cause },
    )
  }
}
