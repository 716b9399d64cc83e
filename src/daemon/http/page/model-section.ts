import { formatBytes } from '../../../errors.js'
import type { ModelStatus, NodeStatus, Version } from '../../../node/api.js'
import { shortId } from '../../../node/sinks/sink.js'
import { describeServed } from '../../explain-readiness.js'
import { type PeerNames, visible } from '../../log/peer-names.js'
import type { Activity } from '../../observer.js'
import type { ModelOverview } from '../overview.js'
import { channelLines, rollbackLines } from './channels.js'
import { bytesChart, movementChart } from './charts.js'
import { type Content, type Html, html } from './html.js'
import { stateOfModel } from './model-list.js'
import { age, figure, folded, modelLink, named, peerName, pill, share, type Tone, table, whole } from './parts.js'
import { contributionTable, openRoundLine } from './rounds.js'

const LISTED_VERSIONS = 5
const HEADINGS = ['Version', 'Kind', 'Author', '>Step', '>Changed', '>Movement', '>Bytes', '>Saved', '>Signed']

function kindOf({ kind, merge, restores, pushedBy }: Version, names: PeerNames): Content {
  if (merge) return `merge of ${merge.contributors.length}`
  if (restores) return `rollback to v${restores.seq}`
  return pushedBy ? html`push by ${peerName(pushedBy, names)}` : kind
}

function versionRow(version: Version, status: ModelStatus, names: PeerNames): Content[] {
  const { seq, id, author, step, changedElements, movement, bytes, modelBytes, time } = version
  const marks = (tone: Tone, named: ModelStatus['pins']): Content =>
    Object.entries(named).map(([name, at]) => at.id === id && html` ${pill(tone, visible(name))}`)
  const isServed = id === status.clients.serving?.id && id !== status.head?.id
  const marked = [
    marks('idle', status.pins),
    marks('info', status.channels),
    isServed && html` ${pill('good', 'live here')}`,
    id === status.id && status.clients.failure && html` ${pill('bad', 'failed here')}`,
  ]
  return [
    html`<b>v${seq}</b> <code class="id quiet">${shortId(id)}</code>${marked}`,
    kindOf(version, names),
    peerName(author, names),
    step === undefined ? '–' : whole(step),
    changedElements === undefined ? 'all' : whole(changedElements),
    movement === undefined ? '–' : figure(movement),
    formatBytes(bytes),
    share(1 - bytes / Math.max(1, modelBytes)),
    age(time),
  ]
}

function transferLine({ seq, done, total }: NonNullable<ModelStatus['transfer']>): Html {
  return html`<p class="activity"><progress aria-label="Fetched" value="${done}" max="${total}"></progress>
Fetching v${seq}: ${formatBytes(done)} of ${formatBytes(total)}</p>`
}

const forkLine = ({ superseded: [lost] }: ModelStatus): Content =>
  lost &&
  html`<p class="activity">${pill('warn', 'fork')} This node's own <b>v${lost.seq}</b> <code class="id quiet">${shortId(lost.id)}</code> lost to another branch.</p>`

function historyOf({ history, status }: ModelOverview, names: PeerNames): Html {
  const oldestFirst = history.toReversed()
  const rows = history.map((version) => versionRow(version, status, names))
  const earlier = rows.slice(LISTED_VERSIONS)
  return html`<div class="charts">${bytesChart(oldestFirst)}${movementChart(oldestFirst)}</div>
${table(HEADINGS, rows.slice(0, LISTED_VERSIONS))}${earlier.length > 0 && folded('Earlier versions', table(HEADINGS, earlier))}`
}

function savingOf(history: Version[]): Content {
  const copies = history.reduce((sum, { modelBytes }) => sum + modelBytes, 0)
  const saved = copies - history.reduce((sum, { bytes }) => sum + bytes, 0)
  return (
    saved > 0 &&
    html`<p class="aside"><b>${formatBytes(saved)}</b> saved per follower over ${history.length} versions (${share(saved / copies)})</p>`
  )
}

function activityLines(activity: Activity | undefined, node: NodeStatus, names: PeerNames): Content {
  return (
    activity && [
      activity.round && openRoundLine(activity.model, activity.round, node, names),
      rollbackLines(activity, node, names),
    ]
  )
}

const idOf = (model: string): string => `model-${Buffer.from(model).toString('base64url')}`

/** For a model that is not shown in full. */
export const activitySection = (activity: Activity, node: NodeStatus, names: PeerNames): Html =>
  html`<section class="card" id="${idOf(activity.model)}"><header><h2>${modelLink(activity.model)}</h2></header>${activityLines(activity, node, names)}</section>`

export function modelSection(
  model: ModelOverview,
  activity: Activity | undefined,
  node: NodeStatus,
  names: PeerNames,
): Html {
  const { name, status, history, channels } = model
  const { seq, modelBytes, held, checksum, transfer, clients } = status
  const version = clients.serving?.id === status.id ? `v${seq}` : `${describeServed(status)} · holds v${seq}`
  const facts =
    checksum &&
    html`${version} · ${formatBytes(modelBytes)} ${held === 'disk' ? 'on disk' : 'in memory'} · checksum <code>${checksum}</code>`
  return html`<section class="card model" id="${idOf(name)}">
<header><h2>${named(name)}</h2>${stateOfModel(status, node)}<p class="quiet">${facts}</p>${savingOf(history)}</header>
<div>${transfer && transferLine(transfer)}${activityLines(activity, node, names)}${channelLines(name, channels, node, names)}${forkLine(status)}</div>
<div class="history">${history.length > 0 && historyOf(model, names)}</div>
<div class="history contributions">${contributionTable(activity?.round, history, names)}</div>
</section>`
}
