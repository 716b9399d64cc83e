import { raceSignal } from 'race-signal'
import { WeightSyncError } from '../../../src/errors.js'
import { type Ack, decodeAck } from '../../../src/framing/ack.js'
import { WEIGHT_SYNC } from '../../../src/framing/frames.js'
import { peerOfAddress } from '../../../src/node/members/addresses.js'
import type { Connection, PushOptions, Transport, TransportListener } from '../../../src/node/mesh/transport.js'
import { withSignals } from '../../../src/node/runtime/waiting.js'
import type { PushPayload } from '../../../src/streams/client.js'
import type { SimulatedEnv } from './env.js'
import { SimulatedLane } from './lane.js'
import type { Network, Port } from './network.js'
import { type Endpoint, Socket } from './socket.js'

/** As the real transport's. */
const DIAL_MS = 20_000
const ACK_MS = 120_000

interface TransportNeeds extends Pick<Endpoint, 'peer' | 'env' | 'port' | 'count'> {
  network: Network
  listens: boolean
  /** The machine at an address, and the process that listens there. */
  find(ip: string): { port: Port; transport: SimulatedTransport | undefined } | undefined
}

/** One process's part of the simulated network. */
export class SimulatedTransport implements Transport, Endpoint {
  readonly keepsSentBytes = false
  readonly peer: string
  readonly env: SimulatedEnv
  readonly port: Port
  readonly count: Endpoint['count']
  readonly sockets = new Set<Socket>()
  readonly unanswered = new Map<object, number>()
  listener: TransportListener | undefined
  readonly #needs: TransportNeeds

  constructor(needs: TransportNeeds) {
    this.#needs = needs
    this.peer = needs.peer
    this.env = needs.env
    this.port = needs.port
    this.count = needs.count
  }

  addresses(): string[] {
    return this.#needs.listens ? [`/ip4/${this.port.ip}/tcp/7447/p2p/${this.peer}`] : []
  }

  async listen(listener: TransportListener): Promise<void> {
    this.listener = listener
  }

  async resolve(host: string): Promise<string[]> {
    await this.env.wait(2 * this.port.latencyMs)
    const ips = /^[\d.]+$/.test(host) ? [host] : this.#needs.network.names.get(host)?.()
    if (ips?.length) return ips
    throw Object.assign(new Error(`No address has the name ${host}.`), { code: 'ENOTFOUND' })
  }

  async dial(peer: string, addresses: readonly string[], signal: AbortSignal): Promise<Socket> {
    const { network, find } = this.#needs
    const open = [...this.sockets].find((socket) => socket.peer === peer)
    if (open) return open
    const ip = addresses.find((address) => peerOfAddress(address) === peer)?.split('/')[2] ?? ''
    const { port } = find(ip) ?? {}
    const isInReach = (): boolean =>
      !!port?.isPowered && !network.isCut(this.port, port) && !network.isCut(port, this.port)
    const wait = (ms: number): Promise<void> => raceSignal(this.env.wait(ms), signal)
    // The first packet is sent again after 1, 3, 7 and 15 s.
    let waited = 0
    for (; port && !isInReach() && waited < DIAL_MS; waited = 2 * waited + 1000)
      await wait(Math.min(waited + 1000, DIAL_MS - waited))
    await wait(6 * (this.port.latencyMs + (port?.latencyMs ?? 0)))
    const other = find(ip)?.transport
    if (waited < DIAL_MS && isInReach() && other?.listener && other !== this && other.#answersAs(peer))
      return new Socket(network, this, other)
    throw new WeightSyncError('unreachable', `Cannot reach ${peer} at ${ip}.`)
  }

  /** A dial to no peer in particular finds one that listens. */
  #answersAs(peer: string): boolean {
    return this.#needs.listens && (peer || this.peer) === this.peer
  }

  connections(): Connection[] {
    return [...this.sockets]
  }

  async push(address: string, { chunks }: PushPayload, { meter, signal }: PushOptions): Promise<Ack> {
    const lane = new SimulatedLane(await this.dial(peerOfAddress(address), [address], signal), meter)
    const parts: Uint8Array[] = []
    for await (const chunk of chunks) parts.push(chunk)
    const deadline = { clock: this.env, ms: ACK_MS, error: () => new WeightSyncError('timeout', 'No ack came.') }
    const reply = withSignals([signal], (waiting) => raceSignal(lane.exchange(WEIGHT_SYNC, parts), waiting), deadline)
    return decodeAck(
      (await reply.finally(() => lane.close(new WeightSyncError('aborted', 'The push has ended.')))).payload,
    )
  }

  async forget(): Promise<void> {}

  /** The kernel resets what a process leaves open, unless the machine has lost its power. */
  async close(): Promise<void> {
    this.listener = undefined
    for (const socket of this.sockets) socket.abort()
  }
}
