// What callers ask of a model's history.
import { WeightSyncError } from '../../errors.js'
import { nameOf, refOf, type VersionRecord } from '../../history/records/model-records.js'
import { checkName } from '../../history/records/names.js'
import { idOf } from '../../history/records/record.js'
import { parseSelector } from '../../history/store/branch.js'
import type { ModelHistory } from '../../history/store/model-history.js'
import type { Channel, LogEntry, Version, VersionSelector } from '../api.js'
import { toVersion } from '../replica/public-version.js'

const MAX_PINS = 1024

/** Whether `live` is the version or a descendant of it. */
export async function hasReached(
  { branch }: ModelHistory,
  live: VersionRecord,
  selector: VersionSelector,
): Promise<boolean> {
  const { seq, id } = parseSelector(selector)
  if (live.seq < (seq ?? 0)) return false
  if (id === undefined || idOf(live).startsWith(id) || (seq ?? Infinity) < branch.floor) return true
  const wanted = await branch.find(selector)
  return (
    wanted !== undefined &&
    wanted.seq < live.seq &&
    (await branch.includes(refOf(wanted))) &&
    branch.includes(refOf(live))
  )
}

export async function pinVersion(history: ModelHistory, selector: VersionSelector, name: string): Promise<Version> {
  checkName(name, 'pin')
  if (history.pins.size >= MAX_PINS && !history.pins.has(name))
    throw new WeightSyncError('too_large', `A model can have ${MAX_PINS} pins. Unpin some.`)
  const version = await history.branch.resolve(selector)
  if (!history.baseOf(idOf(version)))
    throw new WeightSyncError(
      'gone',
      `The weights of ${nameOf(version)} are not retained on this node, so it cannot be pinned here.`,
    )
  await history.setPin(name, refOf(version)).finally(history.protect(idOf(version)))
  return toVersion(version)
}

export function logEntryOf(record: VersionRecord, all: Channel[], held: Pick<LogEntry, 'retained' | 'pins'>): LogEntry {
  const channels = all.filter(({ version }) => version?.id === idOf(record)).map(({ name }) => name)
  const promotions = all
    .flatMap(({ name, promotions }) => promotions.map((promotion) => ({ channel: name, ...promotion })))
    .flatMap(({ version, ...rest }) => (version?.id === idOf(record) ? rest : []))
    .sort((a, b) => Date.parse(b.time) - Date.parse(a.time))
  return { ...toVersion(record), ...held, channels, promotions }
}

export async function listVersions(history: ModelHistory, all: Channel[], limit: number): Promise<LogEntry[]> {
  const entries: LogEntry[] = []
  for await (const record of history.branch.walk()) {
    if (entries.length >= limit) break
    const pins = [...history.pins].filter(([, { id }]) => id === idOf(record)).map(([name]) => name)
    entries.push(logEntryOf(record, all, { retained: history.baseOf(idOf(record)) !== undefined, pins }))
  }
  return entries
}
