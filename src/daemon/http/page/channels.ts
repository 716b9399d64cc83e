// Where a model's channels point, who holds it still, and where it has been taken back.
import type { Channel, NodeStatus } from '../../../node/api.js'
import type { PeerNames } from '../../log/peer-names.js'
import type { Activity } from '../../observer.js'
import { serversOf } from '../../serving-members.js'
import { type Content, html } from './html.js'
import { age, peerList, peerName, pill } from './parts.js'

const SHOWN_ROLLBACKS = 3

function channelLine(model: string, channel: Channel, status: NodeStatus, names: PeerNames): Content {
  const { name, version, promotions } = channel
  if (!version) return false
  const [{ by, time }, before] = promotions
  const from = before?.version?.seq ?? 0
  const served = serversOf(model, status).filter((server) => server.channel === name)
  const silent = served.flatMap(({ peer }) =>
    status.peers.find((each) => each.peer === peer)?.silentSince ? peer : [],
  )
  const heard = served.filter(({ peer }) => !silent.includes(peer))
  const there = heard.flatMap((server) => (server.version?.id === version.id ? server.peer : []))
  const lacking = heard.flatMap(({ peer }) => (there.includes(peer) ? [] : peer))
  return html`<p class="activity channel">${pill('info', html`<bdi>${name}</bdi>`)} is at <b>v${version.seq}</b>,
${from > version.seq ? html`<b>moved back from v${from}</b>` : 'promoted'} by ${peerName(by, names)} ${age(time)}.
${there.length > 0 ? html`Live on ${peerList(there, names)}.` : `Live on no machine${silent.length > 0 ? ' that answers' : ''}.`}
${lacking.length > 0 && html`<b>Not on</b> ${peerList(lacking, names)}.`}${silent.length > 0 && html` <b>No answer from</b> ${peerList(silent, names)}.`}</p>`
}

export function channelLines(model: string, channels: Channel[], status: NodeStatus, names: PeerNames): Content {
  const holders = serversOf(model, status).flatMap(({ peer, onHold }) => (onHold ? peer : []))
  return [
    channels.map((channel) => channelLine(model, channel, status, names)),
    holders.length > 0 &&
      html`<p class="activity hold">${pill('info', 'on hold')} on ${peerList(holders, names)}, until <code>weightsync resume</code> is run there.</p>`,
  ]
}

export function rollbackLines({ model, rollbacks }: Activity, status: NodeStatus, names: PeerNames): Content {
  const all = rollbacks.length > 0 ? serversOf(model, status) : []
  return rollbacks.slice(0, SHOWN_ROLLBACKS).map(({ seq, restores, author, time }) => {
    const left = all.flatMap(({ peer, version }) =>
      version && version.seq < seq && version.seq !== restores ? peer : [],
    )
    const away = status.peers.flatMap(({ peer, absence }) => ((absence?.models[model]?.seq ?? seq) < seq ? peer : []))
    return html`<p class="activity rollback">${pill('warn', 'rollback')} <b>v${seq}</b> restored the weights of <b>v${restores}</b>, by ${peerName(author, names)} ${age(time)}.
${left.length + away.length > 0 && html`<b>Not followed by</b> ${peerList([...left, ...away], names)}.`}</p>`
  })
}
