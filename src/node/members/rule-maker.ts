import { quote, WeightSyncError } from '../../errors.js'
import type { Body, Signer } from '../../history/records/record.js'
import { MAX_RULES, type Rule } from '../../history/records/rules.js'
import { JobQueue } from '../../job-queue.js'
import type { Identity } from './identity.js'
import type { NoticeFiles } from './notice-files.js'
import type { Noticeboard } from './noticeboard.js'

type Decision<R = Rule> = R extends Rule ? Omit<Body<R>, 'counter' | 'credential'> : never

interface RuleMakerNeeds {
  identity: Identity
  signer: Signer
  noticeboard: Noticeboard
  rules: Pick<NoticeFiles, 'enact'>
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
      const { type, model } = decision
      const kept = noticeboard.rule(type, model, 'channel' in decision ? decision.channel : undefined)
      if (!kept && noticeboard.rules.size >= MAX_RULES) {
        const message = `A mesh can have ${MAX_RULES} channels, deleted models and merge policies together.`
        throw new WeightSyncError('too_large', `${message} Use another mesh for ${quote(model)}.`)
      }
      const counter = Math.max(above + 1, (kept?.counter ?? 0) + 1, nextCounter())
      await rules.enact(await signer.sign<Rule>({ ...decision, counter, credential: identity.credential }))
      return decision
    })
  }
}
