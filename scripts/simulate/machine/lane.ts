import { toWeightSyncError, WeightSyncError } from '../../../src/errors.js'
import { FRAME_HEADER_BYTES, messageName } from '../../../src/framing/frames.js'
import type { Lane, TransportListener } from '../../../src/node/mesh/transport.js'
import type { Meter, Pace } from '../../../src/streams/bounded-stream.js'
import { payloadOfReply } from '../../../src/streams/client.js'
import { type Incoming, replyTo } from '../../../src/streams/handler.js'
import type { Sequence } from './network.js'
import type { Socket } from './socket.js'

const PACKET_BYTES = 32 * 1024

interface Frame {
  type: number
  payload: Uint8Array
}
type Screen = (length: number) => void
type Server = Awaited<ReturnType<TransportListener['accept']>>

/** Both ends of one stream. The far end's frames go through the node's own screening and replying. */
export class SimulatedLane implements Lane {
  failure: WeightSyncError | undefined
  readonly #near: Socket
  readonly #far: Socket
  readonly #meter: Meter
  readonly #waiting: (PromiseWithResolvers<Frame> & { screen?: Screen })[] = []
  readonly #out: Sequence = { lastAt: 0 }
  readonly #back: Sequence = { lastAt: 0 }
  #writing: Promise<unknown> = Promise.resolve()
  #serving: Promise<void> | undefined
  #server: Server | undefined
  #hasEnded = false

  constructor(socket: Socket, meter: Meter) {
    this.#near = socket
    this.#far = socket.other
    this.#meter = meter
    socket.onClose.add(this.#closed)
    if (!socket.isOpen) this.#closed()
  }

  async request(type: number, parts: readonly Uint8Array[], screen?: Screen): Promise<Uint8Array> {
    return payloadOfReply(type, await this.exchange(type, parts, screen))
  }

  async exchange(type: number, parts: readonly Uint8Array[], screen?: Screen): Promise<Frame> {
    if (this.failure) throw this.failure
    const frame = { type, payload: Buffer.concat(parts) }
    const pending = Promise.withResolvers<Frame>()
    this.#waiting.push({ ...pending, screen })
    const received = (bytes: number): void => this.#server?.meter.received(bytes)
    this.#writing = this.#writing.then(() =>
      this.#carry(this.#near, frame, this.#meter, received, () => this.#arrived(frame)),
    )
    return pending.promise
  }

  close(error: WeightSyncError): void {
    if (this.failure) return
    this.failure = error
    this.#near.onClose.delete(this.#closed)
    for (const { reject } of this.#waiting.splice(0)) reject(error)
    this.#near.send(0, this.#out, this.#end)
  }

  readonly #closed = (): void => this.close(this.#near.closedError)

  readonly #end = (): void => {
    if (this.#hasEnded) return
    this.#hasEnded = true
    this.#far.onClose.delete(this.#end)
    this.#far.send(0, this.#back, this.#closed)
    void this.#serving?.then(() => this.#server?.ended())
  }

  /** Says whether all of it has left. */
  async #carry(
    from: Socket,
    frame: Frame,
    meter: Meter,
    received: (bytes: number) => void,
    arrived: () => void,
    pace?: Pace,
  ): Promise<boolean> {
    const isOut = from === this.#near
    const total = FRAME_HEADER_BYTES + frame.payload.length
    from.owner.count(messageName(frame.type) ?? 'push', total)
    for (let left = total; left > 0; left -= PACKET_BYTES) {
      const bytes = Math.min(left, PACKET_BYTES)
      const isLast = bytes === left
      if (pace) await pace(bytes)
      if (!from.isOpen || (isOut ? this.failure : this.#hasEnded)) return false
      meter.sent(bytes)
      const leavesIn = from.send(bytes, isOut ? this.#out : this.#back, () => {
        received(bytes)
        if (isLast) arrived()
      })
      if (leavesIn > 1) await from.owner.env.wait(leavesIn)
    }
    return true
  }

  #arrived(frame: Frame): void {
    const { env, unanswered } = this.#far.owner
    unanswered.set(frame, env.now())
    this.#serving = (this.#serving ?? this.#accept())
      .then(() => this.#serve(frame))
      .finally(() => unanswered.delete(frame))
  }

  async #accept(): Promise<void> {
    this.#far.onClose.add(this.#end)
    this.#server = await this.#far.owner.listener?.accept(this.#far).catch(() => undefined)
    if (!this.#server) this.#end()
  }

  async #serve({ type, payload }: Frame): Promise<void> {
    const server = this.#server
    if (!server || this.#hasEnded) return
    const header = { type, length: payload.length }
    let incoming: Incoming = { header, payload }
    let answered: (() => void) | undefined
    try {
      answered = server.screen(header)
    } catch (error) {
      incoming = { type, bytes: payload.length, start: payload.subarray(0, 4), error }
    }
    const { parts, pace, done, ...reply } = await replyTo(incoming, server)
    const frame = { type: reply.type, payload: Buffer.concat(parts) }
    const written = await this.#carry(
      this.#far,
      frame,
      server.meter,
      this.#meter.received,
      () => this.#replied(frame),
      pace,
    ).catch(() => false)
    done?.(written)
    answered?.()
    if (!written) this.#end()
  }

  #replied(frame: Frame): void {
    if (this.failure) return
    try {
      if (this.#waiting.length === 0) throw new WeightSyncError('internal', 'A reply came to no request.')
      this.#waiting[0].screen?.(frame.payload.length)
      this.#waiting.shift()?.resolve(frame)
    } catch (error) {
      this.close(toWeightSyncError(error))
    }
  }
}
