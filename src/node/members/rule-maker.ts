import { quote, WeightSyncError } from '../../errors.js'
import type { Body } from '../../history/records/record.js'
import { keyOfRule, MAX_RULES, type Rule } from '../../history/records/rules.js'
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
    const { identity, signer, noticeboard, rules, nextCounter } = this.#needs
    return this.#queue.run(async () => {
      const decision = decide()
      const kept = noticeboard.rules.get(keyOfRule(decision))
      if (!kept && noticeboard.rules.size >= MAX_RULES) {
        const message = `A mesh can have ${MAX_RULES} channels, deleted models and merge policies together.`
        throw new WeightSyncError('too_large', `${message} Use another mesh for ${quote(decision.model)}.`)
      }
      const counter = Math.max(above + 1, (kept?.counter ?? 0) + 1, nextCounter())
      await rules.enact(await signer.sign<Rule>({ ...decision, counter, credential: identity.credential }))
      return decision
    })
  }
}
