import type { Connection } from '@libp2p/interface'
import type { z } from 'zod'
import { WeightSyncError } from '../../errors.js'
import { decodeMessage, encodeMessage, MESSAGE_TYPES, type MessageName, messageName } from '../../framing/frames.js'
import { checkForm } from '../../history/records/record.js'
import type { Meter } from '../../streams/bounded-stream.js'
import type { Reply } from '../../streams/handler.js'
import type { Core } from '../core.js'
import type { Board } from '../members/directory.js'
import { raceSignal } from '../runtime/waiting.js'
import type { Link } from './link.js'
import { type Answer, FORWARDED, MAX_HOPS, MESSAGES, type Request } from './messages.js'

export interface Context {
  /** The neighbour that the frame came from, which for a forwarded one is not who first sent it. */
  from: string
  connection: Connection
  tail: Uint8Array
}

export type Response<N extends MessageName> = Omit<Reply, 'parts'> & { body: Answer<N>; tail?: Uint8Array[] }

type Handler<N extends MessageName> = (body: Request<N>, context: Context) => Response<N> | Promise<Response<N>>

export function readAnswer<N extends MessageName>(name: N, payload: Uint8Array): { body: Answer<N>; tail: Uint8Array } {
  const { body, tail } = decodeMessage(payload)
  return { body: checkForm(MESSAGES[name].reply as z.ZodType, body, `The reply to ${name}`) as Answer<N>, tail }
}

/** Carries requests to any member, through others if it is no neighbour, and hands incoming ones to their handlers. */
export class Exchange {
  readonly links: Map<string, Link>
  /** Decides when, and how fast, another member's piece is passed on. */
  passPiece = async (fetch: () => Promise<Uint8Array>): Promise<Reply> => ({ parts: [await fetch()] })
  readonly #core: Core
  readonly #board: Board
  readonly #handlers = new Map<MessageName, Handler<never>>()

  constructor(core: Core, board: Board, links: Map<string, Link>) {
    this.#core = core
    this.#board = board
    this.links = links
  }

  handle<N extends MessageName>(name: N, handler: Handler<N>): void {
    this.#handlers.set(name, handler as unknown as Handler<never>)
  }

  meter(peer: string): Meter {
    const { traffic } = this.#core
    const heard = (): void => {
      const link = this.links.get(peer)
      if (link) link.lastHeard = performance.now()
    }
    return {
      sent: (bytes) => {
        traffic.sent += bytes
      },
      received: (bytes) => {
        traffic.received += bytes
        heard()
      },
      drained: heard,
    }
  }

  /** The link itself, or the one by which the member's newest report came first. Such steps never form a loop. */
  nextHop(peer: string): Link | undefined {
    return this.links.get(peer) ?? this.links.get(this.#board.members.get(peer)?.via ?? '')
  }

  async request<N extends MessageName>(
    peer: string,
    name: N,
    body: Request<N>,
    tail: readonly Uint8Array[] = [],
  ): Promise<{ body: Answer<N>; tail: Uint8Array }> {
    const sending = this.#send(peer, name, encodeMessage(body, tail), MAX_HOPS)
    return readAnswer(name, await raceSignal(sending, this.#core.signal))
  }

  async answer(name: MessageName, payload: Uint8Array, source: Omit<Context, 'tail'>): Promise<Reply> {
    const message = decodeMessage(payload)
    const body = checkForm(MESSAGES[name].request as z.ZodType, message.body, `A ${name} message`)
    if (name === 'forward') return this.#forward(body as Request<'forward'>, message.tail, source)
    const handler = this.#handlers.get(name) as Handler<never>
    const { body: answer, tail, ...rest } = await handler(body as never, { ...source, tail: message.tail })
    return { parts: encodeMessage(answer, tail), ...rest }
  }

  async #forward(
    { to, hops, type }: Request<'forward'>,
    inner: Uint8Array,
    source: Omit<Context, 'tail'>,
  ): Promise<Reply> {
    const name = messageName(type)
    if (!name || !FORWARDED.includes(name))
      throw new WeightSyncError('forbidden', `A frame of type ${type} is not forwarded.`)
    if (to === this.#core.peer) return this.answer(name, inner, source)
    const fetch = (): Promise<Uint8Array> => this.#send(to, name, [inner], hops - 1)
    return name === 'piece' ? this.passPiece(fetch) : { parts: [await fetch()] }
  }

  async #send(peer: string, name: MessageName, parts: Uint8Array[], hops: number): Promise<Uint8Array> {
    const link = this.nextHop(peer)
    if (link?.peer === peer) return link.request(name === 'piece' ? 'bulk' : 'control', MESSAGE_TYPES[name], parts)
    if (!link || hops === 0) throw new WeightSyncError('unreachable', `No path to ${peer} is known.`)
    // A lane for each count of hops left, so that relays which wait on one another can never wait in a circle.
    return link.request(
      `relay${hops}`,
      MESSAGE_TYPES.forward,
      encodeMessage({ to: peer, hops, type: MESSAGE_TYPES[name] }, parts),
    )
  }
}
