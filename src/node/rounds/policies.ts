import { printable, WeightSyncError } from '../../errors.js'
import { policyFields } from '../../history/records/rules.js'
import { matchSchema } from '../../match-schema.js'
import type { RoundPolicy } from '../api.js'
import { parsePeer } from '../members/addresses.js'
import type { Members } from '../members/members.js'
import type { RuleMaker } from '../members/rule-maker.js'
import { DEFAULT_POLICY, orderWriters } from './rules.js'

interface PoliciesNeeds extends Members {
  ruleMaker: RuleMaker
}

/** What learners and writers both need to know of a model's rounds. */
export class Policies {
  readonly #needs: PoliciesNeeds

  constructor(needs: PoliciesNeeds) {
    this.#needs = needs
  }

  of(model: string): RoundPolicy {
    return this.#needs.noticeboard.rule('policy', model)?.policy ?? DEFAULT_POLICY
  }

  /** The writers that are online and follow the model, this node too, in the order in which they merge. */
  writers(model: string): string[] {
    const { authority, identity, noticeboard } = this.#needs
    const peers = [
      ...noticeboard.followers(model).map(({ peer }) => peer),
      ...(identity.follows(model) ? [identity.peer] : []),
    ]
    return orderWriters(
      peers.filter((peer) => noticeboard.roleOf(peer) === 'writer'),
      this.of(model),
      authority.mesh,
    )
  }

  async change(model: string, changes: Partial<RoundPolicy>): Promise<RoundPolicy> {
    const { identity, ruleMaker } = this.#needs
    identity.requireRole('writer', 'set a merge policy')
    const { policy } = await ruleMaker.make(() => ({ type: 'policy', model, policy: this.#changed(model, changes) }))
    return structuredClone(policy)
  }

  #changed(model: string, changes: Partial<RoundPolicy>): RoundPolicy {
    const given = Object.fromEntries(Object.entries(changes ?? {}).filter(([, value]) => value !== undefined))
    const { data: policy, issue } = matchSchema(policyFields, {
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
