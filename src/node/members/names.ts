// What members are called, and what each is to serve.
import { quote, WeightSyncError } from '../../errors.js'
import { channelField, nodeNameField } from '../../history/records/member-records.js'
import type { VersionRef } from '../../history/records/model-records.js'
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
