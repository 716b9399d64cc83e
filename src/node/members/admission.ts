import { WeightSyncError } from '../../errors.js'
import { ticketOf } from '../../history/records/authority.js'
import type { CardRecord, RosterRecord } from '../../history/records/member-records.js'
import type { Members } from './members.js'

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

/**
 * Puts the peer's card in the noticeboard, or throws. A ticket's date binds those whom no member knows yet: `known` says
 * that this node chose to dial that very peer, which an address alone does not.
 */
export async function admit(
  { clock, authority, noticeboard }: Members,
  peer: string,
  { card, roster }: { card: CardRecord | null; roster: RosterRecord | null },
  known: boolean,
): Promise<void> {
  if (card?.author !== peer) throw new WeightSyncError('bad_record', `${peer} greeted with a card that is not its own.`)
  if (card.mesh !== authority.mesh) {
    throw new WeightSyncError(
      'wrong_mesh',
      `${peer} is of another mesh than ${authority.mesh}. Use a ticket from that mesh's owner.`,
    )
  }
  await authority.authenticate(card)
  if (roster) await noticeboard.post(roster)
  if (!authority.roleOf(peer, card.credential)) throw strangerError(peer, authority.isRevoked(peer, card.credential))
  const expires = card.credential?.grant.expires ?? Infinity
  const joinedBefore = ticketOf(noticeboard.cardOf(peer)?.credential) === ticketOf(card.credential)
  if (expires < clock.date() && !known && !joinedBefore && !authority.roleOf(peer, null)) {
    throw new WeightSyncError(
      'ticket_expired',
      `The ticket of ${peer} expired at ${new Date(expires).toISOString()}. Ask the owner for a new one (\`weightsync invite\`).`,
    )
  }
  await noticeboard.post(card, { isFirstHand: true })
}
