// What members' cards and reports say beside what the first release knows: a name, a channel and holds.
import { quote, WeightSyncError } from '../../errors.js'
import { channelField } from '../../history/records/directives.js'
import type { VersionRef } from '../../history/records/model-records.js'
import { parsePeer } from './addresses.js'
import type { Directives } from './directives.js'
import type { Member } from './member.js'
import type { Noticeboard } from './noticeboard.js'

/** It must fit a list of names with commas or spaces, and not look like a count. */
const NAME = /^(?!\d+$)[^\p{C}\p{Z},]{1,64}$/u

export const isNodeName = (name: unknown): name is string => typeof name === 'string' && NAME.test(name)
const isChannel = (name: unknown): name is string => channelField.safeParse(name).success

export function checkNodeName(name: string): string {
  if (isNodeName(name)) return name
  const remedy = 'Use up to 64 characters, not only digits, with no spaces or commas.'
  throw new WeightSyncError('bad_argument', `${quote(String(name))} cannot name a node. ${remedy}`)
}

export function checkChannel(name: string): string {
  if (isChannel(name) && name.toLowerCase() !== 'head') return name
  const remedy = 'Use up to 64 letters, digits, dots, dashes and underscores, and not "head".'
  throw new WeightSyncError('bad_argument', `${quote(String(name))} cannot name a channel. ${remedy}`)
}

export function nameOfMember(member: Member | undefined): string | null {
  return isNodeName(member?.card.ext.name) ? member.card.ext.name : null
}

export function channelOfMember(member: Member | undefined): string | null {
  return isChannel(member?.card.ext.channel) ? member.card.ext.channel : null
}

export function holdsOfMember(member: Member | undefined): string[] {
  const holds = member?.report?.ext.holds
  return Array.isArray(holds) ? holds.filter((model) => typeof model === 'string') : []
}

/** For messages. Any member can claim any name, so the id stays beside it. */
export function labelOf(noticeboard: Noticeboard, peer: string): string {
  const name = nameOfMember(noticeboard.members.get(peer))
  return name === null ? peer : `${name} (${peer})`
}

/** What a member is to serve: the head, whatever it holds, a channel's version, or nothing if that channel has none. */
export function targetOf(
  member: Member | undefined,
  model: string,
  directives: Directives,
): 'head' | 'held' | VersionRef | undefined {
  const channel = channelOfMember(member)
  if (holdsOfMember(member).includes(model)) return 'held'
  return channel === null ? 'head' : directives.versionOn(model, channel)
}

/** A peer id; or a name, which stands for all who have it and are online, or if none is, for those that are not. */
export function peersCalled(noticeboard: Noticeboard, text: string): string[] {
  const named = noticeboard.others().filter((member) => nameOfMember(member) === text)
  const online = named.filter((member) => noticeboard.isOnline(member))
  if (named.length > 0) return (online.length > 0 ? online : named).map(({ peer }) => peer)
  try {
    return [parsePeer(text)]
  } catch {
    const names = [...new Set(noticeboard.others().flatMap((member) => nameOfMember(member) ?? []))].sort()
    const known = names.length > 0 ? `The names are ${names.slice(0, 20).map(quote).join(', ')}.` : ''
    throw new WeightSyncError(
      'bad_argument',
      `${quote(text)} is not a peer id, nor the name of another member. ${known} \`status\` lists the members.`,
    )
  }
}
