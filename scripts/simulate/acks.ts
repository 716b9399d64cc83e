// An ack is a fact: each follower that a wait has counted had that version in its sinks.
import type { Published, PublishOptions, Version } from '../../src/node/api.js'
import type { Member } from './member.js'
import { lineOf } from './training-lines.js'
import { shortName } from './truth.js'
import type { World } from './world.js'

/** Call it when a publish begins, and what it gives with the result. */
export function watchAcks(
  { members, journal, truth }: World,
  author: Member,
  model: string,
  { wait, maxLag }: PublishOptions,
): (published: Published) => void {
  const began = new Map(members.map((member) => [member, Math.max(0, member.servedOf(model).length - 1)]))
  const servedSince = (member: Member): Version[] => member.servedOf(model).slice(began.get(member) ?? 0)
  return (published) => {
    truth.noteLog([published])
    const lowest = published.seq - (maxLag ?? 0)
    const { line, isWhole } = lineOf(truth, published)
    const check = (peer: string, acked: Pick<Version, 'seq' | 'id'>): void => {
      const isSuch = ({ seq, id }: Version): boolean => seq >= acked.seq && !truth.isApart(id, acked)
      const hasIt = (member: Member): boolean => {
        const isOnward = servedSince(member).some(isSuch)
        if (acked.id === published.id) return isOnward
        // The version is the slowest one's. That may be a stuck client, whose node's sinks have skipped it or left it.
        const [wasServed, isClients] = [
          member.servedOf(model).some(({ id }) => id === acked.id),
          member.clientsAt.has(acked.id),
        ]
        return wasServed ? isOnward || isClients : isOnward && isClients
      }
      journal.check(
        members.some((member) => member.peer === peer && hasIt(member)),
        'exact',
        `${peer} has acked ${shortName({ model, ...acked })}, which it or its sink did not have`,
      )
    }
    for (const { peer, version } of published.acks) {
      const acked = version ?? published
      const isNear = acked.seq >= lowest && (!isWhole || line.some(({ id }) => id === acked.id))
      journal.check(isNear, 'exact', `${peer} is counted for ${shortName(published)} at version ${acked.seq}`)
      check(peer, acked)
    }
    if (author.plan.options.channel || author.wasEverHeld) return
    if (wait || maxLag === 0 || !author.plan.sinks) check(author.peer, published)
    else if (maxLag !== undefined)
      journal.check(
        servedSince(author).some(({ seq }) => seq >= lowest),
        'exact',
        `${author.name}'s own sink is more than ${maxLag} behind ${shortName(published)}`,
      )
  }
}
