// What learners and writers both need to know of a model's rounds.
import { printable, WeightSyncError } from '../../errors.js'
import { MAX_STALENESS, type PolicyRecord, policyFields } from '../../history/records/member-records.js'
import type { ContributionRecord, VersionRecord } from '../../history/records/model-records.js'
import { idOf } from '../../history/records/record.js'
import type { ModelHistory } from '../../history/store/model-history.js'
import type { RoundPolicy } from '../api.js'
import { parsePeer } from '../members/addresses.js'
import type { Network } from '../network.js'
import { DEFAULT_POLICY, orderWriters } from './rules.js'

export function policyOf({ board }: Network, model: string): RoundPolicy {
  return board.policies.get(model)?.policy ?? DEFAULT_POLICY
}

export async function changePolicy(
  network: Network,
  model: string,
  changes: Partial<RoundPolicy>,
): Promise<RoundPolicy> {
  const { core, board, presence } = network
  core.requireRole('writer', 'set a merge policy')
  const given = Object.fromEntries(Object.entries(changes ?? {}).filter(([, value]) => value !== undefined))
  const { data: policy, error } = policyFields.safeParse({
    ...policyOf(network, model),
    ...given,
    ...(Array.isArray(changes?.writers) && { writers: changes.writers.map((peer) => parsePeer(String(peer))) }),
  })
  if (!policy) {
    const [{ path, message }] = error.issues
    throw new WeightSyncError(
      'bad_argument',
      printable(`The merge policy cannot have that ${path.join('.') || 'field'}: ${message}.`),
    )
  }
  const counter = Math.max((board.policies.get(model)?.counter ?? 0) + 1, presence.nextCounter())
  await presence.spread(
    await core.signer.sign<PolicyRecord>({ type: 'policy', counter, model, policy, credential: core.credential }),
  )
  return structuredClone(policy)
}

/** The writers that are online and follow the model, this node too, in the order in which they merge. */
export function writersOf(network: Network, model: string): string[] {
  const { core, board } = network
  const peers = [...board.followers(model).map(({ peer }) => peer), ...(core.follows(model) ? [core.peer] : [])]
  return orderWriters(
    peers.filter((peer) => board.roleOf(peer) === 'writer'),
    policyOf(network, model),
    core.authority.mesh,
  )
}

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
