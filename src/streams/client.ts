import type { Connection } from '@libp2p/interface'
import { toWeightSyncError, WeightSyncError } from '../errors.js'
import { type Ack, decodeAck } from '../framing/ack.js'
import {
  decodeFrameHeader,
  encodeFrameHeader,
  FRAME_HEADER_BYTES,
  lengthOf,
  PROTOCOL,
  WEIGHT_SYNC,
} from '../framing/frames.js'
import { own } from '../weights/memory/buffers.js'
import { BoundedStream, type Meter } from './bounded-stream.js'

/** The largest piece, and the message around it. */
export const MAX_MESSAGE_BYTES = 65 * 2 ** 20
const OPEN_MS = 15_000
/** Fills 1 Gbit/s at 250 ms of round trip. It costs no memory: replies are read as they come, into room that was counted. */
const REPLY_WINDOW_BYTES = 32 * 2 ** 20

interface Frame {
  type: number
  payload: Uint8Array
}

async function open(connection: Connection, meter: Meter): Promise<BoundedStream> {
  try {
    const stream = await connection.newStream(PROTOCOL, { signal: AbortSignal.timeout(OPEN_MS) })
    // yamux takes this only for all streams, those of strangers too. It grows a window to fit the link, up to the limit.
    if ('maxStreamWindowSize' in stream) stream.maxStreamWindowSize = REPLY_WINDOW_BYTES
    stream.maxReadBufferLength = Math.max(stream.maxReadBufferLength, 2 * REPLY_WINDOW_BYTES)
    return new BoundedStream(stream, meter)
  } catch (cause) {
    const reason = `${connection.remotePeer} did not open a ${PROTOCOL} stream (${(cause as Error).message}).`
    throw new WeightSyncError('unreachable', reason, { cause })
  }
}

async function readFrame(stream: BoundedStream, screen: (length: number) => void): Promise<Frame> {
  const fill = async (length: number): Promise<Uint8Array> => {
    const bytes = own(Buffer.allocUnsafeSlow(length))
    if ((await stream.readInto(bytes, Infinity)) === length) return bytes
    throw new WeightSyncError('unreachable', 'The connection closed before the reply was complete.')
  }
  const { type, length } = decodeFrameHeader(await fill(FRAME_HEADER_BYTES))
  if (length > MAX_MESSAGE_BYTES)
    throw new WeightSyncError('too_large', `A reply claims ${length} bytes, which is over the limit.`)
  screen(length)
  return { type, payload: await fill(length) }
}

/** Throws the refusal, if that is what came in place of a reply of the request's type. */
export function payloadOfReply(type: number, reply: Frame): Uint8Array {
  if (reply.type === type) return reply.payload
  if (reply.type !== WEIGHT_SYNC)
    throw new WeightSyncError('malformed', `A frame of type ${type} was answered by one of type ${reply.type}.`)
  const { code, error } = decodeAck(reply.payload)
  throw new WeightSyncError(code === 'applied' ? 'malformed' : code, error ?? 'A message was answered by an ack.')
}

/** One stream with many requests in flight. After any failure it is spent, and every open request has its error. */
export class StreamLane {
  failure: WeightSyncError | undefined
  readonly #opening: Promise<BoundedStream>
  readonly #waiting: (PromiseWithResolvers<Frame> & { screen?: (length: number) => void })[] = []
  #stream: BoundedStream | undefined
  #writes: Promise<unknown>

  constructor(connection: Connection, meter: Meter) {
    this.#opening = open(connection, meter)
    this.#writes = this.#opening.catch(() => {})
    this.#readReplies().catch((error: unknown) => this.close(toWeightSyncError(error, 'unreachable')))
  }

  /** Gives the reply's payload. An ack in its place is thrown, as the refusal that it is. */
  async request(type: number, parts: readonly Uint8Array[], screen?: (length: number) => void): Promise<Uint8Array> {
    if (this.failure) throw this.failure
    const header = encodeFrameHeader({ type, length: lengthOf(parts) })
    const pending = Promise.withResolvers<Frame>()
    this.#waiting.push({ ...pending, screen })
    this.#writes = this.#writes
      .then(() => this.#stream?.write([header, ...parts], Infinity))
      .catch((error: unknown) => this.close(toWeightSyncError(error, 'unreachable')))
    return payloadOfReply(type, await pending.promise)
  }

  close(error: WeightSyncError): void {
    this.failure ??= error
    for (const { reject } of this.#waiting.splice(0)) reject(this.failure)
    this.#opening.then((stream) => stream.abort(error)).catch(() => {})
  }

  async #readReplies(): Promise<void> {
    this.#stream = await this.#opening
    for (;;) {
      const frame = await readFrame(this.#stream, (length) => {
        if (this.#waiting.length === 0) throw new WeightSyncError('malformed', 'A reply came to no request.')
        this.#waiting[0].screen?.(length)
      })
      this.#waiting.shift()?.resolve(frame)
    }
  }
}

/** Long enough for the receiver to diff, store and apply the largest frame. */
const ACK_MS = 120_000
const WRITE_MS = 30_000

const MAX_ACK_BYTES = 2 ** 20

function screenAck(length: number): void {
  if (length > MAX_ACK_BYTES)
    throw new WeightSyncError('too_large', `The reply claims ${length} bytes, which no ack has.`)
}

export interface PushPayload {
  length: number
  chunks: AsyncIterable<Uint8Array> | Iterable<Uint8Array>
}

/** Sends one WeightSync frame on a stream of its own. An ack that comes early ends the sending. */
export async function pushFrame(
  connection: Connection,
  { length, chunks }: PushPayload,
  options: { meter: Meter; signal?: AbortSignal; onBytes?: (done: number) => void },
): Promise<Ack> {
  const header = encodeFrameHeader({ type: WEIGHT_SYNC, length })
  const stream = await open(connection, options.meter)
  const failure = Promise.withResolvers<never>()
  const giveUp = (): void => failure.reject(options.signal?.reason)
  let timer: NodeJS.Timeout | undefined
  let ended = false
  const send = async (): Promise<void> => {
    options.signal?.throwIfAborted()
    await stream.write([header], WRITE_MS)
    let done = 0
    for await (const chunk of chunks) {
      if (done + chunk.length > length)
        throw new WeightSyncError('bad_argument', `The payload runs past its stated ${length} bytes.`)
      await stream.write([chunk], WRITE_MS)
      done += chunk.length
      options.onBytes?.(done)
    }
    if (done < length) throw new WeightSyncError('truncated', `The payload ended after ${done} of its ${length} bytes.`)
    const late = new WeightSyncError(
      'timeout',
      `${connection.remotePeer} sent no ack within ${ACK_MS / 1000} s. Pushing the same bytes again is safe: they make one version at most.`,
    )
    if (!ended) timer = setTimeout(() => failure.reject(late), ACK_MS)
  }
  options.signal?.addEventListener('abort', giveUp, { once: true })
  send().catch((error: unknown) => {
    // When the stream has closed, the reader says so, unless it finds an ack that came first.
    if (toWeightSyncError(error).code !== 'unreachable') failure.reject(error)
  })
  try {
    return decodeAck((await Promise.race([readFrame(stream, screenAck), failure.promise])).payload)
  } finally {
    ended = true
    clearTimeout(timer)
    options.signal?.removeEventListener('abort', giveUp)
    stream.abort(new Error('The push has ended.'))
  }
}
