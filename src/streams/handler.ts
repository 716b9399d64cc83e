import type { Stream } from '@libp2p/interface'
import { pipe } from 'it-pipe'
import { hasCode, toWeightSyncError, WeightSyncError } from '../errors.js'
import { type Ack, encodeAck, makeAck } from '../framing/ack.js'
import {
  decodeFrameHeader,
  encodeFrameHeader,
  FRAME_HEADER_BYTES,
  type FrameHeader,
  lengthOf,
  WEIGHT_SYNC,
} from '../framing/frames.js'
import { hasSpfcMagic } from '../framing/payload.js'
import { BoundedStream, type Meter, type Pace } from './bounded-stream.js'

const MAGIC_BYTES = 4

export interface Reply {
  parts: Uint8Array[]
  pace?: Pace
  /** Called once the reply has been written, or cannot be. */
  done?: (written: boolean) => void
}

/** What the handler calls, for the frames of one stream. */
export interface Responder {
  /** The sender's peer id. */
  readonly from: string
  readonly meter: Meter
  /** Milliseconds without a byte, within a frame and between frames. */
  readonly patience: { frame: number; idle: number }
  /** Throws to refuse a frame unread. What it returns is called once the frame has been answered. */
  screen(header: FrameHeader): (() => void) | undefined
  push(payload: Uint8Array): Promise<{ version: Ack['version']; error?: WeightSyncError }>
  answer(type: number, payload: Uint8Array): Promise<Reply>
  onAck(ack: Ack, type: number | undefined): void
}

/** A frame that was read whole, or the reason why not. */
export type Incoming = { header: FrameHeader; payload: Uint8Array } | Unread

interface Unread {
  type?: number
  bytes: number
  start: Uint8Array
  error: unknown
}

function cutShort(error: unknown, got: number, of: string): unknown {
  if (!hasCode(error, 'stalled'))
    return error ?? new WeightSyncError('truncated', `The stream ended after ${got} of ${of}.`)
  return new WeightSyncError(
    'stalled',
    `The stream stalled after ${got} of ${of}. Send the frame again on a new stream.`,
  )
}

/** Ends with the stream, or after a frame that was cut short. */
async function* readFrames(stream: BoundedStream, responder: Responder): AsyncGenerator<Incoming> {
  const { patience } = responder
  const fill = async (target: Uint8Array): Promise<{ got: number; error?: unknown }> => {
    let got = 0
    try {
      await stream.readInto(target, patience.frame, (count) => {
        got = count
      })
      return { got }
    } catch (error) {
      return { got, error }
    }
  }
  for (;;) {
    const first = await stream.readSome(1, patience.idle)
    if (!first) return
    const head = new Uint8Array(FRAME_HEADER_BYTES + MAGIC_BYTES)
    head.set(first)
    let read = await fill(head.subarray(1, FRAME_HEADER_BYTES))
    if (1 + read.got < FRAME_HEADER_BYTES) {
      const error = cutShort(read.error, 1 + read.got, `the ${FRAME_HEADER_BYTES} bytes of a frame's header`)
      return yield { bytes: 0, start: new Uint8Array(0), error }
    }
    const header = decodeFrameHeader(head)
    const { type, length } = header
    const start = head.subarray(FRAME_HEADER_BYTES, FRAME_HEADER_BYTES + Math.min(MAGIC_BYTES, length))
    const unfinished = (got: number): Unread => ({
      type,
      bytes: got,
      start: start.subarray(0, got),
      error: cutShort(read.error, got, `the ${length} bytes of a frame's payload`),
    })
    read = await fill(start)
    if (read.got < start.length) return yield unfinished(read.got)

    let answered: (() => void) | undefined
    try {
      answered = responder.screen(header)
    } catch (error) {
      yield { type, bytes: length, start, error }
      for (let left = length - start.length; left > 0; ) {
        const skipped = await stream.readSome(left, patience.frame)
        if (!skipped) return
        left -= skipped.length
      }
      continue
    }
    try {
      const payload = Buffer.allocUnsafeSlow(length)
      payload.set(start)
      read = await fill(payload.subarray(start.length))
      if (start.length + read.got < length) return yield unfinished(start.length + read.got)
      yield { header, payload }
    } finally {
      answered?.()
    }
  }
}

/** The one reply that a frame gets. It never rejects. */
export async function replyTo(frame: Incoming, responder: Responder): Promise<Reply & { type: number }> {
  const acknowledge = ({ type, bytes, start, error }: Unread, version?: Ack['version']): Reply & { type: number } => {
    const ack = makeAck({
      from: responder.from,
      bytesReceived: bytes,
      validFormat: type === WEIGHT_SYNC && hasSpfcMagic(start),
      error: error === undefined ? undefined : toWeightSyncError(error),
      version,
    })
    responder.onAck(ack, type)
    return { type: WEIGHT_SYNC, parts: [encodeAck(ack)] }
  }
  if ('error' in frame) return acknowledge(frame)
  const { type, length } = frame.header
  const facts = { type, bytes: length, start: frame.payload }
  try {
    if (type !== WEIGHT_SYNC) return { type, ...(await responder.answer(type, frame.payload)) }
    const { version, error } = await responder.push(frame.payload)
    return acknowledge({ ...facts, error }, version)
  } catch (error) {
    return acknowledge({ ...facts, error })
  }
}

/** Answers every frame of a stream, once and in order. It never rejects. */
export async function serveStream(raw: Stream, responder: Responder): Promise<void> {
  const stream = new BoundedStream(raw, responder.meter)
  try {
    await pipe(
      readFrames(stream, responder),
      async function* (frames) {
        for await (const frame of frames) yield await replyTo(frame, responder)
      },
      async (replies) => {
        for await (const { type, parts, pace, done } of replies) {
          const header = encodeFrameHeader({ type, length: lengthOf(parts) })
          let written = false
          try {
            await stream.write([header, ...parts], responder.patience.frame, pace)
            written = true
          } finally {
            done?.(written)
          }
        }
      },
    )
    await stream.close(responder.patience.frame)
  } catch (error) {
    stream.abort(error as Error)
  }
}
