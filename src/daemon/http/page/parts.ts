// The small pieces that the page's sections share.
import { formatDuration } from '../../units.js'
import { type Content, type Html, html } from './html.js'

export type Tone = 'good' | 'warn' | 'bad' | 'idle'

export const whole = (number: number | bigint): string => number.toLocaleString('en')

export function figure(number: number): string {
  const isPlain = number === 0 || (Math.abs(number) >= 1e-3 && Math.abs(number) < 1e6)
  return isPlain ? number.toLocaleString('en', { maximumSignificantDigits: 3 }) : number.toExponential(2)
}

/** Never rounds up to 100%. */
export const share = (fraction: number): string => `${Math.floor(1000 * Math.max(0, fraction)) / 10}%`

export const pill = (tone: Tone, text: Content): Html => html`<span class="pill ${tone}">${text}</span>`

/** Peer ids start alike, so the end names them. */
export const peerName = (peer: string): Html => html`<code title="${peer}">…${peer.slice(-8)}</code>`

/** An error's message, with commands as code, and peers outside them named as in the rest of the page. */
export function sentence(message: string): Content {
  return message.split(/(`[^`]+`|\b12D3KooW\w{44}\b)/).map((part, at) => {
    if (at % 2 === 0) return part
    return part.startsWith('`') ? html`<code>${part.slice(1, -1)}</code>` : peerName(part)
  })
}

export function age(time: string): Html {
  const seconds = Math.floor((Date.now() - Date.parse(time)) / 1000)
  const text = seconds < 1 ? 'just now' : `${formatDuration(seconds * 1000)} ago`
  return html`<time datetime="${time}" title="${time}">${text}</time>`
}

/** A heading that starts with `>` marks a column of numbers. */
export function table(headings: string[], rows: Content[][]): Html {
  const kind = (column: number): string => (headings[column].startsWith('>') ? 'number' : 'text')
  const head = headings.map((heading, at) => html`<th scope="col" class="${kind(at)}">${heading.replace('>', '')}</th>`)
  const body = rows.map((row) => html`<tr>${row.map((cell, at) => html`<td class="${kind(at)}">${cell}</td>`)}</tr>`)
  return html`<div class="scroll"><table><thead><tr>${head}</tr></thead><tbody>${body}</tbody></table></div>`
}

export const omitted = (count: number): Content =>
  count > 0 && html`<p class="note">And ${whole(count)} more: <code>weightsync status</code> lists them all.</p>`
