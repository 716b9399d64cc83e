import { quote, WeightSyncError } from '../../errors.js'
import type { Body } from '../../history/records/record.js'
import { hasRoomFor, MAX_RULES, type Rule } from '../../history/records/rules.js'
import { JobQueue } from '../../job-queue.js'
import type { Members } from './members.js'

type Decision<R = Rule> = R extends Rule ? Omit<Body<R>, 'counter' | 'credential'> : never

interface RuleMakerNeeds extends Members {
  nextCounter(): number
}

/** Signs a writer's channels, deletions and policies, stores them, and tells the mesh. */
export class RuleMaker {
  readonly #needs: RuleMakerNeeds
  readonly #queue = new JobQueue()

  constructor(needs: RuleMakerNeeds) {
    this.#needs = needs
  }

  /** `decide` runs once all earlier decisions have taken effect. The rule's counter is greater than `above`. */
  make<D extends Decision>(decide: () => D, above = 0): Promise<D> {
    const { authority, identity, signer, noticeboard, rules, nextCounter } = this.#needs
    return this.#queue.run(async () => {
      // The role may have gone while the call waited, and may go while the rule is stored.
      identity.requireRole('writer', 'decide that')
      const decision = decide()
      if (!hasRoomFor(decision, noticeboard.rules, MAX_RULES)) {
        const message = `A mesh can have ${MAX_RULES} channels and merge policies together.`
        throw new WeightSyncError('too_large', `${message} Use another mesh for ${quote(decision.model)}.`)
      }
      // The oldest deletions are forgotten, so a new one must not look old, nor older than its model's policy.
      const older = [...noticeboard.rules.values()].filter(
        (rule) => rule.model === decision.model || rule.type === 'deletion',
      )
      const counter = Math.max(above + 1, ...older.map(({ counter }) => counter + 1), nextCounter())
      const rule = await signer.sign<Rule>({ ...decision, counter, credential: identity.credential })
      await rules.enact(rule)
      if (!authority.vouchesFor(rule)) identity.requireRole('writer', 'decide that')
      return decision
    })
  }
}
