import type { NodeStatus, Round, Version } from '../../../node/api.js'
import type { PeerNames } from '../../log/peer-names.js'
import { formatDuration } from '../../setup/units.js'
import { hasLasted } from '../../troubles.js'
import { type Content, type Html, html } from './html.js'
import { figure, folded, omitted, peerList, peerName, pill, sentence, table, whole } from './parts.js'

const SHOWN = { refusals: 4, rows: 8, foldedRows: 200 }
const MAX_LEARNERS = 256
const HEADINGS = ['Round', 'Learner', '>Samples', '>Staleness', 'Metrics']

type Contribution = Round['contributions'][number]

export function openRoundLine(model: string, round: Round, { peers }: NodeStatus, names: PeerNames): Html {
  const { contributions, quorum, closesAt, policy, missing, refused } = round
  const learners = new Set(contributions.map(({ learner }) => learner))
  const gone = peers
    .filter(({ role, absence }) => role === 'learner' && absence && Object.hasOwn(absence.models, model))
    .flatMap(({ peer }) => (learners.has(peer) ? [] : peer))
  const left = Math.round((Date.parse(closesAt ?? '') - Date.now()) / 1000)
  const when = left > 0 && ` within ${formatDuration(left * 1000)}`
  const isOverdue = hasLasted(closesAt, Date.now())
  const refusals = refused.map(
    ({ learner, code, message }) =>
      html`<p class="refused">${pill(code === 'stale_base' ? 'warn' : 'bad', 'refused')} ${peerName(learner, names)}: ${code}: ${sentence(message, names)}</p>`,
  )
  return html`<div class="activity round"><p><progress aria-label="Learners" value="${learners.size}" max="${quorum}"></progress>
Open round: ${learners.size} of ${quorum} learners, merging by ${policy.strategy}${when} ${isOverdue && pill('bad', 'overdue')}</p>
${missing.length > 0 && html`<p><b>Waiting for</b> ${peerList(missing, names, MAX_LEARNERS)}.</p>`}
${gone.length > 0 && html`<p><b>Gone:</b> ${peerList(gone, names, MAX_LEARNERS)}.</p>`}
${refusals.slice(0, SHOWN.refusals)}${refusals.length > SHOWN.refusals && folded('More refusals', refusals.slice(SHOWN.refusals))}</div>`
}

/** The open round's, and then each merge's, newest first. */
export function contributionTable(round: Round | undefined, history: Version[], names: PeerNames): Content {
  const all = [
    ...(round?.contributions ?? []).map((each): [string, Contribution] => ['open', each]),
    ...history.flatMap(({ seq, merge }) =>
      (merge?.contributors ?? []).map((each): [string, Contribution] => [`v${seq}`, each]),
    ),
  ]
  const rows = all
    .slice(0, SHOWN.foldedRows)
    .map(([label, { learner, samples, staleness, metrics = {} }]): Content[] => [
      html`<b>${label}</b>`,
      peerName(learner, names),
      whole(samples),
      staleness === undefined ? '–' : whole(staleness),
      Object.entries(metrics).map(([name, value], at) => [
        at > 0 && ', ',
        html`<bdi>${name}</bdi> <b>${figure(value)}</b>`,
      ]),
    ])
  const earlier = [table(HEADINGS, rows.slice(SHOWN.rows)), omitted(all.length - rows.length, 'log')]
  return (
    rows.length > 0 && [
      html`<h3>Contributions</h3>`,
      table(HEADINGS, rows.slice(0, SHOWN.rows)),
      rows.length > SHOWN.rows && folded('Earlier contributions', earlier),
    ]
  )
}
