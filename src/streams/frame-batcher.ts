// Yamux sends every frame by itself, and answers each with a window update. Each would be enciphered and written alone.
import type { MessageStream } from '@libp2p/interface'
import type { Uint8ArrayList } from 'uint8arraylist'

/** The most plaintext in one Noise message. */
export const NOISE_BYTES = 65_519
/** version u8 | type u8 | flags u16 | stream u32 | length u32 */
export const YAMUX_HEADER_BYTES = 12
/** Version 0, type 1, no flags. */
const PLAIN_WINDOW_UPDATE = 0x00010000
/** Window updates wait for other frames to travel with, until they grant half of a stream's first window. */
const HELD_UPDATES = { ms: 10, bytes: 128 * 1024 }
const LARGE_FRAME_BYTES = 16 * 1024

/** libp2p has work for each frame on both sides, so the largest fills several Noise messages. */
export const FRAME_BYTES = 4 * NOISE_BYTES

/** Where a large frame is joined, on its way into the cipher. */
let scratch = Buffer.allocUnsafeSlow(FRAME_BYTES)

export function partsOf(data: Uint8Array | Iterable<Uint8Array>): Uint8Array[] {
  return data instanceof Uint8Array ? [data] : [...data]
}

/** Takes over a Noise stream's `send`. The small frames of one turn of the event loop go as one message. It keeps only copies. */
export class FrameBatcher {
  readonly #stream: MessageStream
  readonly #send: MessageStream['send']
  readonly #frames: Buffer[] = []
  #length = 0
  #granted = 0
  #turn: NodeJS.Immediate | undefined
  #timer: NodeJS.Timeout | undefined

  constructor(stream: MessageStream) {
    this.#stream = stream
    this.#send = stream.send.bind(stream)
    stream.send = (frame) => this.#add(frame)
    stream.addEventListener('close', this.flush)
  }

  readonly flush = (): void => {
    try {
      this.#sendBatch()
    } catch {
      // The connection has ended, which every stream on it hears of by itself.
    }
  }

  #add(frame: Uint8Array | Uint8ArrayList): boolean {
    const goesAlone = frame.length >= LARGE_FRAME_BYTES || this.#stream.status !== 'open'
    if (goesAlone || this.#length + frame.length > NOISE_BYTES) this.#sendBatch()
    if (goesAlone) return this.#sendAlone(frame)
    const copy = Buffer.concat(partsOf(frame))
    this.#frames.push(copy)
    this.#length += copy.length
    const isUpdate = copy.length === YAMUX_HEADER_BYTES && copy.readUint32BE(0) === PLAIN_WINDOW_UPDATE
    if (isUpdate) this.#granted += copy.readUint32BE(8)
    if (isUpdate && this.#granted < HELD_UPDATES.bytes) this.#timer ??= setTimeout(this.flush, HELD_UPDATES.ms)
    else this.#turn ??= setImmediate(this.flush)
    return !this.#stream.writableNeedsDrain
  }

  #sendAlone(frame: Uint8Array | Uint8ArrayList): boolean {
    // A stream with room enciphers at once. A full one keeps what it is given.
    if (this.#stream.writableNeedsDrain || frame.length > scratch.length)
      return this.#send(Buffer.concat(partsOf(frame)))
    let length = 0
    for (const part of partsOf(frame)) {
      scratch.set(part, length)
      length += part.length
    }
    const hasRoom = this.#send(scratch.subarray(0, length))
    if (this.#stream.writeBufferLength > 0) scratch = Buffer.allocUnsafeSlow(FRAME_BYTES)
    return hasRoom
  }

  #sendBatch(): void {
    clearImmediate(this.#turn)
    clearTimeout(this.#timer)
    this.#turn = this.#timer = undefined
    this.#length = this.#granted = 0
    if (this.#frames.length > 0) this.#send(Buffer.concat(this.#frames.splice(0)))
  }
}
