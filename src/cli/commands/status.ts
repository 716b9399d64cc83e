import { listNames } from '../../checkpoints/refusals.js'
import { shortId } from '../../daemon/node-log.js'
import { formatBytes } from '../../errors.js'
import type { MemberStatus, ModelStatus, NodeStatus, Problem } from '../../node/api.js'
import { call } from '../client.js'
import type { Context } from '../context.js'
import { count, percent, relativeTime, table } from '../format.js'

const PROBLEMS_SHOWN = 5

const describe = ({ time, message, code }: Problem): string => `${relativeTime(time)}: ${message} [${code}]`

function summary({ peer, mesh, role, addresses, memory, disk, traffic }: NodeStatus): string[] {
  const listed = addresses.length > 0 ? addresses : ['none: this node only dials out']
  const reserved = disk.reserved > 0 ? `, and ${formatBytes(disk.reserved)} reserved` : ''
  return table([
    ['Peer', `${peer} (${peer === mesh ? 'owner' : role})`],
    ['Mesh', mesh],
    ...listed.map((address, at) => [at === 0 ? 'Address' : '', address]),
    ['Memory', `${formatBytes(memory.used)} of ${formatBytes(memory.budget)}`],
    ['Disk', `${formatBytes(disk.used)} of ${formatBytes(disk.budget)}${reserved}`],
    ['Traffic', `${formatBytes(traffic.sent)} sent, ${formatBytes(traffic.received)} received`],
  ])
}

function stateOf({ ready, lag, transfer, leases, pins }: ModelStatus): string {
  const states = [
    lag > 0 ? `${lag} behind` : ready ? 'ready' : 'not ready',
    transfer && `fetching version ${transfer.seq} (${percent(transfer.done, transfer.total)})`,
    leases > 0 && count(leases, 'lease'),
    ...Object.entries(pins).map(([name, { seq }]) => `pin ${name} at ${seq}`),
  ]
  return states.filter(Boolean).join(', ')
}

function modelLines(models: [string, ModelStatus][]): string[] {
  if (models.length === 0) return ['No models yet. A writer adds one with "weightsync publish MODEL PATH".']
  const rows = models.map(([name, model]) => {
    const { seq, id, checksum, modelBytes, held } = model
    return [
      name,
      seq,
      shortId(id ?? '-'),
      checksum ?? '-',
      formatBytes(modelBytes),
      stateOf(model),
      held ? { memory: 'in memory', disk: 'on disk' }[held] : '-',
    ]
  })
  const [heading, ...lines] = table([['MODEL', 'VERSION', 'ID', 'CHECKSUM', 'SIZE', 'STATE', 'HELD'], ...rows], [1, 4])
  return [
    heading,
    ...models.flatMap(([, { problem }], at) => [lines[at], ...(problem ? [`  ${describe(problem)}`] : [])]),
  ]
}

function memberLines(members: MemberStatus[]): string[] {
  if (members.length === 0) return ['No other members yet. The owner adds them with "weightsync invite".']
  const rows = members.map(({ peer, role, online, connected, models }) => {
    const versions = Object.entries(models).map(
      ([name, { seq, lag }]) => `${name}@${seq}${lag > 0 ? ` (${lag} behind)` : ''}`,
    )
    return [peer, role, online || connected ? 'online' : 'offline', versions.join(', ') || '-']
  })
  const [heading, ...lines] = table([['MEMBER', 'ROLE', 'STATE', 'VERSIONS'], ...rows])
  return [
    heading,
    ...members.flatMap(({ lastError, tooOldFor }, at) => [
      lines[at],
      ...(lastError ? [`  ${describe(lastError)}`] : []),
      ...(tooOldFor ? [`  Too old to mirror or export the folder of ${listNames(tooOldFor)}. Upgrade it.`] : []),
    ]),
  ]
}

export async function status(context: Context): Promise<void> {
  const node = await call<NodeStatus>(context, 'GET status')
  const problems = node.problems.slice(0, PROBLEMS_SHOWN).map((problem) => `  ${describe(problem)}`)
  context.out.result(node, [
    ...summary(node),
    '',
    ...modelLines(Object.entries(node.models)),
    '',
    ...memberLines(node.peers),
    ...(problems.length > 0 ? ['', 'Recent problems:', ...problems] : []),
  ])
}
