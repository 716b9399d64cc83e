import type { PeerNames } from '../../daemon/log/peer-names.js'
import type { Observation } from '../../daemon/observer.js'
import { formatBytes, quote } from '../../errors.js'
import type { Contributor, LogEntry, Published, ReclaimReport, Version } from '../../node/api.js'
import { nameVersion, shortId } from '../../node/sinks/sink.js'
import { type ArchiveOptions, requireNoArchiveFlags, withArchived } from '../archived.js'
import { call, modelPath } from '../client.js'
import type { Context } from '../context.js'
import { count, localTime, significant, table } from '../format.js'
import { type HeadOptions, reportPublished, waitingOf } from '../published.js'

const shortPeer = (peer: string): string => `…${peer.slice(-6)}`

export const memberNames = async (context: Context): Promise<PeerNames> =>
  new Map((await call<Observation>(context, 'GET overview')).names)

function remarks({ pins, channels = [], retained, restores, resumes, base, pushedBy, merge }: LogEntry): string {
  const said = [
    restores && `rollback to ${restores.seq}`,
    resumes && (resumes.seq ? `resumes ${resumes.seq}` : 'starts over'),
    base && `based on ${quote(base.model)}@${base.seq}`,
    merge && `${merge.strategy} of ${count(merge.contributors.length, 'learner')}`,
    merge?.outer && `outer rate ${merge.outer.lr} and momentum ${merge.outer.momentum}`,
    merge?.state === 'afresh' && 'state began afresh',
    pushedBy && `pushed by ${shortPeer(pushedBy)}`,
    ...channels.map((name) => `channel ${name}`),
    ...pins.map((name) => `pin ${name}`),
    !retained && 'not retained',
  ]
  return said.filter(Boolean).join(', ')
}

export function remarksOn({ staleness, lossy, metrics = {} }: Contributor): string {
  const figures = Object.entries(metrics).map(([name, value]) => `${name} ${significant(value)}`)
  return [staleness && `${staleness} behind`, lossy && 'lossy', ...figures].filter(Boolean).join(', ')
}

function mergeLines({ merge }: LogEntry, names: PeerNames): string[] {
  if (!merge) return []
  const rows = merge.contributors.map((each) => [
    shortId(each.id),
    names.get(each.learner) ?? '-',
    each.learner,
    count(each.samples, 'sample'),
    remarksOn(each),
  ])
  const total = `${count(merge.mergedElements, 'element')} merged, norm ${significant(merge.norm)}`
  return [...table(rows), total].map((line) => `     ${line}`)
}

async function readLog(
  context: Context,
  model: string,
  options: ArchiveOptions & { limit?: number },
): Promise<[LogEntry[], PeerNames]> {
  const { limit = 50 } = options
  if (options.archive)
    return withArchived(context, model, options, async ({ log }) => [log().slice(0, limit), new Map()])
  requireNoArchiveFlags(options)
  const { versions } = await call<{ versions: LogEntry[] }>(context, `GET ${modelPath(model, 'log')}`, {
    query: { limit },
  })
  return [versions, await memberNames(context)]
}

export async function log(
  context: Context,
  model: string,
  options: ArchiveOptions & { limit?: number },
): Promise<void> {
  const [versions, names] = await readLog(context, model, options)
  const called = (peer: string): string => [names.get(peer), shortPeer(peer)].filter(Boolean).join(' ')
  const promotionLines = ({ promotions = [] }: LogEntry): string[] =>
    promotions.map(({ channel, by, time }) => `     promoted to ${channel} by ${called(by)} at ${localTime(time)}`)
  const rows = versions.map((entry) => [
    entry.seq,
    shortId(entry.id),
    localTime(entry.time),
    String(entry.step ?? '-'),
    formatBytes(entry.bytes),
    entry.changedElements === undefined ? 'all' : count(entry.changedElements),
    called(entry.author),
    remarks(entry),
  ])
  const [heading, ...lines] = table(
    [['SEQ', 'ID', 'TIME', 'STEP', 'BYTES', 'CHANGED', 'AUTHOR', ''], ...rows],
    [0, 3, 4, 5],
  )
  context.out.result({ versions }, [
    heading,
    ...versions.flatMap((entry, at) => [lines[at], ...promotionLines(entry), ...mergeLines(entry, names)]),
  ])
}

export async function rollback(context: Context, model: string, version: string, options: HeadOptions): Promise<void> {
  const json = { version, expect: options.expect, ...waitingOf(options) }
  const request = { json, onProgress: context.out.progress }
  reportPublished(context, await call<Published>(context, `POST ${modelPath(model, 'rollback')}`, request), options)
}

export async function pin(context: Context, model: string, version: string, name: string): Promise<void> {
  const pinned = await call<Version>(context, `PUT ${modelPath(model, 'pins', name)}`, {
    json: { version },
    slow: true,
  })
  context.out.result({ ...pinned, pin: name }, `Pinned ${nameVersion(pinned)} of ${quote(model)} as ${quote(name)}.`)
}

export async function unpin(context: Context, model: string, name: string): Promise<void> {
  await call(context, `DELETE ${modelPath(model, 'pins', name)}`, { slow: true })
  context.out.result({ model, pin: name }, `Removed the pin ${quote(name)} from ${quote(model)}.`)
}

export async function gc(context: Context, { dryRun, target }: { dryRun?: boolean; target?: number }): Promise<void> {
  const report = await call<ReclaimReport>(context, 'POST gc', { json: { dryRun, target }, slow: true })
  const rows = report.steps.map(({ model, what, seq, bytes, versionsLost }) => [
    model ?? '-',
    what === 'orphans' ? 'unused pieces' : what,
    seq ?? '-',
    formatBytes(bytes),
    versionsLost,
  ])
  const lines = [
    ...table([['MODEL', 'WHAT', 'SEQ', 'BYTES', 'VERSIONS LOST'], ...rows], [2, 3, 4]),
    `${dryRun ? 'Would free' : 'Freed'} ${formatBytes(report.freed)}.`,
  ]
  const nothing =
    target === undefined
      ? 'Nothing to reclaim. To shrink the store below its budget, give --target.'
      : 'Nothing to reclaim: the store is within the target, or holds only what heads, pins and leases need.'
  context.out.result({ ...report, dryRun: dryRun ?? false }, rows.length > 0 ? lines : nothing)
}
