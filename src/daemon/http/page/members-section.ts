import type { MemberStatus, NodeStatus } from '../../../node/api.js'
import type { PeerNames } from '../../log/peer-names.js'
import type { Observation } from '../../observer.js'
import { undoerOf } from '../../serving-members.js'
import { isAnswering, stateOfMember, type Trouble } from '../../troubles.js'
import { type Content, type Html, html } from './html.js'
import { age, byName, named, omitted, pill, sentence, type Tone, table, whole } from './parts.js'

const SHOWN = { members: 200, quietModels: 4, models: 4 }

const INVITATION = html`<p class="note">No other members yet. <code>weightsync invite</code> prints a ticket, with which another machine runs <code>weightsync run --join TICKET</code>.</p>`

type Member = Omit<MemberStatus, 'ticket' | 'addresses' | 'ephemeral' | 'models'> & {
  models: Record<string, { seq: number; id: string | null; lag: number }>
}

interface Standing {
  model: string
  seq: number
  tone: Tone
  note?: string
}

function ownRow(status: NodeStatus): Member {
  const models = Object.entries(status.models)
  const faults = models.flatMap(([model, { problem }]) => (problem ? { ...problem, model } : []))
  const holds = models.flatMap(([model, { onHold }]) => (onHold ? model : []))
  const present = { online: true, connected: true, silentSince: null, otherRelease: null, absence: null }
  const served = models.map(
    ([
      name,
      {
        id,
        seq,
        lag,
        clients: { serving },
      },
    ]) => {
      const unloaded = id === (serving?.id ?? null) ? 0 : Math.max(1, seq - (serving?.seq ?? 0))
      return [name, { seq: 0, id: null, ...serving, lag: lag + unloaded }]
    },
  )
  return { ...status, ...present, models: Object.fromEntries(served), behind: [], holds, faults, lastError: null }
}

function standingsOf(
  { online, silentSince, absence, models, behind, holds, faults }: Member,
  { status, activity }: Observation,
): Standing[] {
  if (!online || silentSince)
    return Object.entries(online ? models : (absence?.models ?? {})).map(([model, { seq }]) => ({
      model,
      seq,
      tone: 'idle',
    }))
  const codes = new Map(faults.map(({ model = '', code }) => [model, code]))
  const lags = new Map(behind.map(({ model, lag }) => [model, lag]))
  const lacking = [...new Set([...lags.keys(), ...codes.keys()])]
    .filter((model) => !Object.hasOwn(models, model))
    .map((model) => [model, { seq: 0, id: null, lag: lags.get(model) ?? 0 }] as const)
  return [...Object.entries(models), ...lacking].map(([model, { seq, id, lag }]): Standing => {
    const here = Object.hasOwn(status.models, model) ? status.models[model] : undefined
    const isForked = seq === here?.seq && id !== here.id
    if (codes.has(model))
      return { model, seq, tone: codes.get(model) === 'not_found' ? 'warn' : 'bad', note: codes.get(model) }
    if (lag > 0 || isForked)
      return { model, seq, tone: 'warn', note: lag > 0 ? `${whole(lag)} behind` : 'another branch' }
    if (undoerOf(seq, activity.find((each) => each.model === model)?.rollbacks ?? []))
      return { model, seq, tone: 'warn', note: 'rolled back' }
    if (holds.includes(model)) return { model, seq, tone: 'info', note: 'on hold' }
    return { model, seq, tone: status.shutOut || seq === 0 ? 'idle' : 'good' }
  })
}

const faultsFirst = (a: Standing, b: Standing): number => Number(b.tone === 'bad') - Number(a.tone === 'bad')

/** Those with something to say come first, and the rest are counted if they are many. */
function versionsOf(member: Member, seen: Observation, only: string | undefined): Content {
  const all = standingsOf(member, seen).filter(({ model }) => only === undefined || model === only)
  const [notable, quiet] = [all.filter(({ note }) => note).sort(faultsFirst), all.filter(({ note }) => !note)]
  const isBrief = quiet.length > SHOWN.quietModels
  const pills = [...notable.slice(0, SHOWN.models), ...(isBrief ? [] : quiet)].map(({ model, seq, tone, note }) => {
    const text = html`${named(model)} <b>${seq > 0 ? `v${seq}` : 'no version'}</b>${note && ` · ${note}`}`
    return html`${pill(tone, text)} `
  })
  const more = notable.length - SHOWN.models
  return (
    all.length > 0 && [
      !isAnswering(member) && html`<span class="quiet">last had </span>`,
      pills,
      more > 0 && html`${pill('warn', `${whole(more)} more`)} `,
      isBrief && pill(quiet[0].tone, `${whole(quiet.length)} ${isAnswering(member) ? 'at their target' : 'models'}`),
    ]
  )
}

function stateOf(member: Member, status: NodeStatus, isFault: boolean | undefined): Html {
  const { peer, online, connected, absence, silentSince } = member
  const since = absence?.since ?? silentSince
  const own = peer === status.peer && 'this node'
  const text = own || (isAnswering(member) && connected ? 'connected' : stateOfMember(member))
  const tone = isFault === undefined ? (online ? 'good' : 'idle') : isFault ? 'bad' : 'warn'
  return html`<span class="state ${tone}">${text}</span>${since && html` ${age(since)}`}`
}

/** `only` leaves out every other model. */
export function membersSection(seen: Observation, troubles: Trouble[], names: PeerNames, only?: string): Html {
  const { status } = seen
  const troubled = new Map<string, boolean>()
  for (const { peer = status.peer, isFault } of troubles) troubled.set(peer, isFault || (troubled.get(peer) ?? false))
  const others = status.peers.toSorted(
    (a, b) => Number(troubled.has(b.peer)) - Number(troubled.has(a.peer)) || byName(a.name ?? a.peer, b.name ?? b.peer),
  )
  const all: Member[] = [ownRow(status), ...others]
  const rows = all.slice(0, SHOWN.members).map((member): Content[] => {
    const { peer, name, role, channel, lastError, online, faults } = member
    // A fault that stands is at the top of the page.
    const past = !(online && faults.length > 0) && lastError
    return [
      html`${name && html`<b>${named(name)}</b>`}<code class="peer quiet">${peer}</code>`,
      peer === status.mesh ? 'owner' : role,
      stateOf(member, status, troubled.get(peer)),
      channel === null ? 'head' : html`<bdi>${channel}</bdi>`,
      [
        versionsOf(member, seen, only),
        past && html`<p class="quiet">${age(past.time)}: ${past.code}: ${sentence(past.message, names)}</p>`,
      ],
    ]
  })
  return html`<section class="card" id="members"><header><h2>Members</h2></header>
${table(['Machine', 'Role', 'State', 'Follows', 'Versions'], rows)}${omitted(all.length - rows.length)}
${others.length === 0 && status.peer === status.mesh && INVITATION}</section>`
}
