import type { ContributionRecord, VersionRecord } from '../../history/records/model-records.js'
import { idOf } from '../../history/records/record.js'
import { MAX_STALENESS } from '../../history/records/rules.js'
import type { ModelHistory } from '../../history/store/model-history.js'

/** The version of the current branch that lists a contribution. */
export async function mergeOf(
  { branch }: ModelHistory,
  contribution: ContributionRecord,
): Promise<VersionRecord | undefined> {
  const { base } = contribution
  const last = await branch.at(Math.min(branch.head?.seq ?? 0, base.seq + MAX_STALENESS + 1))
  for await (const version of last ? branch.walk(last) : []) {
    if (version.seq <= base.seq) break
    if (version.merge?.contributors.some(({ id }) => id === idOf(contribution))) return version
  }
  return undefined
}
