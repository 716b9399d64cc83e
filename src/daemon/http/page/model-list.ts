// Every model in one line, with a link to its details.
import { formatBytes } from '../../../errors.js'
import type { ModelStatus, NodeStatus } from '../../../node/api.js'
import { plural } from '../../explain-readiness.js'
import { aloneSince, isAnswering } from '../../troubles.js'
import { type Content, type Html, html } from './html.js'
import { byName, modelLink, pill, whole } from './parts.js'

/** A node that hears of nobody cannot know that it is up to date. */
export function stateOfModel({ ready, lag, problem, onHold, clients }: ModelStatus, status: NodeStatus): Html {
  if (problem) return pill('bad', problem.code)
  if (lag > 0) return pill('warn', `${whole(lag)} behind`)
  if (clients.lacking > 0) return pill('warn', `lacks ${plural(clients.lacking, 'client')}`)
  if (!ready) return pill('warn', 'not ready')
  if (onHold) return pill('info', 'on hold')
  const isUnheard = status.peers.some(({ silentSince }) => silentSince) && !status.peers.some(isAnswering)
  if (status.shutOut || aloneSince(status) || isUnheard) return pill('warn', 'may be out of date')
  return pill('good', status.channel === null ? 'up to date' : html`on <bdi>${status.channel}</bdi>`)
}

export function modelList(status: NodeStatus): Content {
  const models = Object.entries(status.models).sort(([a], [b]) => byName(a, b))
  if (models.length < 2) return false
  const behind = new Map<string, number>()
  for (const { model } of status.peers.flatMap((peer) => peer.behind)) behind.set(model, (behind.get(model) ?? 0) + 1)
  const items = models.map(([name, model]) => {
    const others = behind.get(name)
    const facts =
      model.seq > 0 &&
      `${model.clients.serving ? `v${model.clients.serving.seq}` : 'no version'} · ${formatBytes(model.modelBytes)}`
    return html`<li>${modelLink(name)} <span class="quiet">${facts}</span> ${stateOfModel(model, status)} ${others !== undefined && pill('warn', `${plural(others, 'member')} behind`)}</li>`
  })
  return html`<nav class="card" id="model-list" aria-label="Models"><header><h2>Models</h2></header><ul>${items}</ul></nav>`
}
