import { printable, WeightSyncError } from '../../errors.js'
import { MAX_MODELS, type PolicyRecord, policyFields } from '../../history/records/member-records.js'
import type { Signer } from '../../history/records/record.js'
import { isFirstRelease, laterPolicyFields } from '../../history/records/round-facts.js'
import { JobQueue } from '../../job-queue.js'
import { matchSchema } from '../../match-schema.js'
import { isNarrow } from '../../weights/merge/carry.js'
import type { RoundPolicy } from '../api.js'
import { parsePeer } from '../members/addresses.js'
import type { Identity } from '../members/identity.js'
import type { NoticeFiles } from '../members/notice-files.js'
import type { Noticeboard } from '../members/noticeboard.js'
import type { Presence } from '../mesh/presence.js'
import type { Replica } from '../replica/replica.js'
import { DEFAULT_POLICY, needsLaterWriter, orderWriters } from './rules.js'

/**
 * A writer of the first release ignores `ext`. Where that matters it is given these fields, by which it refuses every
 * contribution and does not merge those that it has. Their true values are in `ext`.
 */
export const STANDSTILL = { maxNorm: Number.MIN_VALUE, quorum: Number.MAX_SAFE_INTEGER, deadline: 14 * 86_400_000 }

const allFields = policyFields.extend(laterPolicyFields.shape)
const extFields = laterPolicyFields.extend(policyFields.pick({ maxNorm: true, quorum: true, deadline: true }).shape)
const policies = new WeakMap<PolicyRecord, RoundPolicy>()

function policyOf(record: PolicyRecord): RoundPolicy {
  const { policy, ext } = record
  const known = policies.get(record) ?? { ...DEFAULT_POLICY, ...policy, ...matchSchema(extFields, ext.policy).data }
  policies.set(record, known)
  return known
}

function bodyOf(whole: RoundPolicy): Pick<PolicyRecord, 'policy' | 'ext'> {
  const { quorum, deadline, strategy, trim, maxStaleness, maxNorm, exclude, writers, takeover, ...later } = whole
  const policy = { quorum, deadline, strategy, trim, maxStaleness, maxNorm, exclude, writers, takeover }
  return {
    policy: needsLaterWriter(whole) ? { ...policy, ...STANDSTILL } : policy,
    ext: { policy: { ...later, maxNorm, quorum, deadline } },
  }
}

interface PoliciesNeeds {
  identity: Identity
  signer: Signer
  noticeboard: Noticeboard
  rules: Pick<NoticeFiles, 'enact'>
  presence: Pick<Presence, 'nextCounter'>
}

/** What learners and writers both need to know of a model's rounds. */
export class Policies {
  readonly #needs: PoliciesNeeds
  readonly #queue = new JobQueue()

  constructor(needs: PoliciesNeeds) {
    this.#needs = needs
  }

  of(model: string): RoundPolicy {
    const record = this.#needs.noticeboard.policies.get(model)
    return record ? policyOf(record) : DEFAULT_POLICY
  }

  /** The members of the first release that follow the model, online or not. */
  firstReleases(model: string): string[] {
    const { noticeboard } = this.#needs
    return noticeboard
      .others()
      .flatMap(({ peer, card }) => (isFirstRelease(card) && noticeboard.follows(peer, model) ? peer : []))
  }

  /** Whether rounds must round as the first release does, for the sake of one of these members. */
  keepsToFirstRelease(model: string, peers: readonly string[]): boolean {
    return !needsLaterWriter(this.of(model)) && this.firstReleases(model).some((peer) => peers.includes(peer))
  }

  /** Whether a member of the first release cannot do its part in the model's rounds, or has them lose small steps. */
  isBeyondFirstRelease({ model, live }: Pick<Replica, 'model' | 'live'>, peer: string): boolean {
    const policy = this.of(model)
    const rounds = !!live?.version.merge && live.source.layout.tensors.some(({ dtype }) => isNarrow(dtype))
    return (
      policy.topK !== null ||
      (this.#needs.noticeboard.roleOf(peer) === 'writer' && (rounds || needsLaterWriter(policy)))
    )
  }

  /** The writers that are online and follow the model, this node too, in the order in which they merge. */
  writers(model: string): string[] {
    const { identity, signer, noticeboard } = this.#needs
    const peers = [
      ...noticeboard.followers(model).map(({ peer }) => peer),
      ...(identity.follows(model) ? [identity.peer] : []),
    ]
    return orderWriters(
      peers.filter((peer) => noticeboard.roleOf(peer) === 'writer'),
      this.of(model),
      signer.mesh,
    )
  }

  change(model: string, changes: Partial<RoundPolicy>): Promise<RoundPolicy> {
    const { identity, signer, noticeboard, rules, presence } = this.#needs
    return this.#queue.run(async () => {
      identity.requireRole('writer', 'set a merge policy')
      const policy = this.#changed(model, changes)
      const kept = noticeboard.policies.get(model)
      if (!kept && noticeboard.policies.size >= MAX_MODELS)
        throw new WeightSyncError(
          'too_large',
          `A mesh can have merge policies for ${MAX_MODELS} models. Use another mesh for more.`,
        )
      const counter = Math.max((kept?.counter ?? 0) + 1, presence.nextCounter())
      await rules.enact(
        await signer.sign<PolicyRecord>({
          type: 'policy',
          counter,
          model,
          ...bodyOf(policy),
          credential: identity.credential,
        }),
      )
      return structuredClone(policy)
    })
  }

  #changed(model: string, changes: Partial<RoundPolicy>): RoundPolicy {
    const given = Object.fromEntries(Object.entries(changes ?? {}).filter(([, value]) => value !== undefined))
    const { data: policy, issue } = matchSchema(allFields, {
      ...this.of(model),
      ...given,
      ...(Array.isArray(changes?.writers) && { writers: changes.writers.map((peer) => parsePeer(String(peer))) }),
    })
    if (policy?.quorum && policy.quorum < policy.minimum) {
      const message = `The merge policy cannot have a quorum of ${policy.quorum} and a minimum of ${policy.minimum}.`
      throw new WeightSyncError('bad_argument', `${message} Raise the quorum, or lower the minimum.`)
    }
    if (!issue) return policy
    const { path, message } = issue
    throw new WeightSyncError(
      'bad_argument',
      printable(`The merge policy cannot have that ${path.join('.') || 'field'}: ${message}.`),
    )
  }
}
