import { describeArchive, describeServed, whyApart } from '../../daemon/explain-readiness.js'
import { visible, withNames } from '../../daemon/log/peer-names.js'
import type { Observation } from '../../daemon/observer.js'
import { describeAlike, stateOfMember, type Trouble, troublesOf } from '../../daemon/troubles.js'
import { formatBytes } from '../../errors.js'
import type { MemberStatus, ModelStatus, NodeStatus, Problem } from '../../node/api.js'
import { shortId } from '../../node/sinks/sink.js'
import { call } from '../client.js'
import type { Context } from '../context.js'
import { count, percent, relativeTime, table } from '../format.js'

const SHOWN = { problems: 5, troubles: 50 }

const describe = ({ time, model, message, code }: Problem): string =>
  `${relativeTime(time)}: ${model === undefined ? '' : `${visible(model)}: `}${message} [${code}]`

function summary({
  peer,
  name,
  channel,
  mesh,
  role,
  ready,
  addresses,
  memory,
  disk,
  traffic,
  archive,
}: NodeStatus): string[] {
  const listed = addresses.length > 0 ? addresses : ['none: this node only dials out']
  const reserved = disk.reserved > 0 ? `, and ${formatBytes(disk.reserved)} reserved` : ''
  return table([
    ...(name ? [['Name', name]] : []),
    ['Peer', `${peer} (${peer === mesh ? 'owner' : role})`],
    ['Mesh', mesh],
    ['State', ready ? 'ready' : 'not ready'],
    ...(channel ? [['Channel', channel]] : []),
    ...listed.map((address, at) => [at === 0 ? 'Address' : '', address]),
    ...(archive ? [['Archive', describeArchive(archive)]] : []),
    ['Memory', `${formatBytes(memory.used)} of ${formatBytes(memory.budget)}`],
    ['Disk', `${formatBytes(disk.used)} of ${formatBytes(disk.budget)}${reserved}`],
    ['Traffic', `${formatBytes(traffic.sent)} sent, ${formatBytes(traffic.received)} received`],
  ])
}

function troubleLines(troubles: Trouble[]): string[] {
  const lines = troubles.slice(0, SHOWN.troubles).flatMap((trouble) => {
    const { what, since, why } = trouble
    const details = [why, describeAlike(trouble)].flatMap((detail) => (detail ? `    ${detail}` : []))
    return [`  ${what}${since ? ` It began ${relativeTime(since)}.` : ''}`, ...details]
  })
  const more = troubles.length - SHOWN.troubles
  return [...lines, ...(more > 0 ? [`  And ${count(more)} more.`] : [])]
}

function stateOf(model: ModelStatus): string {
  const { ready, lag, transfer, leases, pins, onHold, channels, head, id, superseded, clients } = model
  const states = [
    lag > 0 ? `${lag} behind` : ready ? 'ready' : 'not ready',
    clients.behind && describeServed(model),
    onHold && 'on hold',
    head && head.id !== id && `head at ${head.seq}`,
    superseded.length > 0 && `own version ${superseded[0].seq} (${shortId(superseded[0].id)}) lost a fork`,
    transfer && `fetching version ${transfer.seq} (${percent(transfer.done, transfer.total)})`,
    leases > 0 && count(leases, 'lease'),
    ...Object.entries(channels).map(([name, { seq }]) => `channel ${name} at ${seq}`),
    ...Object.entries(pins).map(([name, { seq }]) => `pin ${name} at ${seq}`),
  ]
  return states.filter(Boolean).join(', ')
}

function modelLines(node: NodeStatus): string[] {
  const rows = Object.entries(node.models).map(([name, model]) => {
    const { seq, id, checksum, modelBytes, held } = model
    return [
      visible(name),
      seq,
      shortId(id ?? '-'),
      checksum ?? '-',
      formatBytes(modelBytes),
      stateOf(model),
      held ? { memory: 'in memory', disk: 'on disk' }[held] : '-',
    ]
  })
  if (rows.length === 0) return ['No models yet. A writer adds one with "weightsync publish MODEL PATH".']
  return [
    ...table([['MODEL', 'VERSION', 'ID', 'CHECKSUM', 'SIZE', 'STATE', 'HELD'], ...rows], [1, 4]),
    ...whyApart(node).map((line) => `  ${line}`),
  ]
}

function versionsOf({ online, absence, models, behind, holds, channel }: MemberStatus): string {
  const served = Object.entries(models).map(([name, { seq, lag }]) => {
    const notes = [lag > 0 && `${lag} behind`, holds.includes(name) && 'on hold'].filter(Boolean)
    return `${name}@${seq}${notes.length > 0 ? ` (${notes.join(', ')})` : ''}`
  })
  const lacking = behind.flatMap(({ model, seq }) => (seq === 0 ? `${model} (no version)` : []))
  const last = Object.entries(absence?.models ?? models).map(([name, { seq }]) => `${name}@${seq}`)
  const versions = online ? [...served, ...lacking].join(', ') : last.length > 0 && `last had ${last.join(', ')}`
  return `${versions || '-'}${channel ? `, on channel ${channel}` : ''}`
}

function memberLines(members: MemberStatus[], say: (line: string) => string): string[] {
  if (members.length === 0) return ['No other members yet. They join with a ticket, as from "weightsync invite".']
  const rows = members.map((member) => {
    const { name, peer, role, online, connected, absence, otherRelease } = member
    const away = otherRelease
      ? stateOfMember(member)
      : absence
        ? `offline (${stateOfMember(member)}, ${relativeTime(absence.since)})`
        : 'offline'
    return [name ?? '-', peer, role, online ? stateOfMember(member) : connected ? 'online' : away, versionsOf(member)]
  })
  const [heading, ...lines] = table([['NAME', 'MEMBER', 'ROLE', 'STATE', 'VERSIONS'], ...rows])
  return [
    heading,
    ...members.flatMap(({ lastError, online, faults }, at) => [
      lines[at],
      // A fault that stands is among the troubles.
      ...(lastError && !(online && faults.length > 0) ? [say(`  ${describe(lastError)}`)] : []),
    ]),
  ]
}

export async function status(context: Context): Promise<void> {
  const seen = await call<Observation>(context, 'GET overview')
  const [node, names] = [seen.status, new Map(seen.names)]
  const say = (line: string): string => withNames(line, names, { isShort: true })
  const section = (heading: string, lines: string[]): string[] =>
    lines.length > 0 ? ['', heading, ...lines.map(say)] : []
  const byName = node.peers.toSorted((a, b) => (a.name ?? '').localeCompare(b.name ?? '', 'en', { numeric: true }))
  const problems = node.problems.slice(0, SHOWN.problems).map((problem) => `  ${describe(problem)}`)
  context.out.result(node, [
    ...summary(node),
    ...section('Needs attention:', troubleLines(troublesOf(seen))),
    '',
    ...modelLines(node),
    '',
    ...memberLines(byName, say),
    ...section('Recent problems:', problems),
  ])
}
