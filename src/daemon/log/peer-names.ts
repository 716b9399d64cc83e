// Machines by name. Any member can claim any name, so its id, or the end of that, always stays beside it.
import type { NodeStatus } from '../../node/api.js'

export type PeerNames = ReadonlyMap<string, string>

/** A command in backticks, or the id of an Ed25519 or secp256k1 key that is no part of an address. */
const COMMAND_OR_PEER = /(`[^`]+`|(?<![\w/])(?:12D3KooW\w{44}|16Uiu2HA\w{45})\b)/

export function namesOf(status: NodeStatus): PeerNames {
  return new Map([status, ...status.peers].flatMap(({ peer, name }) => (name ? [[peer, visible(name)]] : [])))
}

const BLANK = /[\s\p{Default_Ignorable_Code_Point}\u2800]/gu
const OUTER_BLANKS = new RegExp(`^${BLANK.source}+|${BLANK.source}+$`, 'gu')

/** The name of a model, a pin or a machine, with a sign for each blank at either end, where it could not be seen. */
export const visible = (name: string): string => name.replace(OUTER_BLANKS, (run) => run.replace(BLANK, '␣'))

/** Peer ids start alike, so the end tells them apart. */
export const shortPeer = (peer: string): string => `…${peer.slice(-8)}`

export function labelPeer(peer: string, names: PeerNames, id = peer): string {
  return names.has(peer) ? `${names.get(peer)} (${id})` : id
}

type Part = { kind: 'text' | 'command' | 'peer'; text: string }

/** Where the message gives a peer's name already, as `NAME (ID)`, that is one part. */
export function partsOfMessage(message: string, names: PeerNames): Part[] {
  const texts = message.split(COMMAND_OR_PEER)
  for (let at = 1; at < texts.length; at += 2) {
    const opening = `${names.get(texts[at])} (`
    if (!names.has(texts[at]) || !texts[at - 1].endsWith(opening) || !texts[at + 1].startsWith(')')) continue
    texts[at - 1] = texts[at - 1].slice(0, -opening.length)
    texts[at + 1] = texts[at + 1].slice(1)
  }
  return texts.map((text, at) => ({ text, kind: at % 2 === 0 ? 'text' : text.startsWith('`') ? 'command' : 'peer' }))
}

/** Commands and addresses stay as they are, so that they can be copied. */
export function withNames(message: string, names: PeerNames, { isShort = false } = {}): string {
  const label = (peer: string): string => labelPeer(peer, names, isShort && names.has(peer) ? shortPeer(peer) : peer)
  return partsOfMessage(message, names)
    .map(({ kind, text }) => (kind === 'peer' ? label(text) : text))
    .join('')
}
