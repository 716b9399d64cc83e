import type { RosterRecord } from '../../src/history/records/member-records.js'
import { sha256 } from '../../src/history/records/record.js'
import { isRule, keyOfRule, type Rule } from '../../src/history/records/rules.js'
import { POWER_LOSS } from './machine/disk.js'
import type { Member } from './member.js'
import type { World } from './world.js'

/** What a member's file `rules` would hold after a power loss. */
function storedBy({ machine }: Member): (RosterRecord | Rule)[] {
  const file = machine.disk.image(POWER_LOSS).get('rules')?.toString() ?? ''
  const copies = [file.slice(0, file.length / 2 - 1), file.slice(file.length / 2, -1)]
  return JSON.parse(copies.find((line) => line.startsWith(sha256(line.slice(65))))?.slice(65) ?? '[]')
}

/** A writer's own decision is stored beside the one that it replaces. */
export function rulesOf(member: Member): Rule[] {
  const rules = storedBy(member)
    .filter(isRule)
    .sort((a, b) => a.counter - b.counter)
  return [...new Map(rules.map((rule) => [keyOfRule(rule), rule])).values()]
}

function knowsOf(witness: Member, { peer }: Member): boolean {
  const standings = storedBy(witness).flatMap((record) => (record.type === 'roster' ? record.standings : []))
  return standings.some(({ subject, role }) => subject === peer && role === 'revoked')
}

/**
 * Call it when a folder has been restored, or a member revoked. A revocation that no remaining member has on its disk
 * may be lost, and nobody could help that.
 */
export function reviewRevocations({ members }: World): void {
  const witnesses = members.filter(({ revoked, isGone }) => !revoked && !isGone)
  for (const member of members)
    if (member.revoked === 'sure' && !witnesses.some((witness) => knowsOf(witness, member))) member.revoked = 'perhaps'
}
