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
const SPARE_BATCHES = 16

const spareBatches: Buffer[] = []

export function partsOf(data: Uint8Array | Iterable<Uint8Array>): Uint8Array[] {
  return data instanceof Uint8Array ? [data] : [...data]
}

/** Takes over a Noise stream's `send`. It copies the frames of one turn of the event loop into one message. */
export class FrameBatcher {
  readonly #stream: MessageStream
  readonly #send: MessageStream['send']
  #batch: Buffer | undefined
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
    const isOpen = this.#stream.status === 'open'
    if (!isOpen || this.#length + frame.length > NOISE_BYTES) this.#sendBatch()
    if (!isOpen || frame.length > NOISE_BYTES) return this.#send(Buffer.concat(partsOf(frame)))
    this.#batch ??= spareBatches.pop() ?? Buffer.allocUnsafeSlow(NOISE_BYTES)
    const start = this.#length
    for (const part of partsOf(frame)) {
      this.#batch.set(part, this.#length)
      this.#length += part.length
    }
    const isUpdate = frame.length === YAMUX_HEADER_BYTES && this.#batch.readUint32BE(start) === PLAIN_WINDOW_UPDATE
    if (isUpdate) this.#granted += this.#batch.readUint32BE(start + 8)
    if (this.#length === NOISE_BYTES) this.#sendBatch()
    else if (isUpdate && this.#granted < HELD_UPDATES.bytes) this.#timer ??= setTimeout(this.flush, HELD_UPDATES.ms)
    else this.#turn ??= setImmediate(this.flush)
    return !this.#stream.writableNeedsDrain
  }

  #sendBatch(): void {
    const batch = this.#batch
    if (!batch) return
    const bytes = batch.subarray(0, this.#length)
    clearImmediate(this.#turn)
    clearTimeout(this.#timer)
    this.#batch = this.#turn = this.#timer = undefined
    this.#length = this.#granted = 0
    // A stream with room enciphers at once. A full one keeps what it is given.
    const isFull = this.#stream.writableNeedsDrain
    this.#send(isFull ? Buffer.from(bytes) : bytes)
    if ((isFull || this.#stream.writeBufferLength === 0) && spareBatches.length < SPARE_BATCHES)
      spareBatches.push(batch)
  }
}
