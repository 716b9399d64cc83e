import { once } from 'node:events'
import { getDefaultHighWaterMark } from 'node:stream'
import type { AbortOptions } from '@libp2p/interface'
import { AbstractMultiaddrConnection, type AbstractMultiaddrConnectionInit, type SendResult } from '@libp2p/utils'
import type { Uint8ArrayList } from 'uint8arraylist'
import type { WebSocket } from 'ws'

/** A stranger can make a node keep one message. */
export const MESSAGES = { maxPayload: 2 ** 20, perMessageDeflate: false }
/** Proxies commonly end a connection that has been idle for 60 s. */
const PING_MS = 20_000
/** As on TCP. */
const SILENCE_MS = 120_000
/** What streams/noise.ts takes a socket with room to hold at most. */
const ROOM_BYTES = getDefaultHighWaterMark(false)

/** A WebSocket as a stream of bytes, with backpressure both ways. */
export class WebSocketConnection extends AbstractMultiaddrConnection {
  readonly #socket: WebSocket

  constructor(socket: WebSocket, init: AbstractMultiaddrConnectionInit) {
    super({ ...init, maxMessageSize: MESSAGES.maxPayload })
    this.#socket = socket
    let silentMs = 0
    const heard = (): void => {
      silentMs = 0
    }
    const pinging = setInterval(() => {
      silentMs += PING_MS
      if (silentMs > SILENCE_MS) this.abort(new Error('The peer is silent.'))
      else socket.ping()
    }, PING_MS).unref()
    socket.on('pong', heard).on('message', (bytes: Buffer) => {
      heard()
      this.onData(bytes)
    })
    // `ws` would queue a pong for each ping of a peer that reads nothing.
    socket.on('ping', (bytes) => socket.bufferedAmount < ROOM_BYTES && socket.pong(bytes, undefined, this.#written))
    socket.on('error', (error) => this.abort(error))
    socket.on('close', () => {
      clearInterval(pinging)
      this.onTransportClosed()
    })
    socket.resume()
  }

  sendData(data: Uint8ArrayList): SendResult {
    for (const bytes of data) this.#socket.send(bytes, this.#written)
    return { sentBytes: data.length, canSendMore: this.#socket.bufferedAmount < ROOM_BYTES }
  }

  async sendClose(options?: AbortOptions): Promise<void> {
    if (this.#socket.readyState === this.#socket.CLOSED) return
    this.#socket.close()
    await once(this.#socket, 'close', options)
  }

  sendReset(): void {
    this.#socket.terminate()
  }

  sendPause(): void {
    this.#socket.pause()
  }

  sendResume(): void {
    this.#socket.resume()
  }

  readonly #written = (): void => {
    if (this.writableNeedsDrain && this.#socket.bufferedAmount < ROOM_BYTES) this.safeDispatchEvent('drain')
  }
}
