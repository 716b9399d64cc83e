// The small pieces that the page's sections share.
import { type PeerNames, partsOfMessage, shortPeer, visible } from '../../log/peer-names.js'
import { formatDuration } from '../../setup/units.js'
import { type Content, type Html, html } from './html.js'

export type Tone = 'good' | 'warn' | 'bad' | 'info' | 'idle'

const LISTED_PEERS = 12

export const byName = new Intl.Collator('en', { numeric: true }).compare

export const whole = (number: number | bigint): string => number.toLocaleString('en')

export function figure(number: number): string {
  const isPlain = number === 0 || (Math.abs(number) >= 1e-3 && Math.abs(number) < 1e6)
  return isPlain ? number.toLocaleString('en', { maximumSignificantDigits: 3 }) : number.toExponential(2)
}

/** Never rounds up to 100%. */
export const share = (fraction: number): string => `${Math.floor(1000 * Math.max(0, fraction)) / 10}%`

export const pill = (tone: Tone, text: Content): Html => html`<span class="pill ${tone}">${text}</span>`

export const named = (name: string): Html => html`<bdi>${visible(name)}</bdi>`

export function peerName(peer: string, names: PeerNames): Html {
  const name = names.get(peer)
  if (name === undefined) return html`<code class="id">${shortPeer(peer)}</code>`
  return html`<bdi>${name}</bdi> <code class="id quiet">${shortPeer(peer)}</code>`
}

export function peerList(peers: string[], names: PeerNames, most = LISTED_PEERS): Content {
  const sorted = peers.toSorted((a, b) => byName(names.get(a) ?? a, names.get(b) ?? b))
  const more = peers.length - most
  return [
    sorted.slice(0, most).map((peer, at) => [at > 0 && ', ', peerName(peer, names)]),
    more > 0 && ` and ${whole(more)} more`,
  ]
}

/** A message, with commands as code, and peers outside them named as in the rest of the page. */
export function sentence(message: string, names: PeerNames): Content {
  return partsOfMessage(message, names).map(({ kind, text }) => {
    if (kind === 'text') return text
    return kind === 'command' ? html`<code>${text.slice(1, -1)}</code>` : peerName(text, names)
  })
}

export function age(time: string): Html {
  const seconds = Math.floor((Date.now() - Date.parse(time)) / 1000)
  const text = seconds < 1 ? 'just now' : `${formatDuration(seconds * 1000)} ago`
  return html`<time datetime="${time}" title="${time}">${text}</time>`
}

export function lasting(since: string): Html {
  const seconds = Math.max(1, Math.floor((Date.now() - Date.parse(since)) / 1000))
  return html`<time datetime="${since}" title="${since}">for ${formatDuration(seconds * 1000)}</time>`
}

/** A heading that starts with `>` marks a column of numbers. On a phone, each cell stands by its own label. */
export function table(headings: string[], rows: Content[][]): Html {
  const kind = (column: number): string => (headings[column].startsWith('>') ? 'number' : 'text')
  const label = (column: number): string => headings[column].replace('>', '')
  const head = headings.map((_, at) => html`<th scope="col" class="${kind(at)}">${label(at)}</th>`)
  const body = rows.map(
    (row) =>
      html`<tr>${row.map((cell, at) => html`<td class="${kind(at)}" data-label="${label(at)}">${cell}</td>`)}</tr>`,
  )
  return html`<table><thead><tr>${head}</tr></thead><tbody>${body}</tbody></table>`
}

export const omitted = (count: number, command = 'status'): Content =>
  count > 0 && html`<p class="note">And ${whole(count)} more: <code>weightsync ${command}</code> lists them all.</p>`

/** It stays open while the page updates. `key` tells it from the others in its section. */
export const folded = (summary: string, content: Content, key = summary): Html =>
  html`<details data-key="${key}"><summary>${summary}</summary>${content}</details>`

export const modelLink = (name: string): Html =>
  html`<a href="?${new URLSearchParams({ model: name }).toString()}">${named(name)}</a>`
