import type { Authority } from '../../history/records/authority.js'
import type { Position } from '../../history/records/member-records.js'
import { refOf } from '../../history/records/model-records.js'
import { idOf } from '../../history/records/record.js'
import type { ModelHistory } from '../../history/store/model-history.js'
import type { Problem } from '../api.js'
import type { AttachedClients } from './attached-clients.js'
import type { Replica } from './replica.js'
import type { Serving } from './serving.js'

/** The `seq` of the newest snapshot that a joiner would accept, or 0. */
export function newestVouched({ snapshots }: ModelHistory, authority: Authority): number {
  return Math.max(0, ...[...snapshots.values()].map((each) => (authority.vouchesFor(each) ? each.version.seq : 0)))
}

interface Standing {
  replica: Replica
  serving: Serving
  clients: AttachedClients
}

/** The one that matters most to those who are served. */
export function problemIn({ replica, serving, clients }: Standing): Problem | null {
  if (!serving.isApart) return replica.problem ?? clients.failure
  // A channel that names nothing is a mere notice beside any fault.
  const fault = serving.problem?.code === 'not_found' ? null : serving.problem
  return fault ?? clients.failure ?? replica.problem ?? serving.problem
}

/** Where this node stands with a model, as other members are told. */
export function positionOf(
  { replica, serving, clients, target }: Standing & { target: { reached: number | undefined } },
  authority: Authority,
): Position {
  const { model, history, fetchedBytes, isStranded } = replica
  const problem = problemIn({ replica, serving, clients })
  const { head } = history
  const canSupply = head && (!isStranded || history.route(idOf(head), { intact: true }))
  return {
    model,
    head: canSupply ? refOf(head) : null,
    after: head?.after ?? 0,
    applied: clients.slowest,
    bytes: serving.isApart ? 0 : fetchedBytes,
    held: serving.isHeld,
    promotion: target.reached ?? 0,
    snapshot: newestVouched(history, authority),
    problem: problem && { code: problem.code, message: problem.message, time: Math.max(0, Date.parse(problem.time)) },
  }
}
