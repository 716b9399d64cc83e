// Which mesh a node belongs to, and its first contact with it.
import { raceSignal } from 'race-signal'
import type { Clock } from '../../clock.js'
import { toWeightSyncError, WeightSyncError } from '../../errors.js'
import { type Membership, readRules } from '../../history/folder/data-folder.js'
import type { Files } from '../../history/folder/files.js'
import { Authority, atLeast } from '../../history/records/authority.js'
import type { GrantRecord } from '../../history/records/member-records.js'
import { idOf } from '../../history/records/record.js'
import { standingsUnder } from '../../history/records/roster.js'
import { backOff } from '../runtime/back-off.js'
import { sleep, withSignals } from '../runtime/waiting.js'
import { peerOfAddress } from './addresses.js'
import { parseTicket, redeem, type Ticket } from './tickets.js'

const DEFAULT_JOIN_MS = 30_000
const RETRY_MS = { first: 100, most: 2000 }
const MAX_CONTACTS = 64

export interface JoinOptions {
  clock: Clock
  via: string[]
  ephemeral?: boolean
  joinTimeout?: number
  signal?: AbortSignal
}

export type Invitation = Ticket | { address: string }

export function parseInvitation(join: string | undefined): Invitation | undefined {
  if (join === undefined) return undefined
  const text = String(join).trim()
  if (!text.startsWith('/')) return parseTicket(text)
  if (peerOfAddress(text)) return { address: text }
  throw new WeightSyncError(
    'bad_ticket',
    "To join by address, give a member's whole multiaddr, which ends in /p2p/ and its peer id.",
  )
}

/** Tries until one attempt succeeds, all are refused for good, or the time is up. */
export async function keepTrying<T>(
  attempts: ((signal: AbortSignal) => Promise<T>)[],
  options: JoinOptions,
): Promise<T> {
  let last: WeightSyncError | undefined
  const ms = options.joinTimeout ?? DEFAULT_JOIN_MS
  const error = (): Error =>
    new WeightSyncError(
      'unreachable',
      `No member of the mesh answered within ${ms / 1000} s. ${last?.message ?? 'Check that one runs, and that its port is open.'}`,
    )
  return withSignals(
    [options.signal],
    async (signal) => {
      for (let failures = 0; ; failures++) {
        try {
          return await raceSignal(Promise.any(attempts.map((attempt) => attempt(signal))), signal)
        } catch (failure) {
          signal.throwIfAborted()
          const errors = (failure as AggregateError).errors.map((cause) => toWeightSyncError(cause))
          const refusal = errors.find(({ retryable }) => !retryable)
          if (refusal) throw refusal
          last = errors[0]
        }
        await sleep(options.clock, backOff(failures, RETRY_MS), signal)
      }
    },
    { clock: options.clock, ms, error },
  )
}

async function fromTicket(ticket: Ticket, peer: string, date: number): Promise<Membership> {
  const { mesh } = ticket.grant
  const credential = await redeem(ticket, peer, date)
  try {
    await new Authority(mesh).checkCredential(credential, peer)
  } catch (cause) {
    throw new WeightSyncError('bad_ticket', 'The ticket is damaged. Copy it again, or ask the owner for a new one.', {
      cause,
    })
  }
  return { peer, mesh, credential, contacts: ticket.addresses }
}

/** A later ticket for the same mesh takes the place of the first unless that would lose the node something. */
async function renewed(stored: Membership, ticket: Ticket, files: Files, date: number): Promise<Membership> {
  const contacts = [...new Set([...ticket.addresses, ...stored.contacts])].slice(0, MAX_CONTACTS)
  const standings = standingsUnder((await readRules(files)).rosters)
  const isRevoked = (grant: GrantRecord): boolean => standings.get(idOf(grant))?.role === 'revoked'
  const held = stored.credential?.grant
  const { grant } = ticket
  const usable = stored.peer !== stored.mesh && date < (grant.expires ?? Infinity) && !isRevoked(grant)
  const better = !held || (idOf(held) !== idOf(grant) && (atLeast(grant.role, held.role) || isRevoked(held)))
  return { ...(usable && better ? await fromTicket(ticket, stored.peer, date) : stored), contacts }
}

/** `first` means that the node has yet to be admitted. */
export async function resolveMembership(
  node: { peer: string; files: Files; askForMesh(address: string, signal: AbortSignal): Promise<string> },
  invitation: Invitation | undefined,
  options: JoinOptions,
): Promise<{ membership: Membership; first: boolean }> {
  const { peer, files } = node
  const stored = await files.readSealed<Membership>('membership')
  if (stored && stored.peer !== peer) {
    throw new WeightSyncError(
      'bad_folder',
      `The data folder belongs to peer ${stored.peer}, but this node's key is that of ${peer}. Use the key that it was made with.`,
    )
  }
  if (!invitation && !stored && options.via.length > 0) {
    throw new WeightSyncError(
      'bad_argument',
      '--via (via) is for joining a mesh, but this node has no ticket, and is no member yet. Give it one with --join-file (join). `weightsync init` makes a new mesh and its tickets.',
    )
  }
  if (!invitation) return { membership: stored ?? { peer, mesh: peer, credential: null, contacts: [] }, first: false }
  if ('address' in invitation) {
    const { address } = invitation
    if (stored)
      return {
        membership: { ...stored, contacts: [...new Set([address, ...stored.contacts])].slice(0, MAX_CONTACTS) },
        first: false,
      }
    const ask = (signal: AbortSignal): Promise<string> => node.askForMesh(address, signal)
    return {
      membership: { peer, mesh: await keepTrying([ask], options), credential: null, contacts: [address] },
      first: true,
    }
  }
  if (!stored) return { membership: await fromTicket(invitation, peer, options.clock.date()), first: true }
  if (stored.mesh !== invitation.grant.mesh) {
    throw new WeightSyncError(
      'wrong_mesh',
      `The data folder belongs to mesh ${stored.mesh}, and the ticket to mesh ${invitation.grant.mesh}. To join that one, use a new folder with --dir.`,
    )
  }
  return { membership: await renewed(stored, invitation, files, options.clock.date()), first: false }
}
