import { EventEmitter } from 'node:events'
import type { Holding } from '../replica/holding.js'
import type { BackgroundJob } from '../runtime/tasks.js'
import type { Target } from './target.js'

const AGAIN_MS = 2000

interface RetirementNeeds extends Holding {
  target: Target
}

/** Carries out a model's deletion on this node. Only what its pins need stays. */
export class Retirement extends EventEmitter<{ deleted: [] }> {
  readonly #needs: RetirementNeeds
  readonly #retiring: BackgroundJob
  #hasFailed = false

  constructor(needs: RetirementNeeds) {
    super()
    this.#needs = needs
    this.#retiring = needs.tasks.job(() => this.run().catch(() => {}))
    needs.replica.on('stored', (head) => needs.deletions.covers(head) && this.soon())
  }

  /** Call it when there may be something to delete. */
  soon(): void {
    if (this.#needs.deletions.of(this.#needs.replica.model)) this.#retiring.now()
  }

  /** After a failure it is tried again. */
  async run(): Promise<void> {
    const { problems, deletions, store, replica } = this.#needs
    const { model, history } = replica
    if (!deletions.of(model)) return
    try {
      if (this.#holdsDeleted) await replica.inTurn((turn) => this.#retire(turn.retire))
      // Why it could not be fetched is of no interest any more.
      if (!history.head) replica.setProblem(undefined)
      const isInUse = await store.dropSpare(history, (version) => deletions.covers(version))
      if (isInUse) this.#retiring.within(AGAIN_MS)
      else await history.erase()
      this.#hasFailed = false
    } catch (error) {
      if (!this.#hasFailed) problems.report(error, { model })
      this.#hasFailed = true
      this.#retiring.within(AGAIN_MS)
      throw error
    }
  }

  get #holdsDeleted(): boolean {
    const { deletions, replica, serving } = this.#needs
    const { head, served, retained } = replica.history
    const versions = [head, serving.live?.version, retained.get(served?.version.id ?? '')?.version]
    return versions.some((version) => version && deletions.covers(version))
  }

  async #retire(retireHead: () => Promise<void>): Promise<void> {
    const { deletions, rules, replica, serving, target } = this.#needs
    const { history } = replica
    if (!this.#holdsDeleted) return
    // A node that had lost the deletion in a crash would fetch the model again.
    await rules.flush()
    await history.setServed(undefined)
    if (!history.head || deletions.covers(history.head)) await retireHead()
    else if (serving.live && deletions.covers(serving.live.version)) await serving.vacate()
    target.soon()
    this.emit('deleted')
  }
}
