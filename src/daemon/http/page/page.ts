// The whole status page, as the server sends it. The page's script only fetches it again.
import { formatBytes } from '../../../errors.js'
import type { MemberStatus, NodeStatus, Problem } from '../../../node/api.js'
import type { Overview } from '../overview.js'
import { whyNotReady } from '../readiness.js'
import { type Content, type Html, html } from './html.js'
import { modelSection } from './model-section.js'
import { age, omitted, peerName, pill, sentence, table, whole } from './parts.js'

const SHOWN = { members: 200, problems: 10 }

type Member = Pick<MemberStatus, 'peer' | 'role' | 'online' | 'lastError'> & {
  models: Record<string, { seq: number; id: string | null; lag: number }>
  state: string
}

const tile = (label: string, value: Content, detail: Content): Html =>
  html`<div class="card tile"><dt>${label}</dt><dd><b>${value}</b>${detail}</dd></div>`

function tiles({ peers, traffic, disk, memory }: NodeStatus): Html {
  const online = peers.filter((peer) => peer.online).length + 1
  const use = (label: string, { used, budget }: NodeStatus['memory']): Html =>
    tile(
      label,
      formatBytes(used),
      html` of ${formatBytes(budget)}<progress aria-label="${label}" value="${used}" max="${budget}"></progress>`,
    )
  return html`<dl class="tiles">
${tile('Members online', whole(online), ` of ${whole(peers.length + 1)}`)}
${tile('Sent', formatBytes(traffic.sent), ` received ${formatBytes(traffic.received)}`)}
${use('Store', disk)}${use('Memory', memory)}</dl>`
}

function memberRow(
  { peer, role, online, state, models, lastError }: Member,
  { status, models: shown }: Overview,
): Content[] {
  const versions = shown.map(({ name, status: here }) => {
    if (!Object.hasOwn(models, name) || models[name].id === null) return false
    const { seq, id, lag } = models[name]
    const fault = lag > 0 ? `${whole(lag)} behind` : seq === here.seq && id !== here.id && 'another branch'
    const text = html`<bdi>${name}</bdi> <b>v${seq}</b>${fault && ` · ${fault}`}`
    return html`${pill(online ? (fault ? 'warn' : 'good') : 'idle', text)} `
  })
  return [
    peerName(peer),
    peer === status.mesh ? 'owner' : role,
    html`<span class="state ${online ? 'good' : 'idle'}">${state}</span>`,
    html`<div class="wrap">${versions}</div>`,
    lastError && html`<span title="${lastError.message}">${pill('bad', lastError.code)}</span>`,
  ]
}

function members(overview: Overview): Html {
  const { status } = overview
  const others = status.peers
    .map((peer) => ({ ...peer, state: peer.connected ? 'connected' : peer.online ? 'online' : 'offline' }))
    .sort((a, b) => Number(b.online) - Number(a.online) || (a.peer < b.peer ? -1 : 1))
  const all: Member[] = [{ ...status, online: true, state: 'this node', lastError: null }, ...others]
  const rows = all.slice(0, SHOWN.members).map((member) => memberRow(member, overview))
  return html`<section class="card" id="members"><header><h2>Members</h2></header>
${table(['Peer', 'Role', 'State', 'Versions', 'Last error'], rows)}${omitted(all.length - rows.length)}</section>`
}

function problems(all: Problem[]): Html {
  const rows = all
    .slice(0, SHOWN.problems)
    .map(({ time, code, model, message }) => [
      age(time),
      pill('bad', code),
      html`<div class="wrap">${model !== undefined && html`<b><bdi>${model}</bdi></b> `}${sentence(message)}</div>`,
    ])
  return html`<section class="card" id="problems"><header><h2>Recent refusals and faults</h2></header>
${rows.length > 0 ? table(['When', 'Code', 'Cause'], rows) : html`<p class="note">None since this node started.</p>`}</section>`
}

export function renderPage(overview: Overview): string {
  const { status, models } = overview
  const state = status.ready ? 'ready' : 'not ready'
  const reasons = whyNotReady(status).slice(0, SHOWN.problems)
  const count = Object.keys(status.models).length
  const hint = html`<p class="card note">On a writer, <code>weightsync publish MODEL PATH</code> makes a model's first version.</p>`
  return html`<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>weightsync …${status.peer.slice(-8)}: ${state}</title>
<link rel="icon" href="icon.svg">
<link rel="stylesheet" href="page.css">
<script type="module" src="page.js"></script>
</head>
<body>
<p id="lost" class="banner" role="alert" hidden>The node is not answering. This is the last that it said.</p>
<main>
<header id="node"><img src="icon.svg" alt="" width="28" height="28"><h1>weightsync</h1>${pill(status.ready ? 'good' : 'warn', state)}
<p class="aside">${status.role} <code>${status.peer}</code></p></header>
<div id="reasons">${reasons.map((reason) => html`<p class="banner">${reason}</p>`)}</div>
${tiles(status)}
<div id="models">${count > 0 ? models.map(modelSection) : hint}${omitted(count - models.length)}</div>
${members(overview)}
${problems(status.problems)}
<footer><span class="wrap">${status.addresses.slice(0, 1).map((address) => html`<code>${address}</code>`)}</span>
<nav><a href="metrics">metrics</a><a href="readyz">readyz</a><a href="healthz">healthz</a></nav></footer>
</main>
</body>
</html>
`.toString()
}
