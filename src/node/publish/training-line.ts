// Which weights a version was trained from. The branch only says in which order versions were published.
import { WeightSyncError } from '../../errors.js'
import { describe, parentOf, refOf, type VersionRecord, type VersionRef } from '../../history/records/model-records.js'
import { idOf } from '../../history/records/record.js'
import { parseSelector, type Selector } from '../../history/store/branch.js'
import type { Holding } from '../replica/holding.js'

type Needs = Pick<Holding, 'history' | 'deletions'>

/** What a run that starts over resumes. */
const NO_VERSION: VersionRef = { seq: 0, id: '0'.repeat(64) }
const MAX_LAG = 1024

export function checkMaxLag(maxLag: number | undefined): void {
  if (maxLag === undefined || (Number.isInteger(maxLag) && maxLag >= 0 && maxLag <= MAX_LAG)) return
  throw new WeightSyncError('bad_argument', `\`maxLag\` must be a whole number of versions, from 0 to ${MAX_LAG}.`)
}

export async function resumedBy({ history }: Needs, selector: Selector): Promise<VersionRef> {
  if (parseSelector(selector).seq === 0) return NO_VERSION
  const version = await history.branch.find(selector)
  if (version) return refOf(version)
  const name = typeof selector === 'object' ? selector.id : selector
  const remedy = '`log` lists those that it has. If the run starts over, or from one that is older, resume 0.'
  throw new WeightSyncError('not_found', `This node has no record of version ${name}, to resume from. ${remedy}`)
}

function sourceOf({ deletions }: Needs, version: VersionRecord): VersionRef {
  const isFirst = version.parent === deletions.of(version.model)?.last.id
  return version.restores ?? version.resumes ?? ((!isFirst && parentOf(version)) || NO_VERSION)
}

/** A version and those that it was trained from, newest first, down to the `seq` of `lowest` or to a pruned record. */
export async function* lineOf(needs: Needs, from: VersionRecord, lowest = 1): AsyncGenerator<VersionRecord> {
  for (let version: VersionRecord | undefined = from; version; ) {
    yield version
    const source = sourceOf(needs, version)
    version = source.seq >= Math.max(1, lowest) ? await needs.history.record(source) : undefined
  }
}

/** How often the weights changed on the way from this version to the head, or `null` if the head is not trained from it. */
export async function stalenessOf(needs: Needs, selector: Selector): Promise<number | null> {
  const { branch, model } = needs.history
  const { head } = branch
  const given = parseSelector(selector)
  // One that lost a fork, or was deleted, may have no record here.
  const isPast = head && given.seq && given.seq <= head.seq
  const record = await (isPast ? branch.find(selector) : branch.resolve(selector))
  let lowest = record?.seq ?? given.seq ?? 0
  // It may only have brought back, or repeated, weights that the head is trained from.
  const ids = new Set<string>()
  for await (const version of record ? lineOf(needs, record) : []) {
    if (version.checksum !== record?.checksum) break
    ids.add(idOf(version))
    lowest = version.seq
  }
  let [count, last] = [0, head]
  for await (const version of head ? lineOf(needs, head, lowest) : []) {
    if (version.checksum !== last?.checksum) count++
    if (ids.has(idOf(version))) return count
    last = version
  }
  const pruned = last && sourceOf(needs, last)
  if (!pruned || pruned.seq < lowest) return null
  const message = `This node no longer has the record of ${describe(model, pruned)}, so it cannot count back that far.`
  throw new WeightSyncError('gone', `${message} Take the version as too old, or give the node more disk.`)
}
