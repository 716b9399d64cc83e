// libp2p's Noise, the same on the wire, with fewer writes to the socket and no garbage for each large message.
import { getDefaultHighWaterMark } from 'node:stream'
import { type NoiseComponents, noise } from '@chainsafe/libp2p-noise'
import { defaultCrypto } from '@chainsafe/libp2p-noise/crypto'
import type { ConnectionEncrypter, MessageStream, MessageStreamReadStatus } from '@libp2p/interface'
import { LEAST_COUNTED_BYTES, own, release } from '../weights/memory/buffers.js'
import { FrameBatcher, NOISE_BYTES, partsOf } from './frame-batcher.js'

/** The most that one message takes on the wire: its length, its ciphertext and a tag. */
const SEALED_BYTES = 2 + NOISE_BYTES + 16
const BYTES_PER_TURN = 384 * 1024

const crypto: typeof defaultCrypto = {
  ...defaultCrypto,
  /** The plaintext is in one part, and never written over the ciphertext, so that either can be freed alone. */
  chaCha20Poly1305Decrypt(ciphertext, nonce, ad, key, offered) {
    const parts = partsOf(ciphertext)
    const joined = ciphertext.subarray()
    const plaintext = defaultCrypto.chaCha20Poly1305Decrypt(joined, nonce, ad, key).subarray()
    for (const bytes of [joined, offered]) {
      const isCopy = bytes && parts.every(({ buffer }) => buffer !== bytes.buffer)
      if (isCopy) release(own(bytes))
    }
    return own(plaintext)
  },
}

/** The buffers that have gone to a socket, or come from it, oldest first. */
class Trail {
  readonly #buffers: { bytes: Uint8Array; end: number }[] = []
  #length = 0

  add(bytes: Uint8Array): void {
    this.#length += bytes.length
    if (bytes.length >= LEAST_COUNTED_BYTES) this.#buffers.push({ bytes: own(bytes), end: this.#length })
  }

  releaseAllBut(lastBytes: number): void {
    while (this.#buffers[0]?.end <= this.#length - lastBytes) release(this.#buffers.shift()?.bytes)
  }
}

/** A message's length, ciphertext and tag would else be three writes. */
function joinWrites(socket: MessageStream): void {
  const send = socket.send.bind(socket)
  // A socket that has room still holds less than this.
  const mark = getDefaultHighWaterMark(false)
  const written = new Trail()
  const releaseSent = (): void => {
    if (socket.writeBufferLength === 0) written.releaseAllBut(mark)
  }
  socket.addEventListener('drain', releaseSent)
  socket.send = (data) => {
    const parts = partsOf(data)
    const joined = Buffer.concat(parts)
    for (const part of parts) release(own(part))
    written.add(joined)
    const hasRoom = send(joined)
    if (hasRoom) releaseSent()
    return hasRoom
  }
}

/** Noise listens first, and keeps only the start of a message that is not yet whole. */
function releaseReads(socket: MessageStream): void {
  const read = new Trail()
  socket.addEventListener('message', ({ data }) => {
    for (const bytes of partsOf(data)) read.add(bytes)
    read.releaseAllBut(SEALED_BYTES)
  })
}

/** libuv reads up to 2 MiB from a busy socket before it lets timers run, and all the work on them would be one stall. */
function paceReads(socket: MessageStream & { readStatus?: MessageStreamReadStatus }): void {
  let bytes = 0
  const nextTurn = (): void => {
    bytes = 0
    if (socket.readStatus === 'paused') socket.resume()
  }
  socket.addEventListener('message', ({ data }) => {
    if (data.byteLength < LEAST_COUNTED_BYTES) return
    if (bytes === 0) setImmediate(nextTurn)
    bytes += data.byteLength
    if (bytes >= BYTES_PER_TURN && socket.readStatus === 'readable') socket.pause()
  })
}

/** libp2p ends a connection at its socket, past Noise. */
function flushBeforeEnding(socket: MessageStream, batcher: FrameBatcher): void {
  const [close, abort] = [socket.close.bind(socket), socket.abort.bind(socket)]
  socket.close = (options) => {
    batcher.flush()
    return close(options)
  }
  socket.abort = (error) => {
    batcher.flush()
    abort(error)
  }
}

/** For TCP or a WebSocket, with yamux. A connection made with it keeps none of the memory that its streams have sent. */
export function leanNoise(): (components: NoiseComponents) => ConnectionEncrypter {
  return (components) => {
    const encrypter = noise({ crypto })(components)
    for (const name of ['secureInbound', 'secureOutbound'] as const) {
      const secure = encrypter[name].bind(encrypter)
      encrypter[name] = async (socket, options) => {
        const secured = await secure(socket, options)
        flushBeforeEnding(socket, new FrameBatcher(secured.connection))
        joinWrites(socket)
        releaseReads(socket)
        paceReads(socket)
        return secured
      }
    }
    return encrypter
  }
}
