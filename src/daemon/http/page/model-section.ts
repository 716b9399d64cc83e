import { formatBytes } from '../../../errors.js'
import type { ModelStatus, Round, Version } from '../../../node/api.js'
import { shortId } from '../../node-log.js'
import { formatDuration } from '../../units.js'
import type { ModelOverview } from '../overview.js'
import { bytesChart, movementChart } from './charts.js'
import { type Content, type Html, html } from './html.js'
import { age, figure, peerName, pill, sentence, share, table, whole } from './parts.js'

const LISTED_VERSIONS = 5
const HEADINGS = ['Version', 'Kind', 'Author', '>Step', '>Changed', '>Movement', '>Bytes', '>Saved', '>Signed']

function stateOf({ ready, lag, problem }: ModelStatus): Html {
  if (problem) return pill('bad', problem.code)
  if (lag > 0) return pill('warn', `${whole(lag)} behind`)
  return ready ? pill('good', 'up to date') : pill('warn', 'not ready')
}

function kindOf({ kind, merge, restores, pushedBy }: Version): Content {
  if (merge) return `merge of ${merge.contributors.length}`
  if (restores) return `rollback to v${restores.seq}`
  return pushedBy ? html`push by ${peerName(pushedBy)}` : kind
}

function versionRow(version: Version, pins: ModelStatus['pins']): Content[] {
  const { seq, id, author, step, changedElements, movement, bytes, modelBytes, time } = version
  const pinned = Object.entries(pins).map(([name, pin]) => pin.id === id && html` ${pill('idle', name)}`)
  return [
    html`<b>v${seq}</b> <code class="quiet" title="${id}">${shortId(id)}</code>${pinned}`,
    kindOf(version),
    peerName(author),
    step === undefined ? '–' : whole(step),
    changedElements === undefined ? 'all' : whole(changedElements),
    movement === undefined ? '–' : figure(movement),
    formatBytes(bytes),
    share(1 - bytes / Math.max(1, modelBytes)),
    age(time),
  ]
}

function roundLine({ contributions, quorum, closesAt, policy }: Round): Html {
  const learners = new Set(contributions.map(({ learner }) => learner)).size
  const left = Math.max(0, Math.round((Date.parse(closesAt ?? '') - Date.now()) / 1000) || 0)
  return html`<p class="activity"><progress value="${learners}" max="${quorum}"></progress>
Open round: ${learners} of ${quorum} learners, merging by ${policy.strategy} within ${formatDuration(left * 1000)}</p>`
}

function transferLine({ seq, done, total }: NonNullable<ModelStatus['transfer']>): Html {
  return html`<p class="activity"><progress value="${done}" max="${total}"></progress>
Fetching v${seq}: ${formatBytes(done)} of ${formatBytes(total)}</p>`
}

function historyOf({ history, status }: ModelOverview): Html {
  const oldestFirst = history.toReversed()
  const rows = history.slice(0, LISTED_VERSIONS).map((version) => versionRow(version, status.pins))
  return html`<div class="charts">${bytesChart(oldestFirst)}${movementChart(oldestFirst)}</div>${table(HEADINGS, rows)}`
}

function savingOf(history: Version[]): Content {
  const copies = history.reduce((sum, { modelBytes }) => sum + modelBytes, 0)
  const saved = copies - history.reduce((sum, { bytes }) => sum + bytes, 0)
  return (
    saved > 0 &&
    html`<p class="aside"><b>${formatBytes(saved)}</b> saved per follower over ${history.length} versions (${share(saved / copies)})</p>`
  )
}

export function modelSection(model: ModelOverview): Html {
  const { name, status, history, round } = model
  const { seq, modelBytes, held, checksum, transfer, problem } = status
  const facts =
    checksum &&
    html`v${seq} · ${formatBytes(modelBytes)} ${held === 'disk' ? 'on disk' : 'in memory'} · checksum <code title="${checksum}">${shortId(checksum)}</code>`
  return html`<section class="card model">
<header><h2><bdi>${name}</bdi></h2>${stateOf(status)}<p class="quiet">${facts}</p>${savingOf(history)}</header>
<div>${history.length > 0 && historyOf(model)}</div>
<div>${problem && html`<p class="activity">${sentence(problem.message)}</p>`}${transfer && transferLine(transfer)}${round && roundLine(round)}</div>
</section>`
}
