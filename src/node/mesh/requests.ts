import { raceSignal } from 'race-signal'
import type { z } from 'zod'
import { WeightSyncError } from '../../errors.js'
import { decodeMessage, encodeMessage, MESSAGE_TYPES, type MessageName } from '../../framing/frames.js'
import { readForm } from '../../history/format-1/records.js'
import type { Link } from './link.js'
import type { MeshNeeds } from './mesh.js'
import { type Answer, MAX_HOPS, MESSAGES, type Request, SMALL_MESSAGE_BYTES } from './messages.js'

export function readAnswer<N extends MessageName>(name: N, payload: Uint8Array): { body: Answer<N>; tail: Uint8Array } {
  const { body, tail } = decodeMessage(payload)
  return { body: readForm(MESSAGES[name].reply as z.ZodType, body, `The reply to ${name}`) as Answer<N>, tail }
}

/** Carries requests to any member, through others if it is no neighbour. */
export class Requests {
  readonly #needs: MeshNeeds

  constructor(needs: MeshNeeds) {
    this.#needs = needs
  }

  /** The link itself, or the one by which the member's newest report or request came. */
  nextHop(peer: string): Link | undefined {
    const { links, noticeboard } = this.#needs
    return links.get(peer) ?? links.get(noticeboard.members.get(peer)?.via ?? '')
  }

  async ask<N extends MessageName>(
    peer: string,
    name: N,
    body: Request<N>,
    tail?: readonly Uint8Array[],
  ): Promise<Answer<N>> {
    const { reply, release } = await this.pass(peer, name, encodeMessage(body, tail), MAX_HOPS)
    release()
    return readAnswer(name, reply).body
  }

  /** The caller has made room for `size` bytes, and a longer reply is refused unread. */
  async askForPiece(
    peer: string,
    body: Request<'piece'>,
    size: number,
  ): Promise<{ body: Answer<'piece'>; tail: Uint8Array }> {
    const screen = (length: number): void => {
      if (length > size + SMALL_MESSAGE_BYTES)
        throw new WeightSyncError('too_large', `It answers with ${length} bytes for a piece of ${size}.`)
    }
    return readAnswer('piece', await this.#send(peer, 'piece', encodeMessage(body), MAX_HOPS, screen))
  }

  /** A message as it is. A large reply counts against the memory budget until it is released. */
  async pass(
    peer: string,
    name: MessageName,
    parts: Uint8Array[],
    hops: number,
    from?: string,
  ): Promise<{ reply: Uint8Array; release(): void }> {
    let release = (): void => {}
    let isWanted = true
    const screen = (length: number): void => {
      if (isWanted && length > SMALL_MESSAGE_BYTES) release = this.#needs.inTransit.take(length, `A reply from ${peer}`)
    }
    const reply = await this.#send(peer, name, parts, hops, screen, from).catch((error: unknown) => {
      isWanted = false
      release()
      throw error
    })
    return { reply, release }
  }

  async #send(
    peer: string,
    name: MessageName,
    parts: Uint8Array[],
    hops: number,
    screen: (length: number) => void,
    from = this.#needs.peer,
  ): Promise<Uint8Array> {
    const { stopped } = this.#needs
    stopped.throwIfAborted()
    const link = this.nextHop(peer)
    const type = MESSAGE_TYPES[name]
    if (link?.peer === peer)
      return raceSignal(link.request(name === 'piece' ? 'bulk' : 'control', type, parts, screen), stopped)
    if (!link || hops === 0) throw new WeightSyncError('unreachable', `No path to ${peer} is known.`)
    // A lane for each count of hops left, so that relays which wait on one another can never wait in a circle.
    const forward = encodeMessage({ from, to: peer, hops, type }, parts)
    return raceSignal(link.request(`relay${hops}`, MESSAGE_TYPES.forward, forward, screen), stopped)
  }
}
