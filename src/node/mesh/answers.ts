import type { z } from 'zod'
import { WeightSyncError } from '../../errors.js'
import { decodeMessage, encodeMessage, type MessageName, messageName } from '../../framing/frames.js'
import { readForm } from '../../history/format-1/records.js'
import type { Reply } from '../../streams/handler.js'
import type { Mesh } from './mesh.js'
import { type Answer, FORWARDED, MESSAGES, type Request } from './messages.js'
import type { Connection } from './transport.js'

export interface Context {
  /** The neighbour's, which for a forwarded frame is not who first sent it. */
  connection: Connection
  tail: Uint8Array
}

/** An answer with bytes after it, or with a say in how it is written. */
export class Upload<N extends MessageName> {
  constructor(
    readonly body: Answer<N>,
    readonly rest: Omit<Reply, 'parts'> & { tail: Uint8Array[] },
  ) {}
}

/** A handler that returns nothing answers `{}`. */
type Nothing = ReturnType<() => void>
type Outcome<N extends MessageName> =
  Answer<N> | Upload<N> | (Answer<N> extends Record<string, never> ? Nothing : never)

export type Handlers = {
  [N in Exclude<MessageName, 'forward'>]: (body: Request<N>, context: Context) => Outcome<N> | Promise<Outcome<N>>
}

interface AnswersNeeds extends Mesh {
  handlers: Handlers
  /** Decides when, and how fast, another member's piece is passed on. */
  relayPiece(fetch: () => Promise<Reply>): Promise<Reply>
}

/** Hands each incoming message to its handler, or on toward the member that it is for. */
export class Answers {
  readonly #needs: AnswersNeeds

  constructor(needs: AnswersNeeds) {
    this.#needs = needs
  }

  async answer(name: MessageName, payload: Uint8Array, connection: Connection): Promise<Reply> {
    const { body, tail } = decodeMessage(payload)
    const request = readForm(MESSAGES[name].request as z.ZodType, body, `A ${name} message`)
    if (name === 'forward') return this.#forward(request as Request<'forward'>, tail, connection)
    const outcome = await this.#needs.handlers[name](request as never, { connection, tail })
    if (!(outcome instanceof Upload)) return { parts: encodeMessage(outcome ?? {}) }
    return { ...outcome.rest, parts: encodeMessage(outcome.body, outcome.rest.tail) }
  }

  async #forward(
    { from, to, hops, type }: Request<'forward'>,
    inner: Uint8Array,
    connection: Connection,
  ): Promise<Reply> {
    const { peer, noticeboard, requests, relayPiece } = this.#needs
    const name = messageName(type)
    if (!name || !FORWARDED.includes(name))
      throw new WeightSyncError('forbidden', `A frame of type ${type} is not forwarded.`)
    // Its last report may have come by a way that has closed since.
    const sender = noticeboard.members.get(from ?? '')
    if (sender) sender.via = connection.peer
    if (to === peer) return this.answer(name, inner, connection)
    const fetch = async (): Promise<Reply> => {
      const { reply, release } = await requests.pass(to, name, [inner], hops - 1, from)
      return { parts: [reply], done: release }
    }
    return name === 'piece' ? relayPiece(fetch) : fetch()
  }
}
