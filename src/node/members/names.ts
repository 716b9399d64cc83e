// What members are called, and what each is to serve.
import { quote, WeightSyncError } from '../../errors.js'
import { channelField, nodeNameField } from '../../history/records/member-records.js'
import type { VersionRef } from '../../history/records/model-records.js'
import { parsePeer } from './addresses.js'
import type { Channels } from './channels.js'
import type { Member } from './member.js'
import type { Noticeboard } from './noticeboard.js'

export const isNodeName = (name: unknown): name is string => nodeNameField.safeParse(name).success

export function checkNodeName(name: string): string {
  if (isNodeName(name)) return name
  const remedy = 'Use up to 64 characters, not only digits, with no spaces or commas.'
  throw new WeightSyncError('bad_argument', `${quote(String(name))} cannot name a node. ${remedy}`)
}

export function checkChannel(name: string): string {
  if (channelField.safeParse(name).success && name.toLowerCase() !== 'head') return name
  const remedy = 'Use up to 64 letters, digits, dots, dashes and underscores, and not "head".'
  throw new WeightSyncError('bad_argument', `${quote(String(name))} cannot name a channel. ${remedy}`)
}

/** For messages. Any member can claim any name, so the id stays beside it. */
export function labelOf(noticeboard: Noticeboard, peer: string): string {
  const name = noticeboard.members.get(peer)?.card.name
  return name ? `${name} (${peer})` : peer
}

/** What a member is to serve: the head, whatever it holds, a channel's version, or nothing if that channel has none. */
export function targetOf(
  member: Member | undefined,
  model: string,
  channels: Channels,
): 'head' | 'held' | VersionRef | undefined {
  if (member?.positions.get(model)?.position.held) return 'held'
  return member?.card.channel ? channels.versionOn(model, member.card.channel) : 'head'
}

/** A peer id; or a name, which stands for all who have it and are online, or if none is, for those that are not. */
export function peersCalled(noticeboard: Noticeboard, text: string): string[] {
  const named = noticeboard.others().filter((member) => member.card.name === text)
  const online = named.filter((member) => noticeboard.isOnline(member))
  if (named.length > 0) return (online.length > 0 ? online : named).map(({ peer }) => peer)
  try {
    return [parsePeer(text)]
  } catch {
    const names = [...new Set(noticeboard.others().flatMap((member) => member.card.name ?? []))].sort()
    const known = names.length > 0 ? `The names are ${names.slice(0, 20).map(quote).join(', ')}.` : ''
    throw new WeightSyncError(
      'bad_argument',
      `${quote(text)} is not a peer id, nor the name of another member. ${known} \`status\` lists the members.`,
    )
  }
}
