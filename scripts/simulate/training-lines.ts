// Which version was trained from which, worked out from the versions alone, and what a node's `staleness` owes to that.
import type { WeightSyncError } from '../../src/errors.js'
import type { Version } from '../../src/node/api.js'
import type { HostedModel } from '../../src/node/daemon-api.js'
import type { Member } from './member.js'
import { rulesOf } from './revocations.js'
import { shortName, type Truth } from './truth.js'
import type { World } from './world.js'

const sourceOf = ({ restores, resumes, parent }: Version): string | null =>
  restores?.id ?? (resumes ? (resumes.seq > 0 ? resumes.id : null) : parent)

/** Newest first. It is not whole if it leads to a version that the simulator has never been shown. */
export function lineOf(truth: Truth, from: Version): { line: Version[]; isWhole: boolean } {
  const line = [from]
  for (let id = sourceOf(from); id !== null; id = sourceOf(line[line.length - 1])) {
    const source = truth.seen.get(id)
    if (!source) return { line, isWhole: false }
    line.push(source)
  }
  return { line, isWhole: true }
}

export function askStaleness(
  { truth, journal, members }: World,
  member: Member,
  model: HostedModel,
  asked: Version,
): unknown {
  return member.call(`counts the staleness of ${shortName(asked)}`, async () => {
    const before = await model.log({ limit: 1000 })
    const answer = await model.staleness({ seq: asked.seq, id: asked.id }).catch((error: WeightSyncError) => {
      if (error.code === 'gone' || error.code === 'not_found') return error.code
      throw error
    })
    const log = await model.log({ limit: 1000 })
    const [head] = log
    if (head?.id !== before[0]?.id) return
    truth.noteLog(before)
    const { line, isWhole } = head ? lineOf(truth, head) : { line: [], isWhole: true }
    const own = lineOf(truth, asked).line
    const changed = own.findIndex(({ checksum }) => checksum !== asked.checksum)
    const alike = changed < 0 ? own : own.slice(0, changed)
    const at = line.findIndex(({ id }) => alike.some((each) => each.id === id))
    if (at < 0 && !isWhole) return
    const way = line.slice(0, at < 0 ? undefined : at + 1)
    const right =
      at < 0 ? null : way.filter(({ checksum }, step) => step > 0 && checksum !== way[step - 1].checksum).length
    const lacks = (versions: Version[]): boolean => versions.some(({ id }) => !log.some((each) => each.id === id))
    // One that was made while its parent was being deleted is deleted too.
    const isDeleted = ({ parent }: Version): boolean =>
      members.flatMap(rulesOf).some((rule) => rule.type === 'deletion' && rule.last.id === parent)
    // A whole copy may be the first version after a deletion, which is trained from nothing.
    const mayBeCut = (versions: Version[]): boolean =>
      truth.mayBeDeleted.has(model.name) &&
      versions.slice(0, -1).some((each) => each.changedElements === undefined || isDeleted(each))
    const isRight =
      answer === right ||
      (answer === 'not_found' && asked.seq > (head?.seq ?? 0)) ||
      (answer === 'gone' && lacks(way)) ||
      (answer === null && (lacks(alike) || lacks(way) || mayBeCut(way) || mayBeCut(alike)))
    journal.check(
      isRight,
      'exact',
      `${member.name} gives ${shortName(asked)} a staleness of ${answer}, and not ${right}`,
    )
  })
}
