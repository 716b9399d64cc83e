// Where a model's channels point, who holds it still, and where it has been taken back.
import type { Channel, NodeStatus, Version } from '../../../node/api.js'
import type { PeerNames } from '../../log/peer-names.js'
import { type Content, html } from './html.js'
import { age, peerList, peerName, pill } from './parts.js'

const SHOWN_ROLLBACKS = 3

function channelLine(model: string, channel: Channel, status: NodeStatus, names: PeerNames): Content {
  const { name, version, promotions } = channel
  if (!version) return false
  const [{ by, time }, before] = promotions
  const from = before?.version?.seq ?? 0
  const serving = [{ ...status, online: true }, ...status.peers].filter(
    (member) => member.online && member.channel === name && Object.hasOwn(member.models, model),
  )
  const there = serving.filter(({ models }) => models[model].id === version.id).map(({ peer }) => peer)
  return html`<p class="activity channel">${pill('info', html`<bdi>${name}</bdi>`)} is at <b>v${version.seq}</b>,
${from > version.seq ? html`<b>moved back from v${from}</b>` : 'promoted'} by ${peerName(by, names)} ${age(time)}.
${there.length > 0 ? html`Live on ${peerList(there, names)}.` : 'Live on no machine.'}</p>`
}

export function channelLines(model: string, channels: Channel[], status: NodeStatus, names: PeerNames): Content {
  const holders = [
    ...(status.models[model].onHold ? [status.peer] : []),
    ...status.peers.flatMap(({ peer, holds }) => (holds.includes(model) ? peer : [])),
  ]
  return [
    channels.map((channel) => channelLine(model, channel, status, names)),
    holders.length > 0 &&
      html`<p class="activity hold">${pill('info', 'on hold')} on ${peerList(holders, names)}, until <code>weightsync resume</code> is run there.</p>`,
  ]
}

export function rollbackLines(history: Version[], names: PeerNames): Content {
  return history
    .filter(({ restores }) => restores)
    .slice(0, SHOWN_ROLLBACKS)
    .map(
      ({ seq, restores, author, time }) =>
        html`<p class="activity rollback">${pill('warn', 'rollback')} <b>v${seq}</b> restored the weights of <b>v${restores?.seq}</b>, by ${peerName(author, names)} ${age(time)}.</p>`,
    )
}
