// The whole status page, as the server sends it. The page's script only fetches it again.

import { formatBytes, quote } from '../../../errors.js'
import type { NodeStatus, Problem } from '../../../node/api.js'
import { describeArchive } from '../../explain-readiness.js'
import { type PeerNames, shortPeer } from '../../log/peer-names.js'
import { aloneSince, describeAlike, isAnswering, type Trouble, troublesOf } from '../../troubles.js'
import type { Overview } from '../overview.js'
import { type Content, type Html, html } from './html.js'
import { membersSection } from './members-section.js'
import { modelList } from './model-list.js'
import { activitySection, modelSection } from './model-section.js'
import { age, byName, folded, lasting, modelLink, omitted, pill, sentence, type Tone, table, whole } from './parts.js'

const SHOWN = { troubles: 8, foldedTroubles: 200, problems: 10 }

/** Green only when nothing is wrong, here or on any member. */
function verdictOf(status: NodeStatus, troubles: Trouble[]): { tone: Tone; text: string } {
  const { ready, shutOut } = status
  const tone = troubles.some(({ isFault }) => isFault) ? 'bad' : 'warn'
  if (shutOut) return { tone, text: shutOut.code === 'revoked' ? 'revoked' : 'shut out' }
  if (!ready) return { tone, text: 'not ready' }
  if (aloneSince(status) && status.archive?.problem !== null) return { tone, text: 'cut off' }
  if (troubles.length === 0) return { tone: 'good', text: 'ready' }
  return { tone, text: `ready, ${whole(troubles.length)} to look at` }
}

function troubleList(troubles: Trouble[], { models }: NodeStatus, names: PeerNames): Content {
  const items = troubles.slice(0, SHOWN.foldedTroubles).map((trouble) => {
    const { isFault, what, since, model } = trouble
    const why = [trouble.why, describeAlike(trouble)].filter(Boolean).join(' ')
    const link = model !== undefined && Object.hasOwn(models, model) && modelLink(model)
    return html`<li class="${isFault ? 'bad' : 'warn'}"><p class="what">${sentence(what, names)}</p>
<p class="when">${link} ${since && lasting(since)}</p>${why && html`<p class="why">${sentence(why, names)}</p>`}</li>`
  })
  const rest = html`<ul>${items.slice(SHOWN.troubles)}</ul>${omitted(troubles.length - items.length)}`
  return (
    items.length > 0 &&
    html`<section class="card"><header><h2>Needs attention</h2></header><ul>${items.slice(0, SHOWN.troubles)}</ul>
${items.length > SHOWN.troubles && folded(`${whole(troubles.length - SHOWN.troubles)} more`, rest, 'more')}</section>`
  )
}

const tile = (label: string, value: Content, detail: Content): Html =>
  html`<div class="card tile"><dt>${label}</dt><dd><b>${value}</b>${detail}</dd></div>`

function tiles({ peers, traffic, disk, memory, archive }: NodeStatus): Html {
  const online = peers.filter(isAnswering).length + 1
  const use = (label: string, { used, budget }: NodeStatus['memory']): Html =>
    tile(
      label,
      formatBytes(used),
      html` of ${formatBytes(budget)}<progress aria-label="${label}" value="${used}" max="${budget}"></progress>`,
    )
  return html`<dl class="tiles">
${tile('Members online', whole(online), ` of ${whole(peers.length + 1)}`)}
${tile('Sent', formatBytes(traffic.sent), html` <span class="unbroken">received ${formatBytes(traffic.received)}</span>`)}
${use('Store', disk)}${use('Memory', memory)}</dl>${archive && html`<p class="card note wrap">Archive: ${describeArchive(archive)}</p>`}`
}

function problems(all: Problem[], names: PeerNames): Html {
  const rows = all.map(({ time, code, model, message }) => [
    age(time),
    model !== undefined && modelLink(model),
    pill('bad', code),
    html`<div class="wrap">${sentence(message, names)}</div>`,
  ])
  const [recent, earlier] = [rows.slice(0, SHOWN.problems), rows.slice(SHOWN.problems)]
  const headings = ['When', 'Model', 'Code', 'Cause']
  return html`<section class="card" id="problems"><header><h2>Recent refusals and faults</h2></header>
${rows.length > 0 ? table(headings, recent) : html`<p class="note">None.</p>`}${earlier.length > 0 && folded('Earlier ones', table(headings, earlier))}</section>`
}

function modelSections({ status, chosen, models, activity }: Overview, names: PeerNames): Content {
  const others = activity.filter(({ model }) => chosen === undefined && !models.some(({ name }) => name === model))
  if (models.length > 0) {
    return [
      others.sort((a, b) => byName(a.model, b.model)).map((each) => activitySection(each, status, names)),
      models.map((each) =>
        modelSection(
          each,
          activity.find(({ model }) => model === each.name),
          status,
          names,
        ),
      ),
    ]
  }
  if (chosen !== undefined) return html`<p class="card note">This node has no model ${quote(chosen)}.</p>`
  return html`<p class="card note">On a writer, <code>weightsync publish MODEL PATH</code> makes a model's first version.</p>`
}

export function renderPage(overview: Overview): string {
  const { status, chosen } = overview
  const [names, troubles] = [new Map(overview.names), troublesOf(overview, Date.now(), chosen)]
  const { tone, text } = verdictOf(status, chosen === undefined ? troubles : troublesOf(overview))
  const details = html`<div id="models">${modelSections(overview, names)}</div>`
  const members = membersSection(overview, troubles, names, chosen)
  const list = html`<div>${modelList(status)}</div>`
  const back = html`<p class="back"><a href="./">All models</a></p>`
  return html`<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>weightsync ${names.get(status.peer) ?? shortPeer(status.peer)}: ${text}</title>
<link rel="icon" href="icon.svg">
<link rel="stylesheet" href="page.css">
<script type="module" src="page.js"></script>
</head>
<body>
<p id="lost" class="banner" role="alert" hidden>The node is not answering. This is the last that it said.</p>
<main>
<header id="node"><img src="icon.svg" alt="" width="28" height="28"><h1><bdi>${names.get(status.peer) ?? 'weightsync'}</bdi></h1>${pill(tone, text)}${status.channel && pill('info', `channel ${status.channel}`)}
<p class="aside">${status.role} <code>${status.peer}</code></p></header>
<div id="reasons">${troubleList(troubles, status, names)}</div>
${chosen === undefined ? [tiles(status), members, list, details] : [back, details, members]}
${problems(
  status.problems.filter(({ model }) => chosen === undefined || model === chosen),
  names,
)}
<footer><span class="wrap">${status.addresses.slice(0, 1).map((address) => html`<code>${address}</code>`)}</span>
<nav aria-label="Endpoints"><a href="metrics">metrics</a><a href="readyz">readyz</a><a href="healthz">healthz</a></nav></footer>
</main>
</body>
</html>
`.toString()
}
