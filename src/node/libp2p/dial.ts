import { connect, type TcpNetConnectOpts } from 'node:net'
import type { Connection } from '@libp2p/interface'
import type { ConnectionManager } from '@libp2p/interface-internal'
import type { Multiaddr } from '@multiformats/multiaddr'
import { raceSignal } from 'race-signal'
import { systemClock } from '../../clock.js'
import { printable, WeightSyncError } from '../../errors.js'
import { JobQueue } from '../../job-queue.js'
import { tryParse, urlOf } from '../members/addresses.js'
import { sharedController, sleep, withSignals } from '../runtime/waiting.js'

const DIAL_MS = 20_000
const KNOCK_MS = 8000
/** A WebSocket may be in reach only through a proxy, so after this it is dialled though its knock has no answer. */
const PROXY_AFTER_MS = 1000

/** For TCP to another machine, which may never answer. */
function endpointOf(target: Multiaddr): TcpNetConnectOpts | undefined {
  const [, kind, host, port] = /^\/(ip[46]|dns[46]?)\/([^/]+)\/tcp\/(\d+)/.exec(String(target)) ?? []
  if (!kind || /^(127\.[\d.]+|::1)$/.test(host)) return undefined
  return { host, port: Number(port), family: Number(kind.at(-1)) || 0 }
}

/** Opens a socket and closes it, to see whether anything listens there. */
function knock(endpoint: TcpNetConnectOpts, signal: AbortSignal): Promise<void> {
  const socket = connect({ ...endpoint, timeout: KNOCK_MS })
  const answer = new Promise<void>((resolve, reject) => {
    socket.on('connect', resolve).on('error', reject)
    socket.on('timeout', () => reject(new Error('no answer in time')))
  })
  return raceSignal(answer, signal).finally(() => socket.destroy())
}

/**
 * libp2p tries addresses one by one, for seconds each, and would never get past those of a machine's container bridges
 * and cluster fabrics. So this knocks on all at once, and dials them in the order in which they answer.
 */
async function dialInTurn(
  dial: (targets: Multiaddr[]) => Promise<Connection>,
  targets: Multiaddr[],
  signal: AbortSignal,
): Promise<Connection> {
  const others = targets.filter((target) => !endpointOf(target))
  if (targets.length - others.length < 2) return dial(targets)
  const knocking = sharedController()
  const turns = new JobQueue()
  const attempts = targets.flatMap((target) => {
    const endpoint = endpointOf(target)
    const dialOnce = async (): Promise<Connection> => {
      knocking.signal.throwIfAborted()
      const connection = await dial([target])
      knocking.abort()
      return connection
    }
    if (!endpoint) return []
    const signs = [knock(endpoint, knocking.signal)]
    if (urlOf(String(target))) signs.push(sleep(systemClock, PROXY_AFTER_MS, knocking.signal))
    return Promise.any(signs).then(() => turns.run(dialOnce))
  })
  try {
    return await raceSignal(Promise.any(attempts), signal)
  } catch (error) {
    if (others.length === 0 || signal.aborted) throw error
    return await dial(others).catch(() => Promise.reject(error))
  } finally {
    knocking.abort()
  }
}

const causesOf = (error: unknown): unknown[] =>
  error instanceof AggregateError ? error.errors.flatMap(causesOf) : [error]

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
    const deadline = { clock: systemClock, ms: DIAL_MS, error: () => new Error('no answer in time') }
    return await withSignals(
      [signal],
      (either) => dialInTurn((some) => connections.openConnection(some, { signal: either }), targets, either),
      deadline,
    )
  } catch (cause) {
    signal.throwIfAborted()
    const causes = causesOf(cause)
    // A WebSocket's own says what to do.
    const named = causes.find((each) => each instanceof WeightSyncError)
    if (named) throw named
    const reason = printable(String((causes[0] as Error | undefined)?.message ?? cause))
    throw new WeightSyncError(
      'unreachable',
      `Cannot reach ${peer || 'a peer'} at ${printable([...bare].join(', '))} (${reason}). Check that it runs, and that its port is open.`,
      { cause },
    )
  }
}
