// Plots of a model's history, oldest version first. The SVG stretches to its box, so its labels stand outside it.
import { formatBytes } from '../../../errors.js'
import type { Version } from '../../../node/api.js'
import { type Content, type Html, html } from './html.js'
import { figure, share } from './parts.js'

/** One unit of x is a version, and y runs from 0 at the top to this. */
const HEIGHT = 100
const TICKS = 6

function chart(title: string, summary: Content, axis: string[], versions: Version[], marks: Content): Html {
  const grid = [0, HEIGHT / 2, HEIGHT].map((y) => html`<path class="grid" d="M0 ${y}H${versions.length}"/>`)
  const stride = Math.ceil(versions.length / TICKS)
  const ticks = versions.map(
    ({ seq }, at) =>
      seq % stride === 0 && html`<text x="${((100 * (at + 0.5)) / versions.length).toFixed(2)}%" y="12">v${seq}</text>`,
  )
  return html`<figure>
<figcaption><b>${title}</b><span>${summary}</span></figcaption>
<div class="y">${axis.map((label) => html`<span>${label}</span>`)}</div>
<svg role="img" aria-label="${title}" viewBox="0 0 ${versions.length} ${HEIGHT}" preserveAspectRatio="none">${grid}${marks}</svg>
<svg class="x" aria-hidden="true">${ticks}</svg>
</figure>`
}

export function bytesChart(versions: Version[]): Html {
  const width = Math.min(0.72, versions.length / 16)
  const bars = versions.map(({ seq, bytes, modelBytes, restores }, at) => {
    const sent = Math.min(1, bytes / Math.max(1, modelBytes))
    const height = Math.max(1, sent * HEIGHT)
    const x = (at + (1 - width) / 2).toFixed(3)
    return html`<g><title>v${seq}: sent ${formatBytes(bytes)} of ${formatBytes(modelBytes)}, saving ${share(1 - sent)}</title>
<rect class="saved${restores && ' restores'}" x="${x}" width="${width}" height="${HEIGHT}"/>
<rect class="sent" x="${x}" y="${(HEIGHT - height).toFixed(2)}" width="${width}" height="${height.toFixed(2)}"/></g>`
  })
  const legend = html`<i class="key sent"></i>sent <i class="key saved"></i>saved${versions.some(({ restores }) => restores) && html` <i class="key restores"></i>rollback`}`
  return chart('Bytes against a full copy', legend, ['100%', '50%', '0'], versions, bars)
}

/** The least of a few round multiples of a power of ten that is not below the value. */
function roundUp(value: number): number {
  const power = 10 ** Math.floor(Math.log10(value))
  return [1, 1.5, 2, 3, 4, 6, 8, 10].map((factor) => factor * power).find((top) => top >= value) ?? value
}

/** The line breaks at a version with no finite movement, such as a whole copy. */
export function movementChart(versions: Version[]): Html {
  const values = versions.map(({ movement }) => (Number.isFinite(movement) ? movement : undefined))
  const top = roundUp(Math.max(...values.map((value) => value ?? 0)) || 1)
  const points = values.map((value, at) =>
    value === undefined ? undefined : `${at + 0.5} ${(HEIGHT * (1 - value / top)).toFixed(2)}`,
  )
  const line = points.map((point, at) => (point ? `${points[at - 1] ? 'L' : 'M'}${point}` : '')).join('')
  const dots = values.map(
    (value, at) =>
      value !== undefined &&
      html`<g><title>v${versions[at].seq}: moved ${figure(value)}</title>
<rect class="target" x="${at}" width="1" height="${HEIGHT}"/><path class="dot" d="M${points[at]}h0"/></g>`,
  )
  const axis = [top, top / 2, 0].map(figure)
  return chart('Movement', 'L2 distance from the parent', axis, versions, [
    html`<path class="line" d="${line}"/>`,
    dots,
  ])
}
