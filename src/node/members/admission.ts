import type { Connection } from '@libp2p/interface'
import { WeightSyncError } from '../../errors.js'
import { encodeMessage, MESSAGE_TYPES } from '../../framing/frames.js'
import { ticketOf } from '../../history/records/authority.js'
import type { CardRecord } from '../../history/records/member-records.js'
import type { Meter } from '../../streams/bounded-stream.js'
import { Lane } from '../../streams/client.js'
import type { Core } from '../core.js'
import type { Answer, Request } from '../mesh/messages.js'
import { readAnswer } from '../mesh/requests.js'
import type { Board } from './directory.js'

/** All that a stranger may send. */
export const MAX_HELLO_BYTES = 64 * 1024
const HELLO_MS = 15_000

export function strangerError(peer: string, revoked: boolean): WeightSyncError {
  return revoked
    ? new WeightSyncError(
        'revoked',
        `${peer}, or the ticket by which it joined, has been revoked. Ask the mesh's owner.`,
      )
    : new WeightSyncError(
        'not_a_member',
        `${peer} is not a member of this mesh. Join with a ticket, or have the owner run \`weightsync allow ${peer} --role ROLE\`.`,
      )
}

export function greeting(core: Core, card: CardRecord, degree: number, asking: boolean): Request<'hello'> {
  const { roster } = core.authority
  // The roster goes with a request only to prove an `allow` that the other side may not have heard of.
  const proves =
    roster?.allowed.some(({ peer }) => peer === core.peer) &&
    JSON.stringify([card, roster]).length < MAX_HELLO_BYTES - 1024
  return { card, roster: !asking || proves ? roster : null, degree }
}

/** On a stream of its own, since there is no link yet. */
export async function sayHello(
  connection: Connection,
  meter: Meter,
  hello: Request<'hello'>,
): Promise<Answer<'hello'>> {
  const lane = new Lane(connection, meter, (quietMs) => quietMs > HELLO_MS)
  try {
    return readAnswer('hello', await lane.request(MESSAGE_TYPES.hello, encodeMessage(hello))).body
  } finally {
    lane.close(new WeightSyncError('aborted', 'The greeting has ended.'))
  }
}

/**
 * Puts the peer's card on the board, or throws. A ticket's date binds those whom no member knows yet: `known` says
 * that this node chose to dial the peer as a member.
 */
export async function admit(
  core: Core,
  board: Board,
  peer: string,
  { card, roster }: Request<'hello'>,
  known: boolean,
): Promise<void> {
  const { authority } = core
  if (card?.author !== peer) throw new WeightSyncError('bad_record', `${peer} greeted with a card that is not its own.`)
  if (card.mesh !== authority.mesh) {
    throw new WeightSyncError(
      'wrong_mesh',
      `${peer} is of another mesh than ${core.peer}. Use a ticket from that node's owner.`,
    )
  }
  await authority.authenticate(card)
  if (roster) await board.post(roster)
  if (!authority.roleOf(peer, card.credential)) throw strangerError(peer, authority.isRevoked(peer, card.credential))
  const expires = card.credential?.grant.expires ?? Infinity
  const joinedBefore = ticketOf(board.members.get(peer)?.card.credential) === ticketOf(card.credential)
  if (expires < Date.now() && !known && !joinedBefore && !authority.roleOf(peer, null)) {
    throw new WeightSyncError(
      'ticket_expired',
      `The ticket of ${peer} expired at ${new Date(expires).toISOString()}. Ask the owner for a new one (\`weightsync invite\`).`,
    )
  }
  await board.post(card)
}
