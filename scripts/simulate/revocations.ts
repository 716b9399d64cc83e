import { POWER_LOSS } from './machine/disk.js'
import type { Member } from './member.js'
import type { World } from './world.js'

function knowsOf(witness: Member, revoked: Member): boolean {
  const rules = witness.machine.disk.image(POWER_LOSS).get('rules')?.toString() ?? ''
  return [...rules.matchAll(/"revoked":\[[^\]]*/g)].some(([list]) => list.includes(revoked.peer))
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
