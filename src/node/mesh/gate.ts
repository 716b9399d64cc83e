import type { Connection, Stream } from '@libp2p/interface'
import { formatBytes, WeightSyncError } from '../../errors.js'
import { type FrameHeader, type MessageName, messageName, WEIGHT_SYNC } from '../../framing/frames.js'
import { MAX_MESSAGE_BYTES } from '../../streams/client.js'
import { type Responder, serveStream } from '../../streams/handler.js'
import type { Core } from '../core.js'
import { MAX_HELLO_BYTES, strangerError } from '../members/admission.js'
import type { Board } from '../members/directory.js'
import type { Exchange } from './requests.js'

export const DEFAULT_MAX_FRAME_BYTES = 256 * 2 ** 20
const FRAME_PATIENCE_MS = 30_000
export const STRANGER_MS = 10_000
const STRANGER_STREAMS = 2
const HELLO_GAP_MS = 2000

/** Decides, frame by frame, what the peer on a stream may do. */
export class Gate {
  readonly #core: Core
  readonly #board: Board
  readonly #exchange: Exchange
  readonly #push: (payload: Uint8Array, from: string) => ReturnType<Responder['push']>
  readonly #strangers = new WeakMap<Connection, { streams: number; helloAt: number }>()
  readonly #streams = new Set<Stream>()

  constructor(
    core: Core,
    board: Board,
    exchange: Exchange,
    push: (payload: Uint8Array, from: string) => ReturnType<Responder['push']>,
  ) {
    this.#core = core
    this.#board = board
    this.#exchange = exchange
    this.#push = push
  }

  async serve(stream: Stream, connection: Connection): Promise<void> {
    const from = connection.remotePeer.toString()
    const isMember = (): boolean => this.#board.roleOf(from) !== undefined
    const stranger = isMember() ? undefined : this.#strangerOn(connection)
    if (stranger && stranger.streams >= STRANGER_STREAMS) return stream.abort(strangerError(from, false))
    if (stranger) stranger.streams++
    this.#streams.add(stream)
    await serveStream(stream, {
      from,
      meter: this.#exchange.meter(from),
      get patience() {
        return isMember() ? { frame: FRAME_PATIENCE_MS, idle: Infinity } : { frame: STRANGER_MS / 2, idle: STRANGER_MS }
      },
      screen: (header) => this.#screen(header, connection),
      push: (payload) => this.#push(payload, from),
      answer: (type, payload) => this.#exchange.answer(messageName(type) as MessageName, payload, { from, connection }),
      onAck: (ack, type) => {
        const isMessage = type !== undefined && messageName(type) !== undefined
        if (!isMessage) this.#core.emit('ack', ack)
        // Between members, a message that fails for the moment is routine, and its sender deals with it.
        if (ack.code === 'applied' || (isMessage && ack.retryable)) return
        this.#core.report(new WeightSyncError(ack.code, `Refused a frame from ${from}: ${ack.error}`), { peer: from })
      },
    })
    this.#streams.delete(stream)
    if (stranger) stranger.streams--
  }

  close(): void {
    for (const stream of this.#streams) stream.abort(this.#core.signal.reason)
  }

  #strangerOn(connection: Connection): { streams: number; helloAt: number } {
    const stranger = this.#strangers.get(connection) ?? { streams: 0, helloAt: -Infinity }
    this.#strangers.set(connection, stranger)
    return stranger
  }

  #screen({ type, length }: FrameHeader, connection: Connection): (() => void) | undefined {
    this.#core.signal.throwIfAborted()
    const from = connection.remotePeer.toString()
    const name = messageName(type)
    const role = this.#board.roleOf(from)
    const within = (limit: number, remedy = ''): void => {
      if (length <= limit) return
      throw new WeightSyncError(
        'too_large',
        `The frame has ${length} bytes, over the limit of ${formatBytes(limit)}.${remedy}`,
      )
    }
    if (!role) {
      const stranger = this.#strangerOn(connection)
      if (name !== 'hello' || performance.now() - stranger.helloAt < HELLO_GAP_MS) {
        throw strangerError(from, this.#core.authority.isRevoked(from, null))
      }
      stranger.helloAt = performance.now()
      within(MAX_HELLO_BYTES)
      return undefined
    }
    if (type === WEIGHT_SYNC) {
      if (role !== 'writer') {
        throw new WeightSyncError(
          'forbidden',
          `${from} is a ${role}, and only a writer can push. The owner can run \`weightsync allow ${from} --role writer\`.`,
        )
      }
      if (this.#core.role !== 'writer') throw this.#cannotSign()
      within(
        this.#core.options.maxFrameBytes ?? DEFAULT_MAX_FRAME_BYTES,
        ' Use `publish`, or raise --max-frame on the receiver.',
      )
    } else if (name) within(MAX_MESSAGE_BYTES)
    else
      throw new WeightSyncError(
        'unknown_frame',
        `0x${type.toString(16).padStart(2, '0')} is not a frame type. Weights go in type 0x07.`,
      )
    if (length <= MAX_HELLO_BYTES) return undefined
    const allowance = this.#core.memory.allowance('The frame')
    allowance.take(length)
    return allowance.release
  }

  #cannotSign(): WeightSyncError {
    const writers = this.#board.others().filter(({ peer }) => this.#board.roleOf(peer) === 'writer')
    const named = writers.slice(0, 8).map(({ peer, card }) => card.addresses[0] ?? peer)
    return new WeightSyncError(
      'cannot_sign',
      `${this.#core.peer} is a ${this.#core.role}, so it cannot sign a version. Push to a writer: ${named.join(', ') || this.#core.authority.mesh}.`,
    )
  }
}
