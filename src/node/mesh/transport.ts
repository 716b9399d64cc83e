// All that a node asks of the network. libp2p/ has the real one, and the simulator has another.
import type { WeightSyncError } from '../../errors.js'
import type { Ack } from '../../framing/ack.js'
import type { Meter } from '../../streams/bounded-stream.js'
import type { PushPayload } from '../../streams/client.js'
import type { Responder } from '../../streams/handler.js'

/** One stream with many requests in flight, answered in order. After any failure it is spent. */
export interface Lane {
  readonly failure: WeightSyncError | undefined
  /**
   * Gives the reply's payload. An ack in its place is thrown, as the refusal that it is. `screen` is told the reply's
   * length before room is made for it, and fails the lane if it throws.
   */
  request(type: number, parts: readonly Uint8Array[], screen?: (length: number) => void): Promise<Uint8Array>
  /** Every open request fails with this error. */
  close(error: WeightSyncError): void
}

/** Encrypted, to a peer that has proved its id. */
export interface Connection {
  readonly peer: string
  readonly isOutbound: boolean
  readonly isOpen: boolean
  openLane(meter: Meter): Lane
  abort(reason: Error): void
}

export interface TransportListener {
  /** A peer has opened a stream. Gives who answers its frames, or throws to refuse it. */
  accept(connection: Connection): Promise<Responder & { ended(): void }>
  closed(connection: Connection): void
  /** A peer was seen on the local network. */
  discovered(peer: string): void
  addressesChanged(): void
}

export interface PushOptions {
  meter: Meter
  signal: AbortSignal
  onBytes?: (done: number) => void
}

export interface Transport {
  /** Whether bytes that have been written may still be in use afterwards. */
  readonly keepsSentBytes: boolean
  /** Each ends in this node's peer id. */
  addresses(): string[]
  /** From now on others are answered. */
  listen(listener: TransportListener): Promise<void>
  /** All IP addresses of a name, as of now. */
  resolve(host: string): Promise<string[]>
  /** The connection is to that peer, or with '' to whoever is there. Or else it fails with `unreachable`. */
  dial(peer: string, addresses: readonly string[], signal: AbortSignal): Promise<Connection>
  connections(): Connection[]
  /** One frame to whoever is at the address. A refusal is an ack too. */
  push(address: string, payload: PushPayload, options: PushOptions): Promise<Ack>
  /** Drops what was noted of a peer that will not be dialled again. */
  forget(peer: string): Promise<void>
  /** Ends the streams that it serves, and answers no more. */
  close(): Promise<void>
}
