import { labelPeer } from '../../daemon/log/peer-names.js'
import { holdsTicket } from '../../daemon/log/redact.js'
import { hasCode, quote, WeightSyncError } from '../../errors.js'
import type { Cutoff, Forgotten, NodeStatus, Role } from '../../node/api.js'
import { call } from '../client.js'
import type { Context } from '../context.js'
import { localTime } from '../format.js'
import { memberNames } from './history.js'

interface Invitation {
  ticket: string
  id: string
  role: Role
  expires: string | null
  addresses: string[]
}

export async function invite(context: Context, options: { role?: Role; expires?: number | 'never' }): Promise<void> {
  const json = { role: options.role, expires: options.expires }
  const invitation = await call<Invitation>(context, 'POST tickets', { json })
  const { ticket, id, role, expires, addresses } = invitation
  const local = addresses.every((address) => /^\/(ip4\/127\.|ip6\/::1\/)/.test(address))
  context.out.result(invitation, ticket)
  context.out.note(
    `This ticket admits ${role}s ${expires ? `until ${localTime(expires)}` : 'until it is revoked'}. Keep it secret.`,
    `Its id is ${id}, and it leads to:`,
    ...addresses.map((address) => `  ${address}`),
    ...(local ? ['No other machine can reach that. See --listen and --announce in "weightsync run --help".'] : []),
    'Use it with: weightsync run --join TICKET',
  )
}

function describeCutoff({ model, kept, cut }: Cutoff): string {
  const stays = kept
    ? `stays good up to version ${kept.seq} (${kept.id.slice(0, 12)})`
    : 'has no version that another member is known to hold'
  if (!cut) return `${quote(model)} ${stays}. No known version is cut off.`
  const versions = cut.from === cut.to ? `version ${cut.from}` : `versions ${cut.from} to ${cut.to}`
  return `${quote(model)} ${stays}. What it signed of ${versions} is cut off.`
}

export async function allow(context: Context, peer: string, { role = 'reader' }: { role?: Role }): Promise<void> {
  const label = labelPeer(peer, await memberNames(context))
  const { cutoffs } = await call<{ cutoffs?: Cutoff[] }>(context, 'POST allow', { json: { peer, role } })
  context.out.result({ peer, role, cutoffs }, `${label} is now a ${role}.`)
  context.out.note(...(cutoffs ?? []).map(describeCutoff))
}

export async function revoke(context: Context, given: string): Promise<void> {
  const target = given.trim()
  // Afterwards the node no longer knows its name.
  const label = labelPeer(target, await memberNames(context))
  const { cutoffs } = await call<{ cutoffs?: Cutoff[] }>(context, 'POST revoke', { json: { target } })
  const revoked = holdsTicket(target)
    ? (await import('../../node/members/tickets.js')).describeTicket(target).id
    : target
  context.out.result({ revoked, cutoffs }, `Revoked ${revoked === target ? label : revoked}.`)
  context.out.note(...(cutoffs ?? []).map(describeCutoff))
}

export async function forget(
  context: Context,
  peer: string | undefined,
  { offline }: { offline?: number },
): Promise<void> {
  if ((peer === undefined) === (offline === undefined))
    throw new WeightSyncError('bad_argument', 'Give either a PEER or --offline TIME.')
  const result = await call<{ forgotten: Forgotten[] }>(context, 'POST forget', { json: { peer, offline } })
  const lines = result.forgotten.map(({ peer, name }) => `Forgot ${name ? `${name} (${peer})` : peer}.`)
  context.out.result(result, lines.length > 0 ? lines : 'No member has been offline for that long.')
}

export async function id(context: Context): Promise<void> {
  const { peer } = await call<NodeStatus>(context, 'GET status').catch(async (error) => {
    if (!hasCode(error, 'no_daemon')) throw error
    return { peer: await (await import('../../node/without-daemon.js')).folderPeer(context.dir) }
  })
  context.out.result({ peer }, peer)
}
