import { formatBytes } from '../../../errors.js'
import type { ModelStatus, NodeStatus, Version } from '../../../node/api.js'
import { shortId } from '../../log/node-log.js'
import type { PeerNames } from '../../log/peer-names.js'
import type { ModelOverview } from '../overview.js'
import { channelLines, rollbackLines } from './channels.js'
import { bytesChart, movementChart } from './charts.js'
import { type Content, type Html, html } from './html.js'
import { stateOfModel } from './model-list.js'
import { age, figure, folded, peerName, pill, share, type Tone, table, whole } from './parts.js'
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
    Object.entries(named).map(([name, at]) => at.id === id && html` ${pill(tone, name)}`)
  const isServed = id === status.id && id !== status.head?.id
  const marked = [
    marks('idle', status.pins),
    marks('info', status.channels),
    isServed && html` ${pill('good', 'live here')}`,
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

export function modelSection(model: ModelOverview, node: NodeStatus, names: PeerNames): Html {
  const { name, status, history, channels, round } = model
  const { seq, modelBytes, held, checksum, transfer } = status
  const facts =
    checksum &&
    html`v${seq} · ${formatBytes(modelBytes)} ${held === 'disk' ? 'on disk' : 'in memory'} · checksum <code>${checksum}</code>`
  return html`<section class="card model">
<header><h2><bdi>${name}</bdi></h2>${stateOfModel(status, node)}<p class="quiet">${facts}</p>${savingOf(history)}</header>
<div>${transfer && transferLine(transfer)}${round && openRoundLine(name, round, node, names)}${channelLines(name, channels, node, names)}${rollbackLines(history, names)}</div>
<div class="history">${history.length > 0 && historyOf(model, names)}</div>
<div class="history contributions">${contributionTable(round, history, names)}</div>
</section>`
}
