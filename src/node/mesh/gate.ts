import { formatBytes, WeightSyncError } from '../../errors.js'
import type { Ack } from '../../framing/ack.js'
import { type FrameHeader, type MessageName, messageName, WEIGHT_SYNC } from '../../framing/frames.js'
import { MAX_MESSAGE_BYTES } from '../../streams/client.js'
import type { Responder } from '../../streams/handler.js'
import type { MemoryLedger } from '../../weights/memory/ledger.js'
import { strangerError } from '../members/admission.js'
import { briefly } from '../runtime/waiting.js'
import type { Answers } from './answers.js'
import type { Mesh } from './mesh.js'
import { SMALL_MESSAGE_BYTES } from './messages.js'
import type { Connection, TransportListener } from './transport.js'

const DEFAULT_MAX_FRAME_BYTES = 256 * 2 ** 20
const FRAME_PATIENCE_MS = 30_000
export const STRANGER_MS = 10_000
const STRANGER_STREAMS = 2
const HELLO_GAP_MS = 2000
const GREETING_MS = 2000

interface GateNeeds extends Mesh {
  answers: Answers
  memory: MemoryLedger
  maxFrameBytes: number | undefined
  push(payload: Uint8Array, from: string): Promise<Awaited<ReturnType<Responder['push']>> & { model?: string }>
  onPushAck(ack: Ack): void
}

/** Decides, frame by frame, what the peer on a stream may do. */
export class Gate {
  readonly #needs: GateNeeds
  readonly #strangers = new WeakMap<Connection, { streams: number; helloAt: number }>()

  constructor(needs: GateNeeds) {
    this.#needs = needs
  }

  async accept(connection: Connection): ReturnType<TransportListener['accept']> {
    const { clock, problems, noticeboard, links, greeter, answers, push, onPushAck } = this.#needs
    const from = connection.peer
    const isMember = (): boolean => noticeboard.roleOf(from) !== undefined
    // A known member does not wait: it may be greeting this node at the same time.
    if (!isMember()) await briefly(clock, GREETING_MS, greeter.settledWith(from))
    const stranger = isMember() ? undefined : this.#strangerOn(connection)
    if (stranger && stranger.streams >= STRANGER_STREAMS) throw strangerError(from, false)
    if (stranger) stranger.streams++
    /** Of the push that is being refused. A stream's frames are answered one at a time. */
    let model: string | undefined
    return {
      from,
      meter: links.meter(from),
      get patience() {
        return isMember() ? { frame: FRAME_PATIENCE_MS, idle: Infinity } : { frame: STRANGER_MS / 2, idle: STRANGER_MS }
      },
      screen: (header) => this.#screen(header, connection),
      push: async (payload) => {
        const pushed = await push(payload, from)
        model = pushed.model
        return pushed
      },
      answer: (type, payload) => answers.answer(messageName(type) as MessageName, payload, connection),
      onAck: (ack, type) => {
        const about = { peer: from, ...(model !== undefined && { model }) }
        model = undefined
        const isMessage = type !== undefined && messageName(type) !== undefined
        if (!isMessage) onPushAck(ack)
        // Between members, a message that fails for the moment is routine, and its sender deals with it. A member
        // that must be upgraded is reported once, and not at each of its greetings.
        if (ack.code === 'applied' || (isMessage && (ack.retryable || ack.code === 'future_format'))) return
        problems.report(new WeightSyncError(ack.code, `Refused a frame from ${from}: ${ack.error}`), about)
      },
      ended: () => stranger && stranger.streams--,
    }
  }

  #strangerOn(connection: Connection): { streams: number; helloAt: number } {
    const stranger = this.#strangers.get(connection) ?? { streams: 0, helloAt: -Infinity }
    this.#strangers.set(connection, stranger)
    return stranger
  }

  #screen({ type, length }: FrameHeader, connection: Connection): (() => void) | undefined {
    const { clock, stopped, identity, authority, noticeboard, memory, inTransit, maxFrameBytes } = this.#needs
    stopped.throwIfAborted()
    const from = connection.peer
    const name = messageName(type)
    const role = noticeboard.roleOf(from)
    const within = (limit: number, remedy = ''): void => {
      if (length <= limit) return
      throw new WeightSyncError(
        'too_large',
        `The frame has ${length} bytes, over the limit of ${formatBytes(limit)}.${remedy}`,
      )
    }
    if (!role) {
      const stranger = this.#strangerOn(connection)
      if (name !== 'hello' || clock.now() - stranger.helloAt < HELLO_GAP_MS) {
        throw strangerError(from, authority.isRevoked(from, null))
      }
      stranger.helloAt = clock.now()
      within(SMALL_MESSAGE_BYTES)
      return undefined
    }
    if (name) {
      within(MAX_MESSAGE_BYTES)
      return length > SMALL_MESSAGE_BYTES ? inTransit.take(length, 'The frame') : undefined
    }
    if (type !== WEIGHT_SYNC) {
      throw new WeightSyncError(
        'unknown_frame',
        `0x${type.toString(16).padStart(2, '0')} is not a frame type. Weights go in type 0x07.`,
      )
    }
    if (role !== 'writer') {
      throw new WeightSyncError(
        'forbidden',
        `${from} is a ${role}, and only a writer can push. The owner can run \`weightsync allow ${from} --role writer\`.`,
      )
    }
    if (identity.role !== 'writer') throw this.#cannotSign()
    within(maxFrameBytes ?? DEFAULT_MAX_FRAME_BYTES, ' Use `publish`, or raise --max-frame on the receiver.')
    if (length <= SMALL_MESSAGE_BYTES) return undefined
    const allowance = memory.allowance('The frame')
    allowance.take(length)
    return allowance.release
  }

  #cannotSign(): WeightSyncError {
    const { identity, authority, noticeboard } = this.#needs
    const writers = noticeboard.others().filter(({ peer }) => noticeboard.roleOf(peer) === 'writer')
    const named = writers.slice(0, 8).map(({ peer, card }) => card.addresses[0] ?? peer)
    return new WeightSyncError(
      'cannot_sign',
      `${identity.peer} is a ${identity.role}, so it cannot sign a version. Push to a writer: ${named.join(', ') || authority.mesh}.`,
    )
  }
}
